"""Mechanical mutants: which changes are made, and how a seed draws them."""

import ast

import pytest

from tests.support import vllm_python
from tools.mechanical import changes
from tools.mutant import draw_mutants
from tools.planting import EditedBuild

SOURCE = """
def f(x: int = 3, y=None):
    "é"; z = g(x, y)
    if rocm:
        z = z * 2
    z = z[:x]
    if x < 1:
        return
"""


def test_each_kind_of_change_is_made_and_none_where_code_never_runs():
    lines = set(SOURCE.splitlines())

    found = [
        (change.kind, *(line.strip() for line in change.applied_to(SOURCE).splitlines() if line not in lines))
        for change in changes(SOURCE, never=["rocm"])
    ]

    assert found == [
        ("swap", '"é"; z = (g(y, x))'),
        ("drop", "pass"),
        ("bound", "z = z[:(x - 1)]"),
        ("bound", "if (x <= 1):"),
        ("constant", "if x < (2):"),
        ("drop", "pass"),
    ]


@pytest.fixture(scope="module")
def package():
    return EditedBuild("vllm", python=vllm_python("0.35.0")).package()


def test_a_later_stretch_is_fresh_and_every_mutant_parses(package):
    first, later = draw_mutants(package, 0, range(10)), draw_mutants(package, 0, range(10, 15))

    assert [sum(not mutant.no_effect for mutant in drawn) for drawn in (first, later)] == [10, 5]
    assert not {mutant.name for mutant in first} & {mutant.name for mutant in later}
    for mutant in first:
        (edit,) = mutant.edits
        assert ast.dump(ast.parse(edit.new)) != ast.dump(ast.parse(edit.old))
