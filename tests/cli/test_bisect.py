"""`bisect` on a made-up vLLM of a few lines. Its one case imports it, and asks whether it has the fault.

tests/long/test_bisect.py does the same with the real one.
"""

import inspect
import signal
import subprocess
import zipfile

import pytest

from tests.history import History, write
from tqconf import cli
from tqconf.builds import installing as builds
from tqconf.builds import reports as build_reports
from tqconf.builds.commits import Checkout
from tqconf.builds.installing import state_of
from tqconf.cli import bisect
from tqconf.report.files import write_report
from tqconf.report.model import Report, Result, Scope
from tqconf.spec.catalog import faults

SLUG = "verify-trusts-host-lengths"
CASE = f"suites/{faults()[SLUG].case}"
START = {
    ".gitignore": "/vllm/_version.py\n*.so\n",
    "vllm/__init__.py": "from vllm import _version\nfrom vllm.attention import FAULTY\n",
    "vllm/attention.py": "FAULTY = False\n",
}
FAULT = {"vllm/attention.py": "FAULTY = True\n"}
BUILT = START | {"vllm/_version.py": "", "vllm/_C.so": "compiled", "vllm/later.py": ""}


def report(*results, subject=None, problems=()):
    return Report(subject or {"name": "vllm"}, Scope("sm120", True, "", 0, []), {}, list(results), list(problems))


def run_made_up_case(arguments, folder, *, python, search_path, environment):
    program = f"import sys; sys.path.insert(0, {str(search_path[0])!r}); import vllm; print(vllm.FAULTY)"
    done = subprocess.run([python, "-ISB", "-c", program], capture_output=True, text=True)
    if done.returncode:
        result = Result(CASE, "ENG-5", "error", message=done.stderr.splitlines()[-1])
    else:
        result = Result(CASE, "ENG-5", "failed", SLUG) if done.stdout == "True\n" else Result(CASE, "ENG-5", "passed")
    write_report(report(result), folder)
    return report(result)


@pytest.fixture
def tqconf(tmp_path, monkeypatch, capsys):
    """Run the command in this process, beside the made-up vLLM, and return its status and what it prints."""
    write(tmp_path / "site", BUILT)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    monkeypatch.setattr(build_reports, "run_cases", run_made_up_case)
    monkeypatch.setattr(build_reports, "state_of_environment", lambda python: "")
    monkeypatch.setattr(cli, "redact_terminal", lambda: None)
    monkeypatch.setattr(signal, "signal", lambda *handler: None)
    for module in (builds, bisect):
        monkeypatch.setattr(module, "CACHE", tmp_path / "cache")

    def run(*arguments):
        status = cli.main(list(map(str, arguments)))
        printed = capsys.readouterr()
        return status, printed.err if status == 2 else printed.out

    return run


@pytest.fixture
def history(tmp_path):
    history = History(tmp_path / "my vllm")
    history.git("tag", "start", history.commit("Start", START))
    return history


def test_commit_is_found_and_the_checkout_is_left_as_it_was(tqconf, history, monkeypatch):
    history.commit("Break the import", {"vllm/attention.py": "import absent\n"})
    history.commit("Mend the import", START)
    planted = history.commit("Plant the \x1b[2Jfault", FAULT)
    history.commit("Change something else", {"README": "text"})
    write(history.folder, {"vllm/attention.py": "staged", "notes": "untracked"})
    history.git("add", "vllm")
    before = state_of(history.folder)
    monkeypatch.chdir(history.folder)

    status, answer = tqconf("bisect", SLUG, "--git", ".", "start", "main")

    assert (status, answer.splitlines()[0]) == (0, f"{SLUG} came in with {planted[:10]} Plant the fault")
    assert state_of(history.folder) == before


def test_fix_is_found_whichever_end_comes_first(tqconf, history):
    bad = history.commit("Plant the fault", FAULT)
    good = history.commit("Fix it", START)

    status, answer = tqconf("bisect", CASE, "--git", history.folder, good, bad)

    assert (status, f"was fixed with {good[:10]} Fix it\n" in answer) == (0, True)


