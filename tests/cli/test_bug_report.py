"""The text of `tqconf repro`, on made-up reports. tests/long/test_stock_release.py has a real run."""

from dataclasses import replace

import pytest

from tests.cli.test_patch import small_copy
from tests.report.samples import MARKUP, failure, parsed, report_of
from tqconf.builds.patching import edited_files
from tqconf.cli import check_screen
from tqconf.cli.bug_report import NEW_ISSUE, bug_report, where_to_report
from tqconf.recipes.recipe_files import read_launch
from tqconf.spec.patches import patches

SLUG = "prefill-drops-cached-prefix"
# It prints variables as vLLM's does.
COLLECT_ENV = """import os
def main():
    print("PyTorch version: 2.0")
    print(*(f"{name}={value}" for name, value in os.environ.items() if name.startswith(("NCCL", "MKL"))), sep="\\n")
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    package = small_copy(tmp_path)
    (package / "__init__.py").write_text("")
    (package / "collect_env.py").write_text(COLLECT_ENV)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    return package


def test_report_has_all_that_a_maintainer_needs_and_no_secret(package, tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    monkeypatch.setenv("MKL_NOTE", "first line\nPLANTED line")
    (tmp_path / "run.sh").write_text("LICENCE=PLANTED-licence OMP_NUM_THREADS=1 vllm serve a/b --max-num-seqs 4\n")

    text = bug_report(report_of([failure(SLUG)]), read_launch(str(tmp_path / "run.sh")).recipe)

    assert text.startswith("<!-- Comment on https://github.com/vllm-project/vllm/issues/46460,")
    assert "\n# [Bug]: TurboQuant: When the longest request of a batch is a fresh prompt, the" in text
    assert all(line in text.splitlines() for line in ("PyTorch version: 2.0", "NCCL_DEBUG=INFO", "MKL_NOTE=***"))
    assert "OMP_NUM_THREADS=1 vllm serve a/b --max-num-seqs 4" in text
    assert "`TurboQuantAttentionImpl._prefill_attention`, in `vllm/v1/attention/backends/turboquant_attn.py`" in text
    assert "```diff\n--- a/vllm/v1/attention/backends/turboquant_attn.py\n" in text
    assert "PLANTED" not in text


def test_report_says_what_it_could_not_get(package):
    (package / "collect_env.py").write_text("raise OSError('no pip')")
    edits = patches()["first-chunks-only"].edits
    (file, patched), report = edited_files(package, edits).popitem(), report_of([failure(SLUG)])

    (package / file).write_text(patched)
    applied = bug_report(report, None)
    (package / file).write_text("")
    other_code = bug_report(report, None)

    assert all(words in applied for words in ("collect_env failed", "OSError: no pip", "has the patch"))
    assert "does not fit this build" in other_code
    assert "```diff" not in applied + other_code


def test_report_on_a_running_server_describes_no_local_vllm_and_keeps_its_words_as_text():
    report = replace(report_of([failure("E2E-2 crash", message=MARKUP)]), subject={"name": "server"})

    text = bug_report(report, None)

    assert "collect-env" not in text
    assert "<script>" not in parsed(text)


@pytest.mark.parametrize(
    ("cause", "subject", "advice"),
    [
        ("verify-graph-drops-context", "vllm", "Comment on https://github.com/vllm-project/vllm/issues/53180"),
        ("ampere-key-clip", "vllm", f"open one: {NEW_ISSUE}"),  # its link is another project's
        ("workspace-locked-decode", "vllm", "vLLM 0.24.0 has the fix"),
        ("ENG-12 crash", "vllm", NEW_ISSUE),
        ("ENG-12 crash", "server", "the project that made this build"),
        ("last-drafts-lost", "server", "the project that made this build"),
        (SLUG, "my_kernels:Subject", "the project that made this build"),
    ],
)
def test_where_to_report(cause, subject, advice):
    assert advice in where_to_report(replace(report_of([failure(cause)]), subject={"name": subject}))


def test_check_offers_a_patch_only_where_there_is_one():
    screen = check_screen.verdict(report_of([failure(SLUG), failure("hybrid-refused"), failure("ENG-12 crash")]))

    assert [line for line in screen.splitlines() if "tqconf patch" in line] == [f"  patch: tqconf patch {SLUG}"]
