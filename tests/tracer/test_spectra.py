"""`istft` is no break, though eager reads a value in it."""

import pytest
import torch

import compiler
from tests.programs import assert_one_graph, assert_same, compare, compilations, outcome


def spectrum(*shape):
    return torch.randn(*shape, dtype=torch.complex64)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("backend", ["eager", "cpp"])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 9, 7), {}),
        ((9, 7), {"hop_length": 3, "win_length": 11, "normalized": True, "length": 14}),
        ((1, 16, 7), {"center": False}),
        ((2, 16, 7), {"onesided": False, "length": 50}),
    ],
)
def test_istft_agrees_with_eager(shape, options, backend):
    def function(x, window):
        return torch.istft(x * 2, 16, window=window, **options)

    torch.manual_seed(0)
    fast = compiler.compile(function, backend=backend)
    args = spectrum(*shape).requires_grad_(), torch.hamming_window(options.get("win_length", 16)).requires_grad_()
    got, want = fast(*args), function(*args)
    assert_same((got, got.is_contiguous()), (want, want.is_contiguous()))
    assert_same(torch.autograd.grad(got.sin().mean(), args), torch.autograd.grad(want.sin().mean(), args))
    assert_one_graph(compiler.report(fast))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_istft_follows_the_number_of_frames():
    makers = [lambda count=count: (spectrum(2, 9, count),) for count in range(5, 10)]
    report = compare(lambda x: x.istft(16), *makers, calls=1, backend="cpp", fullgraph=True)
    assert compilations(report) == 2


@pytest.mark.parametrize("dynamic", [None, True])
def test_windows_that_leave_gaps_raise_as_in_eager(dynamic):
    def function(x, window):
        return torch.istft(x, 16, window=window)

    fast, x = compiler.compile(function, dynamic=dynamic), spectrum(9, 7)
    assert_same(fast(x, torch.ones(16)), function(x, torch.ones(16)))
    assert_one_graph(compiler.report(fast))
    refusal = outcome(function, x, torch.zeros(16))
    assert isinstance(refusal, RuntimeError)
    assert_same(outcome(fast, x, torch.zeros(16)), refusal)
