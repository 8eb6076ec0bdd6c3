"""Layer, RMS, group, batch and weight normalisation, and their gradients.

Whatever is the same along a row or a channel is a small array of its own, so that it is computed once.
"""

from collections.abc import Sequence
from typing import Any

import torch

from compiler.loops import expr as ops
from compiler.loops.build import Coords
from compiler.loops.expr import Expr
from compiler.loops.index import Size, hint
from compiler.loops.program import Array
from compiler.lowering.dtypes import Number, scalar
from compiler.lowering.op import Op, broadcast, replaced
from compiler.lowering.pointwise import rsqrt, sqrt
from compiler.lowering.registry import Declined, lowers
from compiler.lowering.rows import Element, Rows
from compiler.lowering.views import reshape

Results = tuple[Array | None, ...]
# With channels last, a narrower group has only a part of each cache line. All channels are then summed side by side.
NARROW_GROUP = 32


def _wide(op: Op, array: Array | None, absent: int = 1) -> Element:
    """The elements of an optional array, broadcast from the right."""
    return lambda at: broadcast(absent if array is None else array, at, op.wide)


def _by_channel(op: Op, array: Array | None, absent: int = 1) -> Element:
    return lambda at: broadcast(absent if array is None else array, at[1:2], op.wide)


def _expect_matching(op: Op, x: Array, *parameters: Array | None) -> None:
    """Eager wants all parameters in the input's dtype, or all in float32 for a half-precision input."""
    op.expect_floats(x)
    dtypes = {parameter.dtype for parameter in parameters if parameter}
    if not (dtypes <= {x.dtype} or dtypes == {op.wide}):
        raise Declined("its parameters and its input differ in dtype")


def _statistics(op: Op, rows: Rows, x: Element, eps: Number) -> tuple[Array, Array, Array]:
    """Each row's mean, the reciprocal of its standard deviation, and its sum of squared deviations."""
    op.expect_floats()
    if rows.length == 0:
        raise Declined("there is nothing to normalise")
    mean, squares = rows.moments(x)
    return mean, rows.map(lambda at: rsqrt(squares[at] / rows.count(op.wide) + scalar(eps, op.wide))), squares


def _standardized(x: Element, mean: Element, rstd: Element) -> Element:
    return lambda at: (x(at) - mean(at)) * rstd(at)


def _input_gradient(op: Op, rows: Rows, shape: Sequence[Size], grad: Element, unit: Element, rstd: Element) -> Array:
    """The gradient through standardising rows, given `grad` for the standardised values `unit`."""
    drift = rows.mean(grad)
    stretch = rows.mean(lambda at: grad(at) * unit(at))
    return op.map(shape, lambda at: ((grad(at) - drift[at] - unit(at) * stretch[at]) * rstd(at)).to(op.dtype))


def _trailing(op: Op, x: Array, normalized_shape: Sequence[Size]) -> tuple[Rows, Rows]:
    """The rows that are normalised, and the columns across them, which share a weight."""
    first = len(x.shape) - len(normalized_shape)
    return Rows(op, x.shape, range(first, len(x.shape))), Rows(op, x.shape, range(first))


@lowers("native_layer_norm")
def layer_norm(
    op: Op, x: Array, normalized_shape: Sequence[Size], weight: Array | None, bias: Array | None, eps: Number
) -> Results:
    _expect_matching(op, x, weight, bias)
    rows, _ = _trailing(op, x, normalized_shape)
    mean, rstd, _squares = _statistics(op, rows, _wide(op, x), eps)
    unit = _standardized(_wide(op, x), mean.read, rstd.read)

    def element(at: Coords) -> Expr:
        scaled = unit(at) * _wide(op, weight)(at)
        return (scaled if bias is None else scaled + broadcast(bias, at, op.wide)).to(op.dtype)

    return op.map(x.shape, element), mean, rstd


