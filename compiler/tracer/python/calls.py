"""What a call means: an intrinsic, a frame to interpret, a new object, pure native code, or a break."""

import collections
import enum
import functools
import inspect
import itertools
import types
import typing
from collections.abc import Sequence
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy

from compiler.bridge import tracing_names
from compiler.bridge.tracing_fakes import FakeTensor
from compiler.bytecode.decode import decode
from compiler.bytecode.frames import Frame, bind
from compiler.bytecode.instructions import NULL, UndecodableError
from compiler.bytecode.machine import NO_KEYWORDS, Raised
from compiler.guards.checks import Check
from compiler.tracer.core.breaks import Break, GiveUp
from compiler.tracer.core.files import is_installed
from compiler.tracer.core.heap import make_tuple
from compiler.tracer.core.registry import CALLS_BY_TYPE, INTRINSICS, calls_of
from compiler.tracer.core.transcript import transcribed
from compiler.tracer.core.values import (
    C_METHODS,
    VALUE_MODULES,
    VALUE_TYPES,
    Decline,
    Opaque,
    TracedGenerator,
    is_constant,
    is_value,
)
from compiler.tracer.python import arrays, attributes, dicts, marks, polyfills
from compiler.tracer.python.context import PythonContext
from compiler.tracer.python.plain import call_pure, describe, natively

# Classes written in C whose `__new__` and `__init__` only store what they are given, and that can be rebuilt.
_HOLDERS = (
    object, list, dict, set, collections.deque, collections.OrderedDict, collections.defaultdict,
    types.SimpleNamespace, functools.partial, property, staticmethod, classmethod, tracing_names.FunctionBase,
)  # fmt: skip
_PURE_MODULES = frozenset({"math", "cmath", "unicodedata", "_struct"})
_COMBINATORS = (
    itertools.product,
    itertools.permutations,
    itertools.combinations,
    itertools.combinations_with_replacement,
)


