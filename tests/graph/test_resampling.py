"""`interpolate` on symbolic sizes is the op that it is on static ones, and picks eager's inputs at every size."""

import pytest
import torch
import torch.nn.functional as F

import compiler
from tests.programs import assert_compiled, assert_same, compilations

MODES = [("nearest", 1), ("nearest", 2), ("nearest-exact", 2), ("linear", 1), ("bilinear", 2), ("bicubic", 2)]
# At the small sizes, 1.1 leaves the size as it is and 2.1 doubles it. Eager has shortcuts for both.
OPTIONS = [{"scale_factor": 2}, {"scale_factor": 1.1}, {"scale_factor": 2.1}, {"size": 7}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(("mode", "rank"), MODES)
def test_values_and_gradients(mode, rank, options):
    def function(x):
        return F.interpolate(x, mode=mode, **options).sin()

    fast = compiler.compile(function, dynamic=True, fullgraph=True)
    for sizes in ((23, 31), (12, 40), (7, 7), (4, 9), (70, 5)):
        x, seen = torch.randn(2, 3, *sizes[:rank], dtype=torch.float64, requires_grad=True), []
        for candidate in (fast, function):
            result = candidate(x)
            seen.append((result, torch.autograd.grad(result.square().sum(), x)))
        assert_same(*seen, str(sizes))
    report = compiler.report(fast)
    assert_compiled(report)
    assert compilations(report) <= 3
    assert all("shortcut" in row["reason"] for row in report.table("library_calls"))
    assert not any("index" in op for row in report.table("kernels") for op in row["ops"])


@pytest.mark.parametrize("mode", ["nearest", "bicubic"])
def test_static_sizes_at_which_eager_ignores_the_factor(mode):
    def function(x):
        return [F.interpolate(x, scale_factor=factor, mode=mode).sin() for factor in (1.1, 2.1)]

    fast, x = compiler.compile(function), torch.randn(2, 3, 7, 7, dtype=torch.float64, requires_grad=True)
    got, want = fast(x), function(x)
    assert_same((got, torch.autograd.grad(got, x, want)), (want, torch.autograd.grad(want, x, want)))
    assert_compiled(compiler.report(fast))