@lowers("native_layer_norm_backward")
def layer_norm_backward(
    op: Op,
    grad: Array,
    x: Array,
    normalized_shape: Sequence[Size],
    mean: Array,
    rstd: Array,
    weight: Array | None,
    bias: Array | None,
    wanted: Sequence[bool],
) -> Results:
    rows, columns = _trailing(op, x, normalized_shape)
    slope, scale = _wide(op, grad), _wide(op, weight)
    spread = _wide(op, _shaped(op, rstd, rows.shape))
    unit = _standardized(_wide(op, x), _wide(op, _shaped(op, mean, rows.shape)), spread)
    return (
        _input_gradient(op, rows, x.shape, lambda at: slope(at) * scale(at), unit, spread) if wanted[0] else None,
        columns.sum(lambda at: slope(at) * unit(at)) if wanted[1] else None,
        columns.sum(slope) if wanted[2] else None,
    )


@lowers("_fused_rms_norm")
def rms_norm(op: Op, x: Array, normalized_shape: Sequence[Size], weight: Array | None, eps: Number | None) -> Results:
    rows, _ = _trailing(op, x, normalized_shape)
    value, scale = _wide(op, x), _wide(op, weight)
    floor = scalar(torch.finfo(op.wide).eps if eps is None else eps, op.wide)
    power = rows.mean(lambda at: value(at) * value(at))
    rstd = rows.map(lambda at: rsqrt(power[at] + floor))
    return op.map(x.shape, lambda at: (value(at) * rstd[at] * scale(at)).to(op.dtype)), rstd


@lowers("_fused_rms_norm_backward")
def rms_norm_backward(
    op: Op, grad: Array, x: Array, normalized_shape: Sequence[Size], rstd: Array, weight: Array | None, wanted: Any
) -> Results:
    rows, columns = _trailing(op, x, normalized_shape)
    slope, scale, spread = _wide(op, grad), _wide(op, weight), _wide(op, _shaped(op, rstd, rows.shape))

    def unit(at: Coords) -> Expr:
        return x[at].to(op.wide) * spread(at)

    stretch = rows.mean(lambda at: slope(at) * scale(at) * unit(at))
    grad_input = op.map(x.shape, lambda at: (slope(at) * scale(at) - unit(at) * stretch[at]) * spread(at))
    return grad_input, columns.sum(lambda at: slope(at) * unit(at))


