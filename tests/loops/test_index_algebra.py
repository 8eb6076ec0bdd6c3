"""Whatever the algebra simplifies an index to, it has the value that Python's integers give."""

import itertools
import math
import operator
import random

import pytest

from compiler.loops.index import (
    Axis,
    Symbol,
    bounds,
    dense_strides,
    exact_quotient,
    flatten,
    maximum,
    minimum,
    never_negative,
    show,
    stride_along,
    substitute,
    unflatten,
)

CASES = 150
OPERATIONS = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "//": (operator.floordiv, operator.floordiv),
    "%": (operator.mod, operator.mod),
    "min": (minimum, min),
    "max": (maximum, max),
}


class Space:
    """Two symbols and three axes, and random formulas over them, each as an index and as a Python function."""

    def __init__(self, rng):
        self.rng = rng
        self.n, self.m = Symbol("n", 3, low=1), Symbol("m", 4, low=2)
        extents = [2, 3, 4, 6, self.n, self.m, 2 * self.n, self.n * self.m]
        self.axes = [Axis(rng.choice(extents), name) for name in "ijk"]

    def leaf(self, choices):
        index = self.rng.choice(choices)
        return index, lambda point: value_at(index, point)

    def formula(self, depth):
        if depth == 0:
            return self.leaf([*self.axes, *self.axes, self.n, self.m, self.rng.randint(-7, 7)])
        name = self.rng.choice(["+", "+", "+", "-", "*", "*", "//", "//", "%", "%", "min", "max"])
        left, left_value = self.formula(depth - 1)
        if name in ("//", "%") or (name == "*" and self.rng.random() < 0.9):
            right, right_value = self.leaf([1, 2, 3, 4, 6, 12, self.n, self.m, 2 * self.n, self.n * self.m, self.n + 1])
        else:
            right, right_value = self.formula(self.rng.randrange(depth))
        symbolic, plain = OPERATIONS[name]
        return symbolic(left, right), lambda point: plain(left_value(point), right_value(point))

    def points(self, count=12):
        for _ in range(count):
            point = {self.n: self.rng.randint(1, 5), self.m: self.rng.randint(2, 5)}
            for axis in self.axes:
                last = value_at(axis.extent, point) - 1
                point[axis] = self.rng.choice([0, last, self.rng.randint(0, last)])
            yield point


def value_at(index, point):
    return substitute(index, point.__getitem__)


@pytest.mark.parametrize("seed", range(8))
def test_simplifying_keeps_the_value_and_what_is_proved_is_true(seed):
    rng = random.Random(seed)
    for _ in range(CASES):
        space = Space(rng)
        index, plain = space.formula(rng.randint(1, 5))
        low, high = bounds(index)
        for point in space.points():
            value = plain(point)
            assert value_at(index, point) == value, f"{index} at {point}"
            assert low <= value <= high, f"{index} at {point}"
            assert value >= 0 or not never_negative(index), f"{index} at {point}"


@pytest.mark.parametrize("seed", range(3))
def test_a_stride_is_the_change_for_every_step(seed):
    rng = random.Random(seed)
    for _ in range(CASES):
        space = Space(rng)
        index, plain = space.formula(rng.randint(1, 3))
        for axis, point in itertools.product(space.axes, space.points(4)):
            stride = stride_along(index, axis)
            if stride is not None and point[axis] > 0:
                assert plain(point) - plain(point | {axis: point[axis] - 1}) == value_at(stride, point)


@pytest.mark.parametrize("seed", range(3))
def test_flattening_undoes_unflattening_without_a_division(seed):
    rng = random.Random(seed)
    n, m = Symbol("n", 3, low=2), Symbol("m", 4, low=2)
    for _ in range(CASES):
        shape = [rng.choice([1, 2, 3, 8, n, m, 2 * n]) for _ in range(rng.randint(1, 4))]
        position = Axis(math.prod(shape))
        if position.extent != 1:
            assert flatten(unflatten(position, shape), dense_strides(shape)) == position, shape


def test_splitting_a_merged_dimension_gives_the_axes_back():
    n = Symbol("n", 5, low=2)
    rows, columns = Axis(n, "row"), Axis(4 * n, "column")
    assert unflatten(rows * 4 * n + columns, [n, 4 * n]) == (rows, columns)


def test_equal_polynomials_are_equal_and_print_alike():
    n, i = Symbol("n", 5), Axis(8)
    left, right = (i + 1) * (n - 2), n * i - 2 + n - i * 2
    assert left == right and hash(left) == hash(right)
    assert show(left, repr) == show(right, repr)
    assert left - right == 0


def test_a_quotient_is_exact_only_when_that_is_certain():
    n, m = Symbol("n", 4), Symbol("m", 2)
    assert exact_quotient(6 * n * m, 2 * m) == 3 * n
    assert exact_quotient(n, m) is None
    assert exact_quotient(3 * n, 2) is None
