"""Do these rows hold these vectors as well as their codec can? Nothing here knows a row's fields."""

from torch import Tensor

from reference_kernels.codecs import Codec
from tqconf.checks.limits import assert_at_most, assert_within
from tqconf.checks.stored import HALF_TINIEST, HALF_ULP
from tqconf.outcomes import Violation

# A code within rounding of a threshold may go either way at next to no cost. Thresholds that are all a hundredth of a
# deviation off add 1% to a 4-bit row's error.
EXCESS_OF_ONE, EXCESS_OF_ALL = 0.05, 0.005


def assert_no_stub(what: str, rows: Tensor, oracle_rows: Tensor) -> None:
    def varying(data: Tensor) -> int:
        return int((data != data[0, 0]).flatten(0, 1).any(0).sum())

    found, expected = varying(rows), varying(oracle_rows)
    if found < expected / 2:
        message = f"the encoder is a stub: only {found} of a {what}'s {expected} bytes depend on what is stored"
        raise Violation("stub-encoder", message)


def assert_rows(what: str, rows: Tensor, x: Tensor, codec: Codec) -> None:
    """The error is the oracle's, and so is the typical length, which shows a wrong scale sooner."""
    x = x.double()
    oracle_rows = codec.encode(x)
    assert_no_stub(what, rows, oracle_rows)
    stored, best = codec.decode(rows), codec.decode(oracle_rows)
    error, least = (stored - x).norm(dim=-1), (best - x).norm(dim=-1)
    rounding = HALF_ULP * x.norm(dim=-1) + HALF_TINIEST
    squares, allowed = error.square(), least.square() + rounding.square()

    worst, total = float((squares / allowed).max()), float(squares.sum() / allowed.sum())
    assert_at_most(f"a {what}'s squared error over the oracle's", worst, 1 + EXCESS_OF_ONE, "wrong-bytes")
    assert_at_most(f"all {what}s' squared error over the oracle's", total, 1 + EXCESS_OF_ALL, "wrong-bytes")
    length = float((stored.norm(dim=-1) / best.norm(dim=-1)).nanmedian())
    assert_within(f"a typical {what}'s length over the oracle's", length, 1, HALF_ULP, "wrong-bytes")
