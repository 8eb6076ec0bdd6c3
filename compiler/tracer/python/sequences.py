"""Lists, tuples, deques and sets. Native methods run on the object itself, or on a private copy of one from outside."""

from __future__ import annotations

import operator
from collections import deque
from types import MethodDescriptorType
from typing import Any

import torch

from compiler.bytecode import operations
from compiler.bytecode.instructions import NULL
from compiler.guards.checks import Check
from compiler.tracer.core.heap import EVERYTHING, Known
from compiler.tracer.core.registry import intrinsic, intrinsic_each, methods
from compiler.tracer.core.transcript import transcribed
from compiler.tracer.core.values import SEQUENCES, Function, Variable, base_of, is_constant
from compiler.tracer.python import polyfills
from compiler.tracer.python.context import PythonContext
from compiler.tracer.python.plain import as_index, as_key, key_in, natively

ORDERED = (list, tuple, deque, torch.Size)
SETS = (set, frozenset)


def raw_items(sequence: Any) -> list:
    return list(base_of(sequence, SEQUENCES).__iter__(sequence))


def _from_outside(trace: PythonContext, sequence: Any) -> Known | None:
    """A tuple from outside has been made again already, so it counts as the trace's own."""
    if trace.reads.is_listening:
        trace.reads.note(raw_items, sequence)
    known = trace.heap.known.get(id(sequence))
    return known if known and not issubclass(type(sequence), tuple) else None


def storage(trace: PythonContext, sequence: Any) -> Any:
    """The object that native methods should run on."""
    known = _from_outside(trace, sequence)
    if known is None:
        return sequence
    if known.contents is None:
        heap, sources, base = trace.heap, trace.heap.sources, base_of(sequence, SEQUENCES)
        real, source = raw_items(sequence), known.source
        if type(sequence) is not list:
            source = sources.apply(raw_items, source, label=source.label)
        heap.guard(Check.EQUAL, sources.apply(len, source), len(real), "length")
        load = trace.list_data.load
        items = [load(source, sources.constant(at), item, len(real), at_once=True) for at, item in enumerate(real)]
        if base is deque:
            known.contents = deque(items, trace.numbers.fix(trace.call(getattr, sequence, "maxlen")))
        else:
            known.contents = items if base is list else base(as_key(trace, item) for item in items)
        for method, args in known.deferred:
            method(known.contents, *args)
        known.touched.add(EVERYTHING)
    return known.contents


@transcribed
def contents(trace: PythonContext, sequence: Any) -> Any:
    """The items, in a builtin container that must not be written to."""
    held = storage(trace, sequence)
    if held is not sequence and type(held) in SETS and not trace.heap.known[id(sequence)].written:
        # A copy of a set may have another order.
        return [trace.heap.traced(item) for item in raw_items(sequence)]
    return held if type(held) in SEQUENCES else raw_items(held)


def mutate(trace: PythonContext, method: Function, sequence: Any, *args: Any) -> Any:
    known = _from_outside(trace, sequence)
    if known is None:
        return natively(method, sequence, *args)
    known.written = True
    known.touched.add(EVERYTHING)
    if known.contents is None and method.__name__ in _BLIND:
        known.deferred.append((method, args))  # a log that only grows must not make its length matter
        result = None
    else:
        result = natively(method, storage(trace, sequence), *args)
    trace.heap.effect(method, sequence, *args)
    return sequence if result is known.contents and result is not None else result


_BLIND = ("append", "appendleft", "extend", "extendleft", "add", "update", "discard", "clear")


def _appended(known: Known | None) -> list | None:
    """The items that were added to a list from outside, if nothing else was done to it."""
    if known is None or type(known.real) is not list or known.contents is not None:
        return None
    if any(method not in (list.append, list.extend) or len(args) != 1 for method, args in known.deferred):
        return None
    return [item for method, (added,) in known.deferred for item in (added if method is list.extend else [added])]


