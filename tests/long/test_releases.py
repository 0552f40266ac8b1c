"""Which known faults each vLLM release has."""

import json
import re
import subprocess
from functools import cache

import pytest

from tests.long.test_scripts import NOT_EMULATED
from tests.support import ROOT, faults, outcomes, tqconf, vllm_python
from tests.vllm_edits import NO_VERIFY_GRAPHS, WORKSPACE_RESERVED
from tools.planting import EditedBuild
from tqconf.scripts.assembly import assemble, scripted_faults
from tqconf.spec.catalog import load_fixture

pytestmark = pytest.mark.releases

FINDINGS = load_fixture("findings")
NEWEST = ["0.35.0", "0.36.0"]


@cache
def matrix():
    """Install and test each release. A report is reused while neither the release nor the suite has changed."""
    folder = ROOT / ".venvs" / "matrix"
    done = tqconf(
        "matrix",
        *FINDINGS["releases"],
        "--output",
        folder,
        "--",
        "-m",
        "sm86 and not e2e",
        "--tq-device=cpu",
        "-n",
        "2",
    )
    assert done.returncode == 1, done.stderr
    return folder


def report_of(version):
    return json.loads((matrix() / version / "report.json").read_text())


@pytest.mark.parametrize("version", FINDINGS["releases"])
def test_release(version):
    report = report_of(version)
    named = [(name, entry) for name, entry in FINDINGS["failures"].items() if "summary" not in entry]

    assert faults(report) == {name for name, entry in named if version in entry["found_in"]}
    assert outcomes(report) <= {"passed", "failed", "unsupported"}


@pytest.mark.parametrize("version", NEWEST)
def test_every_failure_of_a_new_release_has_a_name(version):
    results = report_of(version)["results"]

    assert [result["id"] for result in results if result["outcome"] == "failed" and not result["fault"]] == []


@pytest.mark.parametrize("version", NEWEST)
def test_built_in_servers_start_with_room_for_their_context(version):
    """On sm_120, vLLM forces a backend on Gemma 4 that has no TurboQuant: `gemma-4-backend`."""
    command = [vllm_python(version), "-m", "tests.servers.planned_boots"]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout

    stopped = re.findall(r"^does not start: (\S+):", output, re.MULTILINE)
    assert stopped == ["gemma4+4bit_nc", "gemma4+4bit_nc+mtp"], output
    assert min(map(float, re.findall(r"^starts: \S+: (.*)", output, re.MULTILINE))) >= 1


def test_scripts_find_their_faults_on_the_newest_release(tmp_path):
    scripts = [tmp_path / f"{slug}.py" for slug in scripted_faults() if slug not in NOT_EMULATED]
    for script in scripts:
        script.write_text(assemble(script.stem))
    command = [vllm_python(NEWEST[-1]), "-m", "tests.scripts.emulated", *scripts]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout

    assert re.findall("^exit code .*", output, re.MULTILINE) == [f"exit code 1: {script}" for script in scripts]


@pytest.mark.parametrize(
    ("edits", "replay", "first_decode"),
    [
        ([], "verify-graph-drops-context", None),
        ([NO_VERIFY_GRAPHS], None, "workspace-locked-decode"),
        ([NO_VERIFY_GRAPHS, WORKSPACE_RESERVED], None, None),
    ],
    ids=["stock", "downgraded", "downgraded-and-reserved"],
)
def test_each_fix_uncovers_the_next_fault(edits, replay, first_decode):
    """What users of 0.21.0 went through."""
    cases = "(replayed_verify and 4bit_nc) or first_decode_after_the_lock"
    replayed, locked = EditedBuild("vllm", edits, vllm_python("0.21.0")).run("--tq-device=cpu", "-k", cases)["results"]

    assert (replayed["outcome"], replayed["fault"]) == ("failed" if replay else "passed", replay)
    if not replay:
        assert (locked["outcome"], locked["fault"]) == ("failed" if first_decode else "passed", first_decode)
