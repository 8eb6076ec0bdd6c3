"""A seeded slice of PyTorch's table of operators, compiled. `make opinfo` runs all of it."""

import random

import pytest
import torch

from tests.lowering.operator_table import check_errors, check_operator, check_sizes_from_data, operators

SLICE = {torch.float32: 30, torch.bfloat16: 8, torch.float64: 4, torch.int64: 8, torch.bool: 4}
DOCUMENTED_BREAKS = ("value in Python", "depends on the data", "replaces a tensor's memory")
CHOSEN = [
    (name, dtype) for dtype, count in SLICE.items() for name in random.Random(0).sample(sorted(operators(dtype)), count)
]


@pytest.mark.parametrize(("name", "dtype"), CHOSEN, ids=str)
def test_values_strides_and_gradients_agree(name, dtype):
    outcome = check_operator(name, dtype, most_samples=3)
    assert not outcome.fault
    assert not outcome.split or any(words in outcome.split for words in DOCUMENTED_BREAKS)


@pytest.mark.parametrize(
    "name", ["scatter_reduce.amax", "nn.functional.group_norm", "nn.functional.max_pool2d", "cumsum", "var_mean"]
)
def test_an_op_and_its_gradient_need_no_library(name):
    assert check_operator(name, torch.float32, most_samples=3).is_generated


@pytest.mark.parametrize("name", ["cat", "cumsum", "logsumexp", "matmul", "var_mean"])
def test_one_graph_serves_sizes_that_a_mask_decides(name):
    outcome = check_sizes_from_data(name, torch.float32, most_samples=1)
    assert outcome.samples and not outcome.fault and not outcome.split


@pytest.mark.parametrize(
    "name", ["gather", "nn.functional.gelu", "masked_fill", "nn.functional.multilabel_margin_loss"]
)
def test_invalid_inputs_raise_as_in_eager(name):
    outcome = check_errors(name, most_samples=1)
    assert outcome.samples and not outcome.fault
