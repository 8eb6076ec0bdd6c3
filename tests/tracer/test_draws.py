"""Random numbers that Python needs are drawn before the graph: exactly eager's, and with no break."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import compiler
from tests.programs import assert_compiled, assert_same, compilations, outcome, reasons

CALLS = 24
OWN = random.Random()
ACTIVATIONS = [torch.sin, torch.tanh, torch.relu]


def history(function, *args):
    """The results of many calls, and where they leave each generator."""
    for seed in (random.seed, numpy.random.seed, torch.manual_seed, OWN.seed):
        seed(3)
    results = [outcome(function, torch.arange(12.0).reshape(3, 4), *args) for _ in range(CALLS)]
    return results, random.random(), numpy.random.rand(), torch.rand(1), OWN.random()


def compare(function, *args, **options):
    fast = compiler.compile(function, **{"backend": "eager", **options})
    assert_same(history(fast, *args), history(function, *args))
    return compiler.report(fast)


def mixup(x):
    share = numpy.random.beta(0.4, 0.4)
    return share * x + (1 - share) * x[numpy.random.randint(3)], share


def two_rows(x):
    first, second = random.sample(range(3), k=2)
    return x[first] - x[second]


AS_INPUTS = {
    "uniform": lambda x: x * random.random() + random.uniform(-1, b=1) + random.gauss(0, 1),
    "own generator": lambda x: x * OWN.random() - random.random() / OWN.randint(1, 9),
    "index": lambda x: x[:, random.randrange(x.shape[1])] * 2,
    "choice": lambda x: x * random.choice([0.5, 1.5, 2.5]) + random.choice(range(50)),
    "one from another": lambda x: x + random.uniform(0, random.random()),
    "mixup": mixup,
    "sample": two_rows,
    "array": lambda x: x + torch.from_numpy(numpy.random.normal(size=(3, 4))),
    "item": lambda x: x * (2 * torch.rand(1) - 1).item() + int(torch.randint(9, ())),
    "never": lambda x: x.sin() if any(random.random() < 0.0 for _ in range(12)) else x.cos(),
    "unused": lambda x: (random.random(), x + 1)[1],
}


@pytest.mark.parametrize("backend", ["eager", "cpp"])
@pytest.mark.parametrize("name", AS_INPUTS)
def test_a_draw_is_an_input(name, backend):
    report = compare(AS_INPUTS[name], backend=backend, fullgraph=True)
    assert_compiled(report)
    assert compilations(report) == 1


def used_twice(x):
    coin = torch.rand(1)
    return x * coin if coin > 0.5 else x - coin.mul_(2)


BRANCHES = {
    "python": (lambda x: x.flip(0) if random.random() < 0.5 else x + 1, 2),
    "numpy": (lambda x: x.flip(0) if numpy.random.rand() < 0.5 else x + 1, 2),
    "torch": (lambda x: x.flip(0) if torch.rand(1) < 0.5 else x + 1, 2),
    "item": (lambda x: -x if torch.rand(()).item() < 0.5 else x + 1, 2),
    "used twice": (used_twice, 2),
    "function": (lambda x: random.choice(ACTIVATIONS)(x), 3),
    "axis": (lambda x: x.sum(random.randint(0, 1)), 2),
    "count": (lambda x: x.repeat(torch.randint(1, 3, (1,)), 1), 2),
}


@pytest.mark.parametrize("backend", ["eager", "cpp"])
@pytest.mark.parametrize("name", BRANCHES)
def test_each_of_a_few_outcomes_has_a_graph(name, backend):
    function, graphs = BRANCHES[name]
    report = compare(function, backend=backend)
    assert_compiled(report)
    assert not reasons(report)
    assert compilations(report) == graphs


def test_the_recompile_names_the_draw():
    (row,) = compare(BRANCHES["torch"][0]).table("recompiles")
    assert row["guard"].startswith("`torch.rand(1) < 0.5` was ")
    assert "random number" in row["hint"]


def layer_drop(x, draw, rate):
    for _ in range(8):
        x = torch.nn.functional.dropout(x, 0.1)
        if draw() < rate:
            continue
        x = x.sin()
    return x


@pytest.mark.parametrize("draw", [random.random, lambda: torch.rand([])])
def test_layer_drop_is_one_graph_when_off_and_breaks_when_on(draw):
    assert compilations(compare(layer_drop, draw, 0.0, fullgraph=True)) == 1
    report = compare(layer_drop, draw, 0.5)
    assert_compiled(report)
    assert len(reasons(report)) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.nn.functional.softplus(x, beta=random.random() + 1),
        lambda x: sum(x.sin() for _ in range(random.randint(1, 100))),
        lambda x: x + torch.from_numpy(numpy.random.rand(4) * 2),
        lambda x: x + torch.from_numpy(numpy.random.rand(5000))[:4],
        lambda x: checkpoint(lambda y: y * random.random(), x, use_reentrant=False) + 1,
        lambda x: x * 2 if torch.nn.functional.dropout(x).sum() + torch.rand(1) > 60 else x + 1,
        lambda x: torch.nn.functional.dropout(x) * 2 if x.new_empty(1).uniform_().ndim and torch.rand(1) < 0.5 else x,
    ],
)
def test_a_draw_with_many_outcomes_or_out_of_order_is_a_break(function):
    assert reasons(compare(function, recompile_limit=2 * CALLS))


def test_a_mask_of_draws_stays_in_the_graph():
    assert compilations(compare(lambda x: x[torch.rand(3, 4) < 0.5].sum(), fullgraph=True)) == 1


def test_outcomes_do_not_use_up_the_recompile_limit():
    report = compare(BRANCHES["function"][0], recompile_limit=4)
    assert_compiled(report)
    assert reasons(report)


def test_draws_around_a_break_and_a_new_seed_keep_their_order():
    def function(x):
        x = x * random.random()
        items = [1, 2, 3]
        random.shuffle(items)
        x = x * random.random() + items[0]
        random.seed(random.randrange(100))
        return x + random.random()

    assert_compiled(compare(function))


def test_a_graph_that_raises_gives_its_draws_back():
    def function(x):
        scale = random.random() + numpy.random.rand() + torch.rand(()).item()
        return x[(x[0] * 5).long()] * scale

    assert reasons(compare(function), "uncompiled") == ["the graph raised IndexError, so eager ran the call"]


def test_a_draw_that_raises_gives_eagers_error():
    assert reasons(compare(lambda x: x.sin() * random.random() * random.randint(3, 1)))


def test_two_generators_may_turn_out_to_be_one():
    def function(x, first, second):
        return x * first.random() + second.random()

    fast, x = compiler.compile(function, backend="eager", fullgraph=True), torch.ones(2)
    fast(x, random.Random(0), random.Random(1))
    assert_same(fast(x, *[random.Random(2)] * 2), function(x, *[random.Random(2)] * 2))


def test_threads_never_share_a_draw():
    fast = compiler.compile(lambda x: (x + 1, random.random()), backend="eager")
    with ThreadPoolExecutor(4) as pool:
        draws = [draw for _, draw in pool.map(fast, [torch.ones(2)] * 2000)]
    assert len(set(draws)) == len(draws)
    assert compiler.report(fast).table("graphs")


def test_export_refuses_a_draw(tmp_path):
    with pytest.raises(compiler.CompilerError, match="random generator"):
        compiler.export(lambda x: x * random.random(), (torch.ones(2),), path=tmp_path / "model.so")
