"""Sums, extremes and their positions, and variances."""

import functools
import math
from collections.abc import Sequence

import torch

from compiler.loops.build import Coords
from compiler.loops.expr import Expr, eq, where
from compiler.loops.index import may_be_zero, minimum
from compiler.loops.program import Array, Combine
from compiler.lowering.dtypes import Number, is_nan, ordered, position_dtype, scalar, widened
from compiler.lowering.op import Op
from compiler.lowering.pointwise import absolute, at_least, exp, log, sqrt
from compiler.lowering.registry import Declined, lowers
from compiler.lowering.rows import Rows

Dims = int | Sequence[int] | None
# The sum of such small integers may be sure to fit an int32, which has twice the lanes of its int64 result.
_MAGNITUDES = {torch.bool: 1, torch.uint8: 2**8, torch.int8: 2**7, torch.int16: 2**15}


def accumulated(op: Op, x: Array, at: Coords) -> Expr:
    """An element as eager accumulates it: cast to the result's dtype first."""
    return x[at].to(op.dtype).to(op.wide)


def for_dtype(combine: Combine, dtype: torch.dtype) -> Combine:
    if dtype == torch.bool and combine in ("sum", "prod"):
        return "max" if combine == "sum" else "min"
    return combine


def _total(combine: Combine, op: Op, x: Array, dim: Dims = None, keepdim: bool = False, dtype: object = None) -> Array:
    rows = Rows.along(op, x, dim)
    if combine == "sum" and op.dtype == torch.int64 and x.dtype in _MAGNITUDES:
        narrow = position_dtype(rows.length * _MAGNITUDES[x.dtype])
        return rows.sum(lambda at: x[at].to(narrow))
    return rows.reduce(for_dtype(combine, op.dtype), lambda at: accumulated(op, x, at))


lowers("sum", "sum.dim_IntList")(functools.partial(_total, "sum"))
lowers("prod", "prod.dim_int")(functools.partial(_total, "prod"))


@lowers("nansum")
def nansum(op: Op, x: Array, dim: Dims = None, keepdim: bool = False, dtype: object = None) -> Array:
    return Rows.along(op, x, dim).reduce(
        for_dtype("sum", op.dtype), lambda at: where(is_nan(ordered(x[at])), 0, accumulated(op, x, at))
    )


@lowers("mean", "mean.dim")
def mean(op: Op, x: Array, dim: Dims = None, keepdim: bool = False, dtype: object = None) -> Array:
    return Rows.along(op, x, dim).mean(lambda at: x[at].to(op.wide))


@lowers("count_nonzero", "count_nonzero.dim_IntList")
def count_nonzero(op: Op, x: Array, dim: Dims = None) -> Array:
    rows = Rows.along(op, x, dim)
    return rows.sum(lambda at: x[at].to(torch.bool).to(position_dtype(rows.length)))


def _quantify(combine: Combine, op: Op, x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    # Unlike the other reductions, these take an empty list of dimensions at its word.
    rows = Rows(op, x.shape, dim) if isinstance(dim, Sequence) else Rows.along(op, x, dim)
    return rows.reduce(combine, lambda at: x[at].to(torch.bool))


lowers("any", "any.dim", "any.dims", "_is_any_true")(functools.partial(_quantify, "max"))
lowers("all", "all.dim", "all.dims", "_is_all_true")(functools.partial(_quantify, "min"))


def _extreme(combine: Combine, op: Op, x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    rows = Rows.along(op, x, dim)
    if rows.length == 0 or may_be_zero(rows.length):
        raise Declined("an empty tensor has no extreme")
    return rows.reduce(combine, lambda at: x[at].to(widened(x.dtype)))


def _extreme_and_position(
    combine: Combine, op: Op, x: Array, dim: Dims = None, keepdim: bool = False
) -> tuple[Array, Array]:
    """Two plain reductions, which vectorise. Where a row has a NaN, only a NaN can match."""
    rows, extreme = Rows.along(op, x, dim), _extreme(combine, op, x, dim)
    dtype = position_dtype(rows.length)

    def candidate(at: Coords) -> Expr:
        value = ordered(x[at])
        matches = eq(value, ordered(extreme[at])) | is_nan(value)
        return where(matches, rows.position(at, dtype), scalar(rows.length - 1, dtype))

    return extreme, rows.reduce("min", candidate)


def _position(combine: Combine, op: Op, x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    if x.dtype == torch.bool:
        raise Declined("eager does not search bools for an extreme")
    return _extreme_and_position(combine, op, x, dim)[1]


for _combine in ("max", "min"):
    lowers(_combine, f"a{_combine}")(functools.partial(_extreme, _combine))
    lowers(f"{_combine}.dim")(functools.partial(_extreme_and_position, _combine))
    lowers(f"arg{_combine}")(functools.partial(_position, _combine))


@lowers("aminmax")
def both_extremes(op: Op, x: Array, dim: Dims = None, keepdim: bool = False) -> tuple[Array, Array]:
    return _extreme("min", op, x, dim), _extreme("max", op, x, dim)


def _spread_and_mean(
    root: bool, op: Op, x: Array, dim: Dims = None, correction: Number | None = None, keepdim: bool = False
) -> tuple[Array, Array]:
    rows = Rows.along(op, x, dim)
    center, squares = rows.moments(lambda at: x[at].to(op.wide))
    freedom = at_least(rows.count(op.wide) - scalar(1 if correction is None else correction, op.wide), 0)
    spread = rows.map(lambda at: sqrt(squares[at] / freedom) if root else squares[at] / freedom)
    # Eager's running mean turns into NaN at the element after an infinity.
    return spread, rows.map(lambda at: where(rows.count(op.wide) > 1, center[at] - center[at] + center[at], center[at]))


def _spread(root: bool, op: Op, x: Array, dim: Dims = None, correction: Number | None = None, **_: bool) -> Array:
    return _spread_and_mean(root, op, x, dim, correction)[0]


for _name, _root in (("var", False), ("std", True)):
    lowers(f"{_name}.correction")(functools.partial(_spread, _root))
    lowers(f"{_name}_mean.correction")(functools.partial(_spread_and_mean, _root))


@lowers("logsumexp")
def logsumexp(op: Op, x: Array, dim: Dims, keepdim: bool = False) -> Array:
    rows = Rows.along(op, x, dim)
    largest = rows.reduce("max", lambda at: x[at].to(op.wide))
    shift = rows.map(lambda at: where(eq(absolute(largest[at]), math.inf), 0, largest[at]))
    total = rows.sum(lambda at: exp(x[at].to(op.wide) - shift[at]))
    return rows.map(lambda at: log(total[at]) + shift[at])


@lowers("dot", "vdot")
def dot(op: Op, a: Array, b: Array) -> Array:
    if op.dtype == torch.bool:
        raise Declined("eager has no dot product of bools")
    return Rows.along(op, a, None).sum(lambda at: a[at].to(op.wide) * b[at].to(op.wide))


@lowers("trace")
def trace(op: Op, x: Array) -> Array:
    if x.dtype == torch.bool:
        raise Declined("eager has the trace of bools on some devices only")
    length = op.sizes.extent(minimum(*x.shape))
    return op.reduce("sum", (), [length], lambda _, at: accumulated(op, x, at * 2))
