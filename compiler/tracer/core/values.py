"""The kinds of value that a trace holds. Most are the real Python values; here are the exceptions."""

import collections
import decimal
import enum
import re
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from compiler.bridge import tracing_names
from compiler.bytecode.frames import Frame, Suspendable
from compiler.guards.sources import Source
from compiler.tracer.core.breaks import Break, Restart

Function = Callable[..., Any]
Target = Function | str  # of an op: a function, or the name of a method of Tensor


class Variable:
    """A number or a string that may differ at the next call. `source` computes it again, in exact Python."""

    __slots__ = ("free", "source", "symbol", "value")

    def __init__(self, value: Any, source: Source, free: bool) -> None:
        self.value = value
        self.source = source
        self.free = free  # it may become an input of the graph; if not, an op that takes it fixes its value
        self.symbol: torch.SymInt | torch.SymFloat | None = None


@dataclass(eq=False)
class Deferred:
    """A result whose size depends on data. If it is ever needed, `restart` puts a break where it was made."""

    restart: Restart


class Opaque:
    """A tensor that no graph can take or give. It can be passed around, and nearly any use of it is a break."""

    __slots__ = ("kind", "origin")

    def __init__(self, kind: type, origin: Source | Deferred) -> None:
        self.kind = kind
        self.origin = origin

    def refusal(self) -> Break:
        if isinstance(self.origin, Deferred):
            refusal = Break("size", self.origin.restart.stop.detail)
            refusal.restart = self.origin.restart
            return refusal
        return Break("tensor-kind", self.origin.label)


def is_deferred(value: Any) -> bool:
    return type(value) is Opaque and isinstance(value.origin, Deferred)


@dataclass(eq=False)
class UnreadText:
    """A string that shows a tensor's values. If it is ever read, `restart` puts a break where it was made."""

    restart: Restart


class Identity:
    """The result of `id(target)`, whose number is not known until the call runs."""

    __slots__ = ("target",)

    def __init__(self, target: Any) -> None:
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return type(other) is Identity and other.target is self.target


class TracedGenerator(Suspendable):
    def __init__(self, frame: Frame | None, call: tuple | None = None) -> None:
        super().__init__(frame)
        self.call = call  # (function, args, kwargs), with which CPython can make it if it is never started here


class Decline:
    """What an intrinsic or a rule gives when the general rules should handle the call."""


SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
NUMPY_SCALARS = (numpy.float64, numpy.float32, numpy.int64, numpy.int32)  # these can be changing numbers
# Immutable, with methods that have no effects and call no code of the user's. Guards compare them by value.
VALUE_TYPES = SCALARS | {
    type(Ellipsis), type(NotImplemented), range, re.Pattern, re.Match, decimal.Decimal,
    torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo,
    types.GenericAlias, types.UnionType, numpy.finfo, numpy.iinfo, tracing_names.AttentionBackend,
}  # fmt: skip
# Python classes that behave as value types, and are too intricate to be worth interpreting.
VALUE_MODULES = frozenset({
    "typing", "typing_extensions", "fractions", "packaging.version", "torch.torch_version",
    tracing_names.VERSION_MODULE,
})  # fmt: skip
C_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType)
C_FIELDS = (types.GetSetDescriptorType, types.MemberDescriptorType, type(collections.namedtuple("_", "a").a))  # type: ignore[attr-defined]
# Only their identity matters, and guards hold on to them.
_SINGLETONS = (
    type, types.ModuleType, types.BuiltinFunctionType, types.CodeType, enum.Enum, numpy.ufunc, type(numpy.sum),
    *C_METHODS, *C_FIELDS, *tracing_names.OPERATOR_TYPES,
)  # fmt: skip
DICT_VIEWS = {
    type(getattr(mapping, kind)()): (type(mapping), kind)
    for mapping in (dict[Any, Any](), collections.OrderedDict[Any, Any]())
    for kind in ("keys", "values", "items")
}
SEQUENCES = (list, tuple, collections.deque, set, frozenset)

_NUMPY_VALUES = (numpy.generic, numpy.dtype)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def is_value(value: Any) -> bool:
    kind = type(value)
    return kind in VALUE_TYPES or _is_value_type(kind)


def _is_value_type(kind: type) -> bool:
    if kind.__module__ == "sys":
        return issubclass(kind, tuple)  # `version_info` and its like
    return issubclass(kind, _NUMPY_VALUES) or (kind.__module__ in VALUE_MODULES and not issubclass(kind, type))


def is_singleton(value: Any) -> bool:
    kind = type(value)
    if kind is types.BuiltinFunctionType:
        return (
            value.__self__ is None or isinstance(value.__self__, type | types.ModuleType) or _is_capsule(value.__self__)
        )
    return issubclass(kind, _SINGLETONS)


def _is_capsule(owner: Any) -> bool:
    """pybind11 makes its functions as methods of a record of their own."""
    return type(owner).__name__ == "PyCapsule" or type(owner).__module__.startswith("pybind11")


def is_constant(value: Any) -> bool:
    """Whether a value is the same at every call that passes the guards, and holds nothing that can change."""
    kind = type(value)
    if kind in VALUE_TYPES:
        return True
    if kind is tuple or kind is frozenset or kind is torch.Size:
        return all(map(is_constant, value))
    if kind is slice:
        return is_constant((value.start, value.stop, value.step))
    return is_singleton(value) or _is_value_type(kind)


def is_mutable_class(kind: type) -> bool:
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def native_base(kind: type) -> type:
    """The class written in C that decides how instances of `kind` are laid out."""
    while is_mutable_class(kind) and not isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType):
        if type(vars(kind).get("__init__")) is types.WrapperDescriptorType:
            break
        kind = kind.__base__  # type: ignore[assignment]
    return kind


def base_of(value: Any, bases: tuple[type, ...]) -> Any:
    """The first of `bases` that the value is an instance of, or None."""
    kind = type(value)
    for base in bases:
        if issubclass(kind, base):
            return base
    return None
