"""`tqconf patch` on the files of real vLLM 0.35.0. tests/long/test_patches.py runs the patched builds."""

import ast
import os
import shutil
import subprocess
from functools import cache

import pytest

from tests.support import tqconf, vllm_python
from tools.planting import edits_of
from tqconf.builds.installing import locate, state_of
from tqconf.builds.patching import edited_files, fit
from tqconf.paths import FIXTURES
from tqconf.spec.catalog import faults, load_fixture
from tqconf.spec.patches import Edit, VllmPatch, patches

BACKEND = "v1/attention/backends/turboquant_attn.py"


@cache
def installed():
    return locate(vllm_python("0.35.0"), "vllm")


def small_copy(site):
    """Copy the files that the patches edit, as a package that is found and never imported."""
    for file in {"__init__.py", *(edit.file for edit in edits_of())}:
        (site / "vllm" / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(installed() / file, site / "vllm" / file)
    return site / "vllm"


def patch_command(package, *names, **variables):
    search_path = os.pathsep.join([str(package.parent), os.environ.get("PYTHONPATH", "")])
    return tqconf("patch", *names, env=os.environ | variables | {"PYTHONPATH": search_path})


@pytest.mark.parametrize("tool", ["patch -p1", "git apply"])
def test_diff_is_taken_by_the_tool_and_then_counts_as_applied(tmp_path, tool):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)  # a venv often lies in a repository
    package = small_copy(tmp_path / "site-packages")
    before, wanted = state_of(package), edited_files(package, edits_of())

    done = patch_command(package, VLLM_API_KEY="attn_metadata")  # a secret that is also a word of the diff

    assert (done.returncode, state_of(package)) == (0, before)
    assert all(patch.title in done.stdout for patch in patches().values())
    subprocess.run(tool.split(), cwd=package.parent, input=done.stdout, text=True, check=True)
    assert {file: (package / file).read_text() for file in wanted} == wanted
    again = patch_command(package)
    assert (again.returncode, again.stdout, again.stderr.count("applied already")) == (0, "", len(patches()))


def test_each_patch_fits_alone_and_leaves_the_others_fitting(tmp_path):
    for patch in patches().values():
        package = small_copy(tmp_path)
        for file, text in edited_files(package, patch.edits).items():
            ast.parse(text)
            (package / file).write_text(text)

        fitting = fit(package, list(patches().values()))

        assert (fitting.applied, fitting.misfits) == ([patch], {})


def test_patch_that_does_not_fit_is_named_and_left_out_whole(tmp_path):
    package = small_copy(tmp_path)
    backend = package / BACKEND
    backend.write_text(backend.read_text().replace("qdtype = query.dtype", "qdtype = their_own_change()"))

    done = patch_command(package, "long-prefill-out-of-memory", "ODD-HEAD-SIZE", "odd-head-size")

    assert done.returncode == 1
    assert f"DOES NOT FIT:    long-prefill-out-of-memory: {BACKEND} has other code after" in done.stderr
    assert (done.stdout.count("Mends: odd-head-size"), done.stdout.count("\n@@ ")) == (1, 1)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (b"one!\ntwo\n", "a part of it"),
        (b"one\ntwo\ntwo\n", "'two' 2 times"),
        (b"\xff", "not UTF-8"),
        (None, "missing"),
    ],
)
def test_why_a_patch_does_not_fit(tmp_path, text, said):
    patch = VllmPatch("p", "title", "reason", (Edit("a.py", "one", "one!"), Edit("a.py", "two", "two!")))
    if text:
        (tmp_path / "a.py").write_bytes(text)

    fitting = fit(tmp_path, [patch])

    assert said in fitting.misfits[patch]
    assert fitting.diff() == ""


def test_diff_of_a_file_with_a_form_feed_and_no_last_newline(tmp_path):
    (tmp_path / "a.py").write_text("one\f\ntwo")
    diff = fit(tmp_path, [VllmPatch("p", "title", "reason", (Edit("a.py", "two", "three"),))]).diff()

    subprocess.run(["patch", "-p2"], cwd=tmp_path, input=diff, text=True, check=True)

    assert (tmp_path / "a.py").read_text() == "one\f\nthree"


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("odd-head-sizes", "did you mean odd-head-size?"),
        ("xyz", "These have a patch: verify-graph-drops-context, "),
        ("hybrid-refused", "has no patch; vLLM 0.21.0 has the fix"),
        ("mla-refused", "has no patch; its workaround is: "),
    ],
)
def test_name_without_a_patch_is_refused(name, said):
    done = tqconf("patch", "odd-head-size", name)

    assert (done.returncode, done.stdout, said in done.stderr) == (2, "", True)


def test_catalog_agrees_with_the_patches_and_the_findings():
    findings = load_fixture("findings")
    assert {path.stem for path in (FIXTURES / "patches").iterdir()} == set(patches())
    for slug in findings["failures"].keys() & faults().keys():
        fault, found_in = faults()[slug], findings["failures"][slug]["found_in"]
        later = findings["releases"][findings["releases"].index(found_in[-1]) + 1 :]
        assert (fault.fixed_in, bool(fault.patch)) == ((later[0], False) if later else ("", True)), slug


def test_function_at_fault_exists_in_a_file_that_its_patch_edits():
    for fault in (fault for fault in faults().values() if fault.patch):
        file, _, function = fault.at_fault.partition("::")
        assert file in {edit.file for edit in patches()[fault.patch].edits}
        node = ast.parse((installed() / file).read_text())
        for name in function.split("."):
            (node,) = [child for child in node.body if getattr(child, "name", None) == name]
