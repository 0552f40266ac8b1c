"""No false alarm on any cache type of a real llama.cpp."""

import pytest

from tests import llama
from tests.support import Ran, outcomes

pytestmark = pytest.mark.requirements


@pytest.mark.parametrize("seed", [0, 1])
def test_every_pair_of_upstream_ggml_passes(tmp_path, seed):
    subject = f"--tq-subject=ggml:{llama.llama_server().parents[1]}"

    ran = Ran(tmp_path, subject, f"--tq-seed={seed}", "suites/kernels/test_type_pairs.py")

    assert (ran.status, outcomes(ran.report)) == (0, {"passed"}), ran.output
