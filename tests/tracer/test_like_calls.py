"""A call that is like an earlier one is replayed, and gives the guards and nodes that interpreting it would."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import compiler
from compiler.driver.backends.aten import Aten
from compiler.driver.backends.cpp import Cpp
from compiler.driver.pipeline import program
from compiler.graph import layers
from compiler.tracer.core.values import Decline
from compiler.tracer.repeat import like_calls
from compiler.tracer.repeat.replay import Replay
from tests.agreement import assert_agrees

LAYERS, ODD_ONE, WIDTH = 5, 3, 4
GAIN = 2.0


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)
        self.register_buffer("shift", torch.randn(WIDTH))
        self.scale, self.act, self.dims, self.options = 0.5, F.relu, (0, 1), {"skip": True}

    def forward(self, x):
        y = self.act(self.linear(self.norm(x))) * self.scale * GAIN
        y += self.shift
        y = F.dropout(y, 0.5, self.training).transpose(*self.dims).t()
        return x + y if self.options.get("skip") and not hasattr(self, "is_last") else y


def stack(kind=Block):
    return nn.Sequential(*(kind() for _ in range(LAYERS))).eval()


@pytest.fixture(autouse=True)
def without_kernels(monkeypatch):
    monkeypatch.setattr(program, "backend_for", lambda devices, options: Aten(options, devices, "a test"))
    monkeypatch.setattr(Cpp, "prebuilder", lambda self: None)


@pytest.fixture
def replays(monkeypatch):
    """Whether each attempt succeeded."""
    found, attempt = [], Replay.attempt

    def noted(*args):
        found.append((result := attempt(*args)) is not Decline)
        return result

    monkeypatch.setattr(Replay, "attempt", noted)
    return found


def traced(function, *args, grad=False):
    """Holds the call to eager, and gives its rows."""
    eager = copy.deepcopy((function, args))
    fast = compiler.compile(function, fullgraph=True)
    with torch.set_grad_enabled(grad):
        torch.manual_seed(1)
        got = fast(*args)
        torch.manual_seed(1)
        assert_agrees((got, args), (eager[0](*eager[1]), eager[1]))
    report = compiler.report(fast)
    assert not report.table("uncompiled")
    return report


def rows(report):
    def cells(table, *names):
        return [repr([row[name] for name in names]) for row in report.table(table)]

    nodes = [{name: cell for name, cell in row.items() if name != "model_id"} for row in report.table("nodes")]
    return sorted(cells("guards", "guard", "file", "line")), nodes


def assert_as_if_interpreted(monkeypatch, function, *args, **options):
    reports, copies = [], copy.deepcopy((function, args))
    for each, given in ((function, args), copies):
        reports.append(traced(each, *given, **options))
        monkeypatch.setattr(like_calls, "MOST_LOSS", -1)
        monkeypatch.setattr(layers.LikeLayers, "_pattern", lambda *_: None)
    assert rows(reports[0]) == rows(reports[1])


@pytest.mark.parametrize("trains", [False, True])
def test_like_layers_are_replayed(trains, replays, monkeypatch):
    assert_as_if_interpreted(monkeypatch, stack().train(trains), torch.randn(WIDTH, WIDTH), grad=trains)
    assert replays == [True] * (LAYERS - 2)


def test_their_aten_nodes_are_copied_too(monkeypatch):
    copied, repeated = [], layers.LikeLayers._repeated
    monkeypatch.setattr(layers.LikeLayers, "_repeated", lambda *args: copied.append(1) or repeated(*args))
    traced(stack(), torch.randn(WIDTH, WIDTH))
    assert len(copied) == LAYERS - 1


class Doubling(Block):
    def forward(self, x):
        return 2 * x


CHANGES = {
    "number": lambda block, first: setattr(block, "scale", 0.25),
    "type of a number": lambda block, first: setattr(block, "scale", 1),
    "function": lambda block, first: setattr(block, "act", torch.tanh),
    "tuple": lambda block, first: setattr(block, "dims", (0, 0)),
    "item": lambda block, first: block.options.clear(),
    "attribute": lambda block, first: setattr(block, "is_last", True),
    "mode": lambda block, first: block.train(),
    "class": lambda block, first: setattr(block, "__class__", Doubling),
    "child": lambda block, first: setattr(block, "norm", nn.Tanh()),
    "no bias": lambda block, first: setattr(block.linear, "bias", None),
    "shape": lambda block, first: setattr(block, "shift", torch.randn(WIDTH, 1)),
    "strides": lambda block, first: setattr(block.linear, "weight", nn.Parameter(torch.randn(WIDTH, WIDTH).t())),
    "dtype": lambda block, first: setattr(block, "shift", torch.arange(WIDTH)),
    "tied": lambda block, first: setattr(block.linear, "weight", first.linear.weight),
    "tied within": lambda block, first: setattr(block.linear, "bias", block.norm.weight),
    "hook": lambda block, first: block.norm.register_forward_hook(lambda module, args, result: -result),
    "own forward": lambda block, first: setattr(block.norm, "forward", functools.partial(torch.mul, other=3)),
}


@pytest.mark.parametrize("change", ["number", "strides", "tied", "tied within", "hook"])
def test_the_layer_that_is_transcribed_may_be_the_one_that_differs(change):
    model = stack()
    CHANGES[change](model[1], model[0])
    traced(model, torch.randn(WIDTH, WIDTH))


@torch.no_grad()
@pytest.mark.parametrize("change", CHANGES)
def test_a_replayed_layer_is_guarded_and_told_apart_once_it_differs(change):
    model, x = stack(), torch.randn(WIDTH, WIDTH)
    fast = compiler.compile(model, fullgraph=True, dynamic=False)
    fast(x)
    CHANGES[change](model[ODD_ONE], model[0])
    results = [(torch.manual_seed(1), each(x))[1] for each in (fast, model)]
    assert_agrees(*results)


SPECIAL = []


class Indexed(Block):
    def forward(self, x):
        return super().forward(x) * self.index


class Recognised(Block):
    def forward(self, x):
        return -x if self is SPECIAL[0] else x.sin()


class Borrowing(Block):
    def forward(self, x):
        return x * self.shift + SPECIAL[0].shift


class Counting(Block):
    def forward(self, x):
        return x * len({self.linear, self.norm, SPECIAL[0].norm}) * len(list(self.parameters()))


class Flagged(Block):
    def forward(self, x):
        return x.sin() if self.flag else x.cos()


@torch.no_grad()
@pytest.mark.parametrize("special", [1, ODD_ONE])
@pytest.mark.parametrize("kind", [Indexed, Recognised, Borrowing, Counting, Flagged])
def test_a_layer_may_know_which_one_it_is(kind, special):
    model, x = stack(kind), torch.randn(WIDTH, WIDTH)
    for index, block in enumerate(model):
        block.index, block.flag = index, torch.tensor(index == special)
    SPECIAL[:] = [model[special]]
    model[-1].norm.bias = model[-1].norm.weight
    assert_agrees(compiler.compile(model, fullgraph=True)(x), model(x))


class Settings:
    gain = 1.0


STATE, TABLE = {"gain": 1.0}, torch.zeros(2, 2)


def scaled(x, own):
    return x * STATE["gain"] * Settings.gain * own[0] * getattr(x, "gain", 1) + TABLE[0].sum()


WRITES = {
    "global": lambda x, own: STATE.update(gain=3.0),
    "class": lambda x, own: setattr(Settings, "gain", 3.0),
    "argument": lambda x, own: own.insert(0, 3.0),
    "tensor's attribute": lambda x, own: setattr(x, "gain", 3.0),
    "tensor": lambda x, own: TABLE.add_(1),
    "tensor's shape": lambda x, own: TABLE.unsqueeze_(0),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_replay_sees_what_the_trace_has_written_since(write, replays):
    def function(x, own):
        for turn in range(LAYERS):
            if turn == ODD_ONE:
                WRITES[write](x, own)
            x = scaled(x, own)
        return x

    def run(each):
        STATE["gain"], Settings.gain, TABLE.data = 1.0, 1.0, torch.arange(4.0).view(2, 2)
        return each(torch.ones(3), [2.0])

    assert_agrees(run(compiler.compile(function, fullgraph=True)), run(function))
    assert any(replays)


def halves(x):
    y = x * 2
    return x[0], y, y[1]


def test_a_replays_results_share_memory_as_eagers_do(replays, monkeypatch):
    def function(xs):
        results = [halves(x) for x in xs]
        results[ODD_ONE][0].add_(1)
        results[ODD_ONE][2].add_(1)
        return results

    assert_as_if_interpreted(monkeypatch, function, [torch.randn(2, 3) * 1 for _ in range(LAYERS)])


def doubled(x):
    return (x + 0).mul_(2)


def test_the_value_of_a_replays_result_can_be_known(replays):
    def function(x):
        counts = [doubled(torch.full((2,), turn)) for turn in range(LAYERS)]
        return x * counts[ODD_ONE].tolist()[0]

    traced(function, torch.randn(3))
    assert any(replays)


class Caching(Block):
    def forward(self, x, cache):
        slot = cache[self.index]
        slot["keys"] = torch.cat([slot["keys"], self.linear(x)])
        return super().forward(x) + slot["keys"].sum(0)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = stack(Caching)
        for index, layer in enumerate(self.layers):
            layer.index = index

    def forward(self, x, cache):
        for layer in self.layers:
            x = layer(x, cache)
        return x


@torch.no_grad()
def test_the_caches_of_like_layers_share_a_size_that_is_symbolic_before_it_changes():
    model = Decoder()
    fast = compiler.compile(model, fullgraph=True)
    ours, eagers = ([{"keys": torch.zeros(0, WIDTH)} for _ in range(LAYERS)] for _ in range(2))

    def step(tokens):
        x = torch.randn(tokens, WIDTH)
        assert_agrees((fast(x, ours), ours), (model(x, eagers), eagers))
        return compiler.report(fast).table("models")[0]["compilations"]

    assert [step(tokens) for tokens in (5, 1, 1, 1)] == [1, 2, 2, 2]
    guards = [row["guard"] for row in compiler.report(fast).table("guards")]
    assert "cache[3]['keys'].shape[0] == cache[0]['keys'].shape[0]" in guards
    for cache in (ours, eagers):
        cache[ODD_ONE]["keys"] = cache[ODD_ONE]["keys"][3:].clone()
    assert [step(1) for _ in range(3)] == [3, 3, 3]


def test_arguments_whose_sizes_were_equal_so_far_keep_sizes_of_their_own():
    fast = compiler.compile(lambda x, y: x.sum() + y.sum())
    for first, second in ((2, 2), (3, 3), (4, 5)):
        assert fast(torch.ones(first), torch.ones(second)) == first + second
    assert compiler.report(fast).table("models")[0]["compilations"] == 2
