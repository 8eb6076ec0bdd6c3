"""Each lowering, and that of its gradient, gives what ATen's kernel gives."""

import functools

import pytest
import torch
import torch.nn.functional as F

from compiler.lowering.registry import LOWERINGS
from tests.lowering.single_ops import CompareLowerings

aten = torch.ops.aten
NAN, INF = float("nan"), float("inf")
IDS = torch.tensor([2, 0, 2, 3])
CLASSES = torch.tensor([[1, 0, 3, -100, 2, 1]]).expand(5, 6).repeat(2, 1, 1)


def wrapped(x, size):
    """Indices of the shape of `x`, many of them repeated."""
    return torch.arange(x.numel()).view(x.shape) * 7 % size


def per_channel(x):
    return x[0, :, 0, 0].contiguous()


def batch_norm(x, training):
    statistics = (per_channel(x).detach(), per_channel(x).detach().abs() + 1)
    return aten._native_batch_norm_legit_functional(x, per_channel(x), per_channel(x), *statistics, training, 0.1, 1e-5)


def sampled(x, mode, padding, corners):
    return F.grid_sample(x, x.permute(0, 2, 3, 1)[..., :2], mode, padding, corners)


def bagged(x, mode):
    return F.embedding_bag(IDS, x[0, 0], torch.tensor([0, 1, 1]), mode=mode, padding_idx=3)