def test_skipped_commits_widen_the_range(tqconf, history):
    history.commit("Break the import", {"vllm/attention.py": "import absent\n"})
    history.commit("Lose the package", {"vllm/__init__.py": None})
    history.commit("Mend both", START | FAULT)

    status, answer = tqconf("bisect", SLUG, "--git", history.folder, "start", "main")

    assert (status, "came in with one of these 3 commits" in answer) == (0, True)
    assert "skipped: ModuleNotFoundError: No module named 'absent'" in answer
    assert "skipped: this commit has no vllm/__init__.py" in answer


@pytest.mark.parametrize(
    ("files", "status", "said"),
    [
        ({"csrc/a.cu": "new"}, 1, "Compiled code changes in 1 of these commits"),
        ({"vllm/attention.py": "("}, 3, "is in none of those that were judged, which are 1 of 2"),
    ],
)
def test_no_change_is_not_an_answer(tqconf, history, files, status, said):
    history.commit("Change something", files)

    ended, answer = tqconf("bisect", SLUG, "--git", history.folder, "start", "main")

    assert (ended, answer.startswith("No change found"), said in answer) == (status, True, True)


def test_merge_is_named_and_then_searched_from_where_its_branch_parts(tqconf, history):
    history.git("switch", "--create", "branch")
    planted = history.commit("Plant the fault", FAULT)
    history.git("switch", "main")
    history.commit("Change something else", {"README": "text"})
    history.git("merge", "branch")

    whole = tqconf("bisect", SLUG, "--git", history.folder, "start", "main")[1]
    branch = tqconf("bisect", SLUG, "--git", history.folder, "main^1", "main^2")[1]

    assert "is a merge" in whole
    assert branch.startswith("main^1 is on another branch")
    assert f"came in with {planted[:10]}" in branch


def test_commit_borrows_what_a_build_makes_and_no_other_module(history, tmp_path):
    write(tmp_path / "site", BUILT)
    history.commit("Plant the fault", FAULT)
    (tmp_path / "copy").mkdir()

    commit = Checkout.open(history.folder).between("start", "main")[-1]
    package = commit.write_package(tmp_path / "site" / "vllm", tmp_path / "copy")

    assert {path.name for path in package.iterdir()} == {"__init__.py", "attention.py", "_version.py", "_C.so"}
    assert (package / "attention.py").read_text() == FAULT["vllm/attention.py"]
    assert (tmp_path / "site" / "vllm" / "attention.py").read_text() == START["vllm/attention.py"]


@pytest.mark.parametrize(
    ("found", "of_fault", "of_case"),
    [
        (report(Result(CASE, "ENG-5", "unsupported")), False, False),
        (report(Result(CASE, "ENG-5", "failed", "capture-host-read")), None, True),
        (report(Result(CASE, "ENG-5", "failed", message="FLASHINFER: [ImportError], TURBOQUANT: [MLA]")), None, True),
        (report(Result(CASE, "ENG-5", "failed", message="TURBOQUANT: [ModuleNotFoundError: x]")), None, None),
        (report(Result(CASE, "ENG-5", "failed", message="NameError: x (at a.py:1 in <module>)")), None, None),
        (report(Result(CASE, "ENG-5", "failed", SLUG), subject={"failed plugins": "mine"}), None, None),
        (report(Result(CASE, "ENG-5", "passed"), problems=["a worker died"]), None, None),
        (report(), None, None),
    ],
)
def test_only_evidence_decides_a_build(found, of_fault, of_case):
    assert (bisect.judgement_of(found, SLUG).fails, bisect.judgement_of(found, None).fails) == (of_fault, of_case)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (f"{SLUG}s 0.1 0.2", f"did you mean {SLUG}?"),
        (f"{SLUG} 0.1 v0.1", "two or more builds"),
        (f"{SLUG} 0.1 nowhere", "nowhere is no version"),
        (f"{SLUG} 0.1 72d9c316d", "all 40 digits"),
        (f"{SLUG} 0.1 0.2 --libraries=0.1", "goes with --git"),
        (f"{SLUG} 0.1 --git . start main", "not both"),
        (f"{SLUG} --git absent start main", "absent is no git checkout"),
        (f"{SLUG} --git . start absent", "has no commit absent"),
        (f"{SLUG} --git . start start", "the same commit"),
        (f"{SLUG} --git . start main", "main is no commit of vLLM"),
        (f"{SLUG} --git . start other", "no history in common"),
    ],
)
def test_bad_input_is_named(tqconf, history, monkeypatch, arguments, said):
    history.git("tag", "other", history.git("commit-tree", "-m", "Start again", "start^{tree}"))
    history.commit("Lose the package", {"vllm/__init__.py": None})
    monkeypatch.chdir(history.folder)

    status, error = tqconf("bisect", *arguments.split())

    assert (status, said in error, error.count("\n")) == (2, True, 1)


