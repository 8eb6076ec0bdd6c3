"""The kernels of the `random` benchmark, at small sizes."""

import pytest

from benchmarks.kernel_recipes import draw
from benchmarks.random_kernels import checked, summary


@pytest.mark.parametrize("seed", range(8))
def test_they_compile_and_agree_with_eager(seed):
    checked(draw(seed, largest=40_000))


def test_a_seed_always_means_the_same_kernel():
    assert str(draw(1)) == "x: float32[5605, 768], a: float32[768], b: float32[768]; x = F.layer_norm(x, (768,), a, b)"


def test_the_summary_counts_the_weak_kernels():
    row = summary([{"vs Inductor": ratio} for ratio in (0.5, 2.0, 8.0)])
    assert (row["vs Inductor"], row["median"], row["under 0.9"]) == (pytest.approx(2), 2, 1)
