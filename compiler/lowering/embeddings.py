"""Embeddings, bags of embeddings, and their gradients."""

import math
from typing import Any

import torch

from compiler.loops import expr as ops
from compiler.loops.build import Coords
from compiler.loops.expr import Expr, eq, where
from compiler.loops.index import Size
from compiler.loops.program import Array, Combine
from compiler.lowering.dtypes import scalar
from compiler.lowering.indexing import checked_positions
from compiler.lowering.op import Op, broadcast
from compiler.lowering.pointwise import at_least
from compiler.lowering.registry import Declined, lowers
from compiler.lowering.views import picked

# ATen's codes for a bag's `mode`.
SUM, MEAN, MAX = range(3)

Update = tuple[Coords, Expr, Expr]


def _is_not_padding(token: Expr, padding_id: Size) -> Expr:
    return ops.TRUE if padding_id == -1 else ops.ne(token, scalar(padding_id, token.dtype))


@lowers("embedding")
def embedding(op: Op, table: Array, ids: Array, *gradient_options: Any) -> Array:
    row = checked_positions(op, ids, table.shape[0])
    return picked(op, table, lambda at: (row(at[: len(ids.shape)]), *at[len(ids.shape) :]))


@lowers("embedding_dense_backward")
def embedding_backward(op: Op, grad: Array, ids: Array, rows: Size, padding_id: Size, by_frequency: bool) -> Array:
    row = checked_positions(op, ids, op.shape[0])
    one = ops.const(1, op.wide)
    counts = op.full(op.shape[:1], one)
    if by_frequency:
        counts = op.scatter(op.zeros(op.shape[:1], op.wide), ids.shape, lambda at: ((row(at),), one, ops.TRUE), "sum")

    def update(at: Coords) -> Update:
        token = at[:-1]
        share = grad[at].to(op.wide) / counts[(row(token),)]
        return (row(token), at[-1]), share, _is_not_padding(ids[token], padding_id)

    return op.scatter(op.zeros(op.shape, op.wide), grad.shape, update, "sum")


class _Bags:
    """A vector of ids, cut into `count` bags at `offsets`. Coordinates here are `(id's position, feature)`."""

    def __init__(self, op: Op, ids: Array, offsets: Array, count: Size, padding_id: Size) -> None:
        if len(ids.shape) != 1 or 0 in (*ids.shape, count):
            raise Declined("it has no ids or no bags")
        self._ids, self._count, self._padding_id = ids, count, padding_id
        length, one = ids.shape[0], ops.const(1, ids.dtype)
        end = scalar(length, offsets.dtype)

        def is_in_order(at: Coords) -> Expr:
            is_first, is_extra = ops.holds(-at[0]), ops.holds(at[0] - count)
            follows = offsets[at] >= offsets.read((at[0] - 1,), ~is_first)
            return where(is_first, eq(offsets[at], 0), follows) & where(
                is_extra, eq(offsets[at], end), offsets[at] <= end
            )

        op.require(offsets.shape, is_in_order, "the offsets of embedding_bag do not cut its ids into bags")
        starts = op.scatter(
            op.zeros(ids.shape, ids.dtype),
            [count],
            lambda at: ((ops.indirect(offsets[at], length),), one, ops.holds(at[0] - 1) & (offsets[at] < end)),
            "sum",
        )
        self.numbers = op.scan("sum", ids.shape, 0, starts.read)
        empty = op.zeros([count], ids.dtype)
        self.sizes = op.scatter(empty, ids.shape, lambda at: ((self.bag(at),), one, self.counts(at)), "sum")

    def bag(self, at: Coords) -> Size:
        return ops.indirect(self.numbers[at[:1]], self._count)

    def counts(self, at: Coords) -> Expr:
        return _is_not_padding(self._ids[at[:1]], self._padding_id)


