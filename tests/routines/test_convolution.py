import math

import pytest
import torch
import torch.nn.functional as F

from compiler.lowering import bottlenecks

aten = torch.ops.aten
CHANNELS = [1, 3, 8, 16, 17, 24, 70, 130]


def laid_out(rng, tensor):
    channels_last = tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    every_other = torch.stack([tensor, tensor], dim=-1)[..., 0]
    return rng.choice([tensor, tensor, channels_last, channels_last, every_other])


def random_window(rng, rank, spaced_twice=True):
    """Image size, taps, stride, padding and dilation. Unless `spaced_twice`, a stride rules out a dilation."""
    axes = []
    for _ in range(rank):
        taps, stride = rng.choice([1, 2, 3, 3, 3, 5, 7]), rng.choice([1, 1, 2, 2, 3])
        dilation = rng.choice([1, 1, 2]) if spaced_twice or stride == 1 else 1
        padding = rng.choice([0, 1, taps // 2, taps])
        size = max(1, (taps - 1) * dilation + 1 - 2 * padding) + rng.choice([0, 1, 4, 13, 22])
        axes.append([size, taps, stride, padding, dilation])
    if rng.random() < 0.15 and (rank == 1 or axes[0][0] < 8):
        axes[-1][0] += 1200  # rows this long are copied a piece at a time
    return [list(each) for each in zip(*axes)]


def filters_of(rng, *shape):
    return laid_out(rng, torch.randn(shape) / math.prod(shape[1:]) ** 0.5 / 2)


def test_any_window_and_layout(rng, checked):
    size, taps, *window = random_window(rng, rng.choice([1, 2, 2, 2]))
    groups = rng.choice([1, 1, 2, 3])
    inputs, outputs = rng.choice(CHANNELS), rng.choice(CHANNELS[3 * (groups > 1) :])
    image = laid_out(rng, torch.randn(rng.choice([1, 2, 5]), groups * inputs, *size))
    result = checked(
        lambda x, w, b: aten.convolution(x, w, b, *window, False, [0], groups),
        image,
        filters_of(rng, groups * outputs, inputs, *taps),
        torch.randn(groups * outputs),
    )
    assert result.routines == ["convolution"]


def test_transposed(rng, checked):
    size, taps, stride, padding, dilation = random_window(rng, rng.choice([1, 2, 2]), spaced_twice=False)
    padding = [min(pad, (tap - 1) // 2) for pad, tap in zip(padding, taps)]
    extra, groups = [rng.randrange(each) for each in stride], rng.choice([1, 1, 2])
    inputs, outputs = rng.choice(CHANNELS), rng.choice(CHANNELS[3:])
    result = checked(
        lambda x, w, b: aten.convolution(x, w, b, stride, padding, dilation, True, extra, groups).relu(),
        laid_out(rng, torch.randn(2, groups * inputs, *size)),
        filters_of(rng, groups * inputs, outputs, *taps) / 4,
        torch.randn(groups * outputs),
    )
    assert result.routines == ["convolution"]


def test_winograd(rng, checked):
    groups, inputs, outputs = rng.choice([1, 1, 2]), rng.choice(CHANNELS[3:]), rng.choice(CHANNELS[3:])
    image = torch.randn(rng.choice([1, 3]), groups * inputs, rng.randint(6, 15), rng.randint(6, 15))
    filters, padding = filters_of(rng, groups * outputs, inputs, 3, 3), rng.choices([0, 1, 1, 2], k=2)
    if rng.random() < 0.5:
        result = checked(lambda x, w: F.conv2d(x, w, padding=padding, groups=groups), laid_out(rng, image), filters)
    else:  # a constant, which is packed beforehand
        result = checked(lambda x: F.conv2d(x, filters.to(x.dtype), padding=padding, groups=groups), image)
    assert result.routines == ["convolution"]


def test_depthwise(rng, checked):
    size, taps, *window = random_window(rng, rng.choice([1, 2, 2, 2]))
    if rng.random() < 0.5:
        size[-1], taps[-1] = rng.randint(7, 30), rng.choice([3, 3, 5, 7])
        window[0][-1], window[1][-1], window[2][-1] = rng.choice([1, 2]), rng.choice([0, 1, taps[-1] // 2]), 1
    channels = rng.choice(CHANNELS[1:])
    result = checked(
        lambda x, w, b: aten.convolution(x, w, b, *window, False, [0], channels).clamp(-1, 2),
        laid_out(rng, torch.randn(2, channels, *size)),
        filters_of(rng, channels, 1, *taps),
        torch.randn(channels),
    )
    assert result.routines in (["depthwise"], ["wide_depthwise"])


def test_transposed_depthwise(rng, checked):
    size, taps, stride, padding, dilation = random_window(rng, rng.choice([1, 2, 2]), spaced_twice=False)
    padding = [min(pad, (tap - 1) // 2) for pad, tap in zip(padding, taps)]
    extra, channels = [rng.randrange(each) for each in stride], rng.choice(CHANNELS[1:])

    def spread(x, w, b, skip):
        return aten.convolution(x, w, b, stride, padding, dilation, True, extra, channels) + skip

    inputs = laid_out(rng, torch.randn(2, channels, *size)), filters_of(rng, channels, 1, *taps), torch.randn(channels)
    result = checked(spread, *inputs, torch.randn_like(spread(*inputs, 0)))
    assert result.routines in (["depthwise"], ["wide_depthwise"])


def test_gradients_of_depthwise(rng, checked):
    size, taps, stride, padding, dilation = random_window(rng, rng.choice([1, 2, 2]), spaced_twice=False)
    channels, transposed = rng.choice(CHANNELS[1:]), rng.random() < 0.2
    if transposed:
        padding = [min(pad, (tap - 1) // 2) for pad, tap in zip(padding, taps)]
    image, filters = torch.randn(rng.choice([1, 4]), channels, *size), filters_of(rng, channels, 1, *taps)
    window = stride, padding, dilation, transposed, [0] * len(size), channels
    gradient = torch.randn_like(aten.convolution(image, filters, None, *window))
    gradient /= max(16, gradient[:, 0].numel()) ** 0.5
    result = checked(
        lambda g, x, w: aten.convolution_backward(g, x, w, [channels], *window, [True] * 3),
        laid_out(rng, gradient),
        laid_out(rng, image),
        filters,
    )
    assert result.routines in (["depthwise", "depthwise_gradient"], ["wide_depthwise", "depthwise_gradient"])


@pytest.mark.parametrize(("dtype", "groups"), [(torch.bfloat16, 1), (torch.float16, 1), (torch.bfloat16, 24)])
def test_half_precision_is_summed_in_float32_and_rounded_once(checked, dtype, groups):
    window = [2, 1], [1, 1], [1, 1], False, [0, 0], groups

    def both(x, w, b, g):
        y = aten.convolution(x, w, b, *window)
        return y, y.float() * 3, *aten.convolution_backward(g, x, w, [24], *window, [True] * 3)

    # Sums of small integers are exact in float32, but need more bits than half precision has.
    shapes = (2, 24, 9, 9), (24, 24 // groups, 3, 3), (24,), (2, 24, 5, 9)
    inputs = [torch.randint(-15, 16, shape).to(dtype) for shape in shapes]
    result = checked(both, *inputs)
    y, _, *gradients = (each.to(dtype) for each in both(*(each.double() for each in inputs)))
    torch.testing.assert_close(result.program.call(*inputs), [y, y.float() * 3, *gradients], rtol=0, atol=0)
    assert len(result.routines) == 3 and "aten" not in result.routines


def test_depthwise_between_pointwise_is_one_call(rng, checked, monkeypatch):
    monkeypatch.setattr(bottlenecks, "FEWEST_FLOATS_IN_AN_IMAGE", 0)
    size, taps, stride, padding, dilation = random_window(rng, 2)
    size[0] += rng.choice([0, 30])
    outer, inner, last = rng.choice(CHANNELS[:-1]), rng.choice(CHANNELS[1:]), rng.choice(CHANNELS[:-1])
    before, after = rng.choice([(True, True), (True, True), (True, False), (False, True)])
    activation = rng.choice([F.relu6, F.silu])

    def block(x, expand, bias, filters, project, skip):
        x = activation(F.conv2d(x, expand, bias)) if before else x
        x = activation(F.conv2d(x, filters, bias, stride, padding, dilation, inner))
        return F.conv2d(x, project) + skip if after else x

    image = laid_out(rng, torch.randn(rng.choice([1, 3]), outer if before else inner, *size))
    weights = filters_of(rng, inner, outer, 1, 1), torch.randn(inner), filters_of(rng, inner, 1, *taps)
    inputs = image, *weights, filters_of(rng, last, inner, 1, 1)
    result = checked(block, *inputs, torch.randn_like(block(*inputs, 0)))
    assert result.routines in (["depthwise"], ["wide_depthwise"])


def test_image_inside_a_bottleneck_that_is_also_returned_is_stored(checked):
    def block(x, expand, filters, project):
        wide = F.conv2d(x, expand)
        return wide, F.conv2d(F.conv2d(wide, filters, padding=1, groups=96), project)

    weights = torch.randn(96, 8, 1, 1) / 4, torch.randn(96, 1, 3, 3) / 4, torch.randn(8, 96, 1, 1) / 16
    result = checked(block, torch.randn(1, 8, 32, 32), *weights)
    assert result.routines == ["convolution", "depthwise"]
    (joined,) = (row for row in result.history.rows("fusions") if row["rule"] == "epilogue")
    assert joined["bytes_saved"] == 2 * 96 * 32 * 32 * 4


def test_gradients(rng, checked):
    size, taps, stride, padding, dilation = random_window(rng, rng.choice([1, 2, 2]), spaced_twice=False)
    if len(size) == 2 and rng.random() < 0.3:
        size, taps, stride, padding, dilation = [8, 9], [3, 3], [1, 1], [1, 1], [1, 1]
    groups, transposed = rng.choice([1, 1, 2]), rng.random() < 0.3
    if transposed:
        padding = [min(pad, (tap - 1) // 2) for pad, tap in zip(padding, taps)]
    inputs, outputs = rng.choices(CHANNELS[3 * (groups > 1) :], k=2)
    image = laid_out(rng, torch.randn(rng.choice([1, 4]), groups * inputs, *size))
    filters = filters_of(rng, *((groups * inputs, outputs) if transposed else (groups * outputs, inputs)), *taps)
    window = stride, padding, dilation, transposed, [0] * len(size), groups
    gradient = torch.randn_like(aten.convolution(image, filters, None, *window))
    gradient /= max(16, gradient[:, 0].numel()) ** 0.5
    result = checked(
        lambda g, x, w: aten.convolution_backward(g, x, w, [groups * outputs], *window, [True] * 3),
        laid_out(rng, gradient),
        image,
        filters,
    )
    assert result.routines == ["convolution", "filter_gradient"]


@pytest.mark.parametrize(("channels", "side", "taps"), [(64, 14, 3), (256, 4, 3), (256, 2, 3), (3, 32, 7), (600, 7, 1)])
def test_large_values_are_as_accurate_as_eagers(checked, channels, side, taps):
    image, filters = 100 * torch.randn(16, channels, side, side).relu(), torch.randn(64, channels, taps, taps)
    assert "aten" not in checked(lambda x, w: F.conv2d(x, w, padding=taps // 2), image, filters).routines


@pytest.mark.parametrize("value", [math.inf, math.nan, 3e38])
def test_winograd_does_not_turn_an_infinity_into_nan(checked, value):
    image, filters = torch.randn(2, 16, 10, 10), torch.rand(16, 16, 3, 3) / 9
    image[1, 2, 4, 5:7] = value
    assert checked(lambda x, w: F.conv2d(x, w, padding=1), image, filters).routines == ["convolution"]


@pytest.mark.parametrize("channels", [16, 32, 64])
def test_sparse_large_image_is_as_accurate_as_eagers(checked, channels):
    image = 100 * torch.randn(2, channels, 16, 16) * (torch.rand(2, channels, 16, 16) < 0.02)
    filters = torch.randn(32, channels, 3, 3)
    assert checked(lambda x, w: F.conv2d(x, w, padding=1), image, filters).routines == ["convolution"]


@pytest.mark.parametrize(("groups", "taps"), [(1, 1), (1, 3), (24, 3)])
def test_norm_sum_and_clamp_are_done_by_the_routine(checked, groups, taps):
    def block(x, w, bias, gamma, beta, mean, variance):
        y = F.conv2d(x, w, bias, padding=taps // 2, groups=groups)
        y = aten._native_batch_norm_legit_no_training(y, gamma, beta, mean, variance, 0.1, 1e-3)[0]
        return F.hardtanh(x + y, 0, 2)

    image = torch.randn(2, 24, 9, 9).contiguous(memory_format=torch.channels_last)
    filters = torch.randn(24, 24 // groups, taps, taps) / 8
    result = checked(block, image, filters, *torch.randn(4, 24), torch.rand(24) + 0.5)
    assert result.epilogue[-2:] == ["add", "hardtanh"] and not result.history.rows("kernels")


@pytest.mark.parametrize("activation", [F.silu, F.hardswish, F.gelu, lambda x: F.leaky_relu(x, 0.2)])
@pytest.mark.parametrize(("channels", "groups", "taps"), [(600, 1, 1), (70, 1, 3), (24, 24, 3)])
def test_activations_are_done_by_the_routine(checked, activation, channels, groups, taps):
    image, filters = torch.randn(2, channels, 9, 9), torch.randn(24, channels // groups, taps, taps)
    filters *= 2 / filters[0].numel() ** 0.5
    result = checked(lambda x, w: activation(F.conv2d(x, w, padding=taps // 2, groups=groups)), image, filters)
    assert len(result.epilogue) == 1


def test_sum_of_two_convolutions_is_done_by_the_later(checked):
    inputs = torch.randn(2, 8, 6, 6), *torch.randn(2, 8, 8, 1, 1)
    result = checked(lambda x, v, w: (F.conv2d(x, v) + F.conv2d(x, w)).relu(), *inputs)
    fused = [(row["producer"], row["consumer"]) for row in result.history.rows("fusions") if row["rule"] == "epilogue"]
    assert fused == [("convolution_1", "add"), ("add", "relu")]


def test_narrow_groups_and_three_dimensions_go_to_aten(checked):
    narrow = checked(lambda x, w: F.conv2d(x, w, groups=4), torch.randn(1, 8, 5, 5), torch.randn(8, 2, 3, 3))
    solid = checked(F.conv3d, torch.randn(1, 2, 4, 4, 4), torch.randn(2, 2, 3, 3, 3))
    assert narrow.routines == solid.routines == ["aten"]
