"""Lookups on classes. A class can be edited like any dict, so each one is guarded."""

from collections.abc import Iterable
from typing import Any

import torch

from compiler.bridge import tracing_names
from compiler.bytecode.instructions import NULL
from compiler.bytecode.machine import Raised
from compiler.guards.checks import Check
from compiler.tracer.core.breaks import Break
from compiler.tracer.core.context import Part
from compiler.tracer.core.values import UnreadText, is_mutable_class
from compiler.tracer.python import dicts
from compiler.tracer.python.context import PythonContext


class Classes(Part):
    _trace: PythonContext

    def __init__(self, trace: PythonContext) -> None:
        super().__init__(trace)
        self._namespaces: dict[int, Any] = {}
        self._found: dict[tuple[int, str], Any] = {}
        self.edits = 0

    def namespace(self, kind: type) -> Any:
        if id(kind) not in self._namespaces:
            heap = self._trace.heap
            proxy = self._namespaces[id(kind)] = vars(kind)
            heap.note(proxy, heap.sources.constant(proxy, kind.__name__, key=id(kind))).source.is_scope = True
        return self._namespaces[id(kind)]

    def lookup(self, kind: type, name: str) -> Any:
        key = (id(kind), name)
        if key not in self._found:
            if kind is UnreadText:
                raise Break("value", "formatting")
            if is_mutable_class(kind) and not issubclass(kind, torch.Tensor):
                heap = self._trace.heap
                order = heap.sources.attribute(heap.sources.constant(kind), "__mro__")
                heap.guard(Check.IDENTITY, order, kind.__mro__, "code")
            self._found[key] = self.search(kind.__mro__, name)
        return self._found[key]

    def search(self, bases: tuple[type, ...], name: str) -> Any:
        for base in bases:
            if name == "__call__" and base is torch.nn.Module:
                return tracing_names.call_with_hooks  # tools patch `__call__` to observe calls, and we are one of them
            if is_mutable_class(base) and base is not tracing_names.TensorBase:
                found = dicts.get(self._trace, self.namespace(base), name)
            else:
                found = vars(base).get(name, NULL)
            if found is not NULL:
                return found
        return NULL

    def found(self) -> Iterable[Any]:
        """The attributes that a lookup gives without reading a class again."""
        return self._found.values()

    def forget_lookups(self) -> None:
        self.edits += 1
        self._found.clear()

    def write(self, kind: type, name: str, value: Any) -> None:
        if not is_mutable_class(kind):
            raise Raised(TypeError(f"cannot set {name!r} attribute of immutable type {kind.__name__!r}"))
        dicts.put(self._trace, self.namespace(kind), name, value, commit=False)
        self.forget_lookups()
        if value is NULL:
            self._trace.heap.effect(type.__delattr__, kind, name)
        else:
            self._trace.heap.effect(type.__setattr__, kind, name, value)
