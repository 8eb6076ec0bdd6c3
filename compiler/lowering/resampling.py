"""Upsampling: nearest, linear and cubic, in one to three dimensions, and its gradients.

Along each dimension an output element is a weighted sum of a few inputs, its taps. Their positions and weights
are small arrays, worked out in the precision and the order that eager uses, so that both pick the same inputs.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy
import torch

from compiler.loops import expr as ops
from compiler.loops.build import Coords
from compiler.loops.expr import Expr, where
from compiler.loops.index import Size, bounds, exact_quotient
from compiler.loops.program import Array
from compiler.lowering.dtypes import Number, scalar
from compiler.lowering.op import Op
from compiler.lowering.pointwise import at_least, at_most, floor
from compiler.lowering.registry import Declined, lowers

# The slope of the cubic convolution kernel at 1, as in eager and OpenCV.
CUBIC_SLOPE = -0.75
_SHORTCUT = "eager has a shortcut that ignores this scale factor at some sizes"


class Tap(NamedTuple):
    """Functions of the output coordinate. A tap with no weight is taken whole."""

    position: Callable[[Size], Size]
    weight: Callable[[Size], Expr] | None = None


class Dimension(NamedTuple):
    size: Size
    resized: Size
    factor: Number | None  # the scale factor that the user gave, which need not be `resized / size`
    align_corners: bool = False

    def may_round_to(self, ratio: int) -> bool:
        """Whether a factor a little above `ratio` may give just `ratio` times the size.

        Some of eager's kernels then ignore the factor, and which one runs depends on sizes and layout.
        """
        if not isinstance(self.factor, float) or self.factor == ratio:
            return False
        if isinstance(self.size, int):
            return self.resized == ratio * self.size
        return 0 < (self.factor - ratio) * max(bounds(self.size)[0], 1) < 1

    def step(self, dtype: torch.dtype) -> Expr:
        """How far the input position moves for each output element."""
        if self.align_corners:
            return scalar(self.size - 1, dtype) / at_least(scalar(self.resized - 1, dtype), 1)
        if self.factor is None:
            return scalar(self.size, dtype) / scalar(self.resized, dtype)
        return (1 / scalar(self.factor, torch.float64)).to(dtype)

    def source(self, coord: Size, dtype: torch.dtype) -> Expr:
        """Where the centre of an output element lies among the inputs."""
        if self.align_corners:
            return self.step(dtype) * scalar(coord, dtype)
        return ops.apply("fma", self.step(dtype), scalar(coord, dtype) + 0.5, -0.5)


Interpolation = Callable[[Op, Dimension], list[Tap]]


def _looked_up(op: Op, dim: Dimension, position: Callable[[Size], Expr]) -> Callable[[Size], Size]:
    table = op.map([dim.resized], lambda at: position(at[0]).to(torch.int32))
    return lambda coord: ops.indirect(table[(coord,)], dim.size)


def _tabulated(op: Op, dim: Dimension, weight: Callable[[Size], Expr]) -> Callable[[Size], Expr]:
    table = op.map([dim.resized], lambda at: weight(at[0]))
    return lambda coord: table[(coord,)]


def _whole_ratio(dim: Dimension, offset: float) -> int | None:
    """The number of copies made of each input, if float arithmetic is certain to make just that many."""
    if not offset and (dim.may_round_to(1) or dim.may_round_to(2)):
        raise Declined(_SHORTCUT)
    ratio = exact_quotient(dim.resized, dim.size) if dim.size != 0 else None
    if not isinstance(ratio, int) or ratio == 0 or dim.factor not in (None, ratio):
        return None
    if ratio & (ratio - 1) == 0:
        return ratio
    if not isinstance(dim.resized, int):
        return None
    coords = numpy.arange(dim.resized)
    chosen = numpy.floor((coords + offset).astype(numpy.float32) * numpy.float32(1 / ratio))
    return ratio if (chosen == coords // ratio).all() else None


def _nearest(offset: float, op: Op, dim: Dimension) -> list[Tap]:
    if (ratio := _whole_ratio(dim, offset)) is not None:
        return [Tap(lambda coord: coord // ratio)]
    step = dim.step(torch.float32)
    return [Tap(_looked_up(op, dim, lambda coord: floor((scalar(coord, torch.float32) + offset) * step)))]


def _linear(op: Op, dim: Dimension) -> list[Tap]:
    if dim.size == dim.resized:
        return [Tap(lambda coord: coord)]
    if dim.may_round_to(1):
        raise Declined(_SHORTCUT)

    def source(coord: Size) -> Expr:
        return at_least(dim.source(coord, op.wide), 0)

    def below(coord: Size) -> Expr:
        return at_most(floor(source(coord)), scalar(dim.size - 1, op.wide))

    fraction = _tabulated(op, dim, lambda coord: at_most(source(coord) - below(coord), 1))
    return [
        Tap(_looked_up(op, dim, below), lambda coord: 1 - fraction(coord)),
        Tap(_looked_up(op, dim, lambda coord: below(coord) + 1), fraction),
    ]


def cubic_weight(distance: Expr) -> Expr:
    """In factors, since the expanded polynomials lose three bits to cancellation."""
    near = (distance - 1) * (((CUBIC_SLOPE + 2) * distance - 1) * distance - 1)
    far = CUBIC_SLOPE * (distance - 1) * (distance - 2) * (distance - 2)
    return where(distance <= 1, near, far)


def _cubic(op: Op, dim: Dimension) -> list[Tap]:
    if dim.may_round_to(1):
        raise Declined(_SHORTCUT)

    def tap(offset: int) -> Tap:
        def weight(coord: Size) -> Expr:
            source = dim.source(coord, op.wide)
            return cubic_weight(ops.apply("abs", source - floor(source) - offset))

        position = _looked_up(op, dim, lambda coord: floor(dim.source(coord, op.wide)) + offset)
        return Tap(position, _tabulated(op, dim, weight))

    return [tap(offset) for offset in (-1, 0, 1, 2)]


def _dimensions(sizes: Sequence[Size], resized: Sequence[Size], options: Sequence[Any]) -> list[Dimension]:
    """`options` are ATen's last arguments: `align_corners` if the op has it, then any scale factors."""
    align_corners = options[0] if options and isinstance(options[0], bool) else None
    factors = [*options[align_corners is not None :], None, None, None]
    return [Dimension(*values, bool(align_corners)) for values in zip(sizes[2:], resized[2:], factors)]


