"""The builtins that ask about objects, and the rest that need more than a stand-in."""

from __future__ import annotations

import abc
import ast
import operator
import sys
import types
import weakref
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

import torch

from compiler.bridge import tracing_names
from compiler.bridge.tracing_fakes import FakeTensor
from compiler.bytecode import operations
from compiler.bytecode.instructions import NULL
from compiler.bytecode.machine import Raised
from compiler.tracer import checks, iteration, standins, value_ops
from compiler.tracer.breaks import Break
from compiler.tracer.plain import call_pure, natively
from compiler.tracer.registry import model, model_each
from compiler.tracer.values import SCALARS, Decline, Identity, is_constant, is_value

if TYPE_CHECKING:
    from compiler.tracer.tracer import Tracer

model_each(ord, chr, hex, bin, oct, hash)(call_pure)


@model(type)
def _type(tracer: Tracer, value: Any, *definition: Any) -> type:
    if definition:
        raise Break("syntax", "a class is defined here")
    return tracer.type_of(value)


@model(__build_class__)  # type: ignore[name-defined]
def _build_class(tracer: Tracer, *args: Any, **kwargs: Any) -> None:
    raise Break("syntax", "a class is defined here")


@model(id)
def _id(tracer: Tracer, value: Any) -> Identity:
    return Identity(value)


@model(callable)
def _callable(tracer: Tracer, value: Any) -> bool:
    return tracer.lookup(tracer.type_of(value), "__call__") is not NULL


@model(slice)
def _slice(tracer: Tracer, *parts: Any) -> slice:
    return natively(slice, *parts)


@model(range)
def _range(tracer: Tracer, *bounds: Any) -> range:
    return natively(range, *[tracer.numbers.fix(tracer.call(operator.index, bound)) for bound in bounds])


def _alternatives(tracer: Tracer, kinds: Any) -> list:
    if type(kinds) is types.UnionType:
        kinds = kinds.__args__
    return [kind for item in kinds for kind in _alternatives(tracer, item)] if type(kinds) is tuple else [kinds]


@model(isinstance)
def _isinstance(tracer: Tracer, value: Any, kinds: Any) -> bool:
    own = tracer.type_of(value)
    for kind in _alternatives(tracer, kinds):
        if own is kind:
            return True
        if type(kind) is tracing_names.LEGACY_TENSOR_TYPE:
            matches = type(value) is FakeTensor and (value.dtype, value.is_cuda) == (kind.dtype, kind.is_cuda)
        elif is_value(kind) and type(kind) not in SCALARS:
            matches = natively(issubclass, own, kind)
        elif (check := tracer.lookup(type(kind), "__instancecheck__")) is NULL:
            raise Raised(TypeError("isinstance() arg 2 must be a type, a tuple of types, or a union"))
        else:
            matches = tracer.truth(tracer.call(check, kind, value))
        if matches:
            return True
    return False


@model(type.__instancecheck__)
def _is_real_instance(tracer: Tracer, kind: type, value: Any) -> bool:
    own = tracer.type_of(value)
    if type.__subclasscheck__(kind, own):
        return True
    if type(own.__dict__.get("__class__")) is property:  # a proxy that passes for what it wraps
        return type.__subclasscheck__(kind, tracer.call(getattr, value, "__class__"))
    return False


@model(abc.ABCMeta.__instancecheck__)
def _is_abstract_instance(tracer: Tracer, kind: type, value: Any) -> bool:
    return _issubclass(tracer, tracer.type_of(value), kind)


@model(issubclass)
def _issubclass(tracer: Tracer, own: Any, kinds: Any) -> bool:
    if not is_constant((own, kinds)):
        raise Break("op-error", "issubclass takes classes")
    if natively(issubclass, own, kinds):
        return True
    # An abstract class can gain subclasses at any time, but never loses one.
    abstract = any(isinstance(kind, abc.ABCMeta) for kind in _alternatives(tracer, kinds))
    return abstract and tracer.outside.read_again(issubclass, own, kinds)


@model(operations.exception_matches)
def _exception_matches(tracer: Tracer, exception: Any, kinds: Any) -> bool:
    return natively(operations.exception_matches, exception, kinds)


@model(BaseException.with_traceback)
def _with_traceback(tracer: Tracer, exception: Any, traceback: Any) -> Any:
    tracer.call(setattr, exception, "__traceback__", traceback)
    return exception


@model(sys.exc_info)
def _exc_info(tracer: Tracer) -> tuple:
    exception = tracer.handled_exception()
    return (None, None, None) if exception is None else (type(exception), exception, None)


@model(sys.exception)
def _exception(tracer: Tracer) -> Any:
    return tracer.handled_exception()


