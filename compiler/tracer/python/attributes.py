"""Attribute lookup, once, for every kind of object: the type's MRO, descriptors, the instance dict, `__getattr__`."""

import functools
import threading
import weakref
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType, WrapperDescriptorType
from typing import Any

import numpy
import torch

from compiler.bridge import tracing_names
from compiler.bridge.tracing_fakes import FakeTensor
from compiler.bytecode import operations
from compiler.bytecode.concrete import Generator, finish_import
from compiler.bytecode.instructions import NULL
from compiler.bytecode.machine import Raised
from compiler.guards.checks import Check
from compiler.records.privacy import shown
from compiler.tracer.core.breaks import Break, GiveUp
from compiler.tracer.core.files import is_library
from compiler.tracer.core.registry import intrinsic, methods
from compiler.tracer.core.transcript import transcribed
from compiler.tracer.core.values import (
    C_FIELDS,
    C_METHODS,
    Function,
    Opaque,
    TracedGenerator,
    Variable,
    is_mutable_class,
    is_singleton,
    is_value,
)
from compiler.tracer.python import dicts, polyfills
from compiler.tracer.python.classes import Classes
from compiler.tracer.python.context import PythonContext
from compiler.tracer.python.members import Members
from compiler.tracer.python.plain import describe, natively

# Nobody changes these once a class exists, so they are read without a guard.
_DEFAULTS = ("__defaults__", "__kwdefaults__")
_FIXED_CLASS_FIELDS = ("__name__", "__qualname__", "__module__", "__mro__", "__bases__", "__base__", "__flags__")
_BINDS_LIKE_A_FUNCTION = (FunctionType, type(functools.cache(len)), *C_METHODS[:2])


@transcribed
def namespace(trace: PythonContext, owner: Any) -> Any:
    """The `__dict__` of an instance, or None if it has none."""
    kind, heap = type(owner), trace.heap
    if kind is FakeTensor:
        return trace.tensors.namespace(owner)
    if issubclass(kind, threading.local):  # its `__dict__` is that of whichever thread asks
        source = heap.sources.attribute(heap.source_of(owner), "__dict__", describe(trace, owner))
        source.is_scope = True
        return heap.load_part(source, owner.__dict__)
    if not kind.__dictoffset__:
        return None
    if issubclass(kind, type):
        return Classes.of(trace).namespace(owner)
    real = object.__getattribute__(owner, "__dict__")
    if issubclass(kind, ModuleType):
        return heap.namespace(real, real.get("__name__", ""))
    known = heap.about(owner)
    if known is None:
        return real
    sources, label = heap.sources, known.source.label
    if _overrides(trace, kind, "__getattribute__"):
        source = sources.apply(object.__getattribute__, known.source, sources.constant("__dict__"), label=label)
    else:
        source = sources.attribute(known.source, "__dict__", label)
    source.is_scope = True
    if issubclass(kind, torch.nn.Module) and id(real) not in heap.known:
        source.passed = False
        Members.of(trace).name_tables(source, real)
    return heap.load_part(source, real)


def field_value(descriptor: Any, owner: Any) -> Any:
    try:
        return descriptor.__get__(owner, type(owner))
    except AttributeError:
        return NULL


def _slot_value(owner: Any, descriptor: Any) -> Any:
    return field_value(descriptor, owner)


@transcribed
def read_field(trace: PythonContext, descriptor: Any, owner: Any) -> Any:
    """A slot, or another attribute that C code stores or computes. NULL if it is not set."""
    name, heap = getattr(descriptor, "__name__", None), trace.heap
    if name == "__dict__":
        return namespace(trace, owner)
    if name == "__class__":
        return trace.type_of(owner)
    if issubclass(type(owner), torch.Tensor) and type(descriptor) is not MemberDescriptorType:
        return trace.tensors.field(owner, descriptor)
    if name == "__traceback__" and not trace.in_library():
        require_traceback(trace, owner)
    if type(owner) is numpy.ndarray and name not in ("shape", "ndim", "size", "dtype"):
        return natively(field_value, descriptor, trace.tensors.readable(owner))
    is_slot = type(descriptor) is MemberDescriptorType and is_mutable_class(type(owner))
    if trace.reads.is_listening and (is_slot or (name in _DEFAULTS and type(owner) is FunctionType)):
        trace.reads.note(_slot_value, owner, descriptor)
    known = heap.about(owner)
    is_fixed = name is None or (name in _FIXED_CLASS_FIELDS and issubclass(type(owner), type))
    if known is None or is_fixed or known.value is not known.real:
        return natively(field_value, descriptor, owner)
    known.touched.add(descriptor)
    if descriptor in known.writes:
        return known.writes[descriptor]
    real, sources, kind = natively(field_value, descriptor, owner), heap.sources, type(owner)
    is_direct = trace.lookup(kind, name) is descriptor and not _overrides(trace, kind, "__getattribute__")  # type: ignore[arg-type]
    if is_direct and real is not NULL:
        return heap.load(sources.attribute(known.source, name), real)  # type: ignore[arg-type]
    label = f"{known.source.label}.{name}"
    return heap.load(sources.apply(field_value, sources.constant(descriptor), known.source, label=label), real)


