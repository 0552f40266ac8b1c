"""vLLM with the patches of `tqconf patch`, with no GPU."""

import pytest

from tests.support import outcomes, tqconf, vllm_python
from tools.planting import EditedBuild, edits_of
from tqconf.spec.catalog import faults
from tqconf.spec.patches import patches

pytestmark = pytest.mark.releases
REFUSALS = {"refuse-softcap-and-alibi"}


def test_all_patches_fit_the_newest_release():
    done = tqconf("patch", python=vllm_python("0.36.0"))

    assert (done.returncode, done.stderr.count("in the diff:")) == (0, len(patches()))


@pytest.mark.parametrize("name", patches())
def test_patch_alone_mends_its_faults(name):
    """test_releases.py and test_stock_release.py see these cases fail without it."""
    cases = [f"suites/{faults()[slug].case}" for slug in patches()[name].mends]

    report = EditedBuild("vllm", edits_of(name), vllm_python("0.36.0")).run("-m", "sm86", "--tq-device=cpu", *cases)

    assert len(report["results"]) == len(cases)
    assert outcomes(report) == {"unsupported" if name in REFUSALS else "passed"}


@pytest.mark.parametrize(("release", "arch"), [("0.36.0", "sm86"), ("0.36.0", "sm120"), ("0.35.0", "sm86")])
def test_build_with_all_patches_passes_the_default_gate(release, arch):
    report = EditedBuild("vllm", edits_of(), vllm_python(release)).run("-m", arch, "--tq-device=cpu")

    assert (report["verdict"], outcomes(report)) == ("pass", {"passed", "unsupported"})
