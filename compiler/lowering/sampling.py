"""`grid_sample` in two and three dimensions, and its gradients."""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from compiler.loops import expr as ops
from compiler.loops.build import Coords
from compiler.loops.expr import Expr, where
from compiler.loops.program import Array
from compiler.lowering.dtypes import scalar
from compiler.lowering.op import Op
from compiler.lowering.pointwise import absolute, at_most, floor, sign
from compiler.lowering.registry import Declined, lowers
from compiler.lowering.resampling import CUBIC_SLOPE, cubic_weight

# ATen's codes for `mode` and `padding_mode`.
LINEAR, NEAREST, CUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)


class Tap(NamedTuple):
    """One of the inputs that a sample blends, along one dimension. `slope` is the weight's derivative by the grid."""

    position: Expr
    weight: Expr
    slope: Expr


class Corner(NamedTuple):
    coords: Coords
    exists: Expr
    taps: Sequence[Tap]

    @property
    def weight(self) -> Expr:
        return functools.reduce(operator.mul, [tap.weight for tap in self.taps])

    def slope(self, dim: int) -> Expr:
        factors = [tap.slope if other == dim else tap.weight for other, tap in enumerate(self.taps)]
        return functools.reduce(operator.mul, factors)


class Sampler:
    def __init__(self, op: Op, image: Array, grid: Array, mode: int, padding: int, align_corners: bool) -> None:
        if image.dtype != grid.dtype or not image.dtype.is_floating_point:
            raise Declined("eager samples only floats, with a grid of the same dtype")
        self._image, self._grid, self._dtype = image, grid, op.wide
        self._mode, self._padding, self._align_corners = mode, padding, align_corners
        self.rank = len(image.shape) - 2

    def corners(self, at: Coords) -> Iterator[Corner]:
        """The image's elements that the output element `at` blends."""
        sizes = self._image.shape[2:]
        for taps in itertools.product(*[self._taps(at, dim) for dim in range(self.rank)]):
            exists = ops.TRUE
            for tap, size in zip(taps, sizes):
                exists &= (tap.position >= 0) & (tap.position < scalar(size, self._dtype))
            positions = [ops.indirect(tap.position.to(torch.int32), size) for tap, size in zip(taps, sizes)]
            yield Corner((*at[:2], *positions), exists, taps)

    def value(self, corner: Corner) -> Expr:
        return where(corner.exists, self._image[corner.coords].to(self._dtype), 0)

    def _taps(self, at: Coords, dim: int) -> list[Tap]:
        size = scalar(self._image.shape[2 + dim], self._dtype)
        scale = (size - 1 if self._align_corners else size) * 0.5
        # The grid lists its coordinates from the last dimension to the first.
        source = (self._grid[(at[0], *at[2:], self.rank - 1 - dim)].to(self._dtype) + 1) * scale
        source = source if self._align_corners else source - 0.5
        if self._mode == CUBIC:
            return [self._cubic_tap(source, size, scale, offset) for offset in (-1, 0, 1, 2)]
        source, direction = self._padded(source, size)
        if self._mode == NEAREST:
            return [Tap(ops.apply("round", source), ops.const(1, self._dtype), ops.const(0, self._dtype))]
        below, slope = floor(source), scale * direction
        return [Tap(below, 1 - (source - below), -slope), Tap(below + 1, source - below, slope)]

    def _cubic_tap(self, source: Expr, size: Expr, scale: Expr, offset: int) -> Tap:
        distance = absolute(source - floor(source) - offset)
        near = (3 * (CUBIC_SLOPE + 2) * distance - 2 * (CUBIC_SLOPE + 3)) * distance
        far = (3 * CUBIC_SLOPE * distance - 10 * CUBIC_SLOPE) * distance + 8 * CUBIC_SLOPE
        slope = (near if offset in (0, 1) else far) * (scale if offset <= 0 else -scale)
        return Tap(self._padded(floor(source) + offset, size)[0], cubic_weight(distance), slope)

    def _padded(self, source: Expr, size: Expr) -> tuple[Expr, Expr]:
        """A position brought inside the image, and its derivative: 1, -1 where mirrored, 0 where held at an edge."""
        direction = ops.const(1, self._dtype)
        if self._padding == ZEROS:
            return source, direction
        if self._padding == REFLECTION:
            edge, period = (0.0, (size - 1) * 2) if self._align_corners else (-0.5, size * 2)
            distance = absolute(source - edge)
            phase = distance - ops.apply("trunc", distance / period) * period
            direction = sign(source - edge) * where(phase > period - phase, -direction, direction)
            source = at_most(phase, period - phase) + edge
        free = (source > 0) & (source < size - 1)
        return where(source > 0, at_most(source, size - 1), 0), where(free, direction, 0)


def _sum(terms: Iterator[Expr]) -> Expr:
    return functools.reduce(operator.add, terms)


@lowers("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(op: Op, image: Array, grid: Array, mode: int, padding: int, align_corners: bool) -> Array:
    sampler = Sampler(op, image, grid, mode, padding, align_corners)
    return op.map(op.shape, lambda at: _sum(sampler.value(corner) * corner.weight for corner in sampler.corners(at)))


@lowers("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sample_backward(
    op: Op, grad: Array, image: Array, grid: Array, mode: int, padding: int, align_corners: bool, wanted: Sequence[bool]
) -> tuple[Array, Array]:
    sampler = Sampler(op, image, grid, mode, padding, align_corners)

    def with_corner(total: Array, number: int) -> Array:
        def update(at: Coords) -> tuple[Coords, Expr, Expr]:
            corner = next(itertools.islice(sampler.corners(at), number, None))
            return corner.coords, grad[at].to(op.wide) * corner.weight, corner.exists

        return op.scatter(total, grad.shape, update, "sum")

    def along(dim: int) -> Array:
        def term(point: Coords, channel: Coords) -> Expr:
            at = (point[0], *channel, *point[1:])
            change = _sum(sampler.value(corner) * corner.slope(dim) for corner in sampler.corners(at))
            return change * grad[at].to(op.wide)

        return op.reduce("sum", grid.shape[:-1], image.shape[1:2], term)

    slopes = [along(dim) for dim in reversed(range(sampler.rank))]

    def grid_slope(at: Coords) -> Expr:
        value = slopes[0][at[:-1]]
        for number, slope in enumerate(slopes[1:], 1):
            value = where(ops.holds(at[-1] - number), slope[at[:-1]], value)
        return value

    corners = {LINEAR: 2, NEAREST: 1, CUBIC: 4}[mode] ** sampler.rank if wanted[0] else 0
    return functools.reduce(with_corner, range(corners), op.zeros(image.shape, op.wide)), op.map(grid.shape, grid_slope)
