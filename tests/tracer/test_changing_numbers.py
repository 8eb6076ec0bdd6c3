"""Sizes and numbers that reach NumPy, `torch.tensor`, or an op that takes only constants, need no graph each."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import compiler
from tests.programs import assert_compiled, compare, compilations


def through_numpy(x, rate):
    return x / np.sqrt(x.shape[1]) * np.exp(-rate), x.view(np.prod(list(x.shape))), np.clip(rate, 0.1, 0.9) * x


def as_tensors(x, rate):
    return x / torch.tensor(x.shape[1]), torch.tensor([[rate, 1]]), x.new_tensor(x.shape), torch.Tensor([len(x)])


def grids(x, rate):
    rows, rest = divmod(x.shape[1], 2)
    return x + torch.linspace(-1, rate, x.shape[1]) + torch.eye(*x.shape), x[:, :rows] + rest


def whole_pools(x, rate):
    return F.avg_pool2d(x[None], x.shape), F.max_pool1d(x, kernel_size=x.size(1))


def scheduled(x, rate):
    return F.leaky_relu(x, rate), F.scaled_dot_product_attention(x, x, x, scale=rate), F.gumbel_softmax(x, rate)


@pytest.mark.parametrize("function", [through_numpy, as_tensors, grids, whole_pools, scheduled])
@pytest.mark.parametrize("number", [float, np.float64])
def test_second_graph_serves_all(function, number):
    makers = [lambda n=n: (torch.randn(n, 2 * n + 3), number(n / 9)) for n in range(2, 7)]
    report = compare(function, *makers, calls=1)
    assert_compiled(report)
    assert compilations(report) == 2


def test_dropout_follows_a_changing_rate():
    fast = compiler.compile(lambda x, rate: F.dropout(x, rate), backend="eager")
    for rate in (0.1, 0.3, 0.5, 0.8):
        result = fast(torch.ones(20_000), rate)
        assert result.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
        assert float((result == 0).float().mean()) == pytest.approx(rate, abs=0.02)
    assert compilations(compiler.report(fast)) == 2
