"""Each scenario takes `compile` and returns what it observed. Eager gives the right answer."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import compiler
from tests.agreement import assert_agrees
from tests.graph.observing import assert_compiled, compiled_whole, phases


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def outcome(action):
    try:
        action()
    except RuntimeError:
        return "raised"
    return "ran"


def features_and_loss(x, first, second):
    features = (x @ first).tanh()
    return features, (features @ second).square().sum() + first.sum()


def pooled_and_loss(x, first, second):
    pooled = (x @ first).tanh()[:, 1:]
    return pooled, (pooled @ second[1:]).square().sum()


def gradient_of_one_output_by_another(compile):
    seen = []
    for function in (features_and_loss, pooled_and_loss):
        inputs = leaves((3, 4), (4, 5), (5, 2))
        features, loss = compile(function)(*inputs)
        seen.append(torch.autograd.grad(loss, features, retain_graph=True))
        seen.append(torch.autograd.grad(loss, [features, *inputs]))
    return seen


def hook_on_an_output_that_is_dropped(compile):
    seen = []

    def triple(gradient):
        seen.append(gradient)
        return gradient * 3

    for function in (features_and_loss, pooled_and_loss):
        inputs = leaves((3, 4), (4, 5), (5, 2))
        features, loss = compile(function)(*inputs)
        features.register_hook(triple)
        del features
        loss.backward()
        seen.extend(tensor.grad for tensor in inputs)
    return seen


def retained_gradient_and_node_hook(compile):
    fast, seen = compile(features_and_loss), []
    for retains in (True, False):
        inputs = leaves((3, 4), (4, 5), (5, 2))
        features, loss = fast(*inputs)
        features.retain_grad() if retains else features.grad_fn.register_prehook(seen.append)
        (loss + features.sum()).backward()
        seen += [features.grad if retains else None, *(tensor.grad for tensor in inputs)]
    return seen


def independent_outputs_go_backward_separately(compile):
    (x,) = leaves(5)
    first, second = compile(lambda x: (x.exp().sum(), x.tanh().sum()))(x)
    first.backward()
    second.backward()
    return x.grad, outcome(first.backward)


def hook_on_an_unused_input_stays_silent(compile):
    (x, y), fired = leaves(3, 3), []
    y.register_hook(fired.append)
    compile(lambda x, y: (x.sin(), (x * y).sqrt()))(x, y)[0].sum().backward()
    return x.grad, y.grad, fired


def retained_graph(compile):
    x, weight = leaves((3, 4), (4, 4))
    loss = compile(lambda x, weight: (x @ weight).softmax(-1).square().sum())(x, weight)
    loss.backward(retain_graph=True)
    loss.backward()
    return x.grad, weight.grad, outcome(loss.backward)


def writes_between_forward_and_backward(compile):
    """Eager minds only those to tensors that it saved."""
    seen = []
    for function in (lambda x: (x + 1).sin(), lambda x: x.sin(), lambda x: x.exp(), lambda x: x.clone().cos() * 2):
        fast = compile(function)
        for writes_input in (True, False):
            (leaf,) = leaves(4)
            x = leaf * 1
            y = fast(x)
            (x if writes_input else y).mul_(2)
            seen += [outcome(y.sum().backward), leaf.grad]
    return seen


def buffer_updated_between_two_calls(compile):
    class Centred(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.zeros(4))

        def forward(self, x):
            return (x - self.centre).sin().sum()

    model, (x,) = Centred(), leaves((8, 4))
    fast = compile(model)
    first = fast(x)
    model.centre.add_(1)
    return torch.autograd.grad(first + fast(x), x)


def input_written_with_history(compile):
    (leaf, weight) = leaves(4, 4)
    x = leaf * 2
    loss = compile(lambda x, weight: (x.relu_() * weight).sum())(x, weight)
    through_x = torch.autograd.grad(loss, x, retain_graph=True)
    (loss + x.square().sum()).backward()
    return x, through_x, leaf.grad, weight.grad


def parameter_clipped_before_use(compile):
    def function(weight, x):
        with torch.no_grad():
            weight.clamp_(-0.5, 0.5)
        return (weight * x).sin().sum()

    weight, x = leaves(6, 6)
    compile(function)(weight, x).backward()
    return weight, weight.grad, x.grad


def second_order_with_dependent_inputs(compile):
    (x,) = leaves(4)
    first, second = compile(lambda a, b: (F.silu(a) * b, (a.detach() * b).sin().sum()))(x, x.exp())
    (slope,) = torch.autograd.grad(first.sum() + second, x, create_graph=True)
    return slope, torch.autograd.grad(slope.square().sum(), x)


def second_order_through_batch_norm(compile):
    norm, (x,) = nn.BatchNorm1d(3).double(), leaves((5, 3))
    (slope,) = torch.autograd.grad(compile(norm)(x).sin().sum(), x, create_graph=True)
    slope.square().sum().backward()
    return slope, norm.weight.grad, list(norm.buffers())


def batched_gradients(compile):
    (x,) = leaves(3)
    return torch.autograd.functional.jacobian(compile(lambda x: x.sin() * x.sum()), x, vectorize=True)


def inside_an_outer_checkpoint(compile):
    fast, seen = compile(lambda x, weight: (x @ weight).tanh()), []
    for reentrant in (False, True):
        x, weight = leaves((3, 4), (4, 4))
        checkpoint(fast, x, weight, use_reentrant=reentrant).sum().backward()
        seen += [x.grad, weight.grad]
    return seen


def under_autocast(compile):
    layer, x = nn.Linear(8, 8), torch.randn(4, 8)
    with torch.autocast("cpu", torch.bfloat16):
        out = compile(lambda x: layer(x).relu())(x)
    out.sum().backward()
    return out, layer.weight.grad.dtype, layer.weight.grad.bfloat16()


def changing_sizes(compile):
    (weight,), seen = leaves((4, 4)), []
    fast = compile(lambda x, scale: ((x @ weight).flatten()[1:].sin() * scale).mean())
    for rows, scale in ((3, 0.5), (5, 0.25), (8, 2.0)):
        seen.append(torch.autograd.grad(fast(torch.randn(rows, 4, dtype=torch.float64), scale), weight))
    return seen


def grad_mode_inside_inference_mode(compile):
    def function(x):
        with torch.enable_grad():
            return (x * 2).sum()

    (x,) = leaves(3)
    with torch.inference_mode():
        out = compile(function)(x)
    return out, out.requires_grad


def learnt_fill_value(compile):
    x, value = leaves((3, 4), ())
    out = compile(lambda x, index, value: x.index_fill(1, index, value).sin())(x, torch.tensor([2, 0, 2]), value)
    return out, torch.autograd.grad(out.sum(), [x, value])


def recurrent_layer(compile):
    layer, x = nn.LSTM(4, 6), torch.randn(3, 2, 4)
    out, (_, cell) = compile(layer)(x)
    (out.sum() + cell.sum()).backward()
    return out, [parameter.grad for parameter in layer.parameters()]


def complex_numbers(compile):
    (x,) = leaves(8)
    loss = compile(lambda x: (torch.fft.rfft(x * 2).conj() * (1 + 2j)).abs().sum())(x)
    return loss, torch.autograd.grad(loss, x)


SCENARIOS = [
    *(gradient_of_one_output_by_another, hook_on_an_output_that_is_dropped, retained_gradient_and_node_hook),
    *(independent_outputs_go_backward_separately, hook_on_an_unused_input_stays_silent, retained_graph),
    *(writes_between_forward_and_backward, input_written_with_history, parameter_clipped_before_use),
    *(second_order_with_dependent_inputs, second_order_through_batch_norm, batched_gradients),
    *(inside_an_outer_checkpoint, under_autocast, changing_sizes, recurrent_layer, complex_numbers),
    *(buffer_updated_between_two_calls, grad_mode_inside_inference_mode, learnt_fill_value),
]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_autograd_sees_what_it_sees_in_eager(scenario):
    made = []

    def compile(function):
        made.append(compiled_whole(function))
        return made[-1]

    got = scenario(compile)
    torch.manual_seed(0)
    assert_agrees(got, scenario(lambda function: function))
    for fast in made:
        assert_compiled(fast)


def test_the_backward_pass_is_split_only_when_asked():
    fast, inputs = compiled_whole(features_and_loss), leaves((3, 4), (4, 5), (5, 2))
    assert fast(*inputs) and phases(fast) == ["forward"]
    fast(*inputs)[1].backward()
    assert phases(fast) == ["forward", "backward"]
    features, loss = fast(*inputs)
    features.retain_grad()
    loss.backward()
    assert phases(fast) == ["forward", "backward", "backward", "backward"]


@pytest.mark.parametrize("function", [features_and_loss, lambda *inputs: features_and_loss(*inputs)[1:]])
@pytest.mark.parametrize("goes_backward", [True, False])
def test_a_call_is_freed_without_the_cycle_collector(function, goes_backward):
    fast, weights = compiled_whole(function), leaves((4, 5), (5, 2))
    fast(torch.randn(3, 4).double(), *weights)[-1].backward()
    gc.collect()
    gc.disable()
    try:
        x = torch.randn(3, 4).double()
        alive, outputs = weakref.ref(x), fast(x, *weights)
        del x
        if goes_backward:
            outputs[-1].backward()
        else:
            del outputs
        assert alive() is None
    finally:
        gc.enable()


def test_a_gradient_that_cannot_be_traced_runs_uncompiled_with_the_reason():
    table = torch.randn(5, 2, requires_grad=True)
    fast = compiler.compile(lambda table, ids: table.gather(0, ids, sparse_grad=True))
    fast(table, torch.tensor([[1, 3]])).sum().backward()
    assert table.grad.is_sparse
    assert len(compiler.report(fast).table("uncompiled")) == 1
