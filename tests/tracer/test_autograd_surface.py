"""Custom Functions, checkpoints, transforms, `backward` inside, and optimizers."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import compiler
from tests.programs import assert_compiled, assert_one_graph, assert_same, compare, compilations, reasons


def with_gradients(function, *shapes, **options):
    """Compare values and gradients with eager, in float64, and give the report."""
    fast = compiler.compile(function, **options)
    seen = []
    for candidate in (function, fast):
        torch.manual_seed(0)
        args = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
        result = candidate(*args)
        result.square().sum().backward()
        seen.append((result, [arg.grad for arg in args]))
    assert_same(seen[1], seen[0])
    return compiler.report(fast)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.gain = gain
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        gradient *= ctx.gain
        return gradient.neg(), None


class Product(torch.autograd.Function):
    @staticmethod
    def forward(a, b):
        return a * b, a.ndim

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient, _):
        a, b = ctx.saved_tensors
        clipped = gradient.clone()
        clipped[a > 0.5] = 0
        return clipped * b if ctx.needs_input_grad[0] else None, (gradient * a).contiguous().view(-1).view_as(b)


@pytest.mark.parametrize("dynamic", [False, True])
def test_custom_functions_are_traced_both_ways(dynamic):
    def function(a, b):
        product, rank = Product.apply(Reverse.apply(a.sin(), 0.5), b)
        return product.t() * rank

    assert_one_graph(with_gradients(function, (3, 4), (3, 4), fullgraph=True, dynamic=dynamic))
    with torch.no_grad():
        assert_one_graph(compare(function, lambda: (torch.randn(3, 4), torch.randn(3, 4)), fullgraph=True))


def test_backward_with_an_effect_runs_in_eager_at_its_own_time():
    log = []

    class Logged(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            log.append("backward")
            return gradient * 2

    report = with_gradients(lambda x: Logged.apply(x.sin()).cos(), (3,))
    assert log == ["backward"] * 2
    assert "Logged.backward" in reasons(report)[0]
    assert_compiled(report)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_is_one_graph(reentrant):
    def function(x, weight):
        return checkpoint(lambda y: (y @ weight).tanh(), x.sin(), use_reentrant=reentrant) + 1

    assert_one_graph(with_gradients(function, (3, 4), (4, 4), fullgraph=True))


def test_checkpointed_batch_norm_updates_twice_as_in_eager():
    def run(compile):
        norm = nn.BatchNorm1d(2)
        compile(lambda x: checkpoint(norm, x * 2, use_reentrant=False))(torch.eye(2).requires_grad_()).sum().backward()
        return list(norm.buffers())

    assert_same(run(compiler.compile), run(lambda function: function))


def test_per_sample_gradients_are_one_graph():
    def loss(weights, x):
        return (x @ weights["w"] + weights["b"]).tanh().sum()

    def function(w, b, xs):
        gradients, losses = torch.vmap(torch.func.grad_and_value(loss), in_dims=(None, 0))({"w": w, "b": b}, xs)
        return gradients, losses

    make = lambda: (torch.randn(3, 2), torch.randn(2), torch.randn(5, 3))  # noqa: E731
    assert_one_graph(compare(function, make, backend="auto", fullgraph=True))


def test_transforms_around_the_call_are_eagers():
    fast = compiler.compile(lambda x: x.sin().sum())
    assert_same(torch.vmap(torch.func.grad(fast))(torch.ones(2, 3)), torch.ones(2, 3).cos())


def make_model():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).double()


OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, weight_decay=0.01, nesterov=True),
    "adam": lambda parameters: torch.optim.Adam(parameters, 0.1, amsgrad=True),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, 0.1),
    "adamw_foreach": lambda parameters: torch.optim.AdamW(parameters, 0.1, foreach=True),
    "adamax_foreach": lambda parameters: torch.optim.Adamax(parameters, 0.1, foreach=True),
    "adamw_fused": lambda parameters: torch.optim.AdamW(parameters, 0.1, amsgrad=True, fused=True),
    "adam_fused": lambda parameters: torch.optim.Adam(parameters, 0.1, weight_decay=0.1, maximize=True, fused=True),
    "sgd_fused": lambda parameters: torch.optim.SGD(parameters, 0.1, 0.9, weight_decay=0.1, nesterov=True, fused=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_step_is_one_graph_and_a_schedule_does_not_recompile(name):
    x, initial = torch.randn(6, 4, dtype=torch.float64), make_model()

    def train(compile):
        model = copy.deepcopy(initial)
        optimizer = OPTIMIZERS[name](model.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=13)
        step = compile(optimizer.step)
        for _ in range(12):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            step()
            schedule.step()
        return list(model.parameters()), step

    got, step = train(lambda step: compiler.compile(step, fullgraph=True))
    torch.testing.assert_close(got, train(lambda step: step)[0], rtol=1e-9, atol=1e-9)
    assert_compiled(compiler.report(step))
    assert compilations(compiler.report(step)) == 2  # the first step also makes the optimizer's state


def test_gradient_clipping_is_one_graph():
    def make():
        model = make_model()
        model(torch.ones(2, 4, dtype=torch.float64)).sum().mul(10).backward()
        return (list(model.parameters()),)

    def clip(parameters):
        return nn.utils.clip_grad_norm_(parameters, 1.0), [parameter.grad for parameter in parameters]

    assert_one_graph(compare(clip, make, backend="auto", fullgraph=True))


def test_whole_training_step_with_backward_inside():
    x, initial = torch.randn(6, 4, dtype=torch.float64), make_model()

    def train(compile):
        model = copy.deepcopy(initial)
        optimizer = torch.optim.Adam(model.parameters(), 0.1)

        @compile
        def step(x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            return loss.item()

        return [step(x) for _ in range(6)], step

    got, step = train(compiler.compile)
    assert got == pytest.approx(train(lambda step: step)[0], rel=1e-9)
    assert_compiled(compiler.report(step))
    assert "backward" in {row["phase"] for row in compiler.report(step).table("graphs")}


def test_a_gradient_scaler_skips_the_step_that_overflows():
    def trained(wrap):
        torch.manual_seed(0)
        model, scaler = nn.Linear(2, 2), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)

        @wrap
        def step(x):
            optimizer.zero_grad()
            scaler.scale(model(x).pow(2).sum()).backward()
            scaler.step(optimizer)
            scaler.update()

        for scale in (1, torch.inf, 1, 1):
            step(torch.randn(2, 2) * scale)
        return step, model.state_dict(), scaler.get_scale()

    fast, *got = trained(compiler.compile)
    assert_same(got, list(trained(lambda step: step)[1:]))
    assert_compiled(compiler.report(fast))


@pytest.mark.parametrize("function", [lambda w: ((w + 1).sum(),), lambda w: (w - 1, (w + w).sum())])
def test_a_graph_that_saves_nothing_goes_backward_twice(function):
    gradients = []
    for candidate in (function, fast := compiler.compile(function)):
        weight = torch.ones(3, requires_grad=True)
        results = candidate(weight)
        for _ in range(2):
            torch.autograd.backward(results, [torch.ones_like(result) for result in results])
        gradients.append(weight.grad)
    assert_same(*gradients)
    assert_one_graph(compiler.report(fast))


@pytest.mark.parametrize("dynamic", [False, True])
def test_lazy_layers_are_one_graph_with_eagers_weights(dynamic):
    def called(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(nn.LazyConv1d(3, 2), nn.LazyBatchNorm1d(), nn.ReLU(), nn.Flatten(), nn.LazyLinear(2))
        fast = wrap(model)
        results = [fast(torch.randn(2, 2, 4)) for _ in range(2)]
        return fast, results, model.state_dict(), [type(layer) for layer in model]

    fast, *got = called(lambda model: compiler.compile(model, fullgraph=True, dynamic=dynamic))
    assert_same(got, list(called(lambda model: model)[1:]))
    assert_one_graph(compiler.report(fast))


class Unchanged(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, written):
        if written:
            ctx.mark_dirty(x.add_(1))
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


@pytest.mark.parametrize(("requires_grad", "written"), [(False, False), (True, False), (False, True)])
def test_a_function_that_returns_its_argument_without_grad(requires_grad, written):
    def program(x):
        with torch.no_grad():
            result = Unchanged.apply(x, written)
            return result, result is x, result.requires_grad, x + 1

    assert_one_graph(compare(program, lambda: (torch.ones(3, requires_grad=requires_grad),)))
    x = torch.ones(3, requires_grad=requires_grad)
    result = compiler.compile(program, fullgraph=True)(x)[0]
    assert (result is x) == written
    assert result.data_ptr() == x.data_ptr()
