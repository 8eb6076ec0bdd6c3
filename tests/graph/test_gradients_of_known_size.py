"""Ops that look at data, or reshape in place, on the way to gradients whose sizes are known all the same."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import compiler
from tests.programs import assert_compiled, assert_one_graph, assert_same, reasons


def trained(function, shapes, *others):
    """Compare results, strides and gradients with eager's, and give the report."""
    fast, seen = compiler.compile(function), []
    for candidate in (fast, function):
        torch.manual_seed(0)
        leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
        results = tree_leaves(candidate(*leaves, *others))
        sum(result.sin().sum() for result in results).backward()
        seen.append((results, [result.stride() for result in results], [leaf.grad for leaf in leaves]))
    assert_same(*seen)
    return compiler.report(fast)


def written(x, values, mask):
    y = x * 2
    y[:, mask] = values
    return y


MASK = torch.tensor([[True, False, True], [False, False, True]])


@pytest.mark.parametrize("shape", [(2, 3, 4), (3, 1), (2, 1, 4), ()], ids=str)
def test_values_written_under_a_mask(shape):
    report = trained(written, [(2, 2, 3, 4), shape], MASK)
    assert_one_graph(report)
    assert not report.table("library_calls")


@pytest.mark.parametrize("rows", [2, 4])
def test_values_must_match_the_mask(rows):
    with pytest.raises(RuntimeError, match="shape mismatch"):
        compiler.compile(written)(torch.ones(2, 2, 3, 4), torch.ones(rows, 4), MASK)


def test_reshaping_in_place_among_views():
    def function(x, weight):
        y = F.linear(x, weight).squeeze_(-1)
        row = y[1]
        y.t_()[0] *= 3
        return y, row.mul_(2)

    assert_one_graph(trained(function, [(2, 3, 4), (1, 4)]))


@pytest.mark.parametrize("lengths", [([6, 5], [3, 1]), (torch.tensor([6, 2]), torch.tensor([2, 3]))])
def test_ctc_loss(lengths):
    def function(x, targets, *lengths):
        return F.ctc_loss(x.log_softmax(2), targets, *lengths, zero_infinity=True)

    assert_one_graph(trained(function, [(6, 2, 4)], torch.tensor([[1, 2, 2], [3, 1, 2]]), *lengths))


def test_statistics_and_least_squares():
    def function(x, y, counts):
        weighted = x.cov(fweights=counts, aweights=y.exp())
        return weighted, torch.corrcoef(x), torch.linalg.lstsq(x.T, x.T.exp()).solution

    assert_one_graph(trained(function, [(3, 5), (5,)], torch.tensor([1, 0, 2, 3, 1])))
    with pytest.raises(RuntimeError, match="negative"):
        compiler.compile(lambda x, counts: x.cov(fweights=counts))(torch.ones(2, 2), torch.tensor([3, -1]))


def test_a_sparse_gradient_leaves_the_rest_compiled():
    report = trained(lambda table, ids: F.embedding(ids, table, sparse=True).tanh(), [(5, 3)], torch.tensor([1, 4, 1]))
    assert_compiled(report)
    assert "sparse=True" in reasons(report)[0]
