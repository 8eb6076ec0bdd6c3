"""What the source looks like, and which form and width of index a kernel gets."""

import inspect

import pytest
import torch
from torch._subclasses import FakeTensorMode

import compiler
from compiler.codegen.triton.library import generate
from compiler.lowering import lower_graph
from compiler.schedule import schedule_program
from compiler.schedule.target import GPU
from tests.lowering.graphs import traced
from tests.triton_kernels import needs_triton

EXPECTED = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice


# test_generated_triton.py:{first}: pow, mean
# test_generated_triton.py:{second}: add, rsqrt, mul
@triton.jit
def fused_pow_mean_add_mul(in0_ptr, in1_ptr, out0_ptr):
    BLOCK_R: tl.constexpr = 1024
    i = tl.program_id(0)
    r = tl.arange(0, BLOCK_R)
    r_mask = r < 768
    # test_generated_triton.py:{first}: pow, mean
    in0 = tl.load(in0_ptr + (i * 768 + r), mask=r_mask)
    pow = in0 * in0
    total = tl.sum(tl.where(r_mask, pow, 0.0), 0)
    mean = tl.div_rn(total, 768.0)
    # test_generated_triton.py:{second}: mul
    in1 = tl.load(in1_ptr + r, mask=r_mask)
    mul = in0 * libdevice.rsqrt(mean + 1e-06) * in1
    tl.store(out0_ptr + (i * 768 + r), mul, mask=r_mask)
"""


def rms_norm(x, weight):
    variance = x.pow(2).mean(-1, keepdim=True)
    return x * torch.rsqrt(variance + 1e-6) * weight


def variants(function, *shapes):
    """No memory is allocated, so the shapes may be of any size."""
    with FakeTensorMode():
        inputs = [torch.empty(shape) for shape in shapes]
    schedule = schedule_program(lower_graph(traced(function, *inputs)), GPU)
    return [each.write(each.default_block) for each in generate(schedule.program, schedule.kernels, False)]


@needs_triton
def test_a_kernel_reads_like_one_written_by_hand():
    fast = compiler.compile(rms_norm, backend="triton")
    fast(torch.randn(3, 768), torch.randn(768))
    line = inspect.getsourcelines(rms_norm)[1]
    assert compiler.report(fast).table("kernels")[0]["source"] == EXPECTED.format(first=line + 1, second=line + 2)


@pytest.mark.parametrize(
    "function, shape, expected",
    [
        (lambda x: x + 1, (64, 64), ["pointwise"]),
        (lambda x: x + x.t(), (64, 64), ["tiled"]),
        (lambda x: x.softmax(1), (512, 16000), ["persistent"]),
        (lambda x: x.softmax(1), (512, 50000), ["looped"]),
        (lambda x: x.sum(1), (512, 16000), ["looped"]),
        (lambda x: x.sum(), (4096, 4096), ["looped", "persistent"]),
    ],
)
def test_the_form_follows_the_shape(function, shape, expected):
    assert [variant.form for variant in variants(function, shape)] == expected


@pytest.mark.parametrize(
    "function, shape, wide",
    [
        (lambda x: x + 1, (2**31 - 2048,), False),
        (lambda x: x + 1, (2**31,), True),
        (lambda x: x[::2] + 1, (2**31 + 8,), True),
        (lambda x: x[:8] + 1, (2**33,), False),
        (lambda x: x[:, None] * x, (2**16,), True),
    ],
)
def test_indices_take_64_bits_only_where_they_need_them(function, shape, wide):
    (variant,) = variants(function, shape)
    assert ("tl.int64" in variant.source) == wide
