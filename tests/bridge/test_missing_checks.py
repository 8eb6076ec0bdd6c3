"""Arguments that torch's fake kernels take and eager refuses raise eager's error."""

import pytest
import torch

from tests.programs import compare, outcome, reasons

ROWS = torch.tensor([0, 1])
CASES = {
    "rows of another dtype": lambda x: x.clone().__setitem__(ROWS, x[:2].double()),
    "index_put of another dtype": lambda x: x.index_put((ROWS,), x[0].double()),
    "a short diagonal": lambda x: torch.diagonal_scatter(x, x[0, :2]),
    "a short slice": lambda x: torch.slice_scatter(x, x[:1], 0, 0, 2),
    "a short row": lambda x: torch.select_scatter(x, x[0, :1], 0, 0),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_what_eager_refuses_is_refused(name, dynamic):
    assert isinstance(outcome(CASES[name], torch.ones(3, 3)), RuntimeError)
    report = compare(CASES[name], lambda: (torch.ones(3, 3),), backend="auto", dynamic=dynamic)
    assert "on fake tensors" in reasons(report)[0]