def require_traceback(trace: PythonContext, exception: Any) -> None:
    """An exception that was raised while tracing has none, and a break could not give it one."""
    if id(exception) not in trace.heap.known or exception.__traceback__ is None:
        raise GiveUp("object", "an exception's traceback")


def write_field(trace: PythonContext, descriptor: Any, owner: Any, value: Any) -> None:
    name, kind = getattr(descriptor, "__name__", ""), type(owner)
    is_stored = type(descriptor) is MemberDescriptorType or issubclass(kind, BaseException | FunctionType)
    if not is_stored or name in ("__class__", "__dict__"):
        raise Break("object", f"setting {name} of {describe(trace, owner)}")
    if issubclass(kind, FunctionType):  # C code checks the type of what it is given
        value = trace.numbers.fix(value)
    change = (descriptor.__delete__, owner) if value is NULL else (descriptor.__set__, owner, value)
    known = trace.heap.about(owner)
    if known is None:
        natively(*change)
        return
    if not is_mutable_class(descriptor.__objclass__) and not issubclass(kind, BaseException):
        raise Break("object", f"setting {name} of {describe(trace, owner)}")  # it may be read-only
    if value is NULL and read_field(trace, descriptor, owner) is NULL:
        raise Raised(AttributeError(name))
    known.writes[descriptor], known.written = value, True
    known.touched.add(descriptor)
    trace.heap.effect(*change)


def _overrides(trace: PythonContext, kind: type, rule: str) -> bool:
    """Whether a class has its own `__setattr__` or the like. That need not be Python: it may be `dict.__setitem__`."""
    found = trace.lookup(kind, rule)
    return type(found) is not WrapperDescriptorType or found.__name__ != rule


def bind(trace: PythonContext, found: Any, instance: Any, owner: type) -> Any:
    """What an attribute of a class gives when read through `instance`, or through the class if that is NULL."""
    kind = type(found)
    if kind in _BINDS_LIKE_A_FUNCTION:
        return found if instance is NULL else MethodType(found, instance)
    if kind in C_FIELDS:
        return found if instance is NULL else read_field(trace, found, instance)
    if kind is C_METHODS[2]:
        return MethodType(found, owner)
    getter = trace.lookup(trace.type_of(found), "__get__")
    if getter is NULL or kind is MethodType or kind is functools.partial:
        return found
    if kind.__name__ == "instancemethod" and is_singleton(found.__func__):  # from pybind11; only its call is a break
        return found if instance is NULL else MethodType(found.__func__, instance)
    if getter is property.__get__:
        if instance is NULL:
            return found
        function = read_field(trace, property.fget, found)
        return NULL if function is None else trace.invoke(function, (instance,), {})
    if getter is staticmethod.__get__:
        return read_field(trace, vars(staticmethod)["__func__"], found)
    if getter is classmethod.__get__:
        return MethodType(read_field(trace, vars(classmethod)["__func__"], found), owner)
    if type(getter) is FunctionType:
        return trace.invoke(getter, (found, None if instance is NULL else instance, owner), {})
    raise Break("call", f"the attribute {getattr(found, '__name__', '')} of {owner.__name__}")


def _is_data_descriptor(trace: PythonContext, found: Any) -> bool:
    kind = type(found)
    if found is NULL or kind is FunctionType or kind is FakeTensor:
        return False
    return kind in C_FIELDS or (trace.lookup(kind, "__set__") is not NULL and trace.lookup(kind, "__get__") is not NULL)


def generic(trace: PythonContext, owner: Any, name: str) -> Any:
    """`object.__getattribute__` and `type.__getattribute__`. Gives NULL, a value or a frame."""
    kind = Generator if type(owner) is TracedGenerator else trace.type_of(owner)
    found = trace.lookup(kind, name)
    if _is_data_descriptor(trace, found):
        return bind(trace, found, owner, kind)
    if issubclass(kind, type):
        if (own := trace.lookup(owner, name)) is not NULL:
            return bind(trace, own, NULL, owner)
    elif (variables := namespace(trace, owner)) is not None and (own := dicts.get(trace, variables, name)) is not NULL:
        return own
    return NULL if found is NULL else bind(trace, found, owner, kind)


