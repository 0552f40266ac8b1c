"""What each release promised, tested on the package as users install it. Messages are no promise."""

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
from tests.listing import SUBJECTS, planned_report
from tests.released.files import ARGUMENTS, DATA, RELEASES, assert_each_baseline_excuses
from tests.support import ROOT, Ran, outcomes
from tqconf.report.expectations import load_baseline
from tqconf.report.files import read_report
from tqconf.report.identity import differences

OPTIONS = {
    "run": "--tq-subject --tq-device --tq-report --tq-baseline --tq-recipe --tq-canary --tq-server --tq-control"
    " --tq-may-crash --tq-floors --tq-timeout --tq-seed --tq-deployment --tq-service --tq-assume-quantized"
    " --tq-boot-timeout",
    "baseline": "REPORT -o --output",
    "calibrate": "-o --output",
    "compare": "OLD NEW",
    "matrix": "BUILD --patch -o --output",
    "diagnose": "LOG --json",
    "repro": "SLUG_OR_CASE --script",
    "isolate": "RECIPE --device --logs",
    "doctor": "RECIPE",
    "canary": "DIR --kind",
    "check": "FILE --service",
    "bisect": "SLUG_OR_CASE BUILD --git",
    "bundle": "-o --output",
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
def test_case_ids_survive_and_no_baseline_misses_a_case(programs, tmp_path, subject):
    """Each line of a list has an id, and then its requirement or else the reason for which it was left out."""
    planned_report(tmp_path, subject, "-m", "slow or not slow", command=[programs / "tqconf", "run"])
    report = read_report(tmp_path / "report")
    requirements = {result.id: result.requirement for result in report.results}
    reasons = set()

    for release in RELEASES:
        for line in (DATA / release / "cases" / f"{subject}.txt").read_text().splitlines():
            case, _, remark = f"suites/{line}".partition("  ")
            if " " in remark:
                reasons.add(remark)
                assert case in requirements or case in report.scope.left_out
            else:
                assert requirements.get(case) == remark, case
        made_for = "" if release == "46f07dd" else '[made_for]\nrecipe = "none"'
        (tmp_path / "old.toml").write_text(f"schema = 1\nleft_out = {json.dumps(sorted(reasons))}\n{made_for}")
        assert load_baseline(tmp_path / "old.toml").compare(report).worse == [], release


@pytest.mark.parametrize("command", OPTIONS)
def test_commands_keep_their_options(tqconf, command):
    assert set(OPTIONS[command].split()) <= set(re.findall(r"[\w-]+", tqconf(command, "--help").stdout))


def test_markers_exist_and_select(tqconf, programs, tmp_path):
    markers = set(re.findall(r"@pytest\.mark\.(\w+)", tqconf("run", "--markers").stdout))
    selection = "sm120 and kernels and gpu and throughput and not (engine or e2e or slow)"

    report = planned_report(tmp_path, "vllm-on-a-gpu", "-m", selection, command=[programs / "tqconf", "run"])

    assert {"sm86", "sm89", "sm90", "sm120", "sm121", *re.findall(r"\w+", selection)} - {"and", "not", "or"} <= markers
    assert {result["requirement"] for result in report["results"]} == {"KER-16"}


@pytest.mark.parametrize("release", RELEASES)
def test_requirement_ids_and_fault_names_exist(programs, release):
    released = json.loads((DATA / release / "names.json").read_text())
    (fixtures,) = programs.parent.glob("lib/*/site-packages/tqconf/fixtures")

    defined = re.findall(r"(?m)^([\w-]+):", "\n".join(path.read_text() for path in fixtures.glob("*.yaml")))

    assert {*released["requirements"], *released["faults"]} <= set(defined)


@pytest.mark.parametrize("name", ["Plain", "OwnLayout"])
def test_own_kernels_pass(run, name):
    ran = run(f"--tq-subject=own_kernels:{name}", "--tq-device=cpu", "-k", "padding or flat_softmax or soft_cap")

    assert (ran.status, outcomes(ran.report)) == (0, {"passed"}), ran.output


def with_llama_server():
    return {"PATH": f"{llama.llama_server().parent}:{os.environ['PATH']}"}


@pytest.mark.parametrize("baseline", ["46f07dd/own-kernels.toml", "16d9681/served.json"])
def test_stored_baselines_still_excuse_their_failures(run, baseline):
    name = Path(baseline).stem

    ran = run(*ARGUMENTS[name], f"--tq-baseline={baseline}", **with_llama_server() if name == "served" else {})

    assert ran.status == (3 if name == "served" else 0), ran.output  # an unquantized cache gets no pass
    assert ran.report["baseline"]["worse"] == []
    assert_each_baseline_excuses(name, ran)


def test_report_keeps_its_keys_and_compares_with_stored_ones(run, tqconf):
    ran = run(*ARGUMENTS["own-kernels"], "-v", "-rf")

    assert (ran.status, ran.report["schema"]) == (1, 1)
    assert set(re.findall(r"(\S*)suites/kernels/\w+\.py::", ran.output)) <= {"", "'"}, "a case is shown by its id"
    for path in (DATA / release / "own-kernels.json" for release in RELEASES):
        for keys_of in (dict.keys, lambda report: report["scope"].keys(), lambda report: report["results"][0].keys()):
            assert keys_of(json.loads(path.read_text())) <= keys_of(ran.report)
        assert (tqconf("compare", path, "report").returncode, tqconf("compare", "report", path).returncode) == (0, 0)


def test_stored_recipe_is_served_and_held_to_its_stored_floor(run):
    speed = "suites/e2e/test_throughput.py::test_decode_speed[server=given-depth=shallow-concurrency=1]"

    ran = run("--tq-recipe=recipe.yaml", "--tq-floors=46f07dd/floors.toml", speed, **with_llama_server())

    assert "95.12" in str(ran.report["results"][0]["facts"]), ran.output


def test_pasted_recipe_is_read_as_the_one_that_a_stored_report_was_made_for(run, folder):
    (folder / "vllm.py").write_text("")  # a plan imports nothing of it
    options = ["--tq-recipe=recipe.sh", "--tq-canary", "--tq-device=cpu", "--setup-plan", "suites/e2e"]

    report = run(*options, PYTHONPATH=str(folder)).report

    assert "hybrid-canary-24x4" in report["subject"]["command"]
    assert "--kv-cache-dtype turboquant_4bit_nc" in report["subject"]["command"]
    assert "--quantization" in report["scope"]["untested"]
    stored = read_report(DATA / "46f07dd" / "canary-plan.json").scope.made_for
    assert differences(stored, report["scope"]["made_for"]) == []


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
except RuntimeError:  # this environment has no vLLM
    print("it tried to register")
"""
    said = output("env", "TQCONF_BACKEND=1", programs / "python", "-c", program, cwd=folder)

    assert "it tried to register" in said
