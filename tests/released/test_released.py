"""What the first release (46f07dd) promised, tested on the package as users install it.

That release wrote or accepted each file in `data/`. Never edit them: a later release adds files of its own.
"""

import fcntl
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import llama
from tests.installing import clone, environment_over, output
from tests.listing import SUBJECTS, case_lines, planned_report
from tests.support import ROOT, Ran, outcomes
from tqconf.report.expectations import load_baseline

DATA = Path(__file__).with_name("data")
FLAWED = [
    *("--tq-subject=own_kernels:Flawed", "--tq-device=cpu", "-k", "not unusual", "suites/kernels/test_options.py"),
    "suites/kernels/test_distortion.py::test_distortion_of_gaussian_vectors",
]
OPTIONS = {
    "run": "--tq-subject --tq-device --tq-report --tq-baseline --tq-recipe --tq-canary --tq-server --tq-control"
    " --tq-may-crash --tq-floors --tq-timeout --tq-seed",
    "baseline": "REPORT -o --output",
    "calibrate": "-o --output",
    "compare": "OLD NEW",
    "matrix": "BUILD --patch -o --output",
    "diagnose": "LOG --json",
    "repro": "SLUG_OR_CASE",
    "isolate": "RECIPE --device --logs",
    "doctor": "RECIPE",
    "canary": "DIR --kind",
}


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """Install from a git URL, once for all of xdist's workers."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base
    with (shared / "installing.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (shared / "installed").exists():
            pip = environment_over(sys.executable, shared / "installed") / "pip"
            output(pip, "install", "--no-deps", f"git+file://{clone(shared / 'clone')}")
    return shared / "installed" / "bin"


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(DATA, tmp_path / "data"))


@pytest.fixture
def run(programs, folder):
    return lambda *arguments, **variables: Ran(folder, *arguments, command=[programs / "tqconf", "run"], **variables)


@pytest.fixture
def tqconf(programs, folder):
    return lambda *words: subprocess.run([programs / "tqconf", *words], cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("subject", SUBJECTS)
def test_case_ids_keep_their_requirement_or_their_reason_for_being_left_out(programs, tmp_path, subject):
    """Expectations files store those reasons."""
    report = planned_report(tmp_path, subject, "-m", "slow or not slow", command=[programs / "tqconf", "run"])

    assert set((DATA / "cases" / f"{subject}.txt").read_text().splitlines()) - set(case_lines(report)) == set()


@pytest.mark.parametrize("command", OPTIONS)
def test_commands_keep_their_options(tqconf, command):
    assert set(OPTIONS[command].split()) <= set(re.findall(r"[\w-]+", tqconf(command, "--help").stdout))


def test_markers_exist_and_select(tqconf, programs, tmp_path):
    markers = set(re.findall(r"@pytest\.mark\.(\w+)", tqconf("run", "--markers").stdout))
    selection = "sm120 and kernels and gpu and throughput and not (engine or e2e or slow)"

    report = planned_report(tmp_path, "vllm-on-a-gpu", "-m", selection, command=[programs / "tqconf", "run"])

    assert {"sm86", "sm89", "sm90", "sm120", "sm121", *re.findall(r"\w+", selection)} - {"and", "not", "or"} <= markers
    assert {result["requirement"] for result in report["results"]} == {"KER-16"}


def test_requirement_ids_and_fault_names_exist(programs):
    released = json.loads((DATA / "names.json").read_text())
    (fixtures,) = programs.parent.glob("lib/*/site-packages/tqconf/fixtures")

    defined = re.findall(r"(?m)^([\w-]+):", "\n".join(path.read_text() for path in fixtures.glob("*.yaml")))

    assert {*released["requirements"], *released["faults"]} <= set(defined)


@pytest.mark.parametrize("name", ["Plain", "OwnLayout"])
def test_own_kernels_pass(run, name):
    ran = run(f"--tq-subject=own_kernels:{name}", "--tq-device=cpu", "-k", "padding or flat_softmax or soft_cap")

    assert (ran.status, outcomes(ran.report)) == (0, {"passed"}), ran.output


@pytest.mark.parametrize("baseline", ["report.json", "expectations.toml"])
def test_stored_baseline_still_excuses_its_failures(run, baseline):
    ran = run(*FLAWED, f"--tq-baseline={baseline}")

    assert ran.status == 0, ran.output
    assert (ran.report["baseline"]["as_expected"], ran.report["baseline"]["unmatched"]) == (3, [])


def test_report_keeps_its_keys_and_a_stored_one_opens_whole(run, tqconf, folder):
    old, ran = json.loads((DATA / "report.json").read_text()), run(*FLAWED, "-v", "-rf")

    assert (ran.status, ran.report["schema"]) == (1, 1)
    assert set(re.findall(r"(\S*)suites/kernels/\w+\.py::", ran.output)) <= {"", "'"}, "a case is shown by its id"
    for keys_of in (dict.keys, lambda report: report["scope"].keys(), lambda report: report["results"][0].keys()):
        assert keys_of(old) <= keys_of(ran.report)
    assert tqconf("compare", "report.json", "report").stdout.startswith("THE SAME: 0 worse, 0 fixed, 3 failing")
    assert tqconf("baseline", "report.json", "-o", "new.toml").returncode == 0
    assert load_baseline(folder / "new.toml").failed.keys() == load_baseline(DATA / "expectations.toml").failed.keys()


def test_stored_recipe_is_served_and_held_to_its_stored_floor(run):
    path = f"{llama.llama_server().parent}:{os.environ['PATH']}"
    speed = "suites/e2e/test_throughput.py::test_decode_speed[server=given-depth=shallow-concurrency=1]"

    ran = run("--tq-recipe=recipe.yaml", "--tq-floors=floors.toml", speed, PATH=path)

    assert "its floor is 95.12" in ran.report["results"][0]["facts"]["judged"], ran.output
    assert "\nsuites/e2e/test_throughput.py " in ran.output


def test_pasted_recipe_is_read(run):
    report = run("--tq-recipe=recipe.sh", "--tq-canary", "--tq-device=cpu", "--setup-plan", "suites/e2e").report

    assert "hybrid-canary-24x4" in report["subject"]["command"]
    assert "--kv-cache-dtype turboquant_4bit_nc" in report["subject"]["command"]
    assert "--quantization" in report["scope"]["untested"]


def test_diagnose_keeps_its_keys(tqconf):
    done = tqconf("diagnose", "--json", ROOT / "tests" / "logs" / "vllm-workspace-locked.log")

    found = json.loads(done.stdout)
    assert (done.returncode, found["status"]) == (1, "known")
    assert {"schema", "cause", "others", "benign", "first_error"} <= found.keys()
    assert {"fault", "summary", "link", "workaround", "case", "line", "text"} <= found["cause"].keys()


def test_bad_usage_and_an_incomplete_run_keep_their_exit_codes(run):
    assert (run("--tq-device=gpu").status, run("-m", "sm120").status) == (2, 3)


def test_entry_points_exist(programs, folder):
    program = """
from importlib.metadata import entry_points
import tqconf.plugin
from tqconf.cli import main
(backend,) = entry_points(group="vllm.general_plugins", name="tqconf_backend")
try:
    backend.load()()
except RuntimeError as error:
    print(error)
"""
    said = output("env", "TQCONF_BACKEND=1", programs / "python", "-c", program, cwd=folder)

    assert "the reference backend does not fit this vLLM" in said
