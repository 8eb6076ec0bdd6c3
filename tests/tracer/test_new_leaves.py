"""Parameters made in `forward`, and assignments to `.data`."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import Variable

import compiler
from tests.programs import assert_compiled, assert_one_graph, assert_same, compare, reasons

LINEAR = nn.Linear(3, 2)


def layers_made_on_the_way(x):
    return nn.Linear(3, 3)(nn.LayerNorm(x.shape[1:])(x)), nn.BatchNorm1d(3)(x), copy.deepcopy(LINEAR)(x)


def leaves_of_computed_data(x):
    gain = nn.Parameter(x * 2)
    return gain, gain * Variable(x.data, requires_grad=True) + torch.tensor(x, requires_grad=True)


def fixed_filter(x):
    edges = nn.Conv1d(1, 1, 2, bias=False)
    edges.weight.data = torch.tensor([[[1.0, -1.0]]])
    edges.weight.requires_grad = False
    y = alias = x * 2
    y.requires_grad_()
    return edges(x[:, None]), edges.weight, alias, y.sin()


@pytest.mark.parametrize("function", [layers_made_on_the_way, leaves_of_computed_data, fixed_filter])
def test_is_one_graph(function):
    assert_one_graph(compare(function, fullgraph=True))


def test_new_parameter_receives_its_gradient():
    def function(x):
        norm = nn.LayerNorm(3)
        gain = nn.Parameter(x.detach().exp())
        y = x.cos().requires_grad_()
        return (norm(y) * gain).square().sum(), [y, gain, *norm.parameters()]

    fast, x = compiler.compile(function, fullgraph=True), torch.randn(2, 3)
    for _ in range(2):
        seen = [(loss, leaves, torch.autograd.grad(loss, leaves)) for loss, leaves in (fast(x), function(x))]
        assert_same(*seen)
    assert_compiled(compiler.report(fast))


def written_through_its_data(x):
    data = x * 2
    leaf = nn.Parameter(data)
    data.add_(1)
    return leaf * 3


def written_through_the_leaf(x):
    nn.Parameter(x).data.zero_()
    return x + 1


def written_through_a_second_leaf(x):
    first = nn.Parameter(x * 2)
    nn.Parameter(first.data).data.add_(1)
    return first * 3


@pytest.mark.parametrize(
    "function", [written_through_its_data, written_through_the_leaf, written_through_a_second_leaf]
)
def test_leaf_shares_the_memory_of_its_data(function):
    report = compare(function)
    assert_compiled(report)
    assert {row["kind"] for row in report.table("breaks")} == {"autograd"}


def test_leaf_that_outlives_the_call_shares_the_memory_of_an_argument():
    x = torch.ones(3)
    assert compiler.compile(lambda x: nn.Parameter(x), backend="eager")(x).data_ptr() == x.data_ptr()


def test_assigning_data_keeps_the_history():
    def function(x, weight):
        weight.data *= torch.eye(3)
        y = (x @ weight).tanh()
        y.data = y.data.sign()
        return (y * x).square().sum()

    seen, fast = [], compiler.compile(function, fullgraph=True)
    for candidate in (fast, function):
        torch.manual_seed(0)
        x, weight = torch.randn(2, 3, requires_grad=True), torch.randn(3, 3, requires_grad=True)
        loss = candidate(x, weight)
        seen.append((loss, weight, torch.autograd.grad(loss, (x, weight))))
    assert_same(*seen)
    assert_compiled(compiler.report(fast))


def test_assigning_data_that_backward_has_kept_is_a_break():
    def function(x):
        y = x * 2
        z = y.sin()
        y.data = y.data.sign()
        return torch.autograd.grad(z.sum(), x)

    assert "Tensor.data" in reasons(compare(function, lambda: (torch.ones(3, requires_grad=True),)))[0]


@pytest.mark.parametrize("take", [lambda x, y: x.data, lambda x, y: y.data, lambda x, y: y.data[1:].mul_(2)])
def test_a_write_to_data_after_a_break_is_hidden_from_autograd(take):
    def function(x):
        y = x.sin().exp()
        data = take(x, y)
        compiler.graph_break()
        data.copy_(data.clone())
        return y

    fast, gradients = compiler.compile(function), []
    for candidate in (fast, function):
        x = torch.arange(3.0, requires_grad=True)
        gradients.append(torch.autograd.grad(candidate(x * 2).sum(), x))
    torch.testing.assert_close(*gradients)
    assert compiler.report(fast).table("kernels")