def _last_items(trace: PythonContext, known: Known, appended: list, count: int) -> list:
    """`log[-count:]`, which holds for every length from `count` on."""
    heap, sources = trace.heap, trace.heap.sources
    if count <= len(appended):
        return appended[-count:]
    known.touched.add(EVERYTHING)
    start = len(appended) - count
    source = sources.derive(f"{{0}}[{start}:]", (known.source,), f"{known.source.label}[{start}:]")
    found = len(known.real[start:])
    heap.guard(Check.EQUAL, sources.apply(len, source), found, "length")
    places = range(-found, 0)
    return [heap.load(sources.item(known.source, sources.constant(at)), known.real[at]) for at in places] + appended


@intrinsic(*methods(SEQUENCES, "__len__"))
@transcribed
def length(trace: PythonContext, sequence: Any) -> Any:
    known = _from_outside(trace, sequence)
    if known and (appended := _appended(known)) is not None:
        known.touched.add(EVERYTHING)
        before = trace.heap.load(trace.heap.sources.apply(len, known.source), len(sequence))
        return trace.call(operator.add, before, len(appended)) if appended else before
    return len(contents(trace, sequence))


@intrinsic(*methods(ORDERED, "__getitem__"))
@transcribed
def getitem(trace: PythonContext, sequence: Any, index: Any) -> Any:
    heap = trace.heap
    known = _from_outside(trace, sequence) or heap.known.get(id(sequence))
    varies = type(index) is Variable and type(index.value) is int
    appended = _appended(known)
    if known and appended is not None:
        if appended and type(index) is int and -len(sequence) - len(appended) <= index < len(sequence):
            if -len(appended) <= index < 0:
                return appended[index]
            position = index + len(appended) if index < 0 else index
            return heap.load(heap.sources.item(known.source, heap.source_of(position)), known.real[position])
        if type(index) is slice and type(index.start) is int and index.start < 0 and index.stop is index.step is None:
            return _last_items(trace, known, appended, -index.start)
    if known and (varies or type(index) is int):
        position = index.value if varies else index
        is_direct = appended == [] or (varies and type(sequence) is tuple)
        if is_direct and -len(sequence) <= position < len(sequence):
            known.touched.add(EVERYTHING)
            return trace.list_data.load(known.source, heap.source_of(index), known.real[position], len(sequence))
    if varies and type(sequence) is tuple and is_constant(sequence):
        return trace.numbers.compute(operator.getitem, (sequence, index))
    held = storage(trace, sequence)
    base = torch.Size if type(held) is torch.Size else base_of(held, SEQUENCES)
    found = natively(base.__getitem__, held, as_index(trace, index))
    return trace.numbers.simplify(found) if type(found) is torch.SymInt else found


@intrinsic_each(*methods(ORDERED, "append", "appendleft", "clear", "reverse", "popleft"), set.pop, set.clear)
def _mutate(method: MethodDescriptorType, trace: PythonContext, sequence: Any, *values: Any) -> Any:
    return mutate(trace, method, sequence, *values)


@intrinsic_each(*methods(ORDERED, "pop", "insert", "rotate", "__delitem__", "__imul__"))
def _mutate_at(method: MethodDescriptorType, trace: PythonContext, sequence: Any, *args: Any) -> Any:
    return mutate(trace, method, sequence, *[as_index(trace, index) for index in args[:1]], *args[1:])


@intrinsic_each(*methods(ORDERED, "__setitem__"))
def _setitem(method: Function, trace: PythonContext, sequence: Any, index: Any, value: Any) -> None:
    index = as_index(trace, index)
    mutate(trace, method, sequence, index, trace.items_of(value) if type(index) is slice else value)


@intrinsic_each(*methods(ORDERED, "extend", "extendleft"))
def _extend(method: MethodDescriptorType, trace: PythonContext, sequence: Any, iterable: Any) -> Any:
    if trace.lookup(trace.type_of(iterable), "__next__") is NULL:
        return mutate(trace, method, sequence, trace.items_of(iterable))
    append = getattr(method.__objclass__, method.__name__.replace("extend", "append"))
    return trace.interpret(polyfills.append_each, (append, sequence, iterable), {})


@intrinsic_each(*methods(ORDERED, "__iadd__"))
def _add_in_place(method: MethodDescriptorType, trace: PythonContext, sequence: Any, iterable: Any) -> Any:
    trace.finish(_extend(vars(method.__objclass__)["extend"], trace, sequence, iterable))
    return sequence