def _upsample(interpolation: Interpolation, op: Op, x: Array, size: Any, *options: Any) -> Array:
    if x.dtype != torch.uint8 or interpolation in (_linear, _cubic):  # eager blends bytes in fixed point
        op.expect_floats(x)
    taps = [interpolation(op, dim) for dim in _dimensions(x.shape, op.shape, options)]

    def blended(at: Coords, chosen: Coords) -> Expr:
        if len(chosen) == len(at):
            return x[chosen]
        coord, terms = at[len(chosen)], []
        for tap in taps[len(chosen) - 2]:
            value = blended(at, (*chosen, tap.position(coord)))
            terms.append(value if tap.weight is None else value.to(op.wide) * tap.weight(coord))
        return sum(terms[1:], terms[0])

    return op.map(op.shape, lambda at: blended(at, at[:2]).to(op.dtype))


def _upsample_backward(
    interpolation: Interpolation, op: Op, grad: Array, size: Any, shape: Any, *options: Any
) -> Array:
    dims = _dimensions(op.shape, grad.shape, options)
    if isinstance(interpolation, functools.partial):
        ratios = [ratio for dim in dims if (ratio := _whole_ratio(dim, *interpolation.args))]
        if len(ratios) == len(dims):
            return _sum_of_copies(op, grad, ratios)

    def with_tap(total: Array, taps: Sequence[Tap]) -> Array:
        def update(at: Coords) -> tuple[Coords, Expr, Expr]:
            value = grad[at].to(op.wide)
            for tap, coord in zip(taps, at[2:]):
                value = value if tap.weight is None else value * tap.weight(coord)
            return (*at[:2], *(tap.position(coord) for tap, coord in zip(taps, at[2:]))), value, ops.TRUE

        return op.scatter(total, grad.shape, update, "sum")

    every_tap = itertools.product(*[interpolation(op, dim) for dim in dims])
    return functools.reduce(with_tap, every_tap, op.zeros(op.shape, op.wide))


def _sum_of_copies(op: Op, grad: Array, ratios: list[int]) -> Array:
    def copy(at: Coords, which: Coords) -> Expr:
        return grad[(*at[:2], *(coord * ratio + k for coord, ratio, k in zip(at[2:], ratios, which)))].to(op.wide)

    return op.reduce("sum", op.shape, ratios, copy)


_INTERPOLATIONS: dict[str, Interpolation] = {
    **{f"upsample_nearest{rank}d": functools.partial(_nearest, 0.0) for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": functools.partial(_nearest, 0.5) for rank in (1, 2, 3)},
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), _linear),
    "upsample_bicubic2d": _cubic,
}
for _name, _interpolation in _INTERPOLATIONS.items():
    lowers(_name)(functools.partial(_upsample, _interpolation))
    lowers(f"{_name}_backward")(functools.partial(_upsample_backward, _interpolation))
