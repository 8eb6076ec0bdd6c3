"""Corners of the builtins and the standard library, where a stand-in could differ from CPython."""

import bisect
import collections
import contextlib
import copy
import dataclasses
import functools
import heapq
import itertools
import traceback
import types
import typing

import pytest
import torch

import compiler
from tests.programs import assert_compiled, assert_one_graph, compare, compilations

Item = typing.TypeVar("Item")
FACTOR = 1


class Settings(dict):
    __getattr__ = dict.get
    __setattr__ = dict.__setitem__
    __delattr__ = dict.__delitem__


class Box(typing.Generic[Item]):
    def __init__(self, item):
        self.item = item


@dataclasses.dataclass(frozen=True)
class Cell:
    row: int
    kind: str = "a"


Point = collections.namedtuple("Point", "row column")
CELL = Cell(1)
GAINS = {Cell(1): 2.0, Point(1, 2): 3.0, (Cell(2), 1): 4.0}


def records_as_keys(x):
    table = {Cell(1): x * GAINS[Cell(1)] + GAINS[CELL], Cell(2): GAINS[Point(1, 2)] * GAINS[Cell(2), 1]}
    return table[CELL], table, Cell(3) in GAINS, len({Cell(1), CELL}), Cell(1) in set(GAINS)


def containers_grow_as_items_come(x):
    items, table = [1], {}
    items.extend(len(items) for _ in range(2))
    table.update((key, len(table)) for key in "ab")
    with contextlib.suppress(ZeroDivisionError):
        items.extend(1 // divisor for divisor in (1, 0))
    return x + 1, items, table, str(collections.deque(items, 2))


def map_is_no_generator(x):
    quotients = map(divmod, [1, 1], [0, 1])
    with contextlib.suppress(ZeroDivisionError):
        next(quotients)
    return x + 1, list(quotients), list(map(next, [iter([1]), iter([])]))


def heaps_and_bisection(x):
    heap, ordered = [3, 1, 2], [(1,), (3,)]
    heapq.heapify(heap)
    heapq.heappush(heap, 0)
    bisect.insort(ordered, (2,), key=lambda item: item[0])
    return x * heapq.heappop(heap) + bisect.bisect(ordered, (2,)), heap, ordered


def sum_adds_each_item_as_it_comes(x):
    y = x.clone()
    return sum(y.add_(1) for _ in range(3)), sum(value for value in (0.1, 0.2, 0.3, x, 1))


def groups_end_when_the_next_is_taken(x):
    fresh = [(key, list(group)) for key, group in itertools.groupby([1, 3, 2, 5], lambda n: n % 2)]
    return x + 1, fresh, [list(group) for _, group in list(itertools.groupby([1, 1, 2]))]


def reversed_list_is_live(x):
    items, seen = [1, 2, 3], []
    for item in reversed(items):
        items[0] = 9
        seen.append(item)
    return x + 1, seen


def containers_may_not_grow_in_a_loop(x):
    messages = []
    for container, grow in (({1}, set.add), (collections.deque([1, 2]), collections.deque.append)):
        try:
            for item in container:
                grow(container, item + 10)
        except RuntimeError as error:
            messages.append(str(error))
    return x + 1, messages


def attributes_that_are_items(x):
    settings = Settings(old=1)
    settings.gain = 2
    del settings.old
    return x * settings.gain, dict(settings), settings.absent


def copies_and_generics(x):
    state = types.SimpleNamespace(table=collections.OrderedDict(a=x + 1), counts=collections.defaultdict(int, b=1))
    return copy.deepcopy(state), Box[int](x * 2).item, types.SimpleNamespace(a=1) == types.SimpleNamespace(a=1)


def evaluated_text(x):
    layers = types.SimpleNamespace(layer1=torch.sin)  # noqa: F841
    return eval(f"layers.layer{1}")(x), eval(" torch.cos(x) * FACTOR")


@pytest.mark.parametrize(
    "function",
    [
        heaps_and_bisection, sum_adds_each_item_as_it_comes, groups_end_when_the_next_is_taken, reversed_list_is_live,
        containers_may_not_grow_in_a_loop, attributes_that_are_items, copies_and_generics, evaluated_text,
        records_as_keys, containers_grow_as_items_come, map_is_no_generator,
    ],
)  # fmt: skip
def test_is_one_graph(function):
    assert_one_graph(compare(function, fullgraph=True))


FAILING = (
    "(1,).index(2)", "[1].index(2)", "[1].remove(2)", "collections.deque().index(2)", "{}.popitem()", "max([])",
    "min(iter([]))", "reversed(1)", "dict([1])", "isinstance(1, 1)", "1 in object()", "1 + 'a'", "len(1)",
    "sum(['a'], '')",
)  # fmt: skip


@pytest.mark.parametrize("text", FAILING)
def test_caught_error_has_the_message_of_cpython(text):
    failing = eval(f"lambda: {text}")

    def function(x):
        try:
            return failing()
        except Exception as error:
            return x + 1, error

    assert_compiled(compare(function))


def test_traceback_of_a_caught_exception_is_real():
    def function(x):
        try:
            return {}[1]
        except KeyError as error:
            return x + 1, "{}[1]" in traceback.format_exc(), error.__traceback__.tb_lineno

    compare(function)


def test_cached_function_of_a_tensor_runs_once():
    def function(x):
        calls.clear()
        y = x + 1
        return noted(y) + noted(y), doubled(y) is doubled(y), len(calls)

    calls = []
    noted, doubled = functools.cache(lambda y: calls.append(1) or y), functools.cache(lambda y: y * 2)
    assert_compiled(compare(function))


def test_cached_function_sees_the_writes_before_it():
    factor = 1
    scaled = functools.cache(lambda number: number * factor)

    def function(x):
        nonlocal factor
        factor = 3
        return x * scaled(2)

    assert compiler.compile(function, backend="eager")(torch.ones(())) == 6


def test_dict_that_is_filled_under_changing_keys_causes_no_recompiles():
    def function(x):
        features = {}
        for layer in range(20):
            features[f"layer{layer}"] = x = x.sin()
            compiler.graph_break()
        features[layer] = 1
        return features, features[19], list(features)

    report = compare(function)
    assert_compiled(report)
    assert compilations(report) <= 4


def test_tables_keyed_by_id_agree_across_calls_and_breaks():
    def function(x, layer, table):
        seen = {id(layer)}
        table[id(layer)] = table.get(id(layer), 0) + 1
        compiler.graph_break()
        return x * table.pop(id(layer)), id(layer) in seen, id(layer) in set(seen), id(x) in seen

    layer = torch.nn.ReLU()
    assert_compiled(
        compare(function, lambda: (torch.ones(2), layer, {}), lambda: (torch.ones(2), layer, {id(layer): 4}))
    )
