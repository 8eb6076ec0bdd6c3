"""Products that read bfloat16, float16 or int8."""

import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import compiler
from tests.agreement import assert_agrees
from tests.routines.test_matmul import SIZES

HALVES = [torch.bfloat16, torch.float16]
# The routine's three ways: dot products, adding rows, and tiles.
WAYS = pytest.mark.parametrize(("rows", "transposed"), [(1, True), (5, True), (2, False), (20, True), (20, False)])


def whole_numbers(rng, dtype, *shape, most=3):
    """Their sums are exact in float32, in any order. Row-major or column-major, and often a window among NaNs."""
    transposed, margin = rng.random() < 0.5, rng.choice([0, 0, 3, 60])
    *batch, rows, columns = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
    matrix = torch.randint(-most - 1, most + 1, (*batch, rows, columns + margin)).to(dtype)
    matrix[..., :margin] = math.nan if dtype.is_floating_point else 99
    return matrix[..., margin:].mT if transposed else matrix[..., margin:]


def weight_of(depth, columns, transposed, dtype):
    shape = (columns, depth) if transposed else (depth, columns)
    weight = torch.randint(-128, 128, shape, dtype=dtype) if dtype == torch.int8 else torch.randn(shape).to(dtype)
    return weight.T if transposed else weight


def routines_of(fast):
    return [row["reason"].rpartition(" ")[2] for row in compiler.report(fast).table("library_calls")]


@pytest.mark.parametrize("quantized", [False, True])
def test_any_sizes_and_strides_round_once(rng, checked, quantized):
    dtype = rng.choice([*HALVES, torch.float32] if quantized else HALVES)
    rows, depth = rng.choice([*SIZES, 1, 1, 2, 4]), rng.choice([*SIZES, 128, 513, 1100, 2100])
    batch, columns = rng.choice([(), (), (1,), (3,)]), rng.choice([*SIZES[1:], 333])
    left = whole_numbers(rng, dtype, *batch, rows, depth)
    right = whole_numbers(rng, torch.int8 if quantized else dtype, *batch, depth, columns, most=127)
    bias = torch.randint(-99, 99, (columns,)).to(dtype)
    add = torch.baddbmm if batch else torch.addmm
    result = checked(lambda bias, x, w: add(bias, x, w.to(x.dtype)), bias, left, right)
    assert result.routines == ["widening_matmul"] and not result.history.rows("kernels")
    [got] = result.program.call(bias, left, right)
    assert torch.equal(got, (left.double() @ right.double() + bias.double()).to(dtype))


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(1, 33000, 5), (1, 2112, 70), (16, 4200, 300), (2, 40, 4200), (2100, 520, 9), (70, 40, 1)],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_sizes_beyond_each_block(checked, rows, depth, columns, transposed):
    left = torch.randint(-3, 4, (rows, depth)).float()
    right = weight_of(depth, columns, transposed, torch.int8)
    result = checked(lambda x, w: x @ w.to(x.dtype), left, right)
    assert result.routines == ["widening_matmul"]
    assert torch.equal(result.program.call(left, right)[0], left @ right.float())


@WAYS
@pytest.mark.parametrize("dtype", HALVES)
def test_special_values_stay_in_their_rows_and_columns(checked, dtype, rows, transposed):
    x, weight = torch.randn(rows, 43).to(dtype), weight_of(43, 21, transposed, dtype)
    weight[42, 20], weight[0, 1], weight[41, 2], weight[:, 3] = math.nan, math.inf, -math.inf, 0
    weight[:, 4], weight[:, 5] = torch.finfo(dtype).max * x[0].sign(), torch.finfo(dtype).tiny / 4
    weight[:, 4] /= 1 if dtype == torch.float16 else 64  # in bfloat16, whether a sum overflows depends on its order
    x[1:2, 42] = math.inf
    assert checked(torch.mm, x, weight).routines == ["widening_matmul"]


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize(
    "product",
    [
        lambda x, q: torch.mm(x, q.t().to(x.dtype)),
        lambda x, q: F.linear(x, q.to(x.dtype)),
        lambda x, q: x @ q.to(x.dtype).permute(1, 0),
        lambda x, q: x @ q.t().to(x.dtype).transpose(0, -1).mT,
    ],
)
def test_converted_weight_is_never_stored(checked, product, dtype):
    result = checked(product, torch.randn(2, 40).to(dtype), weight_of(40, 40, False, torch.int8))
    assert result.routines == ["widening_matmul"] and not result.history.rows("kernels")


