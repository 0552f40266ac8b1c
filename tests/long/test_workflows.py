"""Work that takes several runs: a maintainer's with a baseline, a vendor's with a patch, and planted faults."""

from pathlib import Path

import pytest

from tests.support import Ran, outcomes, tqconf, vllm_python
from tests.support import faults as faults_in
from tests.vllm_edits import BACKEND, NO_VERIFY_GRAPHS
from tools.planting import Edit, EditedBuild, edits_of
from tqconf.spec.catalog import faults

pytestmark = pytest.mark.workflows

CASES = ["--tq-device=cpu", "-k", "(change_nothing and 4) or (one_request and 19) or (scoring_option and soft_cap)"]


PLANTED = Edit(
    "v1/attention/ops/triton_turboquant_store.py", "(val_max - val_min) / 15.0", "(val_max - val_min) / 14.0", True
)


@pytest.fixture(scope="module")
def python():
    return vllm_python("0.35.0")


def test_baseline_passes_stock_fails_a_planted_fault_and_lists_a_fix(python, tmp_path):
    def run(name, *arguments, edits=()):
        (folder := tmp_path / name).mkdir()
        EditedBuild("vllm", edits, python).write(folder)
        return Ran(folder, *CASES, *arguments, command=[python, "-m", "tqconf", "run"])

    stock, expectations = run("stock"), tmp_path / "expectations.toml"
    assert (stock.status, tqconf("baseline", stock.folder, "-o", expectations).returncode) == (1, 0)

    again = run("again", f"--tq-baseline={expectations}", "-x", "--junitxml=junit.xml")
    assert again.status == 0, again.output
    assert 'failures="0"' in (tmp_path / "again" / "junit.xml").read_text()

    fixed = run("fixed", "--tq-baseline", str(expectations), edits=edits_of("verify-as-decode"))
    assert fixed.status == 0, fixed.output
    assert "FIXED  verify-trusts-host-lengths" in fixed.output

    planted = run("planted", f"--tq-baseline={stock.folder}", edits=[PLANTED])
    assert planted.status == 1
    assert "new failure" in planted.output
    news, _, expected = planted.output.partition("  as before: ")
    assert ("softcap-alibi-ignored" in news, "softcap-alibi-ignored" in expected) == (False, True)


def test_matrix_shows_red_before_and_green_after_and_runs_nothing_twice(python, tmp_path):
    backend = EditedBuild("vllm", python=python).package() / BACKEND
    stock = backend.read_text()
    (tmp_path / "fix.diff").write_text(tqconf("patch", "verify-trusts-host-lengths", python=python).stdout)
    arguments = ["matrix", Path(python).parents[1], "--patch", tmp_path / "fix.diff", "-o", tmp_path]
    arguments += ["--", "--tq-device=cpu", f"suites/{faults()['verify-trusts-host-lengths'].case}"]

    first, second = tqconf(*arguments), tqconf(*arguments)

    assert first.returncode == 0, first.stderr
    assert "| `verify-trusts-host-lengths` | X | . |\n| verdict | fail | pass |" in first.stdout
    assert (second.stdout, "test session starts" in second.stderr) == (first.stdout, False)
    assert backend.read_text() == stock


def test_verify_fix_cures_two_faults_and_not_the_third(python):
    cases = "replayed_verify or replay_follows or change_nothing or test_batch"
    report = EditedBuild("vllm", edits_of("verify-as-decode"), python).run("--tq-device=cpu", "-k", cases)

    assert faults_in(report) == {"prefill-drops-cached-prefix"}
    assert report["subject"]["edited files"] == f"vllm/{BACKEND}"
    assert [outcomes(report, requirement) for requirement in ("ENG-4", "ENG-5", "ENG-8")] == [{"passed"}] * 3


@pytest.mark.parametrize(
    ("edit", "control"),
    [
        (
            Edit("oracle.py", "return keys, fields.value_minimum", "return keys.roll(1, -1), fields.value_minimum"),
            "passed",
        ),
        (Edit("oracle.py", "(age < 0) |", "(age < 0) | (age > 100) |"), "failed"),
    ],
    ids=["keys-misread", "context-cut-short"],
)
def test_canary_sees_a_broken_cache_and_a_broken_control(edit, control):
    report = EditedBuild("reference", [edit]).run(
        "-m", "e2e", "--tq-device=cpu", "-k", "hybrid and (control_copies or 200) and not 2000"
    )

    assert (outcomes(report, "E2E-1"), outcomes(report, "E2E-2")) == ({control}, {"failed"})


def test_cases_on_the_lock_and_on_graphs_pass_only_where_those_happened(python):
    """This runner locks without the usual name, and takes no full graphs under speculation."""
    runner = "v1/worker/gpu/model_runner.py"
    edits = [
        Edit(runner, "import lock_workspace, use_workspace_lane", "import lock_workspace as seal, use_workspace_lane"),
        Edit(runner, "            lock_workspace()\n", "            seal()\n"),
        NO_VERIFY_GRAPHS,
    ]
    cases = [
        "test_workspace.py::test_longest_context_after_the_lock[graphs=piecewise-model=dense-chunked_prefill=false]",
        "test_planning.py::test_decode_graphs_hold_whole_verify_steps[model=qwen3-8b-drafts=3]",
        "test_graphs.py::test_capture_reads_nothing_back_to_the_host[model=dense-speculation=ngram]",
    ]

    report = EditedBuild("vllm", edits, python).run("--tq-device=cpu", *(f"suites/engine/{case}" for case in cases))

    assert faults_in(report) == {"workspace-locked-unchunked"}
    assert (outcomes(report, "ENG-3"), outcomes(report, "ENG-15")) == ({"unsupported"}, {"unsupported"})


def test_build_that_cannot_be_driven_is_an_error_that_names_what_is_missing(python):
    renamed = Edit("v1/worker/workspace.py", "def reset_workspace_manager", "def forget_workspace_manager")
    report = EditedBuild("vllm", [renamed], python).run("--tq-device=cpu", "-k", "test_slot_size")

    assert (report["verdict"], outcomes(report)) == ("incomplete", {"error"})
    assert "reset_workspace_manager" in report["results"][0]["message"]


def test_sm86_gets_its_own_number_format(python):
    report = EditedBuild("vllm", python=python).run("-m", "sm86", "--tq-device=cpu", "-k", "distortion and k8v4")

    assert faults_in(report) == {"ampere-key-clip"}


def test_vllm_is_judged_the_same_with_pythonoptimize(python, tmp_path):
    case = "suites/kernels/test_memory.py::test_pages_with_gaps_between_them[preset=4bit_nc]"

    ran = Ran(tmp_path, "--tq-device=cpu", case, command=[python, "-m", "tqconf", "run"], PYTHONOPTIMIZE="1")

    assert (ran.status, outcomes(ran.report)) == (0, {"passed"}), ran.output
