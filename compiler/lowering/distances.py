"""Vector norms, the distances between rows that they define, and the gradients of those distances."""

import math
from collections.abc import Sequence

from compiler.loops import expr as ops
from compiler.loops.build import Coords
from compiler.loops.expr import Expr, eq, ne, where
from compiler.loops.index import Size, maximum, minimum
from compiler.loops.program import Array
from compiler.lowering.dtypes import Number
from compiler.lowering.op import Op, broadcast
from compiler.lowering.pointwise import absolute, sign, sqrt
from compiler.lowering.registry import Declined, lowers
from compiler.lowering.rows import Element, Rows


def _fixed(order: Number) -> float:
    if not isinstance(order, int | float):
        raise Declined("the order of the norm changes between calls")
    return order


def _norms(rows: Rows, element: Element, order: float) -> Array:
    if rows.length == 0 and (order < 0 or order == math.inf):
        raise Declined("an empty vector has no norm of this order")
    if order == 0:
        return rows.sum(lambda at: ne(element(at), 0).to(element(at).dtype))
    if math.isinf(order) or rows.length == 1:
        return rows.reduce("max" if order > 0 else "min", lambda at: absolute(element(at)))
    if order == 1:
        return rows.sum(lambda at: absolute(element(at)))
    if order == 2:
        squares = rows.sum(lambda at: element(at) * element(at))
        return rows.map(lambda at: sqrt(squares[at]))
    powers = rows.sum(lambda at: ops.apply("pow", absolute(element(at)), order))
    return rows.map(lambda at: ops.apply("pow", powers[at], 1 / order))


@lowers("linalg_vector_norm", "norm.Scalar", "norm.ScalarOpt_dim", "norm.ScalarOpt_dtype", "norm.ScalarOpt_dim_dtype")
def vector_norm(
    op: Op,
    x: Array,
    order: Number | None = 2,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: object = None,
) -> Array:
    return _norms(Rows.along(op, x, dim), lambda at: x[at].to(op.wide), 2 if order is None else _fixed(order))


def _difference(op: Op, left: Array, right: Array) -> Element:
    """At `(*batch, row of left, row of right, feature)`."""
    if left.dtype != right.dtype or left.dtype not in ops.FLOATS:
        raise Declined("eager measures distances in float32 and float64 only")
    return lambda at: broadcast(left, (*at[:-2], at[-1]), op.dtype) - broadcast(right, (*at[:-3], *at[-2:]), op.dtype)


def _pull(difference: Expr, distance: Expr, order: float) -> Expr:
    """The derivative of a distance by one of the differences that make it up."""
    if order in (0, 1):
        return sign(difference) * order
    if order == math.inf:
        return where(eq(absolute(difference), distance), sign(difference), 0)
    if order == 2:
        return where(eq(distance, 0), 0, difference / distance)
    share = ops.apply("pow", absolute(difference) / distance, order - 1)
    return where(eq(difference, 0) | eq(distance, 0), 0, sign(difference) * share)


@lowers("_cdist_forward")
def distances(op: Op, left: Array, right: Array, order: Number, compute_mode: int | None) -> Array:
    return _norms(Rows(op, (*op.shape, left.shape[-1]), [-1]), _difference(op, left, right), _fixed(order))


@lowers("_cdist_backward")
def distances_backward(op: Op, grad: Array, left: Array, right: Array, order: Number, result: Array) -> Array:
    difference = _difference(op, left, right)
    return Rows(op, (*result.shape, left.shape[-1]), [-2]).sum(
        lambda at: grad[at[:-1]] * _pull(difference(at), result[at[:-1]], _fixed(order))
    )


def _pair_number(first: Size, second: Size, count: Size) -> Size:
    """Where the pair `first < second` comes when the upper triangle is listed by rows."""
    return first * (2 * count - first - 1) // 2 + second - first - 1


@lowers("_pdist_forward")
def pair_distances(op: Op, x: Array, order: Number = 2) -> Array:
    count = x.shape[0]
    square = _norms(Rows(op, (count, *x.shape), [-1]), _difference(op, x, x), _fixed(order))

    def update(at: Coords) -> tuple[Coords, Expr, Expr]:
        first, second = at
        return (_pair_number(first, second, count),), square[(first, second, 0)], ops.holds(second - first - 1)

    return op.scatter(op.zeros(op.shape, op.dtype), (count, count), update)


@lowers("_pdist_backward")
def pair_distances_backward(op: Op, grad: Array, x: Array, order: Number, result: Array) -> Array:
    difference, count = _difference(op, x, x), x.shape[0]

    def term(at: Coords) -> Expr:
        first, second = minimum(at[0], at[1]), maximum(at[0], at[1])
        pair, distinct = (_pair_number(first, second, count),), ops.holds(second - first - 1)
        pull = _pull(difference(at), result.read(pair, distinct), _fixed(order))
        return where(distinct, grad.read(pair, distinct) * pull, 0)

    return Rows(op, (count, *x.shape), [1]).sum(term)
