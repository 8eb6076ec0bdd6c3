"""Sorting short rows, and searching."""

from typing import Any

import torch

from compiler.loops import expr as ops
from compiler.loops.build import Coords
from compiler.loops.expr import Expr, eq, where
from compiler.loops.program import Array
from compiler.lowering.dtypes import is_nan, ordered, promoted, scalar
from compiler.lowering.op import Argument, Op, broadcast, replaced, static, wrap_dim
from compiler.lowering.registry import Declined, lowers

# Comparing all pairs vectorises and fuses, but its cost grows with the square of the row's length.
LONGEST_SORTED_ROW = 32
# `isin` compares each element with each candidate. With more than this, ATen's sorting wins.
MOST_CANDIDATES = 64

UNSTABLE_TIES = "it is not stable, and only ATen's own kernel orders ties as eager does"


@lowers("sort.stable")
def sort(op: Op, x: Array, stable: bool | None, dim: int = -1, descending: bool = False) -> tuple[Array, Array | None]:
    """An element's rank is the number of elements that precede it. Ties keep their order, and NaN is the largest."""
    if not stable:
        raise Declined(UNSTABLE_TIES)
    if not x.shape:
        return x, None
    dim = wrap_dim(dim, x)
    length = static(x.shape[dim], "the length of its rows")
    if length > LONGEST_SORTED_ROW:
        raise Declined(f"rows longer than {LONGEST_SORTED_ROW} sort faster in ATen")

    def less(a: Expr, b: Expr) -> Expr:
        a, b = (b, a) if descending else (a, b)
        return (a < b) | (is_nan(b) & ~is_nan(a))

    def precedes(at: Coords, other: Coords) -> Expr:
        own, rival = ordered(x[at]), ordered(x[replaced(at, dim, other[0])])
        return where(ops.holds(at[dim] - other[0] - 1), ~less(own, rival), less(rival, own)).to(torch.int32)

    rank = op.reduce("sum", x.shape, [length], precedes)

    def holder(at: Coords, other: Coords) -> Expr:
        belongs_here = eq(rank[replaced(at, dim, other[0])], scalar(at[dim], torch.int32))
        return where(belongs_here, scalar(other[0], torch.int32), 0)

    order = op.reduce("max", x.shape, [length], holder)
    return op.map(x.shape, lambda at: x[replaced(at, dim, ops.indirect(order[at], length))]), order


@lowers("sort", "topk")
def sort_unstably(op: Op, *arguments: Any) -> None:
    raise Declined(UNSTABLE_TIES)


@lowers("searchsorted.Tensor", "searchsorted.Scalar")
def search_sorted(
    op: Op,
    boundaries: Array,
    values: Argument,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Array | None = None,
) -> Array:
    """Binary search, written out step by step. It probes where eager does, so unsorted input gives its answer too."""
    if sorter is not None or side not in (None, "right" if right else "left", "right") or not boundaries.shape:
        raise Declined("it has a sorter, or options that eager checks")
    count = static(boundaries.shape[-1], "the number of boundaries")
    right, common = right or side == "right", promoted(boundaries, values)
    batch = len(boundaries.shape) - 1
    if batch and boundaries.shape[:-1] != op.shape[:-1]:
        raise Declined("its boundaries may not fit its values")

    def narrowed(start: Array, end: Array) -> tuple[Array, Array]:
        def middle(at: Coords) -> Expr:
            return ops.apply("shr", start[at] + end[at], 1)

        def is_above(at: Coords) -> Expr:
            probe = ordered(boundaries[(*at[:batch], ops.indirect(middle(at), count))].to(common))
            value = ordered(broadcast(values, at, common))
            return (start[at] < end[at]) & ~(probe > value if right else probe >= value)

        above = op.map(op.shape, is_above)
        return (
            op.map(op.shape, lambda at: where(above[at], middle(at) + 1, start[at])),
            op.map(op.shape, lambda at: where(above[at], end[at], middle(at))),
        )

    dtype = torch.int32 if count < 2**30 else torch.int64
    start, end = op.zeros(op.shape, dtype), op.full(op.shape, ops.const(count, dtype))
    for _ in range(count.bit_length()):
        start, end = narrowed(start, end)
    return start


@lowers("bucketize.Tensor", "bucketize.Scalar")
def bucketize(op: Op, values: Argument, boundaries: Array, out_int32: bool = False, right: bool = False) -> Array:
    if len(boundaries.shape) != 1:
        raise Declined("its boundaries are not a vector")
    return search_sorted(op, boundaries, values, right=right)


@lowers("isin.Tensor_Tensor", "isin.Tensor_Scalar", "isin.Scalar_Tensor")
def is_in(op: Op, values: Argument, candidates: Argument, assume_unique: bool = False, invert: bool = False) -> Array:
    shape = candidates.shape if isinstance(candidates, Array) else ()
    if isinstance(candidates, Array) and static(candidates.numel, "the number of candidates") > MOST_CANDIDATES:
        raise Declined(f"ATen searches more than {MOST_CANDIDATES} candidates faster")
    common = promoted(values, candidates)
    if any(promoted(operand) == torch.bool for operand in (values, candidates)):
        raise Declined("eager does not search among bools")

    def matches(at: Coords, which: Coords) -> Expr:
        return eq(ordered(broadcast(values, at, common)), ordered(broadcast(candidates, which, common)))

    found = op.reduce("max", op.shape, shape, matches)
    return op.map(op.shape, lambda at: ~found[at]) if invert else found
