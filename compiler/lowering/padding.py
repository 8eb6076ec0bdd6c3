"""Padding with a constant, by reflection and by replication. Negative amounts crop."""

import functools
from collections.abc import Callable, Sequence

import torch

from compiler.loops import expr as ops
from compiler.loops.build import Coords
from compiler.loops.expr import Expr
from compiler.loops.index import Size, maximum, minimum
from compiler.loops.program import Array
from compiler.lowering.dtypes import Number
from compiler.lowering.op import Op
from compiler.lowering.regions import summed_back
from compiler.lowering.registry import Declined, lowers
from compiler.lowering.views import Placement, picked

# Brings a position that may lie outside a dimension of some size back into it.
Fold = Callable[[Size, Size], Size]


def _leading_amounts(x: Array, amounts: Sequence[Size]) -> dict[int, Size]:
    """ATen lists (before, after) for each dimension, from the last one backwards."""
    return {len(x.shape) - 1 - pair: before for pair, before in enumerate(amounts[::2])}


@lowers("constant_pad_nd")
def constant_pad(op: Op, x: Array, amounts: Sequence[Size], value: Number = 0) -> Array:
    fill = op.checked(value, op.dtype)

    def element(at: Coords) -> Expr:
        coords, inside = list(at), ops.TRUE
        for dim, before in _leading_amounts(x, amounts).items():
            coords[dim] = at[dim] - before
            inside &= ops.within(coords[dim], 0, x.shape[dim])
        return ops.where(inside, x.read(coords, inside), fill)

    return op.map(op.shape, element)


def _reflected(position: Size, size: Size) -> Size:
    position = maximum(position, -position)
    return minimum(position, 2 * (size - 1) - position)


def _nearest(position: Size, size: Size) -> Size:
    return minimum(maximum(position, 0), size - 1)


def _placement(fold: Fold, x: Array, amounts: Sequence[Size]) -> Placement:
    before = _leading_amounts(x, amounts)
    return lambda at: tuple(fold(i - before[d], x.shape[d]) if d in before else i for d, i in enumerate(at))


def _pad(fold: Fold, op: Op, x: Array, amounts: Sequence[Size]) -> Array:
    if x.dtype == torch.bool:
        raise Declined("eager pads bools only with a constant")
    return picked(op, x, _placement(fold, x, amounts))


def _pad_backward(fold: Fold, op: Op, grad: Array, x: Array, amounts: Sequence[Size]) -> Array:
    return summed_back(op, grad, _placement(fold, x, amounts))


for _name, _fold in (("reflection", _reflected), ("replication", _nearest)):
    lowers(*(f"{_name}_pad{rank}d" for rank in (1, 2, 3)))(functools.partial(_pad, _fold))
    lowers(*(f"{_name}_pad{rank}d_backward" for rank in (1, 2, 3)))(functools.partial(_pad_backward, _fold))
