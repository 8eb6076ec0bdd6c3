import pytest
import torch
import torch.nn.functional as F

import compiler
from compiler.graph.random import threefry, uniform
from tests.graph.observing import assert_compiled, compiled_whole

COUNT = 40_000

# Each draw, with its mean and variance.
DRAWS = {
    "rand": (lambda x: torch.rand(x.shape), 1 / 2, 1 / 12),
    "rand_like in bfloat16": (lambda x: torch.rand_like(x, dtype=torch.bfloat16), 1 / 2, 1 / 12),
    "uniform_": (lambda x: x.double().uniform_(-1, 3), 1, 16 / 12),
    "randn": (lambda x: torch.randn(x.shape), 0, 1),
    "normal_": (lambda x: x.clone().normal_(2, 0.5), 2, 1 / 4),
    "exponential_": (lambda x: x.clone().exponential_(2), 1 / 2, 1 / 4),
    "bernoulli": (lambda x: torch.bernoulli(x, 0.25), 1 / 4, 3 / 16),
    "bernoulli_ by default": (lambda x: x.clone().bernoulli_(), 1 / 2, 1 / 4),
    "randint": (lambda x: torch.randint(-2, 3, x.shape), 0, 2),
    "dropout": (lambda x: F.dropout(x, 0.5), 1, 1),
    "native_dropout": (lambda x: torch.native_dropout(x, 0.2, True)[0], 1, 1 / 4),
}


def test_threefry_gives_the_published_answers():
    assert threefry((0, 0), (0, 0)) == (0x9D1C5EC6, 0x8BD50731)
    assert threefry((0xFFFFFFFF,) * 2, (0xFFFFFFFF,) * 2) == (0xFD36D048, 0x2D17272C)


@pytest.mark.parametrize("name", DRAWS)
def test_draws_are_made_in_kernels_with_the_right_distribution(name):
    function, mean, variance = DRAWS[name]
    fast, x = compiled_whole(function), torch.ones(COUNT)
    values = fast(x)
    assert values.dtype == function(x).dtype
    assert abs(values.double().mean() - mean) < 5 * (variance / COUNT) ** 0.5
    assert abs(values.double().var() / variance - 1) < 0.06
    assert_compiled(fast)
    assert compiler.report(fast).table("library_calls") == []


def test_kernels_draw_what_the_reference_draws():
    torch.manual_seed(3)
    got = compiled_whole(lambda: torch.rand(5, 37))()
    torch.manual_seed(3)
    assert torch.equal(got, uniform(torch.empty((), dtype=torch.int64).random_(), 0, [5, 37], torch.float32))


def test_a_seed_repeats_the_draws_whether_or_not_the_call_compiles():
    fast, runs = compiled_whole(lambda x: F.dropout(x, 0.3) + torch.randn_like(x)), []
    for _ in range(2):
        torch.manual_seed(5)
        runs.append(torch.stack([fast(torch.ones(64)), fast(torch.ones(64)), torch.rand(64)]))
    assert torch.equal(*runs)
    assert not torch.equal(runs[0][0], runs[0][1])


def test_draws_from_a_given_generator_are_eagers():
    def function(x, generator):
        return x + torch.rand(x.shape, generator=generator)

    got, want = (f(torch.ones(9), torch.Generator().manual_seed(2)) for f in (compiler.compile(function), function))
    assert torch.equal(got, want)


def test_a_bad_probability_raises():
    with pytest.raises(RuntimeError):
        compiler.compile(torch.bernoulli)(torch.tensor([0.5, 1.5]))


@pytest.mark.parametrize("create_graph", [False, True])
def test_backward_uses_the_forwards_mask(create_graph):
    x, fast = torch.ones(256, requires_grad=True), compiled_whole(lambda x: F.dropout(F.dropout(x, 0.3), 0.3).square())
    out = fast(x)
    (gradient,) = torch.autograd.grad(out.sum(), x, create_graph=create_graph)
    torch.testing.assert_close(gradient, 2 * out)
    assert_compiled(fast)
