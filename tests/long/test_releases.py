"""Which known faults each vLLM release has, in the reports that `make test-releases` has just written."""

import json

import pytest

from tests.support import ROOT, faults, outcomes, vllm_python
from tests.vllm_edits import WORKSPACE_RESERVED
from tools.cures import NO_VERIFY_GRAPHS
from tools.planting import EditedBuild

ALWAYS = {
    "prefill-drops-cached-prefix",
    "long-prefill-out-of-memory",
    "ampere-key-clip",
    "fp16-metadata-overflow",
    "odd-head-size",
    "head-size-512",
    "softcap-alibi-ignored",
}
VERIFY = {"verify-graph-drops-context", "verify-trusts-host-lengths"}
UNRESERVED = {"workspace-locked-decode", "workspace-locked-prefill"}
UNCHUNKED, BF16 = {"workspace-locked-unchunked"}, {"ampere-bf16-compile"}
RELEASES = {
    "0.20.0": BF16 | {"hybrid-refused", "capture-host-read"},
    "0.21.0": BF16 | VERIFY | UNCHUNKED | UNRESERVED,
    "0.23.0": BF16 | VERIFY | UNCHUNKED | UNRESERVED,
    "0.24.0": BF16 | VERIFY | UNCHUNKED,
    "0.26.0": VERIFY | UNCHUNKED | {"auto-dtype-at-boot"},
    "0.30.0": VERIFY | UNCHUNKED,
    "0.35.0": VERIFY | UNCHUNKED | {"unquantized-layers-waste-cache"},
}


@pytest.mark.parametrize("version", RELEASES)
def test_release(version):
    report = json.loads((ROOT / ".venvs" / "matrix" / version / "report.json").read_text())

    assert faults(report) == ALWAYS | RELEASES[version]
    assert outcomes(report) <= {"passed", "failed", "unsupported"}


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
