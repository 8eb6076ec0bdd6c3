"""Values that Python takes from tensors without a break: constants, steady buffers, and checks that only raise."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import compiler
from tests.programs import assert_compiled, assert_one_graph, assert_same, compare, compilations, reasons


def filled_in_place(x):
    sizes = torch.zeros(2, dtype=torch.long)
    before = int(sizes[0])
    sizes[0] = 2
    sizes += 1
    return x.view(sizes[0], -1), before, sizes.tolist(), x * torch.linspace(0, 1, 3).numpy()[1]


def constant_masks(x):
    diagonal = torch.eye(2, 3, dtype=torch.bool)
    y = x.clone()
    y[diagonal] += x[diagonal]
    return y, x[~diagonal].view(2, -1), x[:, torch.tensor([True, False, True])], x.masked_select(diagonal[0])


def constant_sizes(x):
    counts = torch.tensor([1, 2])
    return (
        x.repeat_interleave(counts, 0),
        x.tensor_split(counts, 1),
        x[:, : counts[1]],
        [x[row] for row in torch.arange(2)],
        F.one_hot(counts),
        counts.nonzero(),
        torch.equal(counts, counts + 0),
    )


def picked_by_a_tensor(x):
    row, column = x.sum(1).argmax(), -x[0].argmax()
    return x[row] * 2, x[None, :, column] + 1, x[..., column, None].sin(), x[row, column] - 1


def lists_of_tensors(x):
    return torch.Tensor([x.sum(), x[0, :1]]), torch.tensor([[x[0, 0], 1]]), torch.tensor([x.argmax(), 2.5])


def made_like_data(x):
    scores = x.T @ x
    negatives = scores.new_ones(scores.shape, dtype=torch.bool)
    negatives.diagonal()[:] = False
    upper = torch.ones_like(scores.T).triu(1).bool()
    counts = (torch.arange(6).view_as(x).type_as(x) / 4).to(x.long())
    return scores.masked_select(negatives).view(3, -1), scores[upper], counts.tolist(), x.new_full((), 0.1).item()


@pytest.mark.parametrize(
    "function", [filled_in_place, constant_masks, constant_sizes, picked_by_a_tensor, lists_of_tensors, made_like_data]
)
def test_is_one_graph(function):
    assert_one_graph(compare(function, fullgraph=True))


def test_tensor_made_like_data_is_not_known_if_it_reads_the_data_or_the_data_changes_shape():
    def transposed_later(x):
        y = x * 2
        ones = torch.ones_like(y)
        y.t_()
        return y + 1, ones.tolist()

    def filled_with_data(x):
        total = x.sum()
        return x + 1, torch.full_like(total, total).item()

    for function in (transposed_later, filled_with_data):
        assert reasons(compare(function, lambda: (torch.ones(2, 3),), lambda: (torch.zeros(2, 3),)))


def test_constant_mask_of_the_wrong_shape_raises_as_in_eager():
    compare(lambda x: x[:, torch.tensor([True, False])])


def test_row_picked_by_a_tensor_is_a_view_when_the_program_can_tell():
    def written(x):
        row = x[x.sum(1).argmax()]
        row += 1
        return x * 2

    assert reasons(compare(written)) == ["getitem needs a tensor's value in Python"]
    x = torch.ones(2, 3)
    compiler.compile(lambda x: x[x.sum(1).argmax()], backend="eager")(x).zero_()
    assert x.sum() == 3


@pytest.mark.parametrize("ones", [lambda x: torch.ones(x.shape), lambda x: x.new_ones(x.shape), torch.ones_like])
def test_mask_made_from_a_changing_size_soon_becomes_a_break(ones):
    def off_diagonal(x):
        scores = x @ x.T
        return scores[ones(scores).fill_diagonal_(0).bool()].view(len(x), -1)

    report = compare(off_diagonal, *[lambda rows=rows: (torch.randn(rows, 3),) for rows in range(2, 14)], calls=1)
    assert_compiled(report)
    assert compilations(report) <= 5


def checked(x):
    if x.max().item() >= 50 or -50.5 > float(x.min()) or int(x.isnan().sum()) != 0:  # noqa: SIM300
        raise ValueError("range")
    if any(x[0] == 7) or not all(x[0] != 8) or bool(x[0, 0] == 9):
        raise ValueError("first row")
    if not torch.allclose(x[1], x[0] + 3) or not torch.equal(x, x.round()):
        raise ValueError("steps")
    return x + 1


def test_reads_that_only_decide_whether_to_raise_are_checked_in_the_graph():
    assert_one_graph(compare(checked, fullgraph=True))
    base = torch.arange(6.0).reshape(2, 3)
    shifts = (0, 45, -51, torch.nan, 5, 8, 9, 0.5, base)
    assert not reasons(compare(checked, *[lambda shift=shift: (base + shift,) for shift in shifts]))


def test_check_compares_in_the_precision_of_python():
    def function(x):
        if x.item() > 0.1:  # true of the float32 nearest to 0.1
            raise ValueError("large")
        return x * 2

    assert not reasons(compare(function, lambda: (torch.tensor(0.05),), lambda: (torch.tensor(0.1),)))


class Centred(nn.Module):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("centre", torch.zeros(3))
        self.keep = torch.tensor([True, False, True])

    def forward(self, x):
        if self.calls.item() == 0:
            self.centre.copy_(x.mean(0))
            self.calls += 1
        elif self.counts:
            self.calls += 1
        return (x - self.centre)[:, self.keep]


@pytest.mark.parametrize("counts", [False, True])
def test_buffer_is_guarded_by_value_until_it_keeps_changing(counts):
    eager, ours = Centred(counts), Centred(counts)
    fast = compiler.compile(ours, backend="eager")
    for x in torch.randn(12, 2, 3):
        assert_same((fast(x), ours.state_dict()), (eager(x), eager.state_dict()))
    report = compiler.report(fast)
    assert_compiled(report)
    assert report.table("recompiles")[0]["guard"] == "`self.calls.item()` was 0, is 1"
    assert bool(reasons(report)) == counts
    for module in (eager, ours):
        module.keep.numpy()[1] = True  # no version counter sees this
    assert_same(fast(x), eager(x))


def test_operator_with_an_array_follows_numpy():
    def function(x):
        y = alias = x.clone()
        y *= np.array([1, 2, 3], dtype=np.float32)
        return x / np.array(2.0), x - np.ones(3), y, alias

    assert_one_graph(compare(function))
    compare(lambda x: (x > np.zeros(3), x * np.arange(3)))
    compare(function, lambda: (torch.ones(3, requires_grad=True),))


def test_buffer_that_becomes_an_alias_of_a_written_one_is_read_again():
    module = nn.Module()
    module.first, module.second = torch.zeros(()), torch.zeros(())
    fast = compiler.compile(lambda: module.first.add_(1) + module.second.item(), backend="eager")
    assert fast() == 1
    module.second = module.first.zero_()
    assert fast() == 2
