"""The boundary between a trace and the objects that existed before it.

Every value enters through `load`, which guards it. A mutable object stays itself, and is noted here with its source;
any object without such a note was made by the trace, and can be read and written freely. Writes to noted objects
become `effects`, which are replayed in order after the graph has run.
"""

from __future__ import annotations

import gc
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType, MappingProxyType, MethodType, MethodWrapperType
from typing import TYPE_CHECKING, Any

import torch

from compiler.bridge.subclasses import is_wrapper
from compiler.bytecode.instructions import NULL
from compiler.guards.checks import Check, Guard, all_distinct, check_for
from compiler.guards.sources import TEXTS, Source, Sources
from compiler.records.location import Location
from compiler.records.privacy import first_line, shown_message
from compiler.tracer.core.list_data import are_plain
from compiler.tracer.core.transcript import Notes, transcribed
from compiler.tracer.core.values import DICT_VIEWS, NUMPY_SCALARS, Variable, is_constant, is_singleton, is_value

if TYPE_CHECKING:
    from compiler.tracer.core.context import Context


EVERYTHING = object()  # in a set of keys: any key at all


@dataclass(eq=False, slots=True)
class Known:
    """An object from outside, and what the trace has done to it so far."""

    value: Any
    source: Source
    real: Any  # differs from `value` for tensors, and for immutable holders of them
    writes: dict[Any, Any] = field(default_factory=dict)  # by key or field name; NULL for a deleted one
    touched: set[Any] = field(default_factory=set)  # the keys that were read or written
    written: bool = False
    contents: Any = None  # once read whole: a dict's keys in order, or a private copy of a sequence
    deferred: list[tuple[Any, tuple]] = field(default_factory=list)  # writes made without reading it whole
    blind: list[tuple[Any, Any]] = field(default_factory=list)  # a dict's new items whose keys are changing values


