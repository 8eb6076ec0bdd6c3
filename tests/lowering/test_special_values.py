"""Infinities and NaN in the statistics, the norms and the losses, where a rearranged formula could move them."""

import pytest
import torch
import torch.nn.functional as F

import compiler
from tests.graph.observing import assert_compiled
from tests.one_graph import compile_and_compare


def test_the_mean_beside_a_variance_is_nan_after_an_infinity():
    x = torch.randn(3, 19)
    x[0, 4], x[1] = torch.inf, -torch.inf
    compile_and_compare(lambda x: (torch.var_mean(x, 1), torch.std_mean(x[:, 4:5], 1, correction=0)[1]), x)


def normalised(x):
    return F.layer_norm(x, (19,)), F.group_norm(x, 2), F.soft_margin_loss(x, torch.ones_like(x), reduction="none")


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan, -200.0])
def test_gradients_have_eagers_nans(value):
    x, weights, fast = torch.randn(2, 4, 19), torch.randn(2, 4, 19), compiler.compile(normalised)
    x[0, 1, 7] = value
    x.requires_grad_()
    for ours, eager in zip(fast(x), normalised(x)):
        got, want = (torch.autograd.grad(result, x, weights, retain_graph=True) for result in (ours, eager))
        torch.testing.assert_close(got, want, equal_nan=True)
    assert_compiled(fast)


def test_whole_steps_between_two_tensors_are_eagers():
    def function(start, end):
        return torch.linspace(start, end, 50, dtype=torch.int64) + 1

    for ends in ((4, -3), (-2, 50), (1, 0)):
        compile_and_compare(function, *map(torch.tensor, ends))