# Functions of a float tensor of shape (2, 4, 5, 6).
FLOAT_CASES = {
    "arithmetic": lambda x: (x + 1, torch.sub(x, x[0], alpha=3), 2 - x, x * x[0, 0, 0], x / 3, x / 4, 1 / x),
    "rounded division": lambda x: (x.detach() // 0.3, x % -0.7, x.fmod(x[0]), torch.div(x, 0.5, rounding_mode="trunc")),
    "powers": lambda x: [x.abs() ** p for p in (0, 1, 2, 3, 7, 0.5, -0.5, -1, -2, 1.7)] + [2**x, 3**x, x.abs() ** x],
    "three operands": lambda x: (x.lerp(x[0], 0.7), x.lerp(x[0], x[1]), x.addcmul(x, x, value=2), x.addcdiv(x, x[0])),
    "limits": lambda x: (x.clamp(-0.5, 0.5), x.clamp_max(0.25), x.clamp(x[0], x[1]), x.fmax(x[0]), x.minimum(x[1])),
    "logarithms": lambda x: (x.logaddexp(x[0]), x.logaddexp2(x[0]), x.xlogy(x.abs()), x.sigmoid().logit(0.25)),
    "activations": lambda x: [
        f(x) for f in (F.relu, F.relu6, F.gelu, F.silu, F.mish, F.elu, F.selu, F.celu, F.softplus, F.leaky_relu, F.glu)
    ],
    "piecewise activations": lambda x: [
        f(x * 2) for f in (F.hardswish, F.hardsigmoid, F.hardshrink, F.softshrink, F.logsigmoid, F.tanh)
    ],
    "tanh gelu and prelu": lambda x: (F.gelu(x * 4, approximate="tanh"), F.prelu(x, per_channel(x))),
    "selection": lambda x: (torch.where(x > 0, x, x[0]), x.masked_fill(x[0] < 0, -2), x.tril(-1), x.triu(2)),
    "views": lambda x: (x.permute(3, 0, 2, 1).reshape(4, -1, 3), x[:, -3:, 1::2, -2], x.diagonal(1, 3, 1), x.mT),
    "rearranging": lambda x: (x.flip(1, 3), x.roll((1, -8), (1, 2)), x.roll(7), x.repeat(2, 1, 1, 2, 1)),
    "shuffles": lambda x: (F.pixel_unshuffle(F.pixel_shuffle(x, 2), 2), F.channel_shuffle(x, 2), x.unfold(3, 3, 2)),
    "windows summed back": lambda x: torch.ops.aten.unfold_backward(x[:1, 0].detach(), (2, 14), 1, 6, 2) * x.sum(),
    "few and many pieces": lambda x: (torch.cat([x, x[:, :0], -x], 1), torch.stack([*x[0], *x[1]], -1), x.split(4, 3)),
    "regions": lambda x: (
        x.slice_scatter(x[..., :2], 3, 1, 5, 3),
        x.select_scatter(x[0], 0, -1),
        x.diagonal_scatter(x[..., 0, :4], -1, 2, 3),
        x.diag_embed(1),
    ),
    "sums": lambda x: (x.sum(), x.sum((0, 2)), x.mean(-1, True), x.prod(0), x.nansum(1), x[0, 0].trace()),
    "extremes": lambda x: (x.amax((1, 3)), x.min(), x.max(2), x.argmin(), x.aminmax(dim=1)),
    "spreads": lambda x: (x.var(), x.std((0, 1), correction=0), torch.var_mean(x, 2), x.logsumexp((1, 2))),
    "vector norms": lambda x: [torch.linalg.vector_norm(x, order, (1, 3)) for order in (0, 1, 2, 3, INF, -INF)],
    "scans": lambda x: (x.cumsum(1), x.cumprod(-1), x.cummax(2), x.cummin(0)),
    "softmax": lambda x: (x.softmax(-1), x.softmax(1), x.log_softmax(2), aten._safe_softmax(x, -1)),
    "layer norm": lambda x: (F.layer_norm(x, (5, 6), x[0, 0], x[0, 1]), F.layer_norm(x, (6,))),
    "group norm": lambda x: (F.group_norm(x, 2, per_channel(x), per_channel(x)), F.group_norm(x, 4)),
    "batch norm": lambda x: (batch_norm(x, True)[0], batch_norm(x, False)[0]),
    "weight norm": lambda x: torch._weight_norm(x, x[:, :1, :1, :1].contiguous(), 0),
    "reading at indices": lambda x: (x[:, IDS], x[IDS % 2, :, -IDS], x.index_select(2, IDS), x.take(-IDS)),
    "gather and embedding": lambda x: (x.gather(2, wrapped(x, 5)), F.embedding(IDS, x[0, 0], padding_idx=3)),
    "writing at indices": lambda x: (
        x.index_add(1, IDS, x, alpha=2),
        x.index_fill(3, -IDS, 1.5),
        x.put(IDS[1:], x[0, 0, 0, :3]),
    ),
    "scatters": lambda x: [
        x.scatter_reduce(1, wrapped(x, 3), x * 2, how, include_self=own)
        for how in ("sum", "prod", "mean", "amax", "amin")
        for own in (True, False)
    ],
    "masked scatter": lambda x: x.masked_scatter(x[0] > 0, x * 2),
    "class losses": lambda x: [
        F.cross_entropy(x, CLASSES, per_channel(x).detach().abs(), reduction=how) for how in ("none", "mean", "sum")
    ],
    "regression losses": lambda x: [f(x[0], x[1]) for f in (F.mse_loss, F.smooth_l1_loss, F.huber_loss)],
    "binary losses": lambda x: (
        F.binary_cross_entropy(x[0].sigmoid(), x[1].detach().sigmoid()),
        F.binary_cross_entropy_with_logits(x[0], x[1].sigmoid(), pos_weight=x[0, 0, 0].detach()),
        F.soft_margin_loss(x[0], x[1].detach().sign()),
    ),
    "padding": lambda x: [F.pad(x, (2, -1, 1, 3), mode) for mode in ("constant", "reflect", "replicate")],
    "max pooling": lambda x: (F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 2, 1, 1, 2, True), F.max_pool2d(x, 5, 1, 2)),
    "unpooling": lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
    "average pooling": lambda x: (F.avg_pool2d(x, 3, 2, 1, True), F.avg_pool2d(x, (2, 4), 1, 1, False, False)),
    "adaptive pooling": lambda x: (F.adaptive_avg_pool2d(x, (3, 8)), F.adaptive_max_pool2d(x, (2, 3))),
    "columns": lambda x: F.fold(F.unfold(x, 2, 2, 1, 2), (5, 6), 2, 2, 1, 2),
    "nearest": lambda x: [
        F.interpolate(x, scale_factor=factor, mode=mode)
        for factor in (2, 3, 0.7, 1.6)
        for mode in ("nearest", "nearest-exact")
    ],
    "interpolation": lambda x: [
        F.interpolate(x, (7, 4), mode=mode, align_corners=corners)
        for mode in ("bilinear", "bicubic")
        for corners in (True, False)
    ],
    "sorting": lambda x: (x.sort(dim=2, stable=True).values, x.round().sort(descending=True, stable=True).values),
}
FULL_PRECISION_CASES = {
    "grid sampling": lambda x: [
        sampled(x, mode, padding, corners=padding == "border")
        for mode in ("bilinear", "nearest", "bicubic")
        for padding in ("zeros", "border", "reflection")
    ],
    "distances": lambda x: [(torch.cdist(x, x[0, :, :3] + 1, p), F.pdist(x[0, 0], p)) for p in (1, 2, 0.5, 3, INF)],
    "bags": lambda x: [bagged(x, mode) for mode in ("sum", "mean", "max")],
    "ranges": lambda x: (torch.arange(0.1, 3, 0.7, dtype=x.dtype), torch.linspace(-1, 2, 7, dtype=x.dtype)),
}
# Functions of a signed or unsigned integer tensor of shape (5, 37).
INTEGER_CASES = {
    "division": lambda n: (n // (n[0] | 1), n % (n[1] | 1), n.fmod(7), 100 % (n | 1), n.div(3, rounding_mode="trunc")),
    "wrapping": lambda n: (n * n, n + 100, -n, n.abs(), n**3, 2**n, n.sum(1), n.cumsum(1), n.prod(0)),
    "bits": lambda n: (n & 5, n | n[0], n ^ 3, ~n, n << n[0], n >> n[1], n << 2, torch.bitwise_right_shift(77, n)),
    "promotion": lambda n: (n / 2, n + 0.5, n > 2.5, n == 300, n * (n > 0), n + n.to(torch.int16), n.sin()),
    "bools": lambda n: ((n > 0) + (n < 5), (n > 0).sum(), (n > 0).amax(0), n.any(1), n.all(), (n > 0) < (n > 9)),
    "ties": lambda n: (
        (n % 3).argmax(1),
        (n % 3).min(0),
        (n % 3).cummax(1),
        n.count_nonzero(0),
        n.sort(dim=0, stable=True),
    ),
    "searching": lambda n: (torch.bucketize(n, n[0, :11].sort(stable=True).values, right=True), torch.isin(n, n[:, 0])),
}
# Functions of a float tensor of shape (6, 64) that holds NaN, infinities and zeros of both signs.
SPECIAL_CASES = {
    "extremes": lambda x: (x.amax(1), x.argmax(1), x.argmin(0), x.max(1), x.cummax(1), x[:, :20].sort(stable=True)),
    "limits": lambda x: (x.relu(), x.clamp(-1, 1), x.clamp(max=NAN), x.maximum(x[0]), x.fmin(x[1]), x.nan_to_num()),
    "softmax": lambda x: (x.softmax(1), x.log_softmax(1), x.logsumexp(1), aten._safe_softmax(x, 1)),
    "division": lambda x: (x // x.flip(1), x % x.flip(1), x // 0, x.sign(), x.signbit(), x.xlogy(x.flip(1))),
    "activations": lambda x: (F.silu(x), F.gelu(x, approximate="tanh"), F.softplus(x), F.elu(x), F.hardswish(x)),
    "pooling": lambda x: F.max_pool2d(x[None], 3, 2, 1, return_indices=True),
}


def assert_all_lowered(case, x):
    with CompareLowerings() as comparison:
        results = [leaf for leaf in torch.utils._pytree.tree_leaves(case(x)) if leaf.requires_grad]
        torch.autograd.backward(results, [torch.randn_like(result) for result in results])
    for _, error in comparison.failures:
        raise error
    assert comparison.lowered and not comparison.declined


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("name", FLOAT_CASES)
def test_floats(name, dtype):
    assert_all_lowered(FLOAT_CASES[name], torch.randn(2, 4, 5, 6, dtype=dtype, requires_grad=True))


@pytest.mark.parametrize("name", FULL_PRECISION_CASES)
def test_full_precision_floats(name):
    assert_all_lowered(FULL_PRECISION_CASES[name], torch.randn(2, 4, 5, 6, requires_grad=True))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.uint8], ids=str)