class Heap:
    def __init__(self, trace: Context) -> None:
        self._trace, self.transcript = trace, trace.transcript
        self.sources = Sources(trace.literals)
        self.guards: list[Guard] = []
        self.effects: list[tuple[Callable[..., Any], tuple, dict[str, Any]]] = []
        self.effect_places: list[Location | None] = []  # the line of each
        self.known = Notes()  # by the id of the traced value
        self._by_real: dict[int, Known] = {}
        self._loaded: dict[Source, Any] = {}
        self._guarded: set[tuple] = set()
        self._compared: dict[int, Known] = {}
        self.every_tensor_matters = False  # one has been given new memory, so no other may be the same object
        self.has_wrappers = False  # the trace has met a tensor subclass that wraps plain tensors
        self._unused: dict[Source, list[int]] = {}

    def guard(self, check: Check, source: Source, expected: Any = None, topic: str = "") -> None:
        key = (check, source, expected if type(expected) is Source else None)
        if key not in self._guarded and (source.template is not None or check not in _SETTLED_FOR_CONSTANTS):
            self._guarded.add(key)
            self.guards.append(Guard(check, source, expected, self._trace.location(), topic))

    def locate_arguments(self, first: int, first_use: Callable[[str], Location | None]) -> None:
        """The guards from `first` on are of arguments, which are read before any line of the user's has run."""
        for position in range(first, len(self.guards)):
            source = self.guards[position].source
            while source.operands and not (source.operands[0].passed and not source.operands[0].operands):
                source = next((operand for operand in source.operands if operand.passed), source.operands[0])
            self._unused.setdefault(source, []).append(position)
        for source, positions in self._unused.items():
            location = first_use(source.label)
            for position in positions:
                self.guards[position] = self.guards[position]._replace(location=location)

    def used(self, source: Source) -> None:
        """Point the guards of an argument at the first line that it matters to."""
        for position in self._unused.pop(source, ()):
            self.guards[position] = self.guards[position]._replace(location=self._trace.location())

    def awaits_first_use(self, argument: Any) -> bool:
        return self.known[id(argument)].source in self._unused

    def shown_message(self, message: str) -> str:
        """The message of an error that the traced code raised. It can hold only such strings as the guards fix."""
        literals = self.sources.literals
        if any(guard.holds_private_text(literals) for guard in self.guards):
            return shown_message(message, literals)
        return first_line(message)

    def guard_value(self, source: Source, value: Any, topic: str = "") -> None:
        self.guard(check_for(value), source, value, topic)

    def effect(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self.effects.append((function, args, kwargs))
        self.effect_places.append(self._trace.location())
        self._trace.touch()

    def note(self, value: Any, source: Source, real: Any = NULL) -> Known:
        real = value if real is NULL else real
        known = self.known[id(value)] = self._by_real[id(real)] = Known(value, source, real)
        return known

    def loaded_as(self, real: Any) -> Known | None:
        return self._by_real.get(id(real))

    def about(self, value: Any) -> Known | None:
        """The note on an object from outside. Classes, modules and their like are from outside however they came."""
        known = self.known.get(id(value))
        if known is None and is_singleton(value):
            return self.note(value, self.sources.constant(value))
        return known

    def namespace(self, variables: dict[str, Any], label: str = "") -> dict[str, Any]:
        """Take in a module's globals, which are known by identity."""
        if id(variables) not in self.known:
            self.note(variables, self.sources.constant(variables, label)).source.is_scope = True
        return variables

    def load(self, source: Source, real: Any) -> Any:
        """The traced value for `real`, guarded so that `source` gives one like it at every later hit."""
        self.transcript.note_load()
        if source not in self._loaded:
            self._loaded[source] = self._load(source, real)
        return self._loaded[source]

    def load_part(self, source: Source, real: Any) -> Any:
        """Like `load`, for a `__dict__` or a cell, whose type follows from that of its owner."""
        if known := self._by_real.get(id(real)):
            if known.source is not source:
                self.guard(Check.ALIAS, source, known.source)
            return known.value
        return self.note(real, source).value

    def _load(self, source: Source, real: Any) -> Any:
        kind = type(real)
        if kind in TEXTS:
            return self._trace.numbers.load_text(source, real)
        if source.passed and self._trace.settings.guards_values and _is_labelled_text(real):
            self.guard(Check.TRUE, self.sources.apply(_is_labelled_text, source, label=f"{source.label} is plain text"))
            return self._trace.numbers.load_text(source, real)
        if kind is int or kind is float or kind in NUMPY_SCALARS:
            return self._trace.numbers.load(source, real)
        if is_value(real):
            self.guard_value(source, real)
            return real
        if is_singleton(real) or kind is object:
            # A method of a class that is written in C is a new object at each lookup.
            rebound = kind is BuiltinFunctionType and isinstance(real.__self__, type)
            self.guard(Check.VALUE if rebound else Check.IDENTITY, source, real)
            if kind is object and id(real) not in self.known:
                self.note(real, self.sources.constant(real))
            return real
        if issubclass(kind, tuple) or kind is slice or kind is frozenset:
            return self._load_immutable(source, real)
        if known := self._by_real.get(id(real)):
            if known.source is not source:
                self.guard(Check.ALIAS, source, known.source)
            return known.value
        self.has_wrappers |= is_wrapper(real)
        if issubclass(kind, torch.Tensor) and not is_wrapper(real):
            return self.note(self._trace.inputs.load(source, real), source, real).value
        if kind is FunctionType and _is_settled(source, real):
            self.guard(Check.IDENTITY, source, real, "code")
            return self.note(real, self.sources.constant(real, source.label)).value
        self.guard(Check.TYPE, source, kind)
        if issubclass(kind, str | int | float):
            self.guard(Check.IDENTITY, source, real)
        return self.note(self._twin(source, real), source, real).value

    def _twin(self, source: Source, real: Any) -> Any:
        """Holders that C code looks into are made again around traced values. Any other object stays itself."""
        kind, sources = type(real), self.sources
        if kind is MethodType:
            function = self.load(sources.attribute(source, "__func__", source.label), real.__func__)
            return MethodType(function, self._load_owner(source, real))
        if kind is BuiltinFunctionType or kind is MethodWrapperType:
            name = real.__name__
            for base in type(real.__self__).__mro__:
                if name in vars(base) and _binds_to(vars(base)[name], real):
                    self.guard(Check.EQUAL, sources.attribute(source, "__name__"), name, "identity")
                    return MethodType(vars(base)[name], self._load_owner(source, real))
        elif kind in DICT_VIEWS:
            base, name = DICT_VIEWS[kind]
            return getattr(base, name)(self.load(sources.apply(viewed, source, label=source.label), viewed(real)))
        return real

    def _load_owner(self, source: Source, method: Any) -> Any:
        label = "self" if not source.operands else f"{source.label}.__self__"
        return self.load(self.sources.attribute(source, "__self__", label), method.__self__)

    def _load_immutable(self, source: Source, real: Any) -> Any:
        kind, sources = type(real), self.sources
        if kind is frozenset and is_constant(real):
            self.guard(Check.BITS, source, real)
            return real
        self.guard(Check.TYPE, source, kind)
        if kind is frozenset:
            return self.note(real, source).value
        if kind is tuple and self._trace.list_data.are_data(source, real):
            self.guard(Check.TRUE, sources.apply(are_plain, source, label=f"{source.label} holds no objects"))
            # Python computes on it whole, as it does on a string.
            return Variable(real, source, free=self._trace.settings.dynamic is not False)
        if kind is slice:
            parts = ("start", "stop", "step")
            return slice(*[self.load(sources.attribute(source, part), getattr(real, part)) for part in parts])
        items = source if kind is tuple else sources.apply(tuple_items, source, label=source.label)
        self.guard(Check.EQUAL, sources.apply(len, items), tuple.__len__(real), "length")
        loaded = [
            self.load(sources.item(items, sources.constant(position)), item)
            for position, item in enumerate(tuple_items(real))
        ]
        if not loaded and kind is tuple:
            return real
        twin = self._trace.numbers.size(loaded) if kind is torch.Size else make_tuple(kind, loaded)
        self.known[id(twin)] = Known(twin, source, real)
        return twin

    @transcribed
    def read_again(self, function: Callable[..., Any], *args: Any, label: str | None = None) -> Any:
        """Call a function that only reads the outside world. The guards will call it too."""
        source = self.sources.apply(function, *map(self.source_of, args), label=label)
        if self._trace.reads.is_listening:
            self._trace.reads.note_call(source.label, function, *args)
        return self.load(source, NULL if source in self._loaded else function(*map(self.real_of, args)))

    def has_source(self, value: Any) -> bool:
        if type(value) is tuple and id(value) not in self.known:
            return all(map(self.has_source, value))
        return id(value) in self.known or is_constant(value) or self._trace.numbers.is_symbolic(value)

    def source_of(self, value: Any) -> Source:
        """The source of a value for which `has_source` holds."""
        if known := self.known.get(id(value)):
            return known.source
        if self._trace.numbers.is_symbolic(value):
            return self._trace.numbers.variable(value).source
        if type(value) is tuple and not is_constant(value):
            return self.sources.gather([self.source_of(item) for item in value])
        return self.sources.constant(value)

    def real_of(self, value: Any) -> Any:
        if known := self.known.get(id(value)):
            return known.real
        if self._trace.numbers.is_symbolic(value):
            return self._trace.numbers.variable(value).value
        return tuple(map(self.real_of, value)) if type(value) is tuple else value

    def traced(self, real: Any) -> Any:
        """The traced value of something that has been loaded, and fixed if it is a number."""
        if type(real) is tuple:
            return tuple(map(self.traced, real))
        return self._by_real[id(real)].value if id(real) in self._by_real else real

    @transcribed
    def same(self, left: Any, right: Any) -> bool:
        """`left is right`. Two objects from outside are guarded to stay two."""
        if left is right:
            return True
        first, second = self.known.get(id(left)), self.known.get(id(right))
        if first and second and type(first.real) is type(second.real) and not is_singleton(left):
            same = first.real is second.real
            self.guard(Check.ALIAS if same else Check.NO_ALIAS, first.source, second.source)
            return same
        return False

    @transcribed
    def identity_matters(self, value: Any) -> None:
        """`value` is used as a key, so it must stay distinct from the other objects that are."""
        if (known := self.known.get(id(value))) and known.source.template is not None:
            self._compared[id(value)] = known

    def guard_distinctness(self) -> None:
        """A write to one object must not, at a later call, be a write to another that the trace also used."""
        by_type: defaultdict[type, list[Known]] = defaultdict(list)
        everything = dict.fromkeys(self.known.values())  # a tensor that was made a leaf shares the leaf's note
        for known in everything:
            if known.touched:
                by_type[type(known.real)].append(known)
        groups = [list(self._compared.values())]
        if self.every_tensor_matters:
            groups.append([known for known in everything if self._trace.is_tensor(known.value)])
        for peers in by_type.values():
            written = [known for known in peers if known.written]
            keys = {key for known in written for key in known.writes}
            if any(EVERYTHING in known.touched for known in written):
                groups.append(peers)
            elif written:
                groups.append(
                    [peer for peer in peers if EVERYTHING in peer.touched or not keys.isdisjoint(peer.touched)]
                )
        for group in groups:
            if len(group) == 2:
                self.guard(Check.NO_ALIAS, group[0].source, group[1].source)
            elif len(group) > 2:
                objects = self.sources.gather([known.source for known in group])
                self.guard(Check.TRUE, self.sources.apply(all_distinct, objects), topic="aliasing")


_SETTLED_FOR_CONSTANTS = (Check.TYPE, Check.IDENTITY, Check.VALUE)


def _is_labelled_text(value: Any) -> bool:
    """Whether it is of a subclass of str or bytes that adds only a name, as `class Prompt(str)` does."""
    if not issubclass(type(value), str | bytes):
        return False
    own = [kind for kind in type(value).__mro__ if kind not in (str, bytes, object)]
    is_empty = all(name in _OF_EVERY_CLASS for kind in own for name in vars(kind))
    return is_empty and not getattr(value, "__dict__", None)


_OF_EVERY_CLASS = (
    "__module__", "__doc__", "__dict__", "__weakref__", "__slots__", "__slotnames__", "__firstlineno__",
    "__static_attributes__",
)  # fmt: skip


def _is_settled(source: Source, function: FunctionType) -> bool:
    """Whether a function is a method or a plain global, and not one of many closures that share their code."""
    if source.template != "{0}[{1}]" or source.operands[0].template is not None:
        return False
    return function.__closure__ is None or type(source.operands[0].value) is MappingProxyType


def _binds_to(descriptor: Any, method: Any) -> bool:
    return hasattr(descriptor, "__objclass__") and descriptor.__get__(method.__self__) == method


def viewed(view: Any) -> Any:
    """The dict behind a view or a mapping proxy."""
    return gc.get_referents(view)[0]


def tuple_items(instance: tuple) -> tuple:
    return tuple(tuple.__iter__(instance))


def make_tuple(kind: type, items: Any) -> Any:
    """An instance of a subclass of tuple, made without running its code."""
    return kind(items) if hasattr(kind, "n_fields") or kind is torch.Size else tuple.__new__(kind, items)