def _through_super(trace: PythonContext, proxy: Any, name: str) -> Any:
    start, instance, kind = (
        read_field(trace, vars(super)[field], proxy) for field in ("__thisclass__", "__self__", "__self_class__")
    )
    order = kind.__mro__
    found = Classes.of(trace).search(order[order.index(start) + 1 :], name)
    return NULL if found is NULL else bind(trace, found, NULL if instance is kind else instance, kind)


def _of_value(trace: PythonContext, owner: Any, name: str) -> Any:
    kind = trace.type_of(owner)
    for base in kind.__mro__:
        found: Any = vars(base).get(name)
        if type(found) in (FunctionType, *C_METHODS[:2]):
            return MethodType(found, owner)
        if found is not None:
            break
    return natively(getattr, trace.numbers.fix(owner), name, NULL)


def find(trace: PythonContext, owner: Any, name: str, required: bool = False) -> Any:
    """An attribute, or NULL. If `required`, the program's own AttributeError passes, and a frame may come back."""
    kind = type(owner)
    if kind is FakeTensor or kind is Opaque:
        return trace.tensors.attribute(owner, name)
    if kind is Variable or kind is torch.SymInt or is_value(owner):
        return _of_value(trace, owner, name)
    if kind is MethodType and name not in ("__self__", "__func__", "__call__", "__class__"):
        return find(trace, owner.__func__, name, required)
    if name == "result" and kind in (TracedGenerator, Generator):
        return trace.state_of(owner).result
    if issubclass(kind, ModuleType):
        natively(finish_import, object.__getattribute__(owner, "__dict__"), name)
    fallback = trace.lookup(kind, "__getattr__")
    if required and fallback is NULL and not issubclass(kind, ModuleType):
        return _first_try(trace, owner, name)
    if required and type(fallback) is FunctionType and (getter := _property_getter(trace, kind, name)):
        return trace.interpret(polyfills.read_property, (getter, fallback, owner, name), {})
    found = _unless_missing(trace, _first_try, owner, name)
    if found is not NULL:
        return found
    if issubclass(kind, (ModuleType, *tracing_names.OPERATOR_NAMESPACES)):
        # These import or register what they lack, and then keep it.
        label = f"{describe(trace, owner)}.{name if name in trace.literals else shown(name)}"
        return natively(trace.heap.read_again, getattr, owner, name, NULL, label=label)
    if fallback is NULL:
        return NULL
    if fallback is torch.nn.Module.__getattr__:
        return Members.of(trace).find(namespace(trace, owner), name)
    if required:
        return trace.invoke(fallback, (owner, name), {})
    return _unless_missing(trace, lambda _, *args: trace.invoke(fallback, args, {}), owner, name)


def _property_getter(trace: PythonContext, kind: type, name: str) -> Any:
    if _overrides(trace, kind, "__getattribute__") or type(found := trace.lookup(kind, name)) is not property:
        return None
    return read_field(trace, property.fget, found)


def _first_try(trace: PythonContext, owner: Any, name: str) -> Any:
    if type(owner) is super:
        return _through_super(trace, owner, name)
    if _overrides(trace, type(owner), "__getattribute__"):
        return trace.invoke_special(owner, "__getattribute__", name)
    if type(owner) in weakref.ProxyTypes:
        raise Break("object", f"reading {name} of a weak proxy")
    return generic(trace, owner, name)


def _unless_missing(trace: PythonContext, attempt: Function, owner: Any, name: str) -> Any:
    try:
        return trace.finish(attempt(trace, owner, name))
    except Raised as raised:
        if issubclass(type(raised.exception), AttributeError):
            return NULL
        raise


def missing(trace: PythonContext, owner: Any, name: str) -> Raised:
    subject = (
        f"type object '{owner.__name__}'"
        if issubclass(type(owner), type)
        else f"'{trace.type_of(owner).__name__}' object"
    )
    return Raised(AttributeError(f"{subject} has no attribute '{name}'"))


def _as_name(trace: PythonContext, name: Any) -> str:
    name = trace.numbers.fix(name)
    if not isinstance(name, str):
        raise Raised(TypeError(f"attribute name must be string, not '{trace.type_of(name).__name__}'"))
    return name


@intrinsic(getattr)
def get(trace: PythonContext, owner: Any, name: Any, default: Any = NULL) -> Any:
    if type(name) is not str:
        name = _as_name(trace, name)
    found = find(trace, owner, name, required=default is NULL)
    if found is not NULL:
        return found
    if default is NULL and type(owner) is not ModuleType:
        raise missing(trace, owner, name)
    if default is NULL:
        raise Raised(AttributeError(f"module '{owner.__name__}' has no attribute '{name}'"))
    return default


@intrinsic(hasattr)
def _hasattr(trace: PythonContext, owner: Any, name: Any) -> bool:
    return find(trace, owner, _as_name(trace, name)) is not NULL


