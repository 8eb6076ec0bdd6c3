"""Sizes and numbers that change become symbolic, so a few graphs serve every call."""

import math

import pytest
import torch
import torch.nn.functional as F

import compiler
from tests.programs import assert_compiled, compare, compilations


def rows(*counts, columns=4):
    return [lambda count=count: (torch.randn(count, columns),) for count in counts]


def reshaping(x):
    n, d = x.shape
    assert x.shape == (n, d), f"unexpected shape {x.shape}"
    pairs = x.reshape(n * 2, d // 2)[1:] * math.sqrt(n)
    return pairs, F.pad(x, (0, 0, 0, -n % 4)).view(-1, 4 * d).sum(1), torch.arange(n) / n, n + 1, x.shape


@pytest.mark.parametrize(("dynamic", "expected"), [(None, 2), (True, 1), (False, 4)])
def test_number_of_compilations_for_each_setting(dynamic, expected):
    report = compare(lambda x: x.softmax(0).sum(0) / len(x), *rows(3, 5, 8, 13), dynamic=dynamic, backend="auto")
    assert_compiled(report)
    assert compilations(report) == expected


def test_arithmetic_on_sizes_stays_symbolic():
    report = compare(reshaping, *rows(*range(5, 21)), dynamic=True, calls=1)
    assert_compiled(report)
    assert compilations(report) <= 4


def test_mark_dynamic_needs_one_compilation_and_leaves_other_sizes_static():
    def marked(count):
        x = torch.randn(count, 4)
        compiler.mark_dynamic(x, -2)
        return (x,)

    report = compare(lambda x: x * 2, *[lambda count=count: marked(count) for count in (3, 5, 9)])
    assert compilations(report) == 1
    shape = next(row["shape"] for row in report.table("nodes") if row["op"] == "input")
    assert [type(size) for size in shape] == [str, int]


def test_mark_dynamic_rejects_a_dimension_that_is_not_there():
    with pytest.raises(IndexError, match="dimension 2 is out of range"):
        compiler.mark_dynamic(torch.ones(2, 2), 2)


def test_branch_on_a_size_is_guarded():
    report = compare(lambda x: x + 1 if x.shape[0] > 6 else x - 1, *rows(3, 4, 9, 5, 11), dynamic=True)
    assert compilations(report) == 2
    assert "x.shape[0]" in report.table("recompiles")[0]["guard"]


def test_strided_views_with_changing_sizes():
    pool = torch.randn(40, 40)
    views = [pool[:n, :m] for n, m in ((3, 4), (5, 7), (9, 2))] + [pool[1:6, 2:5].t(), pool[:4, :1].expand(4, 6)]
    assert_compiled(
        compare(lambda x: (x * 2, x.stride()), *[lambda view=view: (view,) for view in views], backend="auto")
    )


@pytest.mark.parametrize("values", [[2, 3, 0, 1, -5, 7, 2**40], [0.1, 0.2, -0.0, 1e300, math.inf, math.nan, 7.5]])
def test_changing_number_becomes_an_input(values):
    def function(x, n):
        return x * (n * n - 1) + n, n / 3

    report = compare(
        function, *[lambda n=n: (torch.ones(3, dtype=torch.float64), n) for n in values[:-1]], backend="auto"
    )
    assert_compiled(report)
    assert compilations(report) == 2


def test_number_that_picks_an_axis_or_a_length_is_fixed():
    def function(x, n):
        return x.sum(n), [x] * n, F.interpolate(x[None], scale_factor=n + 1.5)

    assert_compiled(compare(function, *[lambda n=n: (torch.ones(2, 3), n) for n in (0, 1, 0, 1)]))


def test_python_errors_on_a_changing_number_are_eagers():
    compare(lambda x, n: x * (6 // n) + [1, 2, 3][n], *[lambda n=n: (torch.ones(2), n) for n in (1, 2, 0, 5, -1)])


def test_sizes_that_depend_on_data():
    def function(x):
        kept = x[x > 0]
        return kept.exp().sum() * len(kept), torch.nonzero(x < 0) + 1, torch.ones(int(x.gt(0).sum().item())) * 2

    makers = [lambda n=n: (torch.arange(12.0) - n,) for n in range(12)]
    assert_compiled(compare(function, *makers, calls=1))


@pytest.mark.parametrize("dynamic", [False, True])
def test_in_place_view_op_on_an_argument_that_is_a_view(dynamic):
    def function(x):
        x.unsqueeze_(0)
        return x.add_(1) * x.shape[1], x.shape

    makers = [lambda n=n: (torch.arange(n * 4.0).view(n, 4)[1:, ::2],) for n in (4, 6)]
    assert_compiled(compare(function, *makers, dynamic=dynamic, backend="auto"))
