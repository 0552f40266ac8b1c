"""Read what a `-m` expression asks for."""

import ast

from tqconf.spec.architectures import TARGETS
from tqconf.text.bad_input import BadInput

MARKERS = {
    **{name: f"everything that gates sm_{arch}" for name, arch in TARGETS.items()},
    "kernels": "store and decode against the oracle",
    "engine": "batches, graphs, workspace and cache planning",
    "e2e": "a served model",
    "throughput": "speed against a floor",
    "gpu": "needs a GPU",
    "slow": "runs only when asked for",
}


def _names(node: ast.AST, negated: bool = False) -> set[tuple[str, bool]]:
    """Return each marker in the expression, and whether it stands under a `not`."""
    match node:
        case ast.Name(name):
            return {(name, negated)}
        case ast.UnaryOp(ast.Not(), operand):
            return _names(operand, not negated)
        case ast.BoolOp(_, operands):
            return {name for operand in operands for name in _names(operand, negated)}
    raise SyntaxError


def parse_selection(expression: str) -> tuple[int | None, bool]:
    """Return the architecture that the expression names, if any, and whether it asks for the slow cases."""
    try:
        names = _names(ast.parse(" ".join(expression.split()), mode="eval").body) if expression.strip() else set()
    except SyntaxError:
        raise BadInput(f"-m {expression!r}: join markers with and, or, not and brackets") from None
    for name, negated in sorted(names):
        if name not in MARKERS:
            raise BadInput(f"-m: there is no marker {name!r}; choose from {', '.join(MARKERS)}")
        if negated and name in TARGETS:
            raise BadInput(f"-m: {name} names the target, so it cannot be negated")
    targets = sorted(name for name, _ in names if name in TARGETS)
    if len(targets) > 1:
        raise BadInput(f"-m: a run has one target, not {' and '.join(targets)}")
    return TARGETS[targets[0]] if targets else None, ("slow", False) in names
