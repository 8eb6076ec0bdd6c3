"""Dicts of every builtin kind. One from outside is read key by key, with the trace's own writes laid over it."""

import dataclasses
import itertools
import operator
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from types import MappingProxyType, MethodDescriptorType, MethodType
from typing import Any

from compiler.bytecode import operations
from compiler.bytecode.instructions import DONE, NULL
from compiler.bytecode.machine import Raised
from compiler.guards.checks import Check
from compiler.tracer.core.breaks import Break
from compiler.tracer.core.heap import EVERYTHING, Known, viewed
from compiler.tracer.core.reads import entry_of
from compiler.tracer.core.registry import intrinsic, intrinsic_each, methods
from compiler.tracer.core.transcript import transcribed
from compiler.tracer.core.values import DICT_VIEWS, Function, Identity, Variable, is_constant
from compiler.tracer.python.context import PythonContext
from compiler.tracer.python.plain import as_key, key_in, natively

KINDS = (dict, OrderedDict, defaultdict, MappingProxyType)


def is_dict(value: Any) -> bool:
    return issubclass(type(value), KINDS)


def _base(mapping: Any) -> Any:
    return OrderedDict if issubclass(type(mapping), OrderedDict) else dict


def _unwrap(trace: PythonContext, mapping: Any) -> tuple[Any, Known | None]:
    known = trace.heap.known.get(id(mapping))
    if known is None and type(mapping) is MappingProxyType:
        return _unwrap(trace, viewed(mapping))
    if known is not None and known.blind:
        _settle_keys(trace, known)
    return mapping, known


def _settle_keys(trace: PythonContext, known: Known) -> None:
    """The dict is used again after writes under changing keys, so those keys matter after all."""
    pending, known.blind = known.blind, []
    for key, value in pending:
        put(trace, known.value, as_key(trace, key), value, commit=False)


def raw_keys(mapping: Any) -> list:
    return list(mapping if type(mapping) is MappingProxyType else _base(mapping).__iter__(mapping))


@transcribed
def get(trace: PythonContext, mapping: Any, key: Any) -> Any:
    """The value at `key`, or NULL."""
    value = _value_at(trace, mapping, key)
    if trace.reads.is_listening:
        trace.reads.note_entry(_unwrap(trace, mapping)[0], key)
    return value


def _value_at(trace: PythonContext, mapping: Any, key: Any) -> Any:
    mapping, known = _unwrap(trace, mapping)
    if type(key) is not str:
        key = key_in(trace, mapping, key)
    if known is None:
        return dict.get(mapping, key if type(key) is str else as_key(trace, key), NULL)
    heap = trace.heap
    if type(key) is Variable and not known.writes:
        known.touched.add(EVERYTHING)
    else:
        key = key if type(key) is str else as_key(trace, key)
        known.touched.add(key)
        if key in known.writes:
            return known.writes[key]
        if type(key) is not str and not heap.has_source(key) and not _equals_by_value(key):
            if not _holds_new_object(trace, key):
                raise Break("object", "a key that is made here from objects")
            return NULL
    key_source, kind = heap.source_of(key), type(mapping)
    real = (kind if kind is MappingProxyType else dict).get(mapping, heap.real_of(key), NULL)
    if kind is dict or kind is OrderedDict or kind is MappingProxyType:
        if real is NULL:
            heap.guard(Check.LACKS, known.source, key_source)
            return NULL
        return heap.load(heap.sources.item(known.source, key_source), real)
    if real is not NULL:
        trace.literals.add_key(key)
    return heap.load(heap.sources.entry(known.source, key_source), real)


def _equals_by_value(key: Any) -> bool:
    """Whether a key that the trace has made could equal one from outside."""
    if issubclass(type(key), tuple):
        return all(is_constant(item) or _equals_by_value(item) for item in tuple.__iter__(key))
    return dataclasses.is_dataclass(key) and type(key).__hash__ is not object.__hash__


def _holds_new_object(trace: PythonContext, key: Any) -> bool:
    """Whether a key is, or holds, an object that the trace has made and that equals only itself."""
    if issubclass(type(key), tuple):
        return any(_holds_new_object(trace, item) for item in tuple.__iter__(key))
    if type(key) is Identity:
        return _holds_new_object(trace, key.target)
    return type(key) is not MethodType and not trace.heap.has_source(key) and not _equals_by_value(key)


@transcribed
def has(trace: PythonContext, mapping: Any, key: Any) -> bool:
    """Whether a key is there. Unlike `get`, this does not make the value matter."""
    mapping, known = _unwrap(trace, mapping)
    if known is None or type(key) is not str or key in known.writes or type(mapping) not in KINDS:
        return get(trace, mapping, key) is not NULL
    if trace.reads.is_listening:
        trace.reads.note(entry_of, mapping, key)
    known.touched.add(key)
    if key in mapping:
        trace.literals.add_key(key)
    trace.heap.guard(Check.HAS if key in mapping else Check.LACKS, known.source, trace.heap.source_of(key))
    return key in mapping


