"""Each feature of Python traces to one graph, and gives CPython's result."""

import abc
import collections
import contextlib
import dataclasses
import enum
import functools
import itertools
import operator
import sys
import types
import typing

import pytest
import torch

from tests.programs import assert_one_graph, compare

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


class Colour(enum.Enum):
    RED = 1
    GREEN = 2

    def scale(self):
        return self.value * 10


class Level(enum.IntFlag):
    LOW = 1
    HIGH = 2


class Mode(enum.StrEnum):
    SUM = "sum"


@dataclasses.dataclass
class Pair:
    left: object
    right: object = 2
    extras: list = dataclasses.field(default_factory=list)

    def __post_init__(self):
        self.total = self.left + self.right


@dataclasses.dataclass(frozen=True, slots=True, order=True)
class Frozen:
    first: int
    second: int = 0


class Point(typing.NamedTuple):
    x: object
    y: object = 1

    def norm(self):
        return self.x * self.x + self.y


class Slotted:
    __slots__ = ("a", "b")

    def __init__(self, a):
        self.a = a


class Doubling:
    def __set_name__(self, owner, name):
        self.name = "_" + name

    def __get__(self, instance, owner):
        return self if instance is None else getattr(instance, self.name) * 2

    def __set__(self, instance, value):
        setattr(instance, self.name, value)


class Base(abc.ABC):
    count = 3

    @abc.abstractmethod
    def act(self, x):
        return x + self.count

    @classmethod
    def make(cls, *args):
        return cls(*args)

    @staticmethod
    def twice(x):
        return 2 * x


class Derived(Base):
    doubled = Doubling()

    def __init__(self, gain):
        super().__init__()
        self.gain = self.doubled = gain

    def act(self, x):
        return super().act(x) * self.gain

    @property
    def half(self):
        return self.gain / 2

    @half.setter
    def half(self, value):
        self.gain = value * 2

    @functools.cached_property
    def dear(self):
        return self.gain + 100

    def __getattr__(self, name):
        if name.startswith("auto_"):
            return len(name)
        raise AttributeError(name)


@functools.total_ordering
class Vector:
    def __init__(self, *items):
        self.items = list(items)

    def __add__(self, other):
        return Vector(*map(operator.add, self.items, other.items)) if isinstance(other, Vector) else NotImplemented

    def __rmul__(self, scale):
        return Vector(*(scale * item for item in self.items))

    def __neg__(self):
        return -1 * self

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]

    def __eq__(self, other):
        return len(self) == len(other)

    def __lt__(self, other):
        return len(self) < len(other)

    def __call__(self, x):
        return x * len(self)

    def __format__(self, spec):
        return f"<{len(self)}{spec}>"

    def __repr__(self):
        return "Vector"


class Countdown:
    def __init__(self, start):
        self.left = start

    def __iter__(self):
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        self.left -= 1
        return self.left


class Recording:
    def __init__(self, log, swallow=False):
        self.log, self.swallow = log, swallow

    def __enter__(self):
        self.log.append("enter")
        return self

    def __exit__(self, kind, error, traceback):
        self.log.append(kind and kind.__name__)
        return self.swallow


class AttributeDict(dict):
    __getattr__ = dict.__getitem__

    def __missing__(self, key):
        return 7


class CustomError(ValueError):
    def __init__(self, code):
        super().__init__(f"code {code}")
        self.code = code


TABLE = {"a": 1, "b": (2, 3.5), 4: None}
NAMES = {"x", "y"}


@program
def closures_and_nonlocal(x):
    total = 0

    def add(amount=1, *, times=2):
        nonlocal total
        total += amount * times
        return lambda: x * total

    first = add()
    add(3, times=1)
    return first(), [(lambda k=k: k + total)() for k in range(3)]


@program
def recursion(x):
    def power(n):
        return x if n == 0 else power(n - 1) * 2

    return power(5)


@program
def comprehensions(x):
    rows = [[i * j for j in range(3) if j != 1] for i in range(2)]
    return (
        x + 1,
        rows,
        {k: v for k, v in zip("ab", rows, strict=True) if v},
        {n % 2 for n in range(5)},
        sum(r for r in x),
    )


@program
def generators(x):
    def inner():
        received = yield x
        yield received * 2
        return 5

    def outer():
        result = yield from inner()
        yield from [result, result + 1]

    generator = outer()
    return [next(generator), generator.send(x + 1), *generator, next(generator, "end")]


@program
def generator_throw_and_close(x):
    log = []

    def worker():
        try:
            yield 1
        except KeyError:
            yield 2
        finally:
            log.append("closed")

    def delegate():
        yield from worker()

    first, second = worker(), delegate()
    items = [next(first), first.throw(KeyError("k")), next(second), second.throw(KeyError)]
    first.close()
    second.close()
    return x * 2, items, log