@pytest.mark.parametrize("name", INTEGER_CASES)
def test_integers(name, dtype):
    assert_all_lowered(INTEGER_CASES[name], torch.randint(-100, 100, (5, 37)).to(dtype))


@pytest.mark.parametrize("name", SPECIAL_CASES)
def test_special_values(name):
    x = torch.randn(6, 64)
    x[0], x[1, :50], x[2, ::9], x[3, 5::11], x[4, ::2], x[4, 1::4] = -INF, -INF, NAN, INF, 0.0, -0.0
    assert_all_lowered(SPECIAL_CASES[name], x)


def test_rms_norm_and_its_gradient_as_the_gpu_names_them():
    x, weight, grad = torch.randn(3, 7, requires_grad=True), torch.randn(7, requires_grad=True), torch.randn(3, 7)
    result, rstd = F.rms_norm(x, (7,), weight, 1e-3), (x.square().mean(1, keepdim=True) + 1e-3).rsqrt()
    gradients = torch.autograd.grad(result, (x, weight), grad)
    comparison = CompareLowerings()
    comparison.compare(aten._fused_rms_norm.default, (x, [7], weight, 1e-3), {}, (result, rstd))
    comparison.compare(aten._fused_rms_norm_backward.default, (grad, x, [7], rstd, weight, [True] * 2), {}, gradients)
    assert len(comparison.lowered) == 2


def test_every_lowering_names_an_op_that_exists():
    import compiler.graph.random  # noqa: F401  (it defines the op for random draws)

    for name in LOWERINGS:
        path = name.replace("::", ".").split(".")
        assert functools.reduce(getattr, path, torch.ops) is not None