class _Groups:
    """An `(N, C, ...)` tensor seen as `(N, groups, channels in a group, ...)`."""

    def __init__(self, op: Op, x: Array, groups: int) -> None:
        self._op = op
        self.width = op.sizes.extent(x.shape[1] // groups)
        self.shape = (x.shape[0], groups, self.width, *x.shape[2:])
        self.rows = Rows(op, self.shape, range(2, len(self.shape)))
        self.planes = Rows(op, x.shape, range(2, len(x.shape)))
        self.members = Rows(op, (*self.shape[:3], *self.planes.shape[2:]), [2])

    def mean_of_planes(self, sums: Element) -> Array:
        """For each channel, the mean over its group, given the sum over each plane."""
        total = self.members.sum(self.split(sums))
        return self.planes.map(lambda at: self.of_channel(total)(at) / self.rows.count(self._op.wide))

    def of_group(self, array: Array) -> Array:
        """Something that all channels of a group have alike, once for each group."""
        return self.rows.map(lambda at: self.split(array.read)((*at[:2], 0, *at[3:])))

    def split(self, element: Element) -> Element:
        """Something read by channel, to be read by group and member."""
        return lambda at: element((at[0], at[1] * self.width + at[2], *at[3:]))

    def of_channel(self, array: Array) -> Element:
        """Something that each group has one of, to be read by channel."""
        padding = (0,) * (len(array.shape) - 2)
        return lambda at: array[(at[0], at[1] // self.width, *padding)].to(self._op.wide)


@lowers("native_group_norm")
def group_norm(
    op: Op, x: Array, weight: Array | None, bias: Array | None, n: Size, c: Size, area: Size, count: int, eps: Number
) -> Results:
    _expect_matching(op, x, weight, bias)
    groups = _Groups(op, x, count)
    planes, value = groups.planes, _wide(op, x)
    if op.device.type == "cpu" and op.strides[1] == 1 and hint(planes.length) > 1 and hint(groups.width) < NARROW_GROUP:
        center = groups.mean_of_planes(planes.sum(value).read)
        squares = planes.sum(lambda at: (value(at) - center[at]) * (value(at) - center[at]))
        variance = groups.mean_of_planes(squares.read)
        spread = planes.map(lambda at: rsqrt(variance[at] + scalar(eps, op.wide)))
        mean, rstd = groups.of_group(center), groups.of_group(spread)
    else:
        mean, rstd, _ = _statistics(op, groups.rows, groups.split(value), eps)
        center, spread = planes.map(groups.of_channel(mean)), planes.map(groups.of_channel(rstd))
    scale = planes.map(lambda at: spread[at] * _by_channel(op, weight)(at))
    shift = _by_channel(op, bias, 0)
    result = op.map(x.shape, lambda at: ((x[at].to(op.wide) - center[at]) * scale[at] + shift(at)).to(op.dtype))
    return result, mean, rstd


@lowers("native_group_norm_backward")
def group_norm_backward(
    op: Op,
    grad: Array,
    x: Array,
    mean: Array,
    rstd: Array,
    weight: Array | None,
    n: Size,
    c: Size,
    area: Size,
    count: int,
    wanted: Sequence[bool],
) -> Results:
    groups = _Groups(op, x, count)
    planes, slope, scale = groups.planes, _wide(op, grad), _by_channel(op, weight)
    center, spread = planes.map(groups.of_channel(mean)), planes.map(groups.of_channel(rstd))
    unit = _standardized(_wide(op, x), center.read, spread.read)
    # Two sums over each plane are all that the three gradients need of the big tensors.
    plane_slope, plane_stretch = planes.sum(slope), planes.sum(lambda at: slope(at) * unit(at))
    drift = groups.mean_of_planes(lambda at: plane_slope[at] * scale(at))
    stretch = groups.mean_of_planes(lambda at: plane_stretch[at] * scale(at))
    grad_input = op.map(x.shape, lambda at: (slope(at) * scale(at) - drift[at] - unit(at) * stretch[at]) * spread[at])
    batch = Rows(op, planes.shape, [0])
    return grad_input, batch.sum(plane_stretch.read), batch.sum(plane_slope.read)


def _channels(op: Op, x: Array) -> Rows:
    return Rows(op, x.shape, [0, *range(2, len(x.shape))])


def _running_rstd(op: Op, channels: Rows, variance: Array | None, eps: Number) -> Array:
    return channels.map(lambda at: 1 / sqrt(_by_channel(op, variance)(at) + scalar(eps, op.wide)))


@lowers("_native_batch_norm_legit_no_training")
def batch_norm_inference(
    op: Op, x: Array, weight: Array | None, bias: Array | None, mean: Array, variance: Array, momentum: Any, eps: Number
) -> Results:
    _expect_matching(op, x, weight, bias, mean, variance)
    channels = _channels(op, x)
    rstd = _running_rstd(op, channels, variance, eps)
    scale = channels.map(lambda at: rstd[at] * _by_channel(op, weight)(at))
    shift = channels.map(lambda at: _by_channel(op, bias, 0)(at) - _by_channel(op, mean)(at) * scale[at])
    return op.map(x.shape, lambda at: (x[at].to(op.wide) * scale[at] + shift[at]).to(op.dtype)), mean, rstd


def _batch_norm_training(
    op: Op, x: Array, weight: Array | None, bias: Array | None, eps: Number
) -> tuple[Array, Array, Array, Array]:
    _expect_matching(op, x, weight, bias)
    channels = _channels(op, x)
    mean, rstd, squares = _statistics(op, channels, _wide(op, x), eps)
    scale = channels.map(lambda at: rstd[at] * _by_channel(op, weight)(at))
    shift = _by_channel(op, bias, 0)
    result = op.map(x.shape, lambda at: ((x[at].to(op.wide) - mean[at]) * scale[at] + shift(at)).to(op.dtype))
    return result, mean, rstd, squares


@lowers("_native_batch_norm_legit.no_stats")
def batch_norm_without_statistics(
    op: Op, x: Array, weight: Array | None, bias: Array | None, training: bool, momentum: Any, eps: Number
) -> Results:
    if not training:
        raise Declined("batch norm has no statistics to use")
    return _batch_norm_training(op, x, weight, bias, eps)[:3]


@lowers("_native_batch_norm_legit_functional")
def batch_norm(
    op: Op,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array,
    running_variance: Array,
    training: bool,
    momentum: Number,
    eps: Number,
) -> Results:
    running = (running_mean, running_variance)
    if not training:
        return *batch_norm_inference(op, x, weight, bias, *running, momentum, eps), *running
    _expect_matching(op, x, weight, bias, *running)
    result, mean, rstd, squares = _batch_norm_training(op, x, weight, bias, eps)
    channels, rate = _channels(op, x), scalar(momentum, op.wide)

    def updated(old: Array, new: Array, divisor: Size) -> Array:
        def element(at: Coords) -> Expr:
            observed = new[replaced((0,) * len(x.shape), 1, at[0])] / scalar(divisor, op.wide)
            return (rate * observed + (1 - rate) * old[at].to(op.wide)).to(old.dtype)

        return op.map(old.shape, element)

    return result, mean, rstd, updated(running_mean, mean, 1), updated(running_variance, squares, channels.length - 1)


@lowers("native_batch_norm_backward")
def batch_norm_backward(
    op: Op,
    grad: Array,
    x: Array,
    weight: Array | None,
    running_mean: Array | None,
    running_variance: Array | None,
    saved_mean: Array | None,
    saved_rstd: Array | None,
    training: bool,
    eps: Number,
    wanted: Sequence[bool],
) -> Results:
    channels, slope = _channels(op, x), _wide(op, grad)
    mean = _by_channel(op, saved_mean if training else running_mean)
    rstd = _by_channel(op, saved_rstd) if training else _running_rstd(op, channels, running_variance, eps).read

    def centered(at: Coords) -> Expr:
        return x[at].to(op.wide) - mean(at)

    total, moment = channels.sum(slope), channels.sum(lambda at: slope(at) * centered(at))
    scale = channels.map(lambda at: rstd(at) * _by_channel(op, weight)(at))
    if training:
        count = channels.count(op.wide)
        drift = channels.map(lambda at: total[at] / count)
        stretch = channels.map(lambda at: moment[at] * rstd(at) * rstd(at) / count)
        grad_input = op.map(x.shape, lambda at: (slope(at) - drift[at] - centered(at) * stretch[at]) * scale[at])
    else:
        grad_input = op.map(x.shape, lambda at: slope(at) * scale[at])
    return grad_input, channels.map(lambda at: moment[at] * rstd(at)), total


def _all_but(op: Op, x: Array, dim: int) -> Rows:
    return Rows(op, x.shape, [other for other in range(len(x.shape)) if other != dim % len(x.shape)])


@lowers("_weight_norm_interface")
def weight_norm(op: Op, direction: Array, length: Array, dim: int = 0) -> Results:
    rows, value = _all_but(op, direction, dim), _wide(op, direction)
    squares = rows.sum(lambda at: value(at) * value(at))
    norm = rows.map(lambda at: sqrt(squares[at]))
    scale = rows.map(lambda at: _wide(op, _shaped(op, length, rows.shape))(at) / norm[at])
    return op.map(direction.shape, lambda at: value(at) * scale[at]), norm


@lowers("_weight_norm_interface_backward")
def weight_norm_backward(op: Op, grad: Array, direction: Array, length: Array, norms: Array, dim: int) -> Results:
    rows, slope, value = _all_but(op, direction, dim), _wide(op, grad), _wide(op, direction)
    norm, target = (_wide(op, _shaped(op, array, rows.shape)) for array in (norms, length))
    along = rows.sum(lambda at: slope(at) * value(at))
    scale = rows.map(lambda at: target(at) / norm(at))
    pull = rows.map(lambda at: along[at] / ops.apply("mul", norm(at), norm(at)))
    grad_direction = op.map(direction.shape, lambda at: (slope(at) - value(at) * pull[at]) * scale[at])
    return grad_direction, rows.map(lambda at: along[at] / norm(at))


def _shaped(op: Op, array: Array, shape: tuple[Size, ...]) -> Array:
    return array if array.shape == shape else reshape(op, array, shape)