@program
def with_blocks(x):
    log = []
    with Recording(log) as first, Recording(log, swallow=True):
        x = x + 1
        raise KeyError("swallowed")
    with contextlib.suppress(ZeroDivisionError), contextlib.nullcontext(3) as three:
        x = x * three
        x = x * (1 / 0)
    with contextlib.ExitStack() as stack:
        stack.enter_context(Recording(log))
        stack.callback(log.append, "callback")
    return x, log, first.swallow


@program
def generator_context_manager(x):
    log = []

    @contextlib.contextmanager
    def guard():
        try:
            yield 2
        except IndexError:
            log.append("caught")
        finally:
            log.append("left")

    with guard() as factor:
        x = x * factor
    with guard():
        [][0]
    return x, log


@program
def exceptions(x):
    log = []
    for key in ("a", "missing", 4):
        try:
            try:
                x = x + TABLE[key]
            except KeyError as error:
                raise CustomError(3) from error
            finally:
                log.append(key)
        except (CustomError, TypeError) as error:
            log.append((error.code, str(error), repr(error.__cause__), sys.exc_info()[0].__name__))
            break
        else:
            log.append("fine")
    try:
        assert not log, "not empty"
    except AssertionError as error:
        log.append(error)
    return x, log


@program
def return_in_finally_and_loop_else(x):
    def pick():
        for n in range(5):
            try:
                if n < 2:
                    continue
                return n
            finally:
                x.add_(1)
        return None

    n = 0
    while n < 3:
        n += 1
    else:
        n += 10
    return pick(), n


@program
def match_statement(x):
    def classify(value):
        match value:
            case [first, *rest] if rest:
                return first + len(rest)
            case {"k": inner, **others}:
                return inner + len(others)
            case Point(x=0):
                return "origin"
            case Pair(left, right=3):
                return left
            case Colour.RED | None:
                return "red"
            case int(n) | float(n):
                return n
            case torch.Tensor(ndim=2):
                return value * 2
            case _:
                return "other"

    return [classify(v) for v in ([1, 2, 3], {"k": 1, "z": 2}, Pair(1, 3), Colour.RED, None, 2.5, x, "text", ())]


@program
def formatting(x):
    name, width = "w", 6
    text = f"{name!r:>{width}} {3.14159:.2f} {x.shape} {x.dtype} {[1, (2,)]} {Vector(1):q} {Colour.RED} {width=}"
    return x + 1, text, "%s-%03d" % (name, width), "{} {k}".format(1, k=x.ndim), ",".join(map(str, x.shape))  # noqa: UP031, UP032


@program
def string_methods(x):
    words = "b_a c".replace(" ", "_").upper().split("_")
    return x * len(words), sorted(words), "a" in "cat", "abc"[::-1], int("12"), float("1e-3"), b"x", str(None)


@program
def star_arguments(x):
    def gather(a, /, b, *rest, c=3, **named):
        return a, b, rest, c, named

    first, *middle, last = range(5)
    (p, q), r = x, 1
    return gather(*[x * 2, 1], *middle, a=1, z=last), (*middle, first), {**TABLE, "a": 0}, p + q + r


@program
def classes_and_descriptors(x):
    item = Derived.make(3)
    item.half = 4
    before = item.dear
    item.gain = 1
    del item._doubled
    item.doubled = 5
    found = item.doubled, item.half, before, item.dear, item.auto_x, hasattr(item, "other"), getattr(item, "no", 0)
    return item.act(x), Base.twice(x), found, isinstance(item, Base), issubclass(Derived, Base | int), item


@program
def slots(x):
    item = Slotted(x * 2)
    missing = hasattr(item, "b")
    item.b = 1
    del item.b
    return item.a, missing, hasattr(item, "b"), hasattr(item, "__dict__")


@program
def operators_of_classes(x):
    v = 2 * Vector(x, 1) + -Vector(x, 2)
    v += v
    return list(v), v(x), bool(Vector()), v >= Vector(), v != Vector(1), 0 in Vector(1, 0), list(reversed(v)), repr(v)


@program
def iterator_protocol(x):
    counter = Countdown(4)
    return x * next(counter), list(counter), next(counter, None), list(iter([3, 2, 1].pop, 2))


@program
def dataclass_instances(x):
    pair = Pair(x * 2)
    pair.extras.append(1)
    changed = dataclasses.replace(pair, right=5)
    fields = [field.name for field in dataclasses.fields(pair)]
    return pair, changed.total, fields, Frozen(1) < Frozen(1, 2), Frozen(3), dataclasses.asdict(Frozen(4))


@program
def named_tuples(x):
    point = Point(x + 1)
    values, indices = best = x.max(dim=1)
    return point, point.norm(), point._replace(y=2)._asdict(), point[1:], best, best.values + values + indices


@program
def enums(x):
    table = {Colour.RED: 1, Colour.GREEN: 2}
    members = [colour.name for colour in Colour]
    flags = Level.LOW | Level.HIGH
    return x * Colour(2).scale() * Level.HIGH, table[Colour["RED"]], members, Mode.SUM == "sum", Level.LOW in flags


