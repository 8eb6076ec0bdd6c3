"""Eager and Triton's interpreter agree on random programs. CASES and FIRST_SEED choose more of them."""

import os

import pytest

import compiler
from tests.agreement import assert_agrees
from tests.schedule.test_random_graphs import FIRST, eager_run, observe
from tests.triton_kernels import needs_triton, triton_rows

# Small blocks turn short rows into loops, and small tensors into grids.
LAUNCHES = (None, {"block": 32}, {"block": 256})


@needs_triton
@pytest.mark.parametrize("seed", range(FIRST, FIRST + int(os.environ.get("CASES", 24))))
def test_a_random_program_agrees_with_eager(seed):
    program, expected = eager_run(seed)
    print(program.source, *[(x.dtype, tuple(x.shape), x.stride()) for x in program.inputs()], sep="\n")
    options = {"dynamic": seed % 5 == 4, "launch": LAUNCHES[seed % len(LAUNCHES)]}
    fast = compiler.compile(program.function(), backend="triton", fullgraph=True, **options)
    assert_agrees(observe(fast, program.inputs()), expected)
    report = compiler.report(fast)
    assert report.table("uncompiled") == [] and all(row["kernels"] is not None for row in report.table("graphs"))
    if report.table("kernels"):  # a program of views, or of empty tensors, needs none
        triton_rows(report)
