"""`torch.func` inside a compiled function."""

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn

import compiler
from tests.programs import assert_compiled, assert_one_graph, assert_same, compare, reasons


def layer(x, w):
    return {"hidden": (x @ w).tanh(), "scaled": x.sum() * w}


def arguments():
    return torch.randn(2, 3).double().requires_grad_(), torch.randn(2, 3).double().t()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: func.jvp(layer, (x, w), (x * 2, w)),
        lambda x, w: func.jacrev(layer, (0, 1), chunk_size=6)(x, w),
        lambda x, w: func.jacfwd(lambda x, w: (layer(x, w), x * 2), 1, has_aux=True)(x, w),
        lambda x, w: func.hessian(lambda x: (x @ w).exp().sum())(x),
        lambda x, w: func.vmap(torch.sin, chunk_size=2)(w),
    ],
    ids=["jvp", "jacrev", "jacfwd", "hessian", "chunks"],
)
def test_a_transform_is_part_of_the_graph(function):
    assert_one_graph(compare(function, arguments, backend="auto", calls=1))


def test_a_pullback_outlives_writes_and_breaks():
    def function(x, w):
        y = x * 2
        out, pull = func.vjp(lambda y: (y @ w + 1).sin(), y)
        y.add_(1)
        first = pull(out)
        compiler.graph_break()
        return first, pull(out * 2)

    report = compare(function, arguments)
    assert_compiled(report)
    assert reasons(report) == ["graph_break() was called"]


def test_a_pullback_uses_the_mask_of_its_dropout():
    def function(x):
        out, pull = func.vjp(F.dropout, x)
        return out, pull(x)[0]

    assert_same(*compiler.compile(function)(torch.ones(64)))


def test_jvp_keeps_the_rule_of_a_custom_function():
    class Steep(torch.autograd.Function):
        forward = staticmethod(lambda x: x.round())
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        jvp = staticmethod(lambda ctx, tangent: tangent * 5)

    compare(lambda x: func.jvp(Steep.apply, (x,), (x,)))


def test_per_sample_gradients_of_a_module():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    before = list(model.parameters())

    def function(xs):
        weights = {name: weight.detach() for name, weight in model.named_parameters()}
        loss = lambda weights, x: func.functional_call(model, weights, (x,)).square().sum()  # noqa: E731
        return func.vmap(func.grad(loss), (None, 0))(weights, xs)

    assert_one_graph(compare(function, backend="auto"))
    assert all(old is new for old, new in zip(before, model.parameters(), strict=True))


def test_a_gradient_in_inference_mode_is_no_inference_tensor():
    function = func.grad(lambda x: x.sin().sum())
    with torch.inference_mode():
        x = torch.ones(3)
        assert compiler.compile(function)(x).is_inference() == function(x).is_inference()
