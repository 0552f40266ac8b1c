"""What `tqconf bundle` makes of a run. tests/long/test_servers.py has a whole one, with a real server."""

import sys
import zipfile
from argparse import Namespace

import pytest
import yaml

from tests import scripted_gpus
from tests.report.samples import failure, report_of
from tqconf.cli import bundle
from tqconf.outcomes.errors import HarnessError
from tqconf.report.files import read_report, write_report
from tqconf.report.model import Result
from tqconf.spec.floors import read_floors
from tqconf.text.bad_input import BadInput

CARD = scripted_gpus.RTX_3090.name


def timed(workload, speed, outcome="passed", symptom=None):
    return Result(
        f"suites/e2e/test_throughput.py::test_decode_speed[{workload}]",
        "E2E-4",
        outcome,
        symptom=symptom,
        facts={"card": CARD, "recipe": "hybrid+4bit_nc", "workload": workload, "prompt tokens": "64"},
        speeds={"tokens/s": speed},
        series={"tested": [speed] * 3, "control": [200] * 3},
    )


@pytest.fixture
def bundled(tmp_path, monkeypatch):
    """Return a function that makes a bundle of these results, and returns the exit code and the unpacked folder."""
    scripted_gpus.install(monkeypatch, [scripted_gpus.RTX_3090], HOME="/home/someone")
    monkeypatch.setitem(sys.modules, "torch", None)  # it takes seconds to import

    def make(results, *arguments):
        def run_cases(arguments, folder):
            report = report_of(results, emulated=False)
            report.environment["gpu"] = CARD
            folder.mkdir()
            write_report(report, folder)
            return report

        monkeypatch.setattr(bundle, "run_cases", run_cases)
        status = bundle.main(Namespace(output=tmp_path / "mine", pytest=arguments))
        with zipfile.ZipFile(tmp_path / "mine.zip") as archive:
            archive.extractall(tmp_path / "unpacked")
        return status, tmp_path / "unpacked"

    return make


def speeds_in(path):
    return {floor.workload: floor.tokens_per_second for floor in read_floors(path).speeds}


def test_bundle_has_floors_only_from_right_output(bundled):
    slow, wrong = timed("deep x1", 40, "failed", "too-slow"), timed("shallow x2", 10, "failed", "mismatch")

    status, folder = bundled([timed("shallow x1", 100), slow, wrong])

    assert (status, read_report(folder).verdict) == (1, "fail")
    assert speeds_in(folder / "floors.toml") == {"shallow x1": 85}
    assert speeds_in(folder / "fixtures" / "floors.toml") == {"shallow x1": 50, "deep x1": 20}
    assert yaml.safe_load((folder / "fixtures" / "architectures.yaml").read_text()) == {"sm86": {"over_control": 0.1}}
    assert f"{CARD}, sm_86, driver 580.65" in (folder / "doctor.txt").read_text()


@pytest.mark.parametrize("fact", ["ballast", "fallback"])
def test_architectures_ratio_is_from_the_small_canary_in_its_usual_graph_mode(bundled, fact):
    unusual = timed("deep x1", 40)
    unusual.facts[fact] = "yes"

    _, folder = bundled([timed("shallow x1", 100), unusual])

    assert yaml.safe_load((folder / "fixtures" / "architectures.yaml").read_text()) == {"sm86": {"over_control": 0.25}}


def test_bundle_has_no_secret_and_no_users_name(bundled):
    _, folder = bundled([failure("ENG-12 crash", message="HF_TOKEN=PLANTED-41 in /home/someone/vllm/a.py")])

    texts = {file.name: file.read_text() for file in folder.iterdir()}
    assert [name for name, text in texts.items() if "PLANTED" in text or "someone" in text] == []
    assert "in ~/vllm/a.py" in texts["report.json"]


def test_pass_without_a_speed_is_incomplete(bundled):
    assert bundled([])[0] == 3


def test_what_would_waste_a_run_is_refused_before_it(bundled, tmp_path, monkeypatch):
    with pytest.raises(BadInput, match="--tq-device=cpu"):
        bundled([], "--tq-device=cpu")
    scripted_gpus.install(monkeypatch, [])
    with pytest.raises(HarnessError, match="needs a GPU"):
        bundled([])
    (tmp_path / "mine.zip").touch()
    with pytest.raises(BadInput, match=r"mine\.zip exists already"):
        bundled([])
