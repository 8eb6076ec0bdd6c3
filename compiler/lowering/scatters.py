"""Writing and accumulating at positions that a tensor holds. Repeated positions are visited in order."""

from collections.abc import Callable, Sequence

import torch

from compiler.loops import expr as ops
from compiler.loops.build import Coords, identity
from compiler.loops.expr import Expr
from compiler.loops.index import Size, unflatten
from compiler.loops.program import Array, Combine
from compiler.lowering.arithmetic import floored_quotient
from compiler.lowering.dtypes import Number, scalar
from compiler.lowering.indexing import AdvancedIndex, at_least_1d, checked_positions
from compiler.lowering.op import Argument, Op, broadcast, replaced, wrap_dim
from compiler.lowering.reductions import for_dtype
from compiler.lowering.registry import Declined, lowers
from compiler.lowering.views import Placement, reshape

_COMBINES: dict[str, Combine] = {
    "add": "sum",
    "sum": "sum",
    "mean": "sum",
    "multiply": "prod",
    "prod": "prod",
    "amax": "max",
    "amin": "min",
}


def _update(
    op: Op,
    base: Array,
    shape: Sequence[Size],
    place: Placement,
    value: Callable[[Coords], Expr],
    reduce: str | None = None,
    include_self: bool = True,
) -> Array:
    """`base`, with `value(at)` stored at `place(at)`, or reduced into it, for every point of `shape`."""

    def scattered(into: Array, element: Callable[[Coords], Expr], combine: Combine | None) -> Array:
        return op.scatter(into, shape, lambda at: (place(at), element(at), ops.TRUE), combine)

    if reduce is None:
        return scattered(base, value, None)
    if reduce not in _COMBINES or (reduce == "mean" and base.dtype == torch.bool):
        raise Declined(f"eager has no reduction {reduce!r} for this dtype")
    combine = for_dtype(_COMBINES[reduce], base.dtype)
    if not include_self:
        base = scattered(base, lambda _: identity(combine, base.dtype), None)
    total = scattered(base, value, combine)
    if reduce != "mean":
        return total
    counts = scattered(op.full(base.shape, ops.const(include_self, op.wide)), lambda _: ops.const(1, op.wide), "sum")

    def mean(at: Coords) -> Expr:
        dividend, count = total[at].to(op.wide), ops.where(ops.eq(counts[at], 0), 1, counts[at])
        return dividend / count if op.dtype.is_floating_point else floored_quotient(dividend, count)

    return op.map(base.shape, mean)


@lowers("index_put", "_unsafe_index_put")
def index_put(op: Op, x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool = False) -> Array:
    index = AdvancedIndex(op, x, indices)
    if len(values.shape) > len(index.shape):
        values = reshape(op, values, values.shape[len(values.shape) - len(index.shape) :])
    if any(size not in (1, room) for size, room in zip(reversed(values.shape), reversed(index.shape))):
        raise Declined("its values may not fit the indexed elements")
    reduce = "sum" if accumulate else None
    return _update(op, x, index.shape, index.place, lambda at: broadcast(values, at, op.dtype), reduce)


@lowers("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce", "scatter_reduce.two")
def scatter(
    op: Op, x: Array, dim: int, index: Array, source: Argument, reduce: str | None = None, include_self: bool = True
) -> Array:
    if 0 in index.shape:
        return x
    x, index, dim = at_least_1d(op, x), at_least_1d(op, index), wrap_dim(dim, x)
    if not isinstance(source, Array):
        source = op.full((), op.checked(source, op.dtype))
    position = checked_positions(op, index, x.shape[dim])
    return _update(
        op,
        x,
        index.shape,
        lambda at: replaced(at, dim, position(at)),
        lambda at: broadcast(source, at, op.dtype),
        reduce,
        include_self,
    )


@lowers("scatter_add")
def scatter_add(op: Op, x: Array, dim: int, index: Array, source: Array) -> Array:
    return scatter(op, x, dim, index, source, "sum")


def _slices(
    op: Op, x: Array, dim: int, index: Array, negative_wraps: bool = False
) -> tuple[Array, Sequence[Size], Placement]:
    """The slices of `x` along `dim` that `index` names: `x` with at least one dimension, their shape and place."""
    x, index, dim = at_least_1d(op, x), at_least_1d(op, index), wrap_dim(dim, x)
    if len(index.shape) != 1:
        raise Declined("its index is not a vector")
    position = checked_positions(op, index, x.shape[dim], negative_wraps)
    return x, replaced(x.shape, dim, index.shape[0]), lambda at: replaced(at, dim, position((at[dim],)))


def _fitting(source: Array, shape: Sequence[Size], dtype: torch.dtype) -> Callable[[Coords], Expr]:
    if (source.shape or (1,)) != tuple(shape) or source.dtype != dtype:
        raise Declined("its source may not fit the indexed slices")
    return lambda at: broadcast(source, at, dtype)


@lowers("index_copy", "index_reduce")
def index_copy(
    op: Op, x: Array, dim: int, index: Array, source: Array, reduce: str | None = None, include_self: bool = True
) -> Array:
    x, shape, place = _slices(op, x, dim, index)
    return _update(op, x, shape, place, _fitting(source, shape, op.dtype), reduce, include_self)


@lowers("index_add")
def index_add(op: Op, x: Array, dim: int, index: Array, source: Array, alpha: Number = 1) -> Array:
    x, shape, place = _slices(op, x, dim, index)
    element, factor = _fitting(source, shape, op.dtype), scalar(alpha, op.dtype).to(op.wide)

    def scaled(at: Coords) -> Expr:
        return element(at) & factor if op.dtype == torch.bool else (element(at).to(op.wide) * factor).to(op.dtype)

    return _update(op, x, shape, place, scaled, "sum")


@lowers("index_fill.int_Scalar", "index_fill.int_Tensor")
def index_fill(op: Op, x: Array, dim: int, index: Array, value: Argument) -> Array:
    fill = value[()].to(op.dtype) if isinstance(value, Array) else op.checked(value, op.dtype)
    return _update(op, *_slices(op, x, dim, index, negative_wraps=True), lambda _: fill)


@lowers("put")
def put(op: Op, x: Array, index: Array, source: Array, accumulate: bool = False) -> Array:
    if source.numel != index.numel or source.dtype != x.dtype:
        raise Declined("its source may not fit its index")
    position = checked_positions(op, index, x.numel, negative_wraps=True)
    values = reshape(op, source, index.shape)
    reduce = "sum" if accumulate else None
    return _update(op, x, index.shape, lambda at: unflatten(position(at), x.shape), values.read, reduce)
