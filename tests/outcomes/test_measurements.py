import pytest

from tqconf.outcomes.errors import Violation
from tqconf.outcomes.measurements import assert_at_least, assert_at_most


@pytest.mark.parametrize("judge", [assert_at_least, assert_at_most])
def test_nan_never_passes(judge):
    with pytest.raises(Violation):
        judge("error", float("nan"), 1)