def test_converted_weight_can_have_other_readers_and_be_overwritten():
    def step(x, q):
        weight = q.to(x.dtype)
        q.neg_()
        return F.linear(x, weight), weight

    x, q = torch.randn(3, 40).bfloat16(), weight_of(24, 40, False, torch.int8)
    fast, ours = compiler.compile(step, fullgraph=True), q.clone()
    assert_agrees((fast(x, ours), ours), (step(x, q), q))
    assert routines_of(fast) == ["widening_matmul"]


def test_one_compilation_serves_any_number_of_rows():
    weight, bias = torch.randn(50, 70).bfloat16(), torch.randn(50).bfloat16()
    fast = compiler.compile(lambda x, w, b: F.linear(x, w, b), dynamic=True, fullgraph=True)
    for rows in (3, 2, 16, 17, 100):
        x = torch.randn(rows, 70).bfloat16()
        assert_agrees(fast(x, weight, bias), F.linear(x, weight, bias))
    assert routines_of(fast) == ["widening_matmul"]


def test_gradients_under_autocast():
    def gradients(function):
        with torch.autocast("cpu"):
            return torch.autograd.grad(function(x).sum(), [x, *layer.parameters()])

    layer, x = torch.nn.Linear(70, 50), torch.randn(60, 70, requires_grad=True)
    fast = compiler.compile(layer, fullgraph=True)
    assert_agrees(*([each.bfloat16() for each in gradients(function)] for function in (fast, layer)))
    assert routines_of(fast) == ["widening_matmul"] * 3


@pytest.mark.parametrize(
    ("dtype", "rows", "routine"),
    [(torch.bfloat16, 4, "widening_matmul"), (torch.bfloat16, 5, "aten"), (torch.float16, 30, "widening_matmul")],
)
def test_aten_keeps_many_rows_where_the_cpu_multiplies_the_dtype(checked, cpu_features, dtype, rows, routine):
    cpu_features.add("amx_bf16")
    assert checked(torch.mm, torch.randn(rows, 40).to(dtype), torch.randn(40, 24).to(dtype)).routines == [routine]


class Quantized(torch.nn.Module):
    """An int8 layer with a scale for each output, and then a half-precision one."""

    def __init__(self, dtype):
        super().__init__()
        self.weight = torch.nn.Parameter(weight_of(300, 500, False, torch.int8), requires_grad=False)
        self.scale, self.head = (
            torch.nn.Parameter(torch.rand(300, dtype=dtype) / 99),
            torch.nn.Linear(300, 9, dtype=dtype),
        )

    def forward(self, x):
        hidden = torch.mm(x, self.weight.t().to(x.dtype)) * self.scale
        return hidden, self.head(hidden.sign())


@torch.no_grad()
def test_freezing_keeps_int8_weights_as_they_are():
    model, x = Quantized(torch.float32), torch.randint(-3, 4, (2, 500)).float()
    fast = compiler.compile(model, freeze=True, fullgraph=True)
    assert_agrees(fast(x), model(x))
    assert routines_of(fast) == ["widening_matmul", "thin_matmul"]


@torch.no_grad()
def test_exported_library_holds_int8_weights_and_takes_any_rows(tmp_path):
    model, x = Quantized(torch.float16), torch.randint(-3, 4, (30, 500)).half()
    example = x[:3].clone()
    compiler.mark_dynamic(example, 0)
    path = compiler.export(model, (example,), path=tmp_path / "model.so")
    assert model.weight.numpy().tobytes()[:64] in Path(path).read_bytes()
    loaded = compiler.load(path)
    for rows in (2, 30):
        assert_agrees(loaded(x[:rows]), model(x[:rows]))