@intrinsic(*methods((object, type, dict, list, tuple, BaseException, ModuleType), "__getattribute__"))
def _getattribute(trace: PythonContext, owner: Any, name: Any) -> Any:
    found = generic(trace, owner, name := _as_name(trace, name))
    if found is NULL:
        raise missing(trace, owner, name)
    return found


@intrinsic(*methods((object, type, BaseException, ModuleType), "__setattr__", "__delattr__"))
def store(trace: PythonContext, owner: Any, name: Any, value: Any = NULL) -> None:
    """`object.__setattr__`, or `object.__delattr__` for NULL."""
    name, kind = _as_name(trace, name), trace.type_of(owner)
    found = trace.lookup(kind, name)
    if type(found) in C_FIELDS:
        write_field(trace, found, owner, value)
    elif _is_data_descriptor(trace, found):
        _store_through(trace, found, owner, name, value)
    elif (variables := namespace(trace, owner)) is None or (value is NULL and not dicts.has(trace, variables, name)):
        raise missing(trace, owner, name)
    elif issubclass(kind, type):
        Classes.of(trace).write(owner, name, value)
    else:
        dicts.put(trace, variables, name, value)


def _store_through(trace: PythonContext, descriptor: Any, owner: Any, name: str, value: Any) -> None:
    values = () if value is NULL else (value,)
    method = trace.lookup(type(descriptor), "__set__" if values else "__delete__")
    if method is property.__set__ or method is property.__delete__:
        function = read_field(trace, property.fset if values else property.fdel, descriptor)
        if function is None:
            lacking = "setter" if values else "deleter"
            raise Raised(AttributeError(f"property '{name}' of '{type(owner).__name__}' object has no {lacking}"))
        trace.call(function, owner, *values)
    else:
        trace.call(method, descriptor, owner, *values)


@intrinsic(setattr, delattr)
def assign(trace: PythonContext, owner: Any, name: Any, value: Any = NULL) -> None:
    name = _as_name(trace, name)
    if type(owner) is FakeTensor:
        return trace.tensors.assign(owner, name, value)
    if type(owner) is Opaque:
        raise owner.refusal()
    rule = "__delattr__" if value is NULL else "__setattr__"
    if _overrides(trace, trace.type_of(owner), rule):
        trace.call_special(owner, rule, name, *(() if value is NULL else (value,)))
        return None
    if type(owner) in weakref.ProxyTypes:
        raise Break("object", f"setting {name} of a weak proxy")
    return store(trace, owner, name, value)


@intrinsic(operations.set_attribute)
def _set_attribute(trace: PythonContext, value: Any, owner: Any, name: str) -> None:
    assign(trace, owner, name, value)


@intrinsic(operations.special_method)
def _special_method(trace: PythonContext, owner: Any, name: str) -> Any:
    kind = trace.type_of(owner)
    if (found := trace.lookup(kind, name)) is NULL:
        raise Raised(TypeError(f"'{kind.__name__}' object does not support the context manager protocol"))
    return bind(trace, found, owner, kind)


@intrinsic(*methods((FunctionType, property, staticmethod, classmethod, *C_METHODS, *C_FIELDS), "__get__"))
def _descriptor_get(trace: PythonContext, descriptor: Any, instance: Any, owner: Any = None) -> Any:
    found = bind(trace, descriptor, NULL if instance is None else instance, owner or trace.type_of(instance))
    if found is NULL:
        raise Raised(AttributeError("unreadable attribute"))
    return found


@intrinsic(super)
def _super(trace: PythonContext, start: type, instance: Any) -> Any:
    if type(instance) in (FakeTensor, Opaque):
        raise Break("tensor-kind", "an instance of a subclass of Tensor")
    return natively(super, start, instance)


@intrinsic(vars)
def _vars(trace: PythonContext, owner: Any) -> Any:
    return get(trace, owner, "__dict__")


@transcribed
def guard_function(trace: PythonContext, function: FunctionType) -> list:
    """Guard what a call of a Python function depends on, other than defaults, and give its cells."""
    heap = trace.heap
    known = heap.known.get(id(function))
    if known is None:
        return list(function.__closure__ or ())
    source, sources = known.source, heap.sources
    if trace.reads.is_listening and not is_library(function.__code__.co_filename):
        trace.reads.note(_slot_value, function, vars(FunctionType)["__code__"])
    heap.guard(Check.IDENTITY, sources.attribute(source, "__code__"), function.__code__, "code")
    if source.template is not None and function is not trace.pinned:
        heap.guard(Check.IDENTITY, sources.attribute(source, "__globals__"), function.__globals__, "code")
    if function.__closure__ is None:
        return []
    closure = sources.attribute(source, "__closure__")
    return [
        heap.load_part(sources.item(closure, sources.constant(position), name), cell)
        for position, (name, cell) in enumerate(zip(function.__code__.co_freevars, function.__closure__))
    ]
