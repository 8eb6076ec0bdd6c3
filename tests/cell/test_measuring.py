import copy

import pytest
import torch

from tests.agreement import assert_agrees

STEP = """
import random
net = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
log = []
def step(t):
    loss = net(t.mul_(2)).square().mean()
    log.append(random.random())
    print("step")
    return loss
"""


@pytest.mark.parametrize(
    "flags", ["--bench --check", "--engine torch --backend eager --bench --check", "--engine both --backend eager"]
)
def test_measuring_disturbs_nothing_of_the_users(notebook, capsys, flags):
    notebook.run(STEP)
    twin, x, state = copy.deepcopy(notebook["net"]), notebook["x"].clone(), torch.get_rng_state()
    report = notebook.compile("step(x).backward()", flags)

    twin(x.mul_(2)).square().mean().backward()
    assert_agrees(notebook["net"].state_dict(), twin.state_dict())
    assert_agrees([weight.grad for weight in notebook["net"].parameters()], [w.grad for w in twin.parameters()])
    assert_agrees(notebook["x"], x)
    assert torch.equal(state, torch.get_rng_state())
    assert len(notebook["log"]) == capsys.readouterr().out.splitlines().count("step") == 1
    assert all(row["speedup"] > 0 and row["calls"] == 1 for row in report.table("models"))
    assert [row["agrees"] for row in report.table("checks")] == [True] * ("--check" in flags)


def test_both_engines_see_the_same_calls(notebook):
    report = notebook.compile("for n in (2, 3, 3):\n    y = model(x[:n])", "--engine both --backend eager --static")
    rows = [(row["model"], row["engine"], row["calls"], row["compilations"]) for row in report.table("models")]
    assert rows == [("Sequential", "native", 3, 2), ("Sequential", "torch", 3, 2)]


def test_a_call_that_cannot_be_cloned_runs_natively_with_a_note(notebook):
    notebook.run("numbers = (n for n in (1, 2))\ndef f(t):\n    return t + next(numbers)")
    report = notebook.compile("y = f(x)", "--engine both --backend eager")
    assert_agrees(notebook["y"], notebook["x"] + 1)
    assert any("cannot be copied" in row["note"] for row in report.table("notes"))


def test_check_notices_a_wrong_stock_backend(notebook):
    notebook.run("def wrong(graph, inputs):\n    return lambda *args: [out + 1 for out in graph(*args)]")
    (row,) = notebook.compile("y = x * 2", "--engine torch --backend wrong --check").table("checks")
    assert row["agrees"] is False and row["error"] == pytest.approx(1, rel=1e-4)


def counting_closure():
    norm = torch.nn.BatchNorm1d(8)
    return lambda t: norm(t), norm


def test_a_model_in_an_imported_closure_is_cloned_too(notebook):
    notebook.shell.user_ns["forward"], norm = counting_closure()
    notebook.compile("forward(x)", "--engine both --backend eager forward")
    assert norm.num_batches_tracked == 1


def test_replays_reuse_what_stock_compiled(notebook):
    notebook.run("def noisy(t):\n    y = t + 1\n    print()\n    return y * 2")
    report = notebook.compile("for _ in range(3):\n    noisy(x)\nz = x * b", "--engine both --backend eager")
    assert [(row["calls"], row["compilations"]) for row in report.table("models")] == [(3, 2)] * 2 + [(1, 1)] * 2
    assert not report.table("notes")


def test_recompiles_that_only_cloning_causes_are_a_note_and_not_a_finding(notebook):
    notebook.run("class Key:\n    pass\nkey = Key()\ndef f(t):\n    return t + (id(key) > 0)")
    report = notebook.compile("f(x), f(x)", "--engine both --backend eager")
    assert not report.table("recompiles")
    assert [row["table"] for row in report.table("notes")] == ["recompiles"]