def put(trace: PythonContext, mapping: Any, key: Any, value: Any, commit: bool = True) -> None:
    """Set the value at `key`. NULL deletes it, and the caller has made sure that it is there."""
    known, base = trace.heap.known.get(id(mapping)), _base(mapping)
    key = key_in(trace, mapping, key)
    if known and type(key) is Variable and value is not NULL and not known.source.is_scope:
        known.blind.append((key, value))  # a table that is only filled must not make each key a recompile
        known.touched.add(EVERYTHING)
        known.written = True
        trace.heap.effect(base.__setitem__, mapping, key, value)
        return
    if known and known.blind:
        _settle_keys(trace, known)
    key = as_key(trace, key)
    change = (base.__delitem__, mapping, key) if value is NULL else (base.__setitem__, mapping, key, value)
    if known is None:
        change[0](*change[1:])
        return
    if type(key) is str:
        trace.families.note_replaced(known.real.get(key) if type(known.real) in KINDS else None, value)
    known.writes[key] = value
    known.touched.add(key)
    known.written = True
    order = (OrderedDict.pop, (key, None)) if value is NULL else (OrderedDict.setdefault, (key,))
    if known.contents is None:
        known.deferred.append(order)
    else:
        order[0](known.contents, *order[1])
    if commit:
        trace.heap.effect(*change)


@transcribed
def keys(trace: PythonContext, mapping: Any) -> list:
    mapping, known = _unwrap(trace, mapping)
    if trace.reads.is_listening:
        trace.reads.note(raw_keys, mapping)
    return raw_keys(mapping) if known is None else list(_order(trace, known))


def _order(trace: PythonContext, known: Known) -> OrderedDict:
    if known.contents is None:
        heap, sources = trace.heap, trace.heap.sources
        trace.list_data.before_listing(known.source, known.real)
        found = raw_keys(known.real)
        trace.literals.add_keys(found)
        label = f"list({known.source.label})"
        source = sources.apply(list if type(known.real) in KINDS else raw_keys, known.source, label=label)
        if all(map(is_constant, found)):
            heap.guard(Check.EQUAL if all(type(key) is str for key in found) else Check.BITS, source, found, "keys")
        else:
            heap.guard(Check.EQUAL, sources.apply(len, source), len(found), "keys")
            loaded = (heap.load(sources.item(source, sources.constant(at)), key) for at, key in enumerate(found))
            found = [as_key(trace, key) for key in loaded]
        known.contents = OrderedDict.fromkeys(found)
        for change, args in known.deferred:
            change(known.contents, *args)
        known.touched.add(EVERYTHING)
    return known.contents


def pairs(trace: PythonContext, mapping: Any) -> list[tuple[Any, Any]]:
    return [(key, get(trace, mapping, key)) for key in keys(trace, mapping)]


@intrinsic(*methods(KINDS, "__len__"))
@transcribed
def length(trace: PythonContext, mapping: Any) -> int:
    mapping, known = _unwrap(trace, mapping)
    if trace.reads.is_listening:
        trace.reads.note(raw_keys, mapping)
    if known is None:
        return dict.__len__(mapping)
    if known.written or known.contents is not None or type(mapping) not in KINDS:
        return len(_order(trace, known))
    known.touched.add(EVERYTHING)
    if mapping:
        trace.heap.guard(Check.EQUAL, trace.heap.sources.apply(len, known.source), len(mapping), "keys")
    else:
        trace.heap.guard(Check.FALSE, known.source)
    return len(mapping)


@transcribed
def view_items(trace: PythonContext, view: Any) -> list:
    mapping, kind = viewed(view), DICT_VIEWS[type(view)][1]
    if kind == "keys":
        return keys(trace, mapping)
    found = _numbered_pairs(trace, mapping) or pairs(trace, mapping)
    return [pair if kind == "items" else pair[1] for pair in found]


def _numbered_pairs(trace: PythonContext, mapping: Any) -> list[tuple[Any, Any]]:
    """The items of a dict keyed by ints, with the keys as numbers that may change. Like layers differ in hook ids."""
    known = trace.heap.known.get(id(mapping))
    if known is None or known.written or type(mapping) not in KINDS or not all(type(key) is int for key in mapping):
        return []
    if not length(trace, mapping):
        return []
    heap, sources = trace.heap, trace.heap.sources
    listed = sources.apply(list, known.source)
    numbers = [heap.load(sources.item(listed, sources.constant(at)), key) for at, key in enumerate(mapping)]
    return [(number, get(trace, mapping, number)) for number in numbers]


