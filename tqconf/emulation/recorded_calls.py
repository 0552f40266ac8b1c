"""Run each operation of `triton.language` through Triton's front end only once for each kind of arguments.

The front end sees types and constants, and never data. So it answers `x + 1` with the same calls of the builder for
every `x` of one type. The first such operation records those calls, and later ones replay them.
"""

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle, interpreter_builder, interpreter_semantic

Operation = Callable[..., Any]

_ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or", "xor", "lshift", "rshift"]
_COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]
_METHODS = [
    *(f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r")),
    *(f"__{name}__" for name in [*_COMPARISONS, "neg", "invert", "getitem"]),
    "to",
]
_FUNCTIONS = ["load", "store", "program_id", "arange", "full", "where", "cast", "minimum", "maximum", "dot"]
_FUNCTIONS += ["abs", "exp", "exp2", "log", "sqrt", "umulhi", "add", "mul", "reshape", "trans", "broadcast_to"]
_READS_THE_LAUNCH = "create_get_program_id"  # it takes no tensor, and yet is no constant


class _Recording:
    """Stands in for the builder during one operation. Each argument and each result gets a slot in a list."""

    def __init__(self, inputs: list[TensorHandle]) -> None:
        self._slots: list[Any] = list(inputs)
        self._varying = {id(handle): slot for slot, handle in enumerate(inputs)}
        self._inputs = len(inputs)
        self._calls: list[tuple[Operation, list[int], int]] = []
        self._result: tuple[int, Any] | None = None

    def _slot_of(self, value: Any) -> int:
        if id(value) in self._varying:
            return self._varying[id(value)]
        self._slots.append(value)
        return len(self._slots) - 1

    def __getattr__(self, name: str) -> Any:
        method = getattr(interpreter_builder, name)

        def record(*args: Any) -> Any:
            result = method(*args)
            if name == _READS_THE_LAUNCH or any(id(arg) in self._varying for arg in args):
                self._calls.append((method, list(map(self._slot_of, args)), slot := self._slot_of(result)))
                if result is not None:
                    self._varying[id(result)] = slot
            return result

        return record if callable(method) else method

    def finish(self, result: Any) -> None:
        self._result = self._slot_of(result.handle), result.type
        for slot in self._varying.values():
            self._slots[slot] = None  # their data is not needed again

    def replay(self, inputs: list[TensorHandle]) -> Any:
        assert self._result
        slots = inputs + self._slots[self._inputs :]
        for method, args, result in self._calls:
            slots[result] = method(*[slots[arg] for arg in args])
        return tl.tensor(slots[self._result[0]], self._result[1])


def _own_copy(value: Any) -> Any:
    """Give a tensor a handle of its own, so that a recording of `x * x` also serves for `x * y`."""
    if type(value) is not tl.tensor:
        return value
    return tl.tensor(TensorHandle(value.handle.data, value.handle.dtype), value.type)


def _recorded(builtin: Operation) -> Operation:
    recordings: dict[tuple[str, ...], _Recording] = {}

    def operation(*args: Any, **kwargs: Any) -> Any:
        kwargs.pop("_semantic", None)
        if interpreter_semantic.builder is not interpreter_builder:  # it is part of an operation that is being recorded
            return builtin(*args, **kwargs, _semantic=interpreter_semantic)
        values = (*args, *kwargs.values())
        key = (*kwargs, *[value.type.name if type(value) is tl.tensor else repr(value) for value in values])
        if recording := recordings.get(key):
            return recording.replay([value.handle for value in values if type(value) is tl.tensor])

        args, kwargs = tuple(map(_own_copy, args)), {name: _own_copy(value) for name, value in kwargs.items()}
        recording = _Recording([value.handle for value in (*args, *kwargs.values()) if type(value) is tl.tensor])
        with patch.object(interpreter_semantic, "builder", recording):
            result = builtin(*args, **kwargs, _semantic=interpreter_semantic)
        if type(result) is tl.tensor:
            recording.finish(result)
            recordings[key] = recording
        return result

    return operation


def record_calls() -> None:
    interpreter.TritonSemantic = lambda builder: interpreter_semantic  # Triton 3.6 makes others, which would not record
    for owner, names in [(tl.tensor, _METHODS), (tl, _FUNCTIONS)]:
        for name in names:
            setattr(owner, name, _recorded(getattr(owner, name)))
