import copy

import pytest
import torch
from torch import nn

import compiler
from tests.agreement import assert_agrees


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    before = {history.model_id for history in compiler.backend_report().histories}
    yield lambda table: [row for row in compiler.backend_report().table(table) if row["model_id"] not in before]
    torch.compiler.reset()


def test_a_model_trains_at_changing_batch_sizes(fresh_dynamo):
    eager = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Linear(16, 4)).double()
    ours = copy.deepcopy(eager)
    fast = torch.compile(ours, backend="explorer")
    for batch in (4, 6, 9, 11):
        x = torch.randn(batch, 8, dtype=torch.float64)
        got, want = fast(x), eager(x)
        for result in (got, want):
            result.sin().sum().backward()
        assert_agrees(
            *((y, [each.grad for each in m.parameters()], list(m.buffers())) for y, m in ((got, ours), (want, eager)))
        )
    assert [row["phase"] for row in fresh_dynamo("graphs") if row["kernels"]] == ["forward", "backward"] * 2
    assert not fresh_dynamo("uncompiled") and not fresh_dynamo("breaks")


def test_modes_and_changing_floats_in_dynamos_graph(fresh_dynamo):
    def function(x, scale):
        with torch.no_grad():
            offset = x.mean()
        with torch.autocast("cpu"):
            product = x @ x.t()
        return (x * scale - offset).relu(), offset, product

    fast = torch.compile(function, backend="explorer", dynamic=True)
    for rows, scale in ((3, 0.5), (5, 1.5), (7, 2.5)):
        x = torch.randn(rows, 4, requires_grad=True)
        got, want = fast(x, scale), function(x, scale)
        assert_agrees(got, want)
        assert [each.requires_grad for each in got] == [True, False, True] and torch.is_grad_enabled()
    assert fresh_dynamo("kernels") and not fresh_dynamo("uncompiled")


def test_options_reach_the_compiler_and_a_wrong_one_is_named(fresh_dynamo):
    torch.compile(lambda x: x.sin(), backend="explorer", options={"name": "wave"})(torch.ones(3))
    assert [row["model"] for row in fresh_dynamo("kernels")] == ["wave"]
    with pytest.raises(Exception, match="unknown option 'freez'; did you mean 'freeze'"):
        torch.compile(lambda x: x.cos(), backend="explorer", options={"freez": True})(torch.ones(3))


def test_rows_point_to_the_users_lines(fresh_dynamo):
    def function(x):
        y = x.sin()
        y[0] = 2
        return y.cos()

    torch.compile(function, backend="explorer")(torch.ones(3))
    places = [(row["file"], row["line"]) for row in fresh_dynamo("nodes") if row["stage"] == "captured"]
    first = function.__code__.co_firstlineno
    assert {(__file__, first + line) for line in (1, 2, 3)} <= set(places)
