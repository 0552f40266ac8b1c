"""List every small change of five kinds that can be made to a Python file, with no knowledge of what the file does."""

import ast
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import pairwise

Node = ast.expr | ast.stmt

_OTHER_OPERATOR: dict[type, type] = {
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Add,
    ast.Div: ast.Mult,
    ast.FloorDiv: ast.Mod,
    ast.Mod: ast.FloorDiv,
    ast.Pow: ast.Mult,
    ast.LShift: ast.RShift,
    ast.RShift: ast.LShift,
    ast.BitAnd: ast.BitOr,
    ast.BitOr: ast.BitAnd,
    ast.And: ast.Or,
    ast.Or: ast.And,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
    ast.Is: ast.IsNot,
    ast.IsNot: ast.Is,
}
_OTHER_BOUND: dict[type, type] = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}
_LAUNCH_OPTIONS = ("num_warps", "num_stages")  # which change only how a Triton kernel is scheduled


@dataclass(frozen=True)
class Change:
    kind: str  # operator, constant, bound, swap or drop
    node: Node
    new: str

    def applied_to(self, source: str) -> str:
        text = source.encode()  # the columns of `ast` count bytes
        lines = text.splitlines(keepends=True)
        start = sum(map(len, lines[: self.node.lineno - 1])) + self.node.col_offset
        stop = sum(map(len, lines[: (self.node.end_lineno or 0) - 1])) + (self.node.end_col_offset or 0)
        new = f"({self.new})" if isinstance(self.node, ast.expr) else self.new
        return text[:start].decode() + new + text[stop:].decode()


def _changes_of(node: ast.AST, assigned: Collection[str]) -> Iterator[Change]:
    """Yield the changes of one node. A name's first assignment is never dropped, since any run would catch that."""

    def change(kind: str, old: Node, new: ast.AST) -> Change:
        return Change(kind, old, ast.unparse(new))

    match node:
        case ast.BinOp(left, operator, right) if type(operator) in _OTHER_OPERATOR:
            yield change("operator", node, ast.BinOp(left, _OTHER_OPERATOR[type(operator)](), right))
        case ast.BoolOp(operator, values):
            yield change("operator", node, ast.BoolOp(_OTHER_OPERATOR[type(operator)](), values))
        case ast.UnaryOp(_, operand):
            yield change("operator", node, operand)
        case ast.Compare(left, [operator], right) if type(operator) in _OTHER_OPERATOR:
            yield change("operator", node, ast.Compare(left, [_OTHER_OPERATOR[type(operator)]()], right))
        case ast.Compare(left, [operator], right) if type(operator) in _OTHER_BOUND:
            yield change("bound", node, ast.Compare(left, [_OTHER_BOUND[type(operator)]()], right))
        case ast.Slice(lower, upper):
            if lower:
                yield change("bound", lower, ast.BinOp(lower, ast.Add(), ast.Constant(1)))
            if upper:
                yield change("bound", upper, ast.BinOp(upper, ast.Sub(), ast.Constant(1)))
        case ast.Constant(bool(value)):
            yield change("constant", node, ast.Constant(not value))
        case ast.Constant(int(value) | float(value)):
            yield change("constant", node, ast.Constant(value + 1))
        case ast.Call(function, arguments, keywords):
            for index, (first, second) in enumerate(pairwise(arguments)):
                if ast.unparse(first) != ast.unparse(second):
                    swapped = [*arguments[:index], second, first, *arguments[index + 2 :]]
                    yield change("swap", node, ast.Call(function, swapped, keywords))
        case ast.Expr(ast.Call()) | ast.Assign([ast.Subscript()]) | ast.Continue() | ast.Return(None):
            yield Change("drop", node, "pass")
        case ast.Assign([ast.Name(name)]) if name in assigned:
            yield Change("drop", node, "pass")


def _walk(node: ast.AST, never: Collection[str], assigned: set[str]) -> Iterator[Change]:
    yield from _changes_of(node, assigned)
    children = list(ast.iter_child_nodes(node))
    match node:
        case ast.FunctionDef(name, _, body):
            for statement in [] if name in never else body:
                yield from _walk(statement, never, assigned)
            assigned.clear()
            return
        case ast.If(test, body, orelse):
            if ast.unparse(test) in never:
                body = []
            if f"not {ast.unparse(test)}" in never:
                orelse = []
            yield from _walk(test, never, assigned)
            for branch in (body, orelse):
                in_branch = set(assigned)
                for statement in branch:
                    yield from _walk(statement, never, in_branch)
            return
        case ast.AnnAssign(_, _, value):
            children = [value] if value else []
        case ast.Assert():
            children = []
        case ast.keyword(name) if name in _LAUNCH_OPTIONS:
            children = []
        case ast.Name(name, ast.Store()):
            assigned.add(name)
    for child in children:
        yield from _walk(child, never, assigned)


def changes(source: str, never: Collection[str] = ()) -> list[Change]:
    """Return the changes in the source's order. `never` names functions that never run, and tests that never hold.

    >>> [change.applied_to("y = x[:n] + 1") for change in changes("y = x[:n] + 1")]
    ['y = (x[:n] - 1)', 'y = x[:(n - 1)] + 1', 'y = x[:n] + (2)']
    """
    return list(_walk(ast.parse(source), never, set()))
