import pytest

from tqconf.plugin.progress import time_left
from tqconf.plugin.state import Collected

CASES = Collected(cases=dict.fromkeys("abcd", "KER-1"), groups={"a": "served", "b": "served"})


@pytest.mark.parametrize(
    ("earlier", "done", "expected"),
    [
        ({"a": 100, "b": 80, "c": 10, "d": 10}, "", "about 3 min left"),  # one process runs the whole group
        ({"a": 100, "b": 10, "c": 30, "d": 40}, "a", "about 40 s left"),
        ({"a": 100}, "a", None),
        ({"a": 100}, "abcd", None),
    ],
)
def test_time_left_comes_from_earlier_runs(earlier, done, expected):
    assert time_left(CASES, done, earlier, processes=2) == expected