@intrinsic(list.__init__)
def _init_list(trace: PythonContext, sequence: Any, iterable: Any = ()) -> None:
    _setitem(list.__setitem__, trace, sequence, slice(None), iterable)


@intrinsic(deque.__init__)
def _init_deque(trace: PythonContext, sequence: Any, iterable: Any = (), maxlen: Any = None) -> None:
    mutate(trace, deque.__init__, sequence, trace.items_of(iterable), as_index(trace, maxlen))


@intrinsic_each(*methods(SEQUENCES, "copy", "__copy__"))
def _copy(method: MethodDescriptorType, trace: PythonContext, sequence: Any) -> Any:
    held = storage(trace, sequence)
    return deque(raw_items(held), held.maxlen) if method.__objclass__ is deque else method.__objclass__(raw_items(held))


@intrinsic_each(*methods(ORDERED, "__add__", "__radd__"))
def _concatenate(method: MethodDescriptorType, trace: PythonContext, left: Any, right: Any) -> Any:
    base = base_of(left, SEQUENCES)
    if base_of(right, SEQUENCES) is not base:
        return NotImplemented
    if method.__name__ == "__radd__":
        left, right = right, left
    items = [*contents(trace, left), *contents(trace, right)]
    if method.__objclass__ is torch.Size:
        return trace.numbers.size(items) if all(trace.type_of(item) is int for item in items) else tuple(items)
    return deque(items, storage(trace, left).maxlen) if base is deque else method.__objclass__(items)


@intrinsic_each(*methods(ORDERED, "__mul__", "__rmul__"))
def _repeat(method: MethodDescriptorType, trace: PythonContext, sequence: Any, count: Any) -> Any:
    if not hasattr(trace.type_of(count), "__index__"):
        return NotImplemented
    return natively(method, storage(trace, sequence), as_index(trace, count))


@intrinsic(*methods(ORDERED, "__contains__"))
def _contains(trace: PythonContext, sequence: Any, value: Any) -> bool:
    items = contents(trace, sequence)
    if type(value) is Variable and all(map(is_constant, items)):
        return trace.numbers.compute(operator.contains, (tuple(items), value))
    return any(trace.equal(item, value) for item in items)


@intrinsic(*methods(ORDERED, "count"))
def _count(trace: PythonContext, sequence: Any, value: Any) -> int:
    return sum(trace.equal(item, value) for item in contents(trace, sequence))


@intrinsic(*methods(ORDERED, "index"))
def _index(trace: PythonContext, sequence: Any, value: Any, start: Any = 0, stop: Any = None) -> int:
    for position, item in list(enumerate(contents(trace, sequence)))[as_index(trace, slice(start, stop))]:
        if trace.equal(item, value):
            return position
    return _fail_to_find(trace, "index", sequence, value)


def _fail_to_find(trace: PythonContext, method: str, sequence: Any, value: Any) -> Any:
    """The message differs by container and by version, and may show the value. An empty container gives it."""
    empty = base_of(sequence, SEQUENCES)()
    return natively(getattr(empty, method), _Shown(trace, value))


class _Shown:
    def __init__(self, trace: PythonContext, value: Any) -> None:
        self.trace, self.value = trace, value

    def __repr__(self) -> str:
        return self.trace.numbers.fix(self.trace.call(repr, self.value))


@intrinsic_each(*methods(ORDERED, "remove"))
def _remove(method: MethodDescriptorType, trace: PythonContext, sequence: Any, value: Any) -> None:
    for position, item in enumerate(list(contents(trace, sequence))):
        if trace.equal(item, value):
            return mutate(trace, vars(method.__objclass__)["__delitem__"], sequence, position)
    return _fail_to_find(trace, "remove", sequence, value)


@intrinsic_each(*methods(ORDERED, "__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"))
def _compare(method: MethodDescriptorType, trace: PythonContext, left: Any, right: Any) -> Any:
    if base_of(right, SEQUENCES) is not base_of(left, SEQUENCES):
        return NotImplemented
    compare = getattr(operator, method.__name__)
    ours, theirs = contents(trace, left), contents(trace, right)
    is_equality = compare in (operator.eq, operator.ne)
    if not is_equality or len(ours) == len(theirs):
        for first, second in zip(ours, theirs):
            if not trace.equal(first, second):
                return compare is operator.ne if is_equality else trace.call(compare, first, second)
    return compare(len(ours), len(theirs))


