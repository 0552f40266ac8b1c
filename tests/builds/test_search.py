"""A line is written with one character for each build: `X` fails, `.` passes and `?` cannot be judged."""

import math
from itertools import product

import pytest

from tqconf.builds.search import MOST_BLIND_TRIES, changes, search

OUTCOMES = {"X": True, ".": False, "?": None}


def searched(line):
    tries = []

    def judge(place):
        tries.append(place)
        return OUTCOMES[line[place]]

    outcomes = search(len(line), judge)
    assert sorted(tries) == sorted(outcomes), "a build was tried twice"
    return changes(outcomes), len(tries)


@pytest.mark.parametrize(("old", "new"), [".X", "X."])
@pytest.mark.parametrize("count", [2, 3, 30, 1000])
def test_change_is_found_anywhere_by_halving(old, new, count):
    for place in range(1, count):
        found, tries = searched(old * place + new * (count - place))

        assert found == [(place - 1, place)]
        assert tries <= 2 + math.ceil(math.log2(count - 1))


def test_range_is_as_narrow_as_the_skipped_builds_allow():
    for place, skipped in product(range(1, 9), product([False, True], repeat=9)):
        line = "".join("?" if skip else each for skip, each in zip(skipped, "." * place + "X" * 9, strict=False))

        assert searched(line)[0] == ([(line.rindex("."), line.index("X"))] if {".", "X"} <= set(line) else [])


def test_fault_that_came_and_went_gives_both_changes():
    assert searched(".XX....")[0] == [(0, 1), (2, 3)]
    assert searched("." * 300 + "X" * 200 + "." * 500)[0] == [(299, 300), (499, 500)]


@pytest.mark.parametrize("outcome", OUTCOMES)
def test_long_line_without_a_change_is_given_up(outcome):
    assert searched(outcome * 1000) == ([], MOST_BLIND_TRIES)


@pytest.mark.parametrize(
    ("line", "change"),
    [
        ("." * 100 + "?" * 800 + "X" * 100, (99, 900)),
        ("?" * 900 + "." * 3 + "X" * 97, (902, 903)),
        ("." * 10 + "?" * 500 + "." * 100 + "X" * 390, (609, 610)),
    ],
    ids=["around-the-change", "at-the-start", "before-the-change"],
)
def test_long_run_of_skipped_builds_is_not_tried_one_by_one(line, change):
    found, tries = searched(line)

    assert found == [change]
    assert tries < 30


def test_stretch_between_two_skipped_builds_is_halved_like_any_other():
    line = "." * 14 + "?" + "." * 3 + "X" * 3 + "?" + "X" * 8

    found, tries = searched(line)

    assert found == [(17, 18)]
    assert tries <= 10