def invoke(trace: PythonContext, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    while type(function) is MethodType:
        function, args = function.__func__, (function.__self__, *args)
    kind = type(function)
    if (handler := INTRINSICS.get(id(function))) is not None:
        if kind is FunctionType:
            pin(trace, function)
        try:
            result = handler(trace, *args, **kwargs)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:
                raise
            raise Break("op-error", f"{_name(function)} does not take these arguments") from None
        if result is not Decline:
            return result
    if kind is FunctionType:
        result = marks.special_function(trace, function, args, kwargs)
        return interpret(trace, function, args, kwargs) if result is Decline else result
    for base in kind.__mro__:
        if base in CALLS_BY_TYPE and (result := CALLS_BY_TYPE[base](trace, function, args, kwargs)) is not Decline:
            return result
    if issubclass(kind, type):
        return _construct(trace, function, args, kwargs)
    if arrays.is_numpy_function(function):
        return arrays.call(trace, function, args, kwargs)
    if kind is BuiltinFunctionType or kind in C_METHODS:
        return _call_native(trace, function, args, kwargs)
    if is_value(function) and callable(function) and typing.get_origin(function) is not None:
        return interpret(trace, polyfills.construct_generic, (function, *args), kwargs)
    if is_value(function) and callable(function):
        return call_pure(function, trace, *args, **kwargs)
    method = trace.lookup(trace.type_of(function), "__call__")
    if method is NULL:
        raise Raised(TypeError(f"'{trace.type_of(function).__name__}' object is not callable"))
    if type(method) in C_METHODS and id(method) not in INTRINSICS:
        raise marks.refusal(function, describe(trace, function))
    return invoke(trace, trace.finish(attributes.bind(trace, method, function, kind)), args, kwargs)


@calls_of(tracing_names.ScriptFunction)
def _call_scripted(trace: PythonContext, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if (original := tracing_names.scripted_original(function)) is None:
        return Decline
    pin(trace, function)
    return invoke(trace, trace.heap.load(trace.heap.sources.constant(original), original), args, kwargs)


@transcribed
def pin(trace: PythonContext, function: Any) -> None:
    """The call means something special because it is of this very function."""
    if known := trace.heap.known.get(id(function)):
        trace.heap.guard(Check.IDENTITY, known.source, function, "code")


def invoke_special(trace: PythonContext, owner: Any, name: str, *args: Any) -> Any:
    if type(owner) is Opaque:
        raise owner.refusal()
    kind = trace.type_of(owner)
    method = trace.lookup(kind, name)
    if method is NULL or method is None:
        raise Break("op-error", f"a {kind.__name__} has no {name}")
    if type(method) is types.FunctionType or type(method) in C_METHODS[:2]:
        return trace.invoke(method, (owner, *args), NO_KEYWORDS)
    return trace.invoke(trace.finish(attributes.bind(trace, method, owner, kind)), args, NO_KEYWORDS)


def interpret(trace: PythonContext, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    cells = attributes.guard_function(trace, function)
    try:
        code = decode(function.__code__)
    except UndecodableError as error:
        raise Break("syntax", f"{function.__name__} uses {error}") from None

    def defaults() -> Any:
        return attributes.read_field(trace, vars(FunctionType)["__defaults__"], function)

    def keyword_default(name: str) -> Any:
        table = attributes.read_field(trace, vars(FunctionType)["__kwdefaults__"], function)
        return NULL if table is None else dicts.get(trace, table, name)

    slots = bind(code, args, kwargs, defaults, keyword_default)
    if slots is None:
        raise Break("op-error", f"{function.__qualname__}() does not take these arguments")
    if code.takes_iterator:
        args = slots[:1] = [trace.call(iter, slots[0])]
    if cells:
        slots[-len(cells) :] = cells
    frame = Frame(code, trace.heap.namespace(function.__globals__), slots, [], scope=trace.scope())
    if function.__code__.co_flags & inspect.CO_GENERATOR:
        trace.generators.append(TracedGenerator(frame, (function, tuple(args), dict(kwargs))))
        return trace.generators[-1]
    return frame


def _name(function: Any) -> str:
    module = getattr(function, "__module__", None)
    name = getattr(function, "__qualname__", None) or type(function).__name__
    if name.startswith(("pybind11", "PyCapsule")):
        name = function.__name__
    return name if module in (None, "builtins") or "." in name else f"{module}.{name}"


def _construct(trace: PythonContext, kind: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if kind in VALUE_TYPES or kind.__module__ in VALUE_MODULES or issubclass(kind, numpy.generic | numpy.dtype):
        return call_pure(kind, trace, *args, **kwargs)
    if issubclass(kind, enum.Enum) and len(args) == 1:
        return call_pure(kind, trace, *args, **kwargs)
    if kind in _COMBINATORS:
        pools = [trace.items_of(arg) if at == 0 or kind is itertools.product else arg for at, arg in enumerate(args)]
        keywords = {name: trace.numbers.fix(value) for name, value in kwargs.items()}
        return trace.call(iter, list(natively(kind, *map(trace.numbers.fix, pools), **keywords)))
    if type(method := trace.lookup(type(kind), "__call__")) is FunctionType:
        return invoke(trace, method, (kind, *args), kwargs)
    if method is not type.__call__:
        raise Break("call", _name(kind))
    return interpret(trace, polyfills.construct, (kind, *args), kwargs)


def _allocate(trace: PythonContext, base: type, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    kind = args[0]
    if (finaliser := trace.lookup(kind, "__del__")) is not NULL:
        # After a break it would be finalised as late as the end of a graph. Only a library's is sure not to mind.
        is_users = type(finaliser) is FunctionType and not is_installed(finaliser.__code__.co_filename)
        raise (GiveUp if is_users else Break)("object", f"making a {kind.__name__}, which has __del__,")
    if issubclass(base, tuple):
        return make_tuple(kind, trace.items_of(args[1]) if args[1:] else ())
    if base is functools.partial and type(args[1]) is functools.partial:  # it would look inside the inner one
        args = (kind, polyfills.call, *args[1:])
    if base in _HOLDERS or issubclass(base, BaseException):
        return natively(base.__new__, *args, **kwargs)
    raise Break("call", _name(kind))


def _call_native(trace: PythonContext, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name, owner = function.__name__, getattr(function, "__objclass__", None) or function.__self__
    if name == "__new__" and isinstance(owner, type):
        return _allocate(trace, owner, args, kwargs)
    if type(function) is BuiltinFunctionType:
        if isinstance(owner, type) and type(descriptor := inspect.getattr_static(owner, name, None)) is C_METHODS[2]:
            return invoke(trace, descriptor, (owner, *args), kwargs)
        if function.__module__ in _PURE_MODULES or (isinstance(owner, type) and owner in VALUE_TYPES):
            return call_pure(function, trace, *[_as_number(trace, arg) for arg in args], **kwargs)
        if is_constant(owner) and is_value(owner) and owner is not None:
            return call_pure(function, trace, *args, **kwargs)
        raise marks.refusal(function, _name(function))
    if name == "__init__" and (owner in _HOLDERS or issubclass(owner, BaseException)):
        if id(args[0]) in trace.heap.known:
            raise Break("object", f"initialising {describe(trace, args[0])} again")
        return natively(function, *args, **kwargs)
    if name == "__call__" and owner in (FunctionType, MethodType, BuiltinFunctionType):
        return invoke(trace, args[0], args[1:], kwargs)
    if owner in VALUE_TYPES or owner is slice or (args and is_constant(args[0]) and name.startswith("__")):
        return call_pure(function, trace, *args, **kwargs)
    if issubclass(owner, numpy.ndarray | numpy.generic | numpy.dtype):
        return arrays.call(trace, function, args, kwargs)
    raise marks.refusal(function, _name(function))


def _as_number(trace: PythonContext, value: Any) -> Any:
    return natively(trace.tensors.value_of(value, "a function of math").item) if type(value) is FakeTensor else value