def pairs_from(trace: PythonContext, source: Any) -> Iterable[tuple[Any, Any]]:
    """What `dict(source)` would hold."""
    if type(source) in KINDS:
        return pairs(trace, source)
    if trace.call(hasattr, source, "keys"):
        names = trace.items_of(trace.call(trace.call(getattr, source, "keys")))
        return [(name, trace.call(operator.getitem, source, name)) for name in names]
    return _each_pair(trace, trace.call(iter, source))


def _each_pair(trace: PythonContext, iterator: Any) -> Iterator[tuple[Any, Any]]:
    """One at a time, since the code that makes a pair may look at the dict that they go into."""
    while (pair := trace.finish(trace.advance(iterator, None))) is not DONE:
        try:
            unpacked = trace.call(operations.unpack, pair, 2)
        except Raised:
            raise Break("op-error", "a dict is made from something other than pairs") from None
        yield unpacked


@intrinsic(*methods(KINDS, "__getitem__"))
def getitem(trace: PythonContext, mapping: Any, key: Any) -> Any:
    value = get(trace, mapping, key)
    if value is not NULL:
        return value
    if type(mapping) is not dict and trace.lookup(type(mapping), "__missing__") is not NULL:
        return trace.call_special(mapping, "__missing__", key)
    raise Raised(KeyError(key))


@intrinsic(defaultdict.__missing__)
def _missing(trace: PythonContext, mapping: Any, key: Any) -> Any:
    factory = trace.call(getattr, mapping, "default_factory")
    if factory is None:
        raise Raised(KeyError(key))
    value = trace.call(factory)
    trace.call(operator.setitem, mapping, key, value)
    return value


@intrinsic(*methods(KINDS, "get"))
def _get(trace: PythonContext, mapping: Any, key: Any, default: Any = None) -> Any:
    value = get(trace, mapping, key)
    return default if value is NULL else value


intrinsic(*methods(KINDS, "__contains__"))(has)
intrinsic(*methods(KINDS, "__setitem__"))(put)


@intrinsic(*methods(KINDS, "__delitem__"))
def _delitem(trace: PythonContext, mapping: Any, key: Any) -> None:
    if not has(trace, mapping, key):
        raise Raised(KeyError(key))
    put(trace, mapping, key, NULL)


@intrinsic(*methods(KINDS, "pop"))
def _pop(trace: PythonContext, mapping: Any, key: Any, default: Any = NULL) -> Any:
    value = get(trace, mapping, key)
    if value is not NULL:
        put(trace, mapping, key, NULL)
        return value
    if default is NULL:
        raise Raised(KeyError(key))
    return default


@intrinsic(*methods(KINDS, "popitem"))
def _popitem(trace: PythonContext, mapping: Any, last: bool = True) -> Any:
    if not (found := keys(trace, mapping)):
        natively(_base(mapping)().popitem)
    key = found[-1 if trace.truth(last) else 0]
    return key, _pop(trace, mapping, key)


def _store(trace: PythonContext, mapping: Any, key: Any, value: Any) -> None:
    """Unlike dict's, the methods of OrderedDict go through a subclass's `__setitem__`."""
    if _base(mapping) is OrderedDict and type(mapping) is not OrderedDict:
        trace.call(operator.setitem, mapping, key, value)
    else:
        put(trace, mapping, key, value)


@intrinsic(*methods(KINDS, "setdefault"))
def _setdefault(trace: PythonContext, mapping: Any, key: Any, default: Any = None) -> Any:
    value = get(trace, mapping, key)
    if value is NULL:
        _store(trace, mapping, key, value := default)
    return value


@intrinsic(*methods((dict, OrderedDict), "update", "__init__"))
def update(trace: PythonContext, mapping: Any, source: Any = NULL, /, **keywords: Any) -> None:
    for key, value in itertools.chain(() if source is NULL else pairs_from(trace, source), keywords.items()):
        _store(trace, mapping, key, value)


@intrinsic(defaultdict.__init__)
def _init_defaultdict(trace: PythonContext, mapping: Any, factory: Any = None, /, *args: Any, **keywords: Any) -> None:
    trace.call(setattr, mapping, "default_factory", factory)
    update(trace, mapping, *args, **keywords)


@intrinsic(dict)
def make_dict(trace: PythonContext, source: Any = NULL, /, **keywords: Any) -> dict:
    if type(source) is dict and id(source) not in trace.heap.known:
        return source | keywords
    made: dict = {}
    update(trace, made, source, **keywords)
    return made


@intrinsic(operations.build_dict)
def _build_dict(trace: PythonContext, *items: Any) -> dict:
    return {as_key(trace, key): value for key, value in zip(items[::2], items[1::2])}


@intrinsic(operations.build_keyed_dict)
def _build_keyed_dict(trace: PythonContext, *items: Any) -> dict:
    return dict(zip(items[-1], items))


