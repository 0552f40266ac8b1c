"""A fork's own cases, in a repository of its own. tests/long/test_own_cases.py plants faults for the examples."""

import shlex
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT, Ran, tqconf

PYTEST = (sys.executable, "-m", "pytest")
ASSERTS = """
from tqconf.plugin.markers import requirement

@requirement("FORK-1")
def test_width(width):
    assert width == 5
"""


@pytest.fixture
def fork(tmp_path):
    shutil.copytree(ROOT / "examples" / "own_cases", tmp_path / "ci" / "ours")
    (tmp_path / "pytest.ini").write_text("[pytest]\n")
    return tmp_path


def test_examples_pass_under_plain_pytest_beside_one_of_the_suites(fork):
    ours = "suites/kernels/test_format.py"

    ran = Ran(fork, "ci/ours", ours, "-m", "sm86", "--tq-device=cpu", "--tq-subject=reference", command=PYTEST)

    files = {result["id"].partition("::")[0] for result in ran.report["results"]}
    assert files == {ours, "ours/kernels/test_heads.py", "ours/engine/test_pages.py", "ours/e2e/test_lengths.py"}
    assert (ran.status, {result["outcome"] for result in ran.report["results"]}) == (0, {"passed"}), ran.output
    assert "when it crosses into a new page" in (ran.folder / "report.html").read_text()


def test_assert_fails_its_case_at_once_and_a_baseline_holds_it_from_any_folder(fork):
    (fork / "ci/ours/conftest.py").write_text("import pytest\n\n@pytest.fixture\ndef width():\n    return 4\n")
    (fork / "ci/ours/kernels/test_width.py").write_text(ASSERTS)

    ran = Ran(fork, "ci/ours/kernels/test_width.py")

    (result,) = ran.report["results"]
    assert (ran.status, result["id"], result["symptom"]) == (1, "ours/kernels/test_width.py::test_width", "assertion")
    assert "\ntqconf: found FORK-1 assertion in test_width: assert 4 == 5\n" in ran.output
    rerun = shlex.split(ran.output.partition("rerun:")[2].splitlines()[0])
    assert tqconf(*rerun[1:], cwd=fork).returncode == 1
    assert tqconf("baseline", ran.folder, "-o", fork / "known.toml").returncode == 0
    held = Ran(fork, "kernels", "-k", "width or k8v4", f"--tq-baseline={fork}/known.toml", cwd=fork / "ci/ours")
    assert (held.status, held.report["baseline"]["as_expected"]) == (0, 1), held.output


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("tqconf.yaml", None, "put a file tqconf.yaml into it"),
        ("tqconf.yaml", "requirements: {KER-99: {must: x}}", "ids such as KER-99 belong to the suite"),
        ("tqconf.yaml", "requirements: {FORK-1: {text: x}}", "requirements.FORK-1"),
        ("test_loose.py", ASSERTS, "move this file into kernels, engine, e2e"),
        ("kernels/test_x.py", "def test_x(): pass", "test_x cites nothing"),
        ("kernels/test_x.py", ASSERTS.replace("FORK-1", "FORK-2"), "test_width cites FORK-2"),
        ("bug.traffic.json", "{}", "bug.traffic.json has no schedule"),
    ],
)
def test_mistake_is_named(tmp_path, file, text, cause):
    (tmp_path / "ours" / "kernels").mkdir(parents=True)
    if text is not None:
        (tmp_path / "ours" / "tqconf.yaml").touch()
        (tmp_path / "ours" / file).write_text(text)

    ran = Ran(tmp_path, "ours", "--tq-subject=reference")

    assert ran.status in (2, 3)
    assert cause in ran.output
    assert not any(sign in ran.output for sign in ("Traceback", "INTERNALERROR"))


def test_the_forks_other_tests_run_as_before(fork):
    (fork / "test_unit.py").write_text("import sys\n\ndef test_unit():\n    assert 'tqconf.plugin' not in sys.modules")

    done = subprocess.run([*PYTEST, "-rs"], cwd=fork, capture_output=True, text=True)

    assert "1 passed, 1 skipped" in done.stdout
    assert "conformance cases need a run of their own" in done.stdout
