"""Translate Triton's IR to C. A tensor becomes an array, and an operation a loop over it. Programs run one by one."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count

from tqconf.emulation.native import elements
from tqconf.emulation.native.elements import c_type, cannot_emulate, from_bits, stored_type, to_bits
from tqconf.emulation.native.ir import IrType, Operation, functions_in, types_in, values_in

_NO_EFFECT = re.compile(r"\w+\.barrier|tt\.assert|tt\.print|llvm\.intr\.assume|.*griddepcontrol.*")
_ATOMICS = {"add": "{0} + {1}", "fadd": "{0} + {1}", "and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}"}
_ATOMICS |= {"max": "MAX({0}, {1})", "min": "MIN({0}, {1})", "exch": "{1}"}
_ATOMICS |= {"umax": "MAX((uint64_t){0}, (uint64_t){1})", "umin": "MIN((uint64_t){0}, (uint64_t){1})"}


@dataclass(frozen=True)
class _Variable:
    name: str
    type: IrType
    is_array: bool  # a tensor whose elements are all the same needs none

    def at(self, index: str = "i") -> str:
        return f"{self.name}[{index}]" if self.is_array else self.name


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


class _Translator:
    def __init__(self, functions: list[Operation]) -> None:
        self.lines: list[str] = []
        self._functions = {function.text.partition("@")[2].partition("(")[0]: function for function in functions}
        self._values: dict[str, _Variable] = {}
        self._numbers = count()
        self._blocks: dict[str, tuple[str, list[_Variable]]] = {}  # the C label and the arguments of each
        self._exits: list[tuple[list[_Variable], str]] = []  # where each open region's results go, and what follows

    def _declare(self, type: IrType, *, is_array: bool = True) -> _Variable:
        variable = _Variable(f"v{next(self._numbers)}", type, is_array and bool(type.shape))
        storage, size = ("static ", f"[{type.size}]") if variable.is_array else ("", "")
        self.lines.append(f"{storage}{c_type(type.element)} {variable.name}{size};")
        return variable

    def _for_each(self, variable: _Variable, statement: str) -> None:
        self.lines.append(f"for (int i = 0; i < {variable.type.size if variable.is_array else 1}; i++) {statement};")

    def _fill(self, variable: _Variable, expression: str) -> _Variable:
        self._for_each(variable, f"{variable.at()} = {expression}")
        return variable

    def _copies(self, sources: Sequence[_Variable]) -> list[_Variable]:
        return [self._fill(self._declare(source.type), source.at()) for source in sources]

    def _assign(self, targets: Sequence[_Variable], sources: Sequence[_Variable]) -> None:
        for target, copy in zip(targets, self._copies(sources), strict=True):  # a loop may swap its variables
            self._fill(target, copy.at())

    def _bind(self, names: Sequence[str], variables: Sequence[_Variable]) -> None:
        self._values.update(zip(names, variables, strict=True))

    def _read(self, names: Sequence[str]) -> list[_Variable]:
        return [self._values[name] for name in names]

    @contextmanager
    def _braces(self, head: str) -> Iterator[None]:
        self.lines.append(f"{head} {{")
        yield
        self.lines.append("}")

    def _region(self, region: list[Operation], results: list[_Variable], arguments: Sequence[_Variable] = ()) -> None:
        """Translate a region, which leaves what it yields in `results`."""
        if region and region[0].name == "^bb0":
            self._bind(region[0].operands, arguments)
            region = region[1:]
        self._exits.append((results, end := f"end{next(self._numbers)}"))
        outer = self._blocks
        self._blocks = {
            block.name: (f"block{next(self._numbers)}", list(map(self._declare, types_in(block.text))))
            for block in region
            if block.name.startswith("^")
        }
        for operation in region:
            self._translate(operation)
        self._blocks = outer
        self._exits.pop()
        self.lines.append(f"{end}:;")

    def call(self, function: Operation, arguments: Sequence[_Variable]) -> list[_Variable]:
        parameters, _, returned = function.text.partition(") ->")
        results = list(map(self._declare, types_in(returned.partition("attributes")[0])))
        outer, self._values = self._values, dict(zip(values_in(parameters), arguments, strict=True))
        self._region(function.regions[0], results)
        self._values = outer
        return results

    def _jump(self, target: str) -> None:
        label, arguments = self._blocks[re.split(r"[(\s,]", f"^{target}")[0]]
        self._assign(arguments, self._read(values_in(target)))
        self.lines.append(f"goto {label};")

    def _loop(self, operation: Operation) -> list[_Variable]:
        counter, *names = operation.operands
        first, last, step, *initial = self._read([*names[:3], *names[4::2]])
        self._bind(names[3::2], carried := self._copies(initial))
        self._bind([counter], [index := self._declare(first.type)])
        with self._braces(
            f"for ({index.name} = {first.name}; {index.name} < {last.name}; {index.name} += {step.name})"
        ):
            self._region(operation.regions[0], carried)
        return carried

    def _while(self, operation: Operation) -> list[_Variable]:
        self._bind(operation.operands[::2], carried := self._copies(self._read(operation.operands[1::2])))
        goes_on, *results = map(self._declare, [IrType("i1"), *types_in(operation.text.partition("->")[2])])
        with self._braces("while (1)"):
            self._region(operation.regions[0], [goes_on, *results])
            self.lines.append(f"if (!{goes_on.name}) break;")
            self._region(operation.regions[1], carried, results)
        return results

    def _if(self, operation: Operation) -> list[_Variable]:
        results = list(map(self._declare, types_in(operation.text.partition("->")[2])))
        heads = [f"if ({self._values[operation.operands[0]].name})", "else"]
        for head, region in zip(heads, operation.regions, strict=False):
            with self._braces(head):
                self._region(region, results)
        return results

    def _fold(self, operation: Operation) -> list[_Variable]:
        """Translate a reduction, or a scan, which keeps the result after each element."""
        sources = self._read(operation.operands)
        shape, axis = sources[0].type.shape, operation.number("axis")
        length, stride = shape[axis], _strides(shape)[axis]
        results = list(map(self._declare, types_in(operation.text.rpartition("->")[2])))
        place = f"{length - 1} - k" if "reverse = true" in operation.text else "k"
        at = f"(row / {stride} * {length} + {place}) * {stride} + row % {stride}"
        totals = [self._declare(IrType(source.type.element)) for source in sources]
        with self._braces(
            f"for (int row = 0; row < {math.prod(shape) // length}; row++) for (int k = 0; k < {length}; k++)"
        ):
            news = [
                self._fill(self._declare(total.type), one.at(at)) for total, one in zip(totals, sources, strict=True)
            ]
            with self._braces("if (k == 0)"):
                self._assign(totals, news)
            with self._braces("else"):
                self._region(operation.regions[0], totals, [*totals, *news])
            for result, total in zip(results, totals, strict=True):
                self.lines.append(f"{result.at(at if operation.name == 'tt.scan' else 'row')} = {total.name};")
        return results

    def _access(self, operation: Operation) -> list[_Variable]:
        pointer, *others = self._read(operation.operands)
        element = pointer.type.pointee
        cell = f"*({stored_type(element)} *){pointer.at()}"
        result, old = self._declare(IrType(element, pointer.type.shape)), from_bits(element, cell)
        given = [one.at() for one in others]
        if operation.name == "tt.load":
            mask, other = [*given, *["1", "0"][len(given) :]]
            return [self._fill(result, f"{mask} ? {old} : {other}")]
        value, mask = [*given, "1"][:2]
        if operation.name == "tt.store":
            self._for_each(result, f"if ({mask}) {cell} = {to_bits(element, value)}")
            return []
        new = to_bits(element, _ATOMICS[operation.keyword].format(result.at(), value))
        self._for_each(result, f"if ({mask}) {{ {result.at()} = {old}; {cell} = {new}; }}")
        return [result]

    def _rearranged(self, operation: Operation) -> _Variable:
        """Translate a broadcast or a transposition, by the stride in the source of each axis of the result."""
        (source,), result = self._read(operation.operands), operation.types[-1]
        if not source.is_array:
            return replace(source, type=result)
        strides = [
            stride * (size > 1) for size, stride in zip(source.type.shape, _strides(source.type.shape), strict=True)
        ]
        if order := re.search(r"order = array<i32: (.*?)>", operation.text):
            strides = [strides[int(axis)] for axis in order[1].split(",")]
        axes = zip(_strides(result.shape), result.shape, strides, strict=True)
        return self._fill(self._declare(result), source.at(" + ".join(f"i / {a} % {b} * {c}" for a, b, c in axes)))

    def _elementwise(self, operation: Operation) -> _Variable:
        operands, result = self._read(operation.operands), (operation.types or [IrType("i1")])[-1]
        if operation.name == "arith.constant":
            return self._fill(self._declare(result, is_array=False), elements.constant(operation, result.element))
        if not operands:
            raise cannot_emulate(operation.name)
        if operation.name.startswith("arith.cmp"):
            result = IrType("i1", result.shape)
        elif operation.name == "tt.addptr":
            result = operands[0].type
        elif operation.name == "tt.unsplat":
            result = IrType(result.element)
        formula = elements.formula(operation, [one.at() for one in operands], operands[0].type, result)
        return self._fill(self._declare(result, is_array=any(one.is_array for one in operands)), formula)

    def _results(self, operation: Operation) -> list[_Variable]:
        match operation.name:
            case "scf.for":
                return self._loop(operation)
            case "scf.while":
                return self._while(operation)
            case "scf.if":
                return self._if(operation)
            case "tt.call":
                function = self._functions[operation.text.partition("@")[2].partition("(")[0]]
                return self.call(function, self._read(operation.operands))
            case "tt.reduce" | "tt.scan":
                return self._fold(operation)
            case "tt.load" | "tt.store" | "tt.atomic_rmw":
                return self._access(operation)
            case "tt.broadcast" | "tt.trans":
                return [self._rearranged(operation)]
            case "tt.make_range":
                return [self._fill(self._declare(operation.types[0]), f"{operation.number('start')} + i")]
            case "tt.get_program_id":
                return [_Variable(f"program_{operation.keyword}", IrType("i32"), is_array=False)]
            case "tt.get_num_programs":
                return [_Variable(f"programs_{operation.keyword}", IrType("i32"), is_array=False)]
            case "ub.poison":
                return [_Variable("0", operation.types[0], is_array=False)]
        return [self._elementwise(operation)]

    def _translate(self, operation: Operation) -> None:
        if operation.name.startswith("^"):
            label, arguments = self._blocks[operation.name]
            self._bind(operation.operands, arguments)
            self.lines.append(f"{label}:;")
        elif operation.name in ("cf.br", "cf.cond_br"):
            condition, *others, last = operation.text.split("^")
            for target in others:
                with self._braces(f"if ({self._values[values_in(condition)[0]].name})"):
                    self._jump(target)
            self._jump(last)
        elif operation.name.endswith((".return", ".yield", ".condition")):
            results, end = self._exits[-1]
            self._assign(results, self._read(operation.operands))
            self.lines.append(f"goto {end};")
        elif not (_NO_EFFECT.fullmatch(operation.name) or _NO_EFFECT.fullmatch(operation.text)):
            self._bind(operation.results, self._results(operation))


def translate(module: str) -> str:
    """Return the C of `launch(x, y, z, arguments...)`, which runs a grid of programs."""
    functions = functions_in(module)
    kernel = next(function for function in functions if function.keyword == "public")
    types = [types_in(parameter)[0] for parameter in kernel.text.split("%")[1:]]
    translator = _Translator(functions)
    arguments = [_Variable(f"argument{index}", type, is_array=False) for index, type in enumerate(types)]
    translator.call(kernel, arguments)
    parameters = "".join(f", {c_type(one.type.element)} {one.name}" for one in arguments)
    loops = [f"for (program_{axis} = 0; program_{axis} < {axis}; program_{axis}++)" for axis in "xyz"]
    head = f"void launch(i32 x, i32 y, i32 z{parameters}) {{ programs_x = x, programs_y = y, programs_z = z;"
    return "\n".join([elements.PRELUDE, head, *loops, "{", *translator.lines, "}}"])