@lowers("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    op: Op,
    table: Array,
    ids: Array,
    offsets: Array,
    by_frequency: bool = False,
    mode: int = SUM,
    sparse: bool = False,
    weights: Array | None = None,
    include_last_offset: bool = False,
    padding_id: Size = -1,
) -> tuple[Array, Array, Array, Array]:
    if op.device.type != "cpu" or (weights and (mode != SUM or weights.dtype != table.dtype)):
        raise Declined("ATen's kernel has a faster or a stricter path for these arguments")
    op.expect_floats(table)
    bags, row = _Bags(op, ids, offsets, op.shape[0], padding_id), checked_positions(op, ids, table.shape[0])

    def value(at: Coords) -> Expr:
        return table[(row(at[:1]), at[1])].to(op.wide) * broadcast(weights or 1, at[:1], op.wide)

    def gathered(combine: Combine, start: Expr, element: Any) -> Array:
        shape = (ids.shape[0], op.shape[1])
        base = op.full(op.shape, start)
        return op.scatter(base, shape, lambda at: ((bags.bag(at), at[1]), element(at), bags.counts(at)), combine)

    def bag_size(at: Coords) -> Expr:
        exists = ops.FALSE if mode == SUM else ops.holds(op.shape[0] - 1 - at[0])
        return where(exists, bags.sizes.read(at, exists), 0)

    # How long ATen's by-products are depends on the path that its kernel takes. Only the gradient reads them.
    sizes = op.map(op.shapes[2], bag_size)
    if mode != MAX:
        total = gathered("sum", ops.const(0, op.wide), value)
        mean = op.map(op.shape, lambda at: total[at] / at_least(bags.sizes[at[:1]].to(op.wide), 1))
        return mean if mode == MEAN else total, bags.numbers, sizes, op.map(op.shapes[3], bag_size)
    largest = gathered("max", ops.const(-math.inf, op.wide), value)
    last = scalar(ids.shape[0] - 1, torch.int64)
    first = gathered(
        "min", last, lambda at: where(value(at) < largest[(bags.bag(at), at[1])], last, scalar(at[0], torch.int64))
    )
    return (
        op.map(op.shape, lambda at: where(bags.sizes[at[:1]] > 0, largest[at], 0)),
        bags.numbers,
        sizes,
        op.map(op.shape, lambda at: where(bags.sizes[at[:1]] > 0, ids[(ops.indirect(first[at], ids.shape[0]),)], 0)),
    )


@lowers("_embedding_bag_backward")
def embedding_bag_backward(
    op: Op,
    grad: Array,
    ids: Array,
    offsets: Array,
    bag_numbers: Array,
    bag_sizes: Array,
    winners: Array,
    rows: Size,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Array | None,
    padding_id: Size = -1,
) -> Array:
    if by_frequency or sparse or op.device.type != "cpu":
        raise Declined("ATen's kernel has a path of its own for these arguments")
    bags, zeros = _Bags(op, ids, offsets, grad.shape[0], padding_id), op.zeros(op.shape, op.wide)

    def to_winner(at: Coords) -> Update:
        return (ops.indirect(winners[at], op.shape[0]), at[1]), grad[at].to(op.wide), bags.sizes[at[:1]] > 0

    def to_member(at: Coords) -> Update:
        share = grad[(bags.bag(at), at[1])].to(op.wide) * broadcast(weights or 1, at[:1], op.wide)
        if mode == MEAN:
            share = share / bags.sizes[(bags.bag(at),)].to(op.wide)
        return (ops.indirect(ids[at[:1]], op.shape[0]), at[1]), share, bags.counts(at)

    if mode == MAX:
        return op.scatter(zeros, grad.shape, to_winner, "sum")
    return op.scatter(zeros, (ids.shape[0], op.shape[1]), to_member, "sum")


@lowers("_embedding_bag_per_sample_weights_backward")
def bag_weights_backward(
    op: Op, grad: Array, table: Array, ids: Array, offsets: Array, bag_numbers: Array, mode: int, padding_id: Size = -1
) -> Array:
    bags = _Bags(op, ids, offsets, grad.shape[0], padding_id)

    def term(at: Coords, feature: Coords) -> Expr:
        entry = table[(ops.indirect(ids[at], table.shape[0]), *feature)].to(op.wide)
        return where(bags.counts(at), entry * grad[(bags.bag(at), *feature)].to(op.wide), 0)

    return op.reduce("sum", op.shape, table.shape[1:], term)
