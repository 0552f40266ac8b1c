"""`bisect` on real vLLM with no GPU: over its releases, and over commits made of an installed one."""

import shutil
from itertools import pairwise

import pytest

from tests.history import History
from tests.support import tqconf, vllm_python
from tests.vllm_edits import BACKEND
from tools.faults_page import release_marks
from tools.planting import edits_of
from tqconf.builds.installing import locate
from tqconf.builds.patching import edited_files
from tqconf.spec.catalog import faults

pytestmark = pytest.mark.releases

BUILT = ["_version.py", "*.so", "vllm-rs", "third_party", "__pycache__"]  # what the commits have to borrow
EMULATED = ["--", "-m", "sm86", "--tq-device=cpu"]


@pytest.mark.parametrize(
    ("slug", "change"), [("workspace-locked-decode", ("X", ".")), ("verify-trusts-host-lengths", (".", "X"))]
)
def test_releases_change_where_the_table_says(slug, change, tmp_path):
    row = release_marks(slug)
    releases = list(row)
    expected = [new for old, new in pairwise(releases) if (row[old], row[new]) == change]

    done = tqconf("bisect", slug, *releases, "-o", tmp_path, *EMULATED)

    assert done.returncode == 0, done.stderr
    assert f"{slug} {'came in' if change[1] == 'X' else 'was fixed'} with {expected[0]}\n" in done.stdout


def test_planted_commit_is_found_among_thirty_of_which_two_do_not_import(tmp_path):
    python = vllm_python("0.35.0")
    package = locate(python, "vllm")
    history = History(tmp_path / "vllm")
    shutil.copytree(package, history.folder / "vllm", ignore=shutil.ignore_patterns(*BUILT))
    stock, patched = (package / BACKEND).read_text(), edited_files(package, edits_of("verify-as-decode"))[BACKEND]
    backend, top = f"vllm/{BACKEND}", "vllm/__init__.py"
    changes = {
        0: {".gitignore": "\n".join(BUILT), backend: patched},
        14: {top: "def broken(\n"},  # these two are where halving comes by
        15: {top: (package / "__init__.py").read_text()},
        18: {backend: stock},
        21: {backend: f"import absent\n{stock}"},
        22: {backend: stock},
    }
    commits = [history.commit(f"Change {n}", {"vllm/notes.txt": str(n)} | changes.get(n, {})) for n in range(30)]
    case = faults()["verify-trusts-host-lengths"].case
    ends = [history.folder, commits[0], commits[-1]]

    done = tqconf("bisect", case, "--git", *ends, "-o", tmp_path / "reports", *EMULATED, python=python)

    assert done.returncode == 0, done.stderr
    assert f"came in with {commits[18][:10]} Change 18\n" in done.stdout
    assert [f"{commits[n][:10]}  skipped" in done.stdout for n in (14, 21)] == [True, True]
    assert history.git("status", "--porcelain", "--ignored") == ""
