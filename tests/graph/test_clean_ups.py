import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import compiler
from compiler.graph.geometry import may_overlap
from compiler.graph.mincut import SINK, SOURCE, Network
from tests.graph.observing import assert_compiled, assert_same_effects, aten_ops, compiled_whole


def ops_of(function, *inputs):
    fast = assert_same_effects(function, lambda: [value.clone() for value in inputs])
    assert_compiled(fast)
    return aten_ops(fast)


def test_a_repeated_expression_is_computed_once():
    assert ops_of(lambda x: x.sin() * x.sin(), torch.randn(5)) == ["aten.sin.default", "aten.mul.Tensor"]


def test_equal_numbers_of_different_kinds_are_not_merged():
    flags = torch.tensor([True, False])
    assert (
        ops_of(lambda x: (x + 1, x + 1.0, x + True, 1 / (x * 0.0), 1 / (x * -0.0)), flags).count("aten.add.Tensor") == 3
    )


def test_neutral_ops_disappear():
    assert ops_of(lambda x: (x.t().t() * 1).double().float()[:].exp(), torch.randn(3, 4)) == ["aten.exp.default"]


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float8_e4m3fn, torch.int8])
def test_a_cast_that_rounds_is_kept(narrow):
    assert ops_of(lambda x: x.to(narrow).float() * 2, torch.randn(9) * 9).count("aten._to_copy.default") == 2


def test_adding_zero_still_clears_the_sign_of_zero():
    assert compiled_whole(lambda x: 1 / (x + 0))(torch.tensor([-0.0])) == torch.inf


def test_unused_values_are_removed():
    def function(x):
        (x @ x).relu()
        return x + 1

    assert ops_of(function, torch.randn(3, 3)) == ["aten.add.Tensor"]


@pytest.mark.parametrize(
    ("unused", "error"),
    [
        (lambda x, n: x[n + 9], IndexError),
        (lambda x, n: 1 // n, RuntimeError),
        (lambda x, n: torch.linalg.cholesky(-x), torch.linalg.LinAlgError),
    ],
)
def test_an_unused_op_still_fails_on_bad_data(unused, error):
    def function(x, n):
        unused(x, n)
        return x + 1

    fast = compiled_whole(function)
    with pytest.raises(error):
        fast(torch.eye(3), torch.tensor([0]))
    assert aten_ops(fast)


def test_nodes_keep_their_line_and_module_in_both_directions():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = nn.Sequential(nn.Linear(4, 4), nn.Tanh())

        def forward(self, x):
            return self.block(x).sum()

    fast = compiled_whole(Model())
    fast(torch.randn(2, 4)).backward()
    rows = {row["op"]: row for row in compiler.report(fast).table("nodes") if row["stage"] == "aten"}
    forward, backward = rows["aten.tanh.default"], rows["aten.tanh_backward.default"]
    assert (forward["backward"], backward["backward"]) == (False, True)
    for row in (forward, backward):
        assert (row["module"], row["file"], row["line"]) == (
            "block.1",
            __file__,
            Model.forward.__code__.co_firstlineno + 1,
        )


@pytest.mark.parametrize("batch", [(), (3,), (2, 3), (2, 1, 3)])
def test_attention_of_any_rank_stays_whole(batch):
    inputs = [torch.randn(*batch, 5, 8) for _ in range(3)] + [torch.randn(*batch, 5, 5)]
    assert sum("attention" in op for op in ops_of(F.scaled_dot_product_attention, *inputs)) == 1


def test_overlap_is_decided_exactly():
    draw, addresses = random.Random(0), torch.arange(200)
    for _ in range(300):
        first, second = (
            addresses.as_strided(draw.choices(range(5), k=2), draw.choices(range(12), k=2), draw.randrange(20))
            for _ in range(2)
        )
        assert may_overlap(first, second) == bool(set(first.flatten().tolist()) & set(second.flatten().tolist()))


def test_the_cut_is_minimal():
    draw, inner = random.Random(0), range(2, 8)
    for _ in range(40):
        edges = [(draw.randrange(8), draw.randrange(8), draw.randrange(1, 9)) for _ in range(20)]
        network = Network()
        for edge in edges:
            network.connect(*edge)

        def capacity(side, edges=edges):
            return sum(room for tail, head, room in edges if tail not in side and head in side)

        sides = ({SINK, *chosen} for size in range(7) for chosen in itertools.combinations(inner, size))
        found = network.sink_side()
        assert SOURCE not in found and capacity(found) == min(map(capacity, sides))
