import pytest
import torch

from tests.agreement import assert_agrees
from tests.graph.observing import assert_compiled, compiled_whole


def assigned(x, mask, token):
    hidden = x.sin()
    hidden[mask] = token
    return hidden * hidden


def accumulated(x, mask, token):
    return x.index_put((mask,), token, accumulate=True).exp()


@pytest.mark.parametrize("function", [assigned, accumulated])
def test_a_learnt_token_at_masked_places_has_a_compiled_gradient(function):
    x, token = torch.randn(3, 5, 4, requires_grad=True), torch.randn(4, requires_grad=True)
    fast = compiled_whole(function)
    for mask in (torch.rand(3, 5) < 0.5, torch.zeros(3, 5, dtype=torch.bool)):
        got, want = (each(x, mask, token) for each in (fast, function))
        assert_agrees(*((result, torch.autograd.grad(result.sum(), (x, token))) for result in (got, want)))
    assert_compiled(fast)
