"""Max and average pooling, fixed or adaptive, and the unfolding of windows into columns.

Gradients gather from the few windows over each element, so they need no scatter and fuse with what follows.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from compiler.loops import expr as ops
from compiler.loops.build import Coords, identity
from compiler.loops.expr import Expr, eq, where
from compiler.loops.index import Size, hint, product, unflatten
from compiler.loops.program import Array
from compiler.lowering.dtypes import is_nan, position_dtype, scalar
from compiler.lowering.indexing import checked_positions
from compiler.lowering.op import Op
from compiler.lowering.registry import Declined, Lowering, lowers
from compiler.lowering.views import flat_position
from compiler.lowering.windows import Windows, adaptive, regular_windows

Setting = int | Sequence[int]

# With more windows than this over each element, it is cheaper to send each gradient to its one maximum.
MOST_GATHERED_WINDOWS = 9


def _adaptive_windows(op: Op, rank: int, whole: Sequence[Size], pooled: Sequence[Size]) -> Windows:
    return Windows(op, [adaptive(size, count) for size, count in zip(whole[-rank:], pooled[-rank:])])


def _maxima(op: Op, x: Array, windows: Windows) -> tuple[Array, Array]:
    if x.dtype == torch.bool:
        raise Declined("eager does not pool bools")
    plane = x.shape[-windows.rank :]
    dtype = position_dtype(2 * product(plane))

    def candidate(at: Coords, taps: Coords) -> Expr:
        coords, exists = windows.source(at, taps)
        return where(exists, x.read(coords, exists).to(op.wide), identity("max", op.wide))

    largest = op.reduce("max", op.shape, windows.taps, candidate)

    def rank(at: Coords, taps: Coords) -> Expr:
        """Eager names the first maximum but the last NaN. A NaN ranks as `-1 - position`, so the least rank wins."""
        coords, exists = windows.source(at, taps)
        value = x.read(coords, exists).to(op.wide)
        position = flat_position(coords[-windows.rank :], plane)
        beaten = scalar(product(plane) - 1, dtype)
        if_number = where(exists & eq(value, largest[at]), ops.index_value(position, dtype), beaten)
        return where(exists & is_nan(value), ops.index_value(-1 - position, dtype), if_number)

    best = op.reduce("min", op.shape, windows.taps, rank)
    return largest, op.map(op.shape, lambda at: where(best[at] < 0, ~best[at], best[at]).to(torch.int64))


def _maxima_backward(op: Op, grad: Array, indices: Array, windows: Windows) -> Array:
    plane = op.shape[-windows.rank :]
    dtype = position_dtype(product(plane))
    if hint(product(windows.overlaps)) > MOST_GATHERED_WINDOWS:

        def update(at: Coords) -> tuple[Coords, Expr, Expr]:
            position = ops.indirect(indices[at], product(plane))
            return (*at[: -windows.rank], *unflatten(position, plane)), grad[at].to(op.wide), ops.TRUE

        return op.scatter(op.zeros(op.shape, op.wide), grad.shape, update, "sum")

    def share(at: Coords, numbers: Coords) -> Expr:
        window, exists = windows.cover(at, numbers)
        here = ops.index_value(flat_position(at[-windows.rank :], plane), dtype)
        chosen = exists & eq(indices.read(window, exists).to(dtype), here)
        return where(chosen, grad.read(window, exists).to(op.wide), 0)

    return op.reduce("sum", op.shape, windows.overlaps, share)


def _max_pool(
    rank: int,
    op: Op,
    x: Array,
    kernel: Setting,
    stride: Setting = (),
    padding: Setting = 0,
    dilation: Setting = 1,
    ceil_mode: bool = False,
) -> tuple[Array, Array]:
    return _maxima(op, x, regular_windows(op, x.shape[-rank:], op.shape[-rank:], kernel, stride, padding, dilation))


def _max_pool_backward(rank: int, op: Op, grad: Array, x: Array, *rest: Any) -> Array:
    *settings, _ceil_mode, indices = rest
    return _maxima_backward(op, grad, indices, regular_windows(op, x.shape[-rank:], grad.shape[-rank:], *settings))


def _adaptive_max_pool(rank: int, op: Op, x: Array, size: Any) -> tuple[Array, Array]:
    op.expect_floats(x)
    return _maxima(op, x, _adaptive_windows(op, rank, x.shape, op.shape))


def _adaptive_max_pool_backward(rank: int, op: Op, grad: Array, x: Array, indices: Array) -> Array:
    return _maxima_backward(op, grad, indices, _adaptive_windows(op, rank, x.shape, grad.shape))


def _max_unpool(rank: int, op: Op, x: Array, indices: Array, *settings: Any) -> Array:
    op.expect_floats(x)
    plane = op.shape[-rank:]
    position = checked_positions(op, indices, product(plane))
    zeros = op.zeros(op.shape, op.dtype)
    return op.scatter(zeros, x.shape, lambda at: ((*at[:-rank], *unflatten(position(at), plane)), x[at], ops.TRUE))


def _averages(op: Op, x: Array, windows: Windows, with_padding: bool = False, divisor: int | None = None) -> Array:
    op.expect_floats(x)

    def term(at: Coords, taps: Coords) -> Expr:
        coords, exists = windows.source(at, taps)
        return where(exists, x.read(coords, exists).to(op.wide), 0)

    total = op.reduce("sum", op.shape, windows.taps, term)
    return op.map(op.shape, lambda at: total[at] / scalar(divisor or windows.volume(at, with_padding), op.wide))


def _averages_backward(
    op: Op, grad: Array, windows: Windows, with_padding: bool = False, divisor: int | None = None
) -> Array:
    shares = op.map(
        grad.shape, lambda at: grad[at].to(op.wide) / scalar(divisor or windows.volume(at, with_padding), op.wide)
    )

    def share(at: Coords, numbers: Coords) -> Expr:
        window, exists = windows.cover(at, numbers)
        return where(exists, shares.read(window, exists), 0)

    return op.reduce("sum", op.shape, windows.overlaps, share)


def _avg_pool(
    rank: int,
    op: Op,
    x: Array,
    kernel: Setting,
    stride: Setting = (),
    padding: Setting = 0,
    ceil_mode: bool = False,
    with_padding: bool = True,
    divisor: int | None = None,
) -> Array:
    if rank == 3 and x.dtype in ops.HALVES and op.device.type == "cpu":
        raise Declined("on the CPU eager has no half-precision avg_pool3d")
    windows = regular_windows(op, x.shape[-rank:], op.shape[-rank:], kernel, stride, padding)
    return _averages(op, x, windows, with_padding, divisor)


def _avg_pool_backward(rank: int, op: Op, grad: Array, x: Array, *rest: Any) -> Array:
    *settings, _ceil_mode, with_padding, divisor = rest
    windows = regular_windows(op, x.shape[-rank:], grad.shape[-rank:], *settings)
    return _averages_backward(op, grad, windows, with_padding, divisor)


def _adaptive_avg_pool(rank: int, op: Op, x: Array, size: Any) -> Array:
    return _averages(op, x, _adaptive_windows(op, rank, x.shape, op.shape))


def _adaptive_avg_pool_backward(rank: int, op: Op, grad: Array, x: Array) -> Array:
    return _averages_backward(op, grad, _adaptive_windows(op, rank, x.shape, grad.shape))


_BY_RANK: dict[str, Lowering] = {
    "max_pool{}d_with_indices": _max_pool,
    "max_pool{}d_with_indices_backward": _max_pool_backward,
    "adaptive_max_pool{}d": _adaptive_max_pool,
    "adaptive_max_pool{}d_backward": _adaptive_max_pool_backward,
    "max_unpool{}d": _max_unpool,
    "avg_pool{}d": _avg_pool,
    "avg_pool{}d_backward": _avg_pool_backward,
    "_adaptive_avg_pool{}d": _adaptive_avg_pool,
    "_adaptive_avg_pool{}d_backward": _adaptive_avg_pool_backward,
}
for _pattern, _lowering in _BY_RANK.items():
    for _rank in (2, 3):
        lowers(_pattern.format(_rank))(functools.partial(_lowering, _rank))


class _Columns:
    """The windows of an image `(..., C, H, W)`, and their places in a matrix `(..., C * taps, windows)`."""

    def __init__(self, op: Op, image: Sequence[Size], kernel: Any, dilation: Any, padding: Any, stride: Any) -> None:
        self.counts = [
            op.sizes.extent((size + 2 * pad - gap * (taps - 1) - 1) // step + 1)
            for size, taps, gap, pad, step in zip(image[-2:], kernel, dilation, padding, stride, strict=True)
        ]
        self.taps = (image[-3], *kernel)
        self._windows = regular_windows(op, image[-2:], self.counts, kernel, stride, padding, dilation)
        self.shape = (*image[:-3], *self.taps, *self.counts)

    def pixel(self, at: Coords) -> tuple[Coords, Expr]:
        return self._windows.source((*at[:-4], *at[-2:]), at[-4:-2])

    def entry(self, at: Coords) -> Coords:
        return (*at[:-5], flat_position(at[-5:-2], self.taps), flat_position(at[-2:], self.counts))


@lowers("im2col")
def image_to_columns(op: Op, image: Array, *settings: Sequence[int]) -> Array:
    op.expect_floats(image)
    columns = _Columns(op, image.shape, *settings)

    def element(at: Coords) -> Expr:
        coords, exists = columns.pixel(at)
        return where(exists, image.read(coords, exists), 0)

    return op.map(columns.shape, element)


@lowers("col2im")
def columns_to_image(op: Op, matrix: Array, size: Any, *settings: Sequence[int]) -> Array:
    op.expect_floats(matrix)
    columns = _Columns(op, op.shape, *settings)

    def update(at: Coords) -> tuple[Coords, Expr, Expr]:
        coords, exists = columns.pixel(at)
        return coords, matrix[columns.entry(at)].to(op.wide), exists

    return op.scatter(op.zeros(op.shape, op.wide), columns.shape, update, "sum")