def write_wheel(folder, version, files):
    """Write a wheel of the made-up vLLM, and the page of an index for it."""
    about = f"vllm-{version}.dist-info"
    metadata = {
        f"{about}/METADATA": f"Metadata-Version: 2.1\nName: vllm\nVersion: {version}\n",
        f"{about}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{about}/RECORD": "",
    }
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"vllm-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for name, text in (files | metadata).items():
            wheel.writestr(name, text)
    (folder / "index.html").write_text(f'<a href="{path.name}">{path.name}</a>')
    return path.name


@pytest.fixture
def publish(tqconf, tmp_path, monkeypatch):
    """Stand in for PyPI, which has a later release without the fault, and for vLLM's index of each commit."""
    write_wheel(tmp_path / "pypi" / "vllm", "9.0", BUILT)
    monkeypatch.delenv("PYTHONPATH")
    monkeypatch.setattr(builds, "TOOLS", [])
    monkeypatch.setattr(builds, "visible_gpus", list)
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.setenv("UV_DEFAULT_INDEX", (tmp_path / "pypi").as_uri())
    monkeypatch.setenv("TQCONF_NIGHTLY_INDEX", (tmp_path / "nightlies").as_uri())

    def publish(nightly, files):
        write_wheel(tmp_path / "nightlies" / nightly / "vllm", f"0.2.dev1+g{nightly[:9]}", BUILT | files)

    return publish


def test_nightly_is_its_commits_wheel_and_never_the_latest_release(tqconf, publish, tmp_path):
    good, absent, bad = "a" * 40, "b" * 40, f"{'c' * 40}/cu130"
    publish(good, {})
    publish(bad, FAULT)

    status, answer = tqconf("bisect", SLUG, good, absent, bad)
    table = tqconf("matrix", good, absent, bad, "-o", tmp_path / "matrix")[1]

    assert (status, "one of these 2 builds after aaaaaaaaaa" in answer) == (0, True)
    assert f"{absent} has no wheel" in answer
    assert "| Fault | aaaaaaaaaa | bbbbbbbbbb | cccccccccc-cu130 |" in table
    assert f"| `{SLUG}` | . | ? | X |" in table


BACKEND = f"""import zipfile
from pathlib import Path

{inspect.getsource(write_wheel)}

def build_wheel(folder, *settings, **more):
    files = {{"vllm/__init__.py": "", "vllm/_version.py": "", "vllm/_C.so": Path("csrc/a.cu").read_text()}}
    return write_wheel(Path(folder), "0.1", files)
"""


@pytest.mark.parametrize("libraries", ["nightly", "compile"])
def test_fault_in_compiled_code_is_found_with_one_build_for_each_state_of_it(
    tqconf, history, publish, tmp_path, libraries
):
    files = {
        "pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n',
        "backend.py": BACKEND,
        "vllm/attention.py": "FAULTY = open(__file__.replace('attention.py', '_C.so')).read() == 'wrong'\n",
    }
    good = history.commit("Add a kernel", files | {"csrc/a.cu": "right"})
    history.commit("Change only Python", {"vllm/a.py": ""})
    planted = history.commit("Break the kernel", {"csrc/a.cu": "wrong"})
    history.commit("Change only Python again", {"vllm/b.py": ""})
    publish(good, {"vllm/_C.so": "right"})
    publish(planted, {"vllm/_C.so": "wrong"})

    status, answer = tqconf("bisect", SLUG, "--git", history.folder, good, "main", f"--libraries={libraries}")

    assert (status, answer.splitlines()[0]) == (0, f"{SLUG} came in with {planted[:10]} Break the kernel"), answer
    assert len(list((tmp_path / "cache" / "environments").iterdir())) == 2