class _SortKey:
    def __init__(self, trace: PythonContext, key: Any) -> None:
        self.trace, self.key = trace, key

    def __lt__(self, other: _SortKey) -> bool:
        return self.trace.truth(self.trace.call(operator.lt, self.key, other.key))


@intrinsic(list.sort)
def _sort(trace: PythonContext, sequence: Any, *, key: Any = None, reverse: Any = False) -> None:
    items, is_reversed = list(contents(trace, sequence)), trace.truth(reverse)
    keys = items if key is None else [trace.call(key, item) for item in items]
    trace.list_data.before_sorting(keys)
    order = sorted(range(len(items)), key=lambda at: _SortKey(trace, keys[at]), reverse=is_reversed)
    ordered = [items[at] for at in order]
    mutate(trace, list.__setitem__, sequence, slice(None), ordered)


@intrinsic(torch.Size.numel)
def _numel(trace: PythonContext, size: torch.Size) -> Any:
    product: Any = 1
    for extent in size:
        product *= extent
    return trace.numbers.simplify(product)


@intrinsic(torch.Size)
def _make_size(trace: PythonContext, iterable: Any = ()) -> torch.Size:
    return trace.numbers.size([trace.call(operator.index, item) for item in trace.items_of(iterable)])


@intrinsic(operations.unpack)
def _unpack(trace: PythonContext, iterable: Any, count: int) -> Any:
    if type(iterable) in ORDERED and len(items := contents(trace, iterable)) == count:
        return tuple(map(trace.numbers.simplify, items))
    return trace.interpret(operations.unpack, (iterable, count), {})


def _members(trace: PythonContext, iterable: Any) -> list:
    return [as_key(trace, item) for item in trace.items_of(iterable)]


@intrinsic_each(*SETS)
def _make_set(kind: type, trace: PythonContext, iterable: Any = ()) -> Any:
    if type(iterable) in SETS:
        return kind(storage(trace, iterable))  # a copy of a set keeps the order of the original
    return kind(_members(trace, iterable))


@intrinsic(*methods(SETS, "__contains__"))
@transcribed
def _has_member(trace: PythonContext, members: Any, value: Any) -> bool:
    known, value = _from_outside(trace, members), key_in(trace, members, value)
    if known and type(members) is set and not known.written and (is_constant(value) or type(value) is Variable):
        known.touched.add(EVERYTHING)
        is_member = trace.heap.real_of(value) in members
        trace.heap.guard(Check.HAS if is_member else Check.LACKS, known.source, trace.heap.source_of(value))
        return is_member
    held = storage(trace, members)
    return base_of(held, SETS).__contains__(held, as_key(trace, value))


@intrinsic_each(set.add, set.discard, set.remove)
def _mutate_member(method: MethodDescriptorType, trace: PythonContext, members: Any, value: Any) -> None:
    mutate(trace, method, members, as_key(trace, key_in(trace, members, value)))


_SET_WRITERS = ("__init__", "update", "difference_update", "intersection_update", "symmetric_difference_update")
_SET_READERS = ("union", "intersection", "difference", "symmetric_difference", "issubset", "issuperset", "isdisjoint")
_SET_OPERATORS = [f"__{side}{name}__" for side in ("", "r", "i") for name in ("or", "and", "sub", "xor")]


@intrinsic_each(*methods(SETS, *_SET_WRITERS, *_SET_READERS))
def _combine(method: MethodDescriptorType, trace: PythonContext, members: Any, *iterables: Any) -> Any:
    others = [_make_set(set, trace, other) if type(other) in SETS else _members(trace, other) for other in iterables]
    if method.__name__ in _SET_WRITERS:
        return mutate(trace, method, members, *others)
    return natively(method, storage(trace, members), *others)


@intrinsic_each(*methods(SETS, *_SET_OPERATORS, "__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"))
def _set_operator(method: MethodDescriptorType, trace: PythonContext, members: Any, other: Any) -> Any:
    if base_of(other, SETS) is None:
        return NotImplemented
    if method.__name__.startswith("__i"):
        return mutate(trace, method, members, set(contents(trace, other)))
    return natively(method, storage(trace, members), storage(trace, other))
