"""Read the text of Triton's IR, which has one operation on each line."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

_VALUE = r"%[\w#.$-]+"
_ELEMENT = r"!tt\.ptr<[^>]*>|\b(?:i\d+|b?f\d+\w*)\b"
_TYPE = re.compile(rf"tensor<((?:\d+x)*)([^<>]+|!tt\.ptr<[^>]*>)>|({_ELEMENT})")


@dataclass(frozen=True)
class IrType:
    element: str  # such as i32, bf16 or !tt.ptr<f32>
    shape: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def pointee(self) -> str:
        return re.split("[<,>]", self.element)[1]


def types_in(text: str) -> list[IrType]:
    found = _TYPE.findall(text)
    return [IrType(element or scalar, tuple(map(int, shape.split("x")[:-1]))) for shape, element, scalar in found]


def values_in(text: str) -> list[str]:
    return re.findall(_VALUE, text)


@dataclass
class Operation:
    results: list[str]
    name: str  # such as arith.addi, or ^bb1 for the label of a block
    text: str  # all after the name
    regions: list[list["Operation"]] = field(default_factory=list)

    @property
    def operands(self) -> list[str]:
        return values_in(self.text)

    @property
    def types(self) -> list[IrType]:
        """The types after the last colon."""
        return types_in(self.text.rpartition(" : ")[2])

    @property
    def keyword(self) -> str:
        """The word before the operands, such as a comparison's `slt`."""
        return re.split(r"[\s,(]", self.text.strip())[0]

    def number(self, attribute: str) -> int:
        found = re.search(rf"\b{attribute} = (-?\d+)", self.text)
        assert found, self
        return int(found[1])


def _operation(line: str) -> Operation:
    found = re.fullmatch(r'(?:(%[\w.$-]+)(?::(\d+))? = )?"?([\w.^]+)"?(.*)', line)
    assert found, line
    result, count, name, text = found.groups()
    results = [f"{result}#{index}" for index in range(int(count))] if count else [result] if result else []
    return Operation(results, name, text)


def _region(lines: Iterator[str]) -> tuple[list[Operation], str]:
    """Read operations up to a closing brace. Return them, and the line with that brace."""
    operations: list[Operation] = []
    for line in lines:
        if line.startswith("}"):
            return operations, line
        operations.append(operation := _operation(line))
        while line.endswith("{"):
            region, line = _region(lines)
            operation.regions.append(region)
            operation.text += line if line.startswith("})") else ""  # a reduction's types follow its region
    return operations, ""


def functions_in(module: str) -> list[Operation]:
    """Return the functions of a module, of which the first is the kernel."""
    lines = (re.sub(r"\s*//.*", "", line).strip() for line in module.splitlines())
    (whole,), _ = _region(filter(None, lines))
    return whole.regions[0]
