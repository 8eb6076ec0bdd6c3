"""Hands a long list of guards to the loop in checker.cpp, which is several times quicker than the same in Python.

The code is a header and the addresses of the constants, then the steps and the values to return, in 32-bit words. A
step is an op and two values, by number: the constants come first, then the roots, then what each read has found.
Whatever has no op of its own is a call of a small Python function, so any guard can be run.
"""

import enum
import functools
import re
import sys
from array import array
from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from compiler.bridge import shim
from compiler.bridge.tensor_fields import plain_keys, tensor_fields
from compiler.guards.checks import Check, TensorFacts, tensor_conditions
from compiler.guards.sources import as_function, call_template
from compiler.guards.steps import Step
from compiler.records.errors import ToolchainError
from compiler.toolchain import cache
from compiler.toolchain.cpp import Build, CppCompiler, find_compiler, start_build
from compiler.toolchain.extension import python_function

_Op = enum.IntEnum("_Op", "END ITEM ATTRIBUTE CALL TYPE SAME DIFFERENT EQUAL TRUE FALSE HAS LACKS TENSOR", start=0)
_CHECKS = {
    Check.TYPE.value: _Op.TYPE,
    Check.IDENTITY.value: _Op.SAME,
    Check.ALIAS.value: _Op.SAME,
    Check.NO_ALIAS.value: _Op.DIFFERENT,
    Check.EQUAL.value: _Op.EQUAL,
    Check.TRUE.value: _Op.TRUE,
    Check.FALSE.value: _Op.FALSE,
    Check.HAS.value: _Op.HAS,
    Check.LACKS.value: _Op.LACKS,
}
_HINT_BYTES, _READS_AHEAD = 16, 8  # as in checker.cpp
_ATTRIBUTE = re.compile(r"\{0\}\.(\w+)")


def start_checker() -> Build | None:
    """The checker's build, under way or done. None if this process cannot have one."""
    compiler = find_compiler()
    return _build(compiler, cache.root()) if compiler and tensor_fields() else None


@functools.cache
def _build(compiler: CppCompiler, cache_folder: Path) -> Build:
    return start_build(resources.files(__package__).joinpath("checker.cpp").read_text(encoding="utf-8"))


def checker(
    steps: Sequence[Step], constants: Mapping[str, Any], roots: Sequence[str], wanted: Sequence[str]
) -> Callable[..., tuple | None] | None:
    """A function of the roots that gives the `wanted` values, or None for a miss. None if it cannot be built."""
    try:
        library = build.load() if (build := start_checker()) else None
    except ToolchainError:
        return None
    if library is None:
        return None
    code = _Code(constants, roots)
    for step in steps:
        code.add(step)
    return python_function(library, "check_method", code.finish(wanted))


class _Code:
    """Until it is finished, a value is its name, since the constants are still being counted."""

    def __init__(self, constants: Mapping[str, Any], roots: Sequence[str]) -> None:
        self._constants = dict(constants)
        self._variables = list(roots)
        self._roots = len(roots)
        self._words: list[int | str] = []
        self._facts: dict[bytes, bytes] = {}

    def add(self, step: Step) -> None:
        template, operands, result = step
        if result is not None:
            self._read(template, operands, result)
        elif template in _CHECKS:
            self._words += (_CHECKS[template], operands[0], operands[-1])
        elif template == Check.TENSOR.value:
            self._tensor(operands[0], self._constants[operands[1]])
        else:
            self._require(template, *operands)

    def finish(self, wanted: Sequence[str]) -> tuple:
        nothing = self._constant(None)
        numbers = {name: number for number, name in enumerate([*self._constants, *self._variables])}
        counts = len(self._constants), len(self._variables) - self._roots
        header = array("Q", [*(tensor_fields() or ()), *counts, *map(id, self._constants.values())])
        words = [*self._words, _Op.END, nothing, nothing, len(wanted), *wanted]
        code = array("i", [numbers[word] if isinstance(word, str) else word for word in words])
        hints = bytearray(_HINT_BYTES * (len(self._variables) + _READS_AHEAD))
        return header.tobytes() + code.tobytes(), hints, *self._constants.values()

    def _read(self, template: str, operands: Sequence[str], result: str) -> None:
        op, extra = _form(template, len(operands))
        if extra is not None:
            name = self._constant(extra)
            operands = (name, *operands) if op is _Op.CALL else (*operands, name)
        if op is _Op.CALL:
            self._words += (op, operands[0], operands[0], len(operands) - 1, *operands[1:])
        else:
            self._words += (op, *operands)
        self._variables.append(result)

    def _value(self, template: str, *operands: str) -> str:
        self._read(template, operands, name := f"t{len(self._variables)}")
        return name

    def _require(self, template: str, *operands: str) -> None:
        holds = self._value(template, *operands)
        self._words += (_Op.TRUE, holds, holds)

    def _tensor(self, tensor: str, facts: TensorFacts) -> None:
        self._words += (_Op.TYPE, tensor, self._constant(facts.kind))
        dtype = shim.enum_code(facts.dtype, required=False)
        if dtype is None or facts.device.type not in ("cpu", "cuda"):
            for template, _, fact, _ in tensor_conditions(facts):
                self._require(template, tensor, self._constant(fact))
            return
        geometry = (-1,) if facts.shape is None else (len(facts.shape), *facts.shape, *(facts.strides or ()))
        packed = array("q", [plain_keys(facts.device), dtype, *geometry]).tobytes()
        self._words += (_Op.TENSOR, tensor, self._constant(self._facts.setdefault(packed, packed)))
        requires_grad = self._value("{0}.requires_grad", tensor)
        self._words += (_Op.SAME, requires_grad, self._constant(facts.requires_grad))
        if facts.device.type != "cpu":  # the keys tell only its type
            self._words += (_Op.EQUAL, self._value("{0}.device", tensor), self._constant(facts.device))

    def _constant(self, value: Any) -> str:
        self._constants[name := f"c{id(value)}"] = value
        return name


@functools.lru_cache(maxsize=1024)
def _form(template: str, count: int) -> tuple[_Op, Any]:
    """The op for a read, and the attribute's name or the function that it needs besides its operands."""
    if template == "{0}[{1}]":
        return _Op.ITEM, None
    if attribute := _ATTRIBUTE.fullmatch(template):
        return _Op.ATTRIBUTE, sys.intern(attribute[1])
    return _Op.CALL, None if template == call_template(count - 1) else as_function(template, count)
