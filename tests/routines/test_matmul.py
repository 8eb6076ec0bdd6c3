import math

import pytest
import torch

SIZES = [1, 2, 3, 5, 6, 7, 15, 16, 17, 33, 48, 64, 65, 100, 129, 200]


def strided_matrix(rng, *shape):
    """Row-major or column-major, often a window into a larger one."""
    transposed, margin = rng.random() < 0.5, rng.choice([0, 0, 3, 60])
    *batch, rows, columns = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
    matrix = torch.randn(*batch, rows, columns + margin)[..., margin:]
    return matrix.mT if transposed else matrix


def test_any_sizes_and_strides(rng, checked):
    rows, depth, columns = rng.choice(SIZES), rng.choice([*SIZES, 513, 1100]), rng.choice([*SIZES[1:], 333])
    left, right = strided_matrix(rng, rows, depth) / 8, strided_matrix(rng, depth, columns)
    result = checked(torch.addmm, torch.randn(columns), left, right)
    assert result.routines in (["matmul"], ["thin_matmul"])


def test_batches(rng, checked):
    batch, (rows, depth), columns = rng.choice([1, 2, 3, 7]), rng.choices(SIZES, k=2), rng.choice(SIZES[1:])
    right = strided_matrix(rng, rng.choice([1, batch]), depth, columns).expand(batch, -1, -1)
    result = checked(torch.bmm, strided_matrix(rng, batch, rows, depth) / 8, right)
    assert result.routines in (["matmul"], ["thin_matmul"])


def test_constant_weight_is_packed_once(rng, checked):
    depth, columns = rng.choice([*SIZES, 1100]), rng.choice([*SIZES[4:], 333])
    weight = strided_matrix(rng, depth, columns) / 32
    result = checked(lambda x: x @ weight.to(x.dtype), torch.randn(rng.choice([17, 40]), depth))
    assert [buffer.name.endswith("_panels") for buffer in result.program.host.constants] == [True]


@pytest.mark.parametrize(("rows", "depth", "columns"), [(64, 384, 256), (48, 8000, 96), (1, 4096, 512), (4, 768, 512)])
@pytest.mark.parametrize("transposed", [False, True])
def test_long_sums_are_as_accurate_as_eagers(checked, rows, depth, columns, transposed):
    right = torch.randn(columns, depth).T if transposed else torch.randn(depth, columns)
    result = checked(torch.mm, 100 * torch.randn(rows, depth), right)
    assert result.routines == ["thin_matmul" if rows <= 4 else "matmul"]


@pytest.mark.parametrize("rows", [2, 30])
def test_bias_sum_and_relu_need_no_kernel_and_keep_nan(checked, rows):
    x, skip = torch.randn(rows, 40), torch.randn(rows, 24)
    x[0, 0], x[1, 1] = math.nan, math.inf
    inputs = torch.randn(24), x, torch.randn(40, 24), skip
    result = checked(lambda bias, x, w, skip: (skip + torch.addmm(bias, x, w)).relu(), *inputs)
    assert result.epilogue == ["add", "relu"] and not result.history.rows("kernels")


def test_activation_of_a_thin_product(checked):
    result = checked(lambda x, w: torch.nn.functional.silu(x @ w), torch.randn(3, 40), torch.randn(40, 300))
    assert result.routines == ["thin_matmul"] and result.epilogue == ["silu"]


def test_value_that_is_read_twice_stays_out_of_the_epilogue(checked):
    def twice(x, w):
        y = x @ w
        z = x @ (w + 1)
        return y.relu(), y, z + z

    assert checked(twice, torch.randn(20, 8), torch.randn(8, 8)).epilogue == []


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (torch.mm, [torch.ones(20, 8).double(), torch.ones(8, 8).double()]),
        (torch.mm, [torch.ones(20, 0), torch.ones(0, 8)]),
        (torch.addmm, [torch.ones(20, 1), torch.ones(20, 8), torch.ones(8, 8)]),
        (lambda *each: torch.addmm(*each, beta=0), [torch.full((8,), math.nan), torch.ones(20, 8), torch.ones(8, 8)]),
    ],
)
def test_what_no_routine_takes_goes_to_aten(checked, function, inputs):
    assert checked(function, *inputs).routines == ["aten"]


def test_routines_can_be_switched_off(checked, monkeypatch):
    monkeypatch.setenv("COMPILER_ROUTINES", "0")
    assert checked(torch.mm, torch.randn(20, 8), torch.randn(8, 8)).routines == ["aten"]
