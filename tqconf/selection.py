"""What a `-m` expression asks for."""

import ast
from dataclasses import dataclass

import pytest

ARCHITECTURES = {"sm86": 86, "sm89": 89, "sm90": 90, "sm120": 120, "sm121": 121}
MARKERS = {
    **{name: f"everything that gates sm_{arch}" for name, arch in ARCHITECTURES.items()},
    "kernels": "store and decode against the oracle",
    "engine": "batches, graphs, workspace and cache planning",
    "e2e": "a served model",
    "throughput": "speed against a floor",
    "gpu": "needs a GPU",
    "slow": "runs only when asked for",
}


@dataclass(frozen=True)
class Selection:
    arch: int | None
    slow: bool


def _names(node: ast.AST, negated: bool = False) -> set[tuple[str, bool]]:
    """Each marker in the expression, and whether it stands under a `not`."""
    match node:
        case ast.Name(name):
            return {(name, negated)}
        case ast.UnaryOp(ast.Not(), operand):
            return _names(operand, not negated)
        case ast.BoolOp(_, operands):
            return {name for operand in operands for name in _names(operand, negated)}
    raise SyntaxError


def parse_selection(expression: str) -> Selection:
    try:
        names = _names(ast.parse(" ".join(expression.split()), mode="eval").body) if expression.strip() else set()
    except SyntaxError:
        raise pytest.UsageError(f"-m {expression!r}: join markers with and, or, not and brackets") from None
    for name, negated in sorted(names):
        if name not in MARKERS:
            raise pytest.UsageError(f"-m: there is no marker {name!r}; choose from {', '.join(MARKERS)}")
        if negated and name in ARCHITECTURES:
            raise pytest.UsageError(f"-m: {name} names the target, so it cannot be negated")
    targets = sorted(name for name, _ in names if name in ARCHITECTURES)
    if len(targets) > 1:
        raise pytest.UsageError(f"-m: a run has one target, not {' and '.join(targets)}")
    return Selection(ARCHITECTURES[targets[0]] if targets else None, slow=("slow", False) in names)