@intrinsic_each(operations.merge_keywords, operations.update_dict)
def _merge(function: Function, trace: PythonContext, target: Any, source: Any) -> Any:
    if type(source) not in KINDS or id(target) in trace.heap.known:
        return trace.interpret(function, (target, source), {})
    return natively(function, target, dict(pairs(trace, source)))


@intrinsic(*methods(KINDS, "clear"))
def _clear(trace: PythonContext, mapping: Any) -> None:
    for key in keys(trace, mapping):
        put(trace, mapping, key, NULL)


@intrinsic_each(*methods(KINDS, "copy", "__copy__"))
def _copy(method: MethodDescriptorType, trace: PythonContext, mapping: Any) -> Any:
    if method.__objclass__ is defaultdict:
        return trace.call(type(mapping), trace.call(getattr, mapping, "default_factory"), mapping)
    made = trace.call(type(mapping)) if method.__objclass__ is OrderedDict else {}
    for key, value in pairs(trace, mapping):
        _store(trace, made, key, value)
    return made


@intrinsic(*methods(KINDS, "fromkeys"))
def _fromkeys(trace: PythonContext, kind: type, iterable: Any, value: Any = None) -> Any:
    made = trace.call(kind)
    for key in trace.items_of(iterable):
        trace.call(operator.setitem, made, key, value)
    return made


@intrinsic(OrderedDict.move_to_end)
def _move_to_end(trace: PythonContext, mapping: Any, key: Any, last: bool = True) -> None:
    key, last, known = as_key(trace, key), trace.truth(last), _unwrap(trace, mapping)[1]
    natively(OrderedDict.move_to_end, mapping if known is None else _order(trace, known), key, last)
    if known is not None:
        known.written = True
        trace.heap.effect(OrderedDict.move_to_end, mapping, key, last)


@intrinsic_each(*methods(KINDS, "keys", "values", "items"))
def _view(method: MethodDescriptorType, trace: PythonContext, mapping: Any) -> Any:
    """A real view, of which only the dict and the kind are ever used."""
    if type(mapping) is MappingProxyType:
        mapping, _ = _unwrap(trace, mapping)
    if type(mapping) is MappingProxyType:
        mapping = dict(pairs(trace, mapping))
    return getattr(_base(mapping), method.__name__)(mapping)


@intrinsic_each(*methods(KINDS, "__eq__", "__ne__"))
def _equal(method: MethodDescriptorType, trace: PythonContext, left: Any, right: Any) -> Any:
    if not is_dict(right):
        return NotImplemented
    ours, theirs = keys(trace, left), keys(trace, right)
    ordered = _base(left) is _base(right) is OrderedDict
    equal = (ours == theirs if ordered else set(ours) == set(theirs)) and all(
        trace.equal(get(trace, left, key), get(trace, right, key)) for key in ours
    )
    return equal == (method.__name__ == "__eq__")


@intrinsic(*methods(KINDS, "__or__"))
def _union(trace: PythonContext, left: Any, right: Any) -> Any:
    if not is_dict(right):
        return NotImplemented
    made = trace.call_special(left, "copy")
    update(trace, made, right)
    return made


@intrinsic(*methods((dict, OrderedDict), "__ior__"))
def _update_in_place(trace: PythonContext, left: Any, right: Any) -> Any:
    update(trace, left, right)
    return left


_VIEWS = tuple(kind for kind, (base, _) in DICT_VIEWS.items() if base is dict)
_SET_OPERATORS = ("__and__", "__or__", "__sub__", "__xor__", "__rand__", "__ror__", "__rsub__", "__rxor__")
_SET_TESTS = ("__eq__", "__ne__", "__le__", "__lt__", "__ge__", "__gt__", "isdisjoint")


@intrinsic(*methods(_VIEWS, "__len__"))
def _view_length(trace: PythonContext, view: Any) -> int:
    return length(trace, viewed(view))


@intrinsic(type({}.keys()).__contains__)
def _view_has(trace: PythonContext, view: Any, key: Any) -> bool:
    return has(trace, viewed(view), key)


@intrinsic(type({}.items()).__contains__)
def _view_has_item(trace: PythonContext, view: Any, item: Any) -> bool:
    return any(trace.equal(pair, item) for pair in view_items(trace, view))


@intrinsic_each(*methods(_VIEWS, *_SET_OPERATORS, *_SET_TESTS))
def _view_as_set(method: MethodDescriptorType, trace: PythonContext, view: Any, other: Any) -> Any:
    is_set = type(other) in DICT_VIEWS or isinstance(other, set | frozenset)
    if not is_set and method.__name__ in _SET_TESTS[:-1]:
        return NotImplemented
    return getattr(set, method.__name__)(trace.call(set, view), trace.call(set, other))
