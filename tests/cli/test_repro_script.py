from argparse import Namespace
from pathlib import Path

import pytest

from tqconf.cli import repro
from tqconf.scripts.assembly import assemble
from tqconf.text.bad_input import BadInput

SLUG = "verify-graph-drops-context"


def write(what, path, *options):
    return repro.main(Namespace(what=what, script=Path(path), pytest=list(options), launch_file=None, service=None))


def test_script_is_written_and_may_be_written_again(tmp_path):
    path = tmp_path / "new" / "test_it.py"

    assert (write(SLUG, path), write(SLUG.upper(), path)) == (0, 0)
    assert path.read_text() == assemble(SLUG)


def test_another_file_is_left_alone(tmp_path):
    (tmp_path / "mine.py").write_text("mine")
    (tmp_path / "folder.py").mkdir()
    (tmp_path / "link.py").symlink_to("nowhere")

    for name in ("mine.py", "folder.py", "link.py"):
        with pytest.raises(BadInput, match="exists and is not this script"):
            write(SLUG, tmp_path / name)

    assert (tmp_path / "mine.py").read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["hybrid-refused", "x.py"], f"has no script: `tqconf repro hybrid-refused` runs its case.*{SLUG}"),
        (["mla-refused", "x.py"], "has no script: only a log shows it"),
        (["odd-head-sizes", "x.py"], "did you mean odd-head-size"),
        (["engine/test_paths.py::test_batch", "x.py"], "not a case id"),
        ([SLUG, "x"], "has to end in .py"),
        ([SLUG, "json.py"], "would hide the module json"),
        ([SLUG, "x.py", "-m", "sm86"], "no use for -m sm86"),
    ],
)
def test_refusal_says_why_and_writes_nothing(tmp_path, monkeypatch, arguments, said):
    monkeypatch.chdir(tmp_path)

    with pytest.raises(BadInput, match=said):
        write(*arguments)

    assert list(tmp_path.iterdir()) == []
