"""The forms of kernel and of memory that only large tensors get, tried on the small random programs."""

import os

import pytest

import compiler
from compiler.codegen.cpp import columns, interiors, looping, multiversioning, pointwise
from compiler.schedule import plan_memory
from tests.agreement import assert_agrees
from tests.schedule.test_random_graphs import FIRST, eager_run, observe

THRESHOLDS = (
    (interiors, "FEWEST_POINTS"),
    (interiors, "FEWEST_VECTORS"),
    (columns, "FEWEST_SHARED_POINTS"),
    (columns, "FEWEST_ROWS_IN_A_PART"),
    (multiversioning, "FEWEST_POINTS"),
    (looping, "FEWEST_UNROLLED_POINTS"),
    (pointwise, "FEWEST_PREFETCHED_TILE_POINTS"),
    (pointwise, "STREAMED_POINTS"),
    (columns, "STREAMED_POINTS"),
    (plan_memory, "SMALLEST_TRANSIENT_SLOT"),
)


@pytest.mark.filterwarnings("ignore::UserWarning")  # torch remarks on degenerate shapes
@pytest.mark.parametrize("seed", range(FIRST, FIRST + int(os.environ.get("CASES", 60)) // 3))
def test_they_agree_with_eager(seed, monkeypatch):
    for module, name in THRESHOLDS:
        monkeypatch.setattr(module, name, 1)
    program, expected = eager_run(seed)
    print(program.source)
    fast = compiler.compile(program.function(), fullgraph=True, dynamic=seed % 3 == 2)
    assert_agrees(observe(fast, program.inputs()), expected)
    assert compiler.report(fast).table("uncompiled") == []
