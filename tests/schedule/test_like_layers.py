"""A run of like layers is scheduled once, and gives what scheduling each of them would."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import compiler
from compiler.driver.pipeline import bodies
from compiler.schedule import stretch
from compiler.schedule.kernel import Call, Kernel
from tests.agreement import assert_agrees

LAYERS, WIDTH = 14, 32


def described(schedule):
    def step_of(step):
        if isinstance(step, Call):
            return step.call.origin, step.call.absorbed, repr([*step.operands.values(), *step.results])
        if not isinstance(step, Kernel):
            return repr(step.failed)
        totals = [total.origin for sweep in step.sweeps for total in sweep.accumulators]
        return step.origins, totals, repr([step.buffers, step.loads, [each.buffer for each in step.all_stores]])

    decisions = sorted(repr(decision.row()) for decision in schedule.decisions)
    return [*map(step_of, schedule.steps)], repr(schedule.outputs), decisions


@pytest.fixture
def stretched(monkeypatch):
    """For each graph, whether it was. Its schedule is held to that of the whole graph."""
    found, wrong = [], []

    def checked(module, lower, schedule):
        ours = stretch.schedule_once_per_layer(module, lower, schedule)
        found.append(bool(ours.program.repeats))
        wrong.append(described(ours) != described(schedule(lower(module))))
        return ours

    monkeypatch.setattr(bodies, "schedule_once_per_layer", checked)
    yield found
    assert not any(wrong)


def compare(function, *args, **options):
    fast, theirs = compiler.compile(function, fullgraph=True, **options), copy.deepcopy(args)
    torch.manual_seed(1)
    got = fast(*args)
    torch.manual_seed(1)
    assert_agrees((got, args), (function(*theirs), theirs))
    assert not compiler.report(fast).table("uncompiled")


def weights(count=LAYERS):
    return [torch.randn(WIDTH, WIDTH) / WIDTH for _ in range(count)]


def normed(x, ws, shared):
    for w in ws:
        x = x + F.softmax(x @ w, -1) * shared.exp()
    return x


def every_value_returned(x, ws, shared):
    found = []
    for w in ws:
        x = (x @ w).sin()
        found += [x, x, (x * shared).t()]
    return found


def drawing(x, ws, shared):
    for w in ws:
        x = F.dropout(x @ w, 0.5) + x
    return x


def two_runs(x, ws, shared):
    memory = normed(x, ws, shared)
    for w in ws:
        x = (x @ w.t()).cos() * memory
    return x


def one_weight(x, ws, shared):
    return normed(x, [ws[0]] * LAYERS, shared)


def writing(x, ws, shared):
    for w in ws:
        x = (x @ w).sin() + 1
        w[3] = x[0]
    return x


def writing_where_checked(x, ws, shared):
    """The checks of all layers come before the first write."""
    for w in ws:
        x = (x @ w).sin() + 1
        w.index_copy_(0, w[0].argmax(0, keepdim=True), x[:1])
    return x


@pytest.mark.parametrize("function", [normed, every_value_returned, drawing, two_runs, one_weight, writing])
def test_a_run_is_scheduled_as_if_it_were_whole(function, stretched):
    compare(function, torch.randn(24, WIDTH), weights(), torch.randn(WIDTH))
    assert stretched == [True]


def test_sizes_may_be_symbolic(stretched):
    x = torch.randn(24, WIDTH)
    compiler.mark_dynamic(x, 0)
    compare(normed, x, weights(), torch.randn(WIDTH))
    assert stretched == [True]


def turned_by_views(x, ws, shared):
    """Each layer reads `shared` through one more view, which no step names."""
    for w in ws:
        shared = shared.flip(0)
        x = (x @ w).sin() * shared
    return x


def counted_by_constants(x, ws, shared):
    count = torch.zeros(WIDTH)
    for w in ws:
        count = count + 0.125
        x = (x @ w).sin() * count
    return x


def all_read_at_the_end(x, ws, shared):
    return torch.stack(every_value_returned(x, ws, shared)[::3]).sum(0)


def middle_read_at_the_end(x, ws, shared):
    found = every_value_returned(x, ws, shared)
    return found[-3] + found[18] @ ws[5]


def with_a_skip(x, ws, shared):
    found = [x]
    for at, w in enumerate(ws):
        found.append((found[-1] @ w).sin() + found[-2 if at == 8 else -1])
    return found[-1]


def scaled_by_position(x, ws, shared):
    for at, w in enumerate(ws):
        x = (x @ w).sin() * (2 if at == 8 else 3) + x
    return x


@pytest.mark.parametrize(
    "function",
    [
        turned_by_views,
        counted_by_constants,
        all_read_at_the_end,
        middle_read_at_the_end,
        with_a_skip,
        scaled_by_position,
        writing_where_checked,
    ],
)
def test_layers_that_only_look_alike_are_told_apart(function, stretched):
    compare(function, torch.randn(24, WIDTH), weights(), torch.randn(WIDTH))


@pytest.mark.parametrize("change", [lambda ws: ws[8].t(), lambda ws: ws[2]], ids=["strides", "tied"])
def test_one_weight_may_differ(change, stretched):
    ws = weights()
    ws[8] = change(ws)
    compare(normed, torch.randn(24, WIDTH), ws, torch.randn(WIDTH))


def test_each_layer_checks_its_own_indices(stretched):
    def looking_up(x, ws, indices):
        for w, index in zip(ws, indices):
            x = (x @ w).sin()[index]
        return x

    arguments = torch.randn(24, WIDTH), weights(), [torch.randperm(24) for _ in range(LAYERS)]
    compare(looking_up, *arguments)
    arguments[2][9][0] = 24
    with pytest.raises(IndexError):
        compiler.compile(looking_up)(*arguments)
    assert all(stretched)


def blocks():
    return nn.Sequential(
        *(nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.SiLU()) for _ in range(LAYERS))
    )


def test_a_backward_pass_is_a_run_too(stretched):
    model, x = blocks().double(), torch.randn(24, WIDTH, dtype=torch.float64)
    got, want = (torch.autograd.grad(each(x).sum(), [*model.parameters()]) for each in (compiler.compile(model), model))
    assert_agrees(got, want)
    assert stretched == [True, True]


@torch.no_grad()
def test_each_frozen_layer_keeps_its_own_weights(stretched):
    model, x = blocks().eval(), torch.randn(24, WIDTH)
    assert_agrees(compiler.compile(model, freeze=True)(x), model(x))
    assert stretched == [True]
