import pytest
import torch
import torch.nn.functional as F

from tests.one_graph import compile_and_compare, launches, rules


def adam(p, g, m, v):
    m = 0.9 * m + 0.1 * g
    v = 0.999 * v + 0.001 * g * g
    return p - 1e-3 * m / (v.abs().sqrt() + 1e-8), m, v


def residual_norm(x, skip):
    hidden = x + skip.view(4, 6, 40)
    return hidden, F.layer_norm(hidden, (40,))


def exp_in_two_shapes(x):
    y = x.exp()
    return y, y.view(6, 4, 40).permute(1, 0, 2) + 1


ONE_KERNEL = {
    "bias, relu and sum": (lambda x, b: (x + b).relu().sum(1), [(24, 40), (40,)]),
    "softmax": (lambda x: (x * 0.5).softmax(-1), [(4, 6, 40)]),
    "softmax of short rows": (lambda x: x.softmax(1), [(3, 9)]),
    "layer norm of short rows": (lambda x: F.layer_norm(x, (4,)).relu(), [(8, 4)]),
    "softmax down columns": (lambda x: x.softmax(0), [(24, 40)]),
    "three results": (adam, [(101,)] * 4),
    "a stored value and its norm, across a reshape": (residual_norm, [(4, 6, 40), (24, 40)]),
    "sibling reductions": (lambda x: (x.sum(1), x.amax(1)), [(24, 40)]),
    "a reshape and a permute": (exp_in_two_shapes, [(24, 40)]),
    "halves swapped": (lambda x: torch.cat((-x[:, 20:], x[:, :20]), 1) * x, [(24, 40)]),
    "padded pooling": (lambda x: F.max_pool2d(x.relu(), 3, 2, 1) + 1, [(2, 3, 9, 9)]),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", ONE_KERNEL)
def test_these_are_one_kernel(name, dynamic):
    function, shapes = ONE_KERNEL[name]
    report = compile_and_compare(function, *map(torch.randn, shapes), dynamic=dynamic)
    assert launches(report) == 1
    assert not report.table("library_calls")
    assert not rules(report, fused=False)


def test_group_norm_is_one_kernel_though_its_rows_are_no_dimension_of_its_input():
    assert launches(compile_and_compare(lambda x: F.group_norm(x, 2), torch.randn(3, 8, 5, 5))) == 1


def used_both_ways(x):
    y = x.exp()
    return y + y.t()


def neighbours(x):
    y = x.tanh()
    return y[1:] - y[:-1]


REFUSED = {
    "different-order": used_both_ways,
    "reads-other-elements": neighbours,
    "reduces-another-dimension": lambda x: x.softmax(1).softmax(0),
    "broadcast": lambda x: x * x[0].exp(),
    "library-call": lambda x: (x.sin() @ x).cos(),
    "scan": lambda x: x.cumsum(1).exp(),
}


@pytest.mark.parametrize("rule", REFUSED)
def test_a_refusal_names_its_rule_its_nodes_and_its_line(rule):
    report = compile_and_compare(REFUSED[rule], torch.randn(24, 24))
    refusals = [row for row in report.table("fusions") if row["rule"] == rule]
    nodes = {row["node"] for row in report.table("nodes") if row["stage"] == "scheduled"}
    assert refusals, report.table("fusions")
    for row in refusals:
        assert not row["fused"] and row["bytes_lost"] > 0 and "{" not in row["reason"]
        assert {row["producer"], row["consumer"]} <= nodes
        assert row["file"] == __file__


def test_an_inlined_value_saves_its_write_and_its_read():
    report = compile_and_compare(lambda x: x.sin().cos(), torch.randn(100))
    (row,) = report.table("fusions")
    assert (row["producer"], row["consumer"], row["fused"], row["bytes_saved"]) == ("sin", "cos", True, 800)


def test_a_dear_value_with_two_users_is_computed_once():
    def function(x):
        y = x.exp()
        return y + 1, y * 2

    (kernel,) = compile_and_compare(function, torch.randn(64)).table("kernels")
    assert kernel["source"].count("ce::exp") == 1
    assert kernel["bytes"] == 3 * 64 * 4


def test_fusing_around_a_library_call_makes_no_cycle():
    def function(x):
        y = x.exp()
        return y + (y @ x).tanh()

    assert "step-in-between" in rules(compile_and_compare(function, torch.randn(16, 16)), fused=False)


def test_a_long_chain_needs_no_deep_recursion():
    def function(x):
        for _ in range(400):
            x = (x * 0.9 + 0.1).abs()
        return x

    assert launches(compile_and_compare(function, torch.randn(20))) < 10


@pytest.mark.parametrize("shape", [(70001,), (3, 40000), (300, 300), (2, 3, 20011)])
def test_a_long_reduction_with_few_results_is_split(shape):
    report = compile_and_compare(lambda x: (x.sum(), (x * 2).amax()), torch.randn(shape))
    assert launches(report) >= 2


def test_a_split_reduction_still_takes_in_its_producers():
    report = compile_and_compare(lambda a, b: (a - b).exp().mean(), torch.randn(70001), torch.randn(70001))
    assert sum(row["bytes"] for row in report.table("kernels")) < 2.1 * 4 * 70001