@program
def sets(x):
    seen = {1, 2} | {3}
    seen.add(4)
    seen -= {1}
    tensors = {x, x}
    return x + len(tensors), seen, seen & frozenset([2, 9]), "x" in NAMES, sorted(NAMES - {"x"}), seen.issuperset([2])


@program
def dicts(x):
    table = dict(TABLE, c=x * 2)
    table.setdefault("d", []).append(table.pop("a"))
    table |= {"e": 1}
    del table[4]
    views = list(reversed(table)), table.keys() & {"b"}, ("e", 1) in {"e": 1}.items(), len(table.values())
    return table, views, dict.fromkeys("ab", 0), table.popitem(), dict(TABLE) == TABLE, TABLE.get("z")


@program
def collections_module(x):
    ordered = collections.OrderedDict(a=x + 1, b=2)
    ordered.move_to_end("a")
    groups = collections.defaultdict(list)
    groups["k"].append(1)
    window = collections.deque([1, 2], maxlen=2)
    window.append(3)
    window.rotate()
    counts = collections.Counter("abca")
    chain = collections.ChainMap({"a": 1}, {"b": 2})
    return ordered, groups, window, window.maxlen, counts, counts.most_common(1), chain["b"], types.SimpleNamespace(x=x)


@program
def dict_subclass(x):
    config = AttributeDict(scale=3)
    return x * config.scale + config["unknown"], config


@program
def lists(x):
    items = [3, 1, 2] * 2 + [x.ndim]
    items.sort(key=lambda n: -n)
    items.insert(1, items.pop())
    items[1:3] = (9,)
    items.remove(2)
    del items[0]
    return (
        x + 1,
        items,
        items.index(1),
        items.count(2),
        items < [5],
        max(items, key=abs),
        min([], default=0),
        items[::-1],
    )


@program
def functools_module(x):
    @functools.wraps(torch.relu)
    def wrapped(value):
        return value.relu()

    add = functools.partial(functools.partial(torch.add, alpha=2), x)
    order = sorted([1, 3, 2], key=functools.cmp_to_key(lambda a, b: b - a))
    return functools.reduce(operator.mul, [x, x, 2]), add(1), wrapped(x), wrapped.__name__, order


@program
def itertools_module(x):
    parts = [
        itertools.chain([1], (2,)), itertools.chain.from_iterable([[1], [2]]), itertools.product("ab", repeat=2),
        itertools.islice(itertools.count(2), 1, 6, 2), itertools.accumulate([1, 2, 3]), itertools.pairwise("abc"),
        itertools.zip_longest([1], "ab"), itertools.repeat(1, 2), itertools.islice(itertools.cycle("ab"), 3),
        itertools.combinations(range(3), 2), itertools.permutations("ab"), itertools.starmap(pow, [(2, 3)]),
        itertools.takewhile(bool, [1, 0, 1]), itertools.dropwhile(bool, [1, 0, 1]), itertools.compress("ab", [0, 1]),
        ((key, list(group)) for key, group in itertools.groupby("aab")), *itertools.tee([1, 2]), filter(None, [0, 1]),
    ]  # fmt: skip
    return x + 1, [list(part) for part in parts]


@program
def operator_module(x):
    got = (
        operator.itemgetter(1, 0)([x, 2]),
        operator.attrgetter("shape", "T.ndim")(x),
        operator.methodcaller("sum", 0)(x),
    )
    return got, operator.neg(x), operator.contains([1], 1), operator.index(3), operator.concat([1], [2])


@program
def builtins_module(x):
    numbers = divmod(7, 2), round(2.5), round(3.14159, 2), abs(-2), pow(2, 5, 7), hash("a") == hash("a"), chr(ord("a"))
    kinds = callable(x), type(x) is torch.Tensor, isinstance(x.shape, tuple), isinstance([], collections.abc.Sequence)
    return abs(x), numbers, kinds, any(n > 1 for n in x.shape), all([]), id(x) == id(x), list(enumerate("ab", 1))


@program
def annotations_and_imports(x):
    import math
    from os import path

    def scaled(value: torch.Tensor, by: typing.Optional[list[int]] = None) -> "torch.Tensor":  # noqa: UP045
        return typing.cast(torch.Tensor, value) * math.sqrt(2)

    return scaled(x), path.join("a", "b")


@program
def walrus_chains_and_deletion(x):
    if (n := x.shape[0]) > 1 and 0 < n < 5 != n:
        y = x * n
    del n
    try:
        return n  # noqa: F821
    except UnboundLocalError:
        return y, [] or y.ndim - 2 or "last", sorted(locals())


@program
def cyclic_and_shared_results(x):
    shared = [x + 1]
    outer = {"first": shared, "second": shared}
    return outer, outer["first"] is outer["second"]


@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
def test_feature_is_one_graph_with_cpythons_result(function):
    assert_one_graph(compare(function, fullgraph=True))