@model(operations.set_function_attribute)
def _set_function_attribute(tracer: Tracer, value: Any, function: FunctionType, name: str) -> FunctionType:
    return operations.set_function_attribute(value, function, name)


@model(MethodType)
def _method(tracer: Tracer, function: Any, owner: Any) -> MethodType:
    return natively(MethodType, function, owner)


@model(MethodType.__eq__)
def _same_method(tracer: Tracer, left: Any, right: Any) -> Any:
    if type(right) is not MethodType:
        return NotImplemented
    return tracer.outside.same(left.__self__, right.__self__) and tracer.outside.same(left.__func__, right.__func__)


@model(MethodType.__ne__)
def _other_method(tracer: Tracer, left: Any, right: Any) -> Any:
    return not _same_method(tracer, left, right) if type(right) is MethodType else NotImplemented


@model(types.MappingProxyType)
def _mapping_proxy(tracer: Tracer, mapping: Any) -> Any:
    if not isinstance(mapping, dict):
        raise Break("object", "a mappingproxy of something other than a dict")
    return types.MappingProxyType(mapping)


@model(weakref.ref)
def _weak_reference(tracer: Tracer, target: Any, callback: Any = None) -> Any:
    if callback is not None or not tracer.outside.has_source(target):
        raise Break("object", "a weak reference to a new object")
    tracer.keep(natively(weakref.ref, tracer.outside.real_of(target)))  # CPython hands out one reference while it lives
    return tracer.outside.read_again(weakref.ref, target)


@model(weakref.ref.__call__)
def _dereference(tracer: Tracer, reference: Any) -> Any:
    return tracer.outside.read_again(weakref.ref.__call__, reference, label=f"{tracer.outside.source_of(reference)}()")


@model(sum)
def _sum(tracer: Tracer, iterable: Any, /, start: Any = 0) -> Any:
    if tracer.type_of(start) in (str, bytes):
        return call_pure(sum, tracer, (), start)  # CPython refuses to sum these
    if not iteration.is_container(iterable):
        return tracer.interpret(standins.sum_lazily, (iterable, start), {})
    items = tracer.items_of(iterable)
    if all(tracer.type_of(item) in (int, float, bool) and type(item) is not torch.SymInt for item in (*items, start)):
        return call_pure(sum, tracer, tuple(items), start)  # since 3.12, CPython sums floats with compensation
    return tracer.interpret(standins.add_up, (items, start), {})


@model_each(min, max)
def _extreme(function: Any, tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    if not kwargs and all(map(tracer.numbers.can_compute, args)) and not any(map(_has_size, args)):
        return call_pure(function, tracer, *args)
    if not kwargs and (found := value_ops.extreme_of(tracer, function.__name__, args)) is not Decline:
        return found
    return tracer.interpret(standins.extreme, (operator.lt if function is min else operator.gt, *args), kwargs)


def _has_size(value: Any) -> bool:
    return any(map(_has_size, value)) if isinstance(value, tuple) else type(value) is torch.SymInt


@model(eval)
def _eval(tracer: Tracer, text: Any, namespace: Any = None, variables: Any = None) -> Any:
    """Old code picks a layer with `eval(f"self.conv{i}")`. The text becomes a function of the local variables."""
    text = tracer.numbers.fix(text)
    is_callers = namespace is tracer.frames[-1].globals and type(variables) is dict
    if not is_callers or type(text) is not str or id(variables) in tracer.outside.known:
        raise Break("call", "eval")
    tree = natively(ast.parse, text.lstrip(" \t"), "<string>", "eval")
    if any(isinstance(node, _SCOPED) for node in ast.walk(tree)):
        raise Break("call", "eval")
    names = sorted({node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} & variables.keys())
    wrapper: Any = ast.parse(f"lambda {', '.join(names)}: 0", mode="eval")
    wrapper.body.body = tree.body
    (code,) = [item for item in compile(wrapper, "<string>", "eval").co_consts if type(item) is types.CodeType]
    return tracer.call(FunctionType(code, namespace), *[variables[name] for name in names])


# Inside `eval` these do not see or set local variables as they would inside a function.
_SCOPED = (ast.Lambda, ast.comprehension, ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await)


@model_each(any, all)
def _any_or_all(function: Any, tracer: Tracer, iterable: Any, /) -> Any:
    is_vector = type(iterable) is FakeTensor and iterable.ndim == 1
    if is_vector and checks.is_checked_call(tracer, function.__name__, iterable):
        return tracer.call(torch.any if function is any else torch.all, iterable)
    return tracer.interpret(standins.any_of if function is any else standins.all_of, (iterable,), {})
