"""Each problem is planted in working code, compiled for real, and must come out as the top finding, on its line."""

import importlib.util

import pytest
import torch
from torch import nn

import compiler
import explorer


def top_finding(fast, kind):
    assert compiler.report(fast).table("kernels")
    top, *_ = explorer.findings(fast)
    assert (top.kind, top.file) == (kind, __file__)
    assert top.code.endswith("# planted")
    assert top.advice
    return top


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)
        self.temperature = 1.5

    def forward(self, x):
        hidden = self.layer(x).relu()
        return (hidden / self.temperature).softmax(-1)  # planted


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def test_code_with_no_problem_is_clean():
    fast = compiler.compile(Net())
    for _ in range(3):
        fast(torch.randn(8, 16))
    assert "Clean" in str(explorer.summary(fast))


@pytest.mark.parametrize(("dynamic", "cost"), [(None, "1 recompile"), (False, "3 recompiles")])
def test_a_batch_size_that_changes(dynamic, cost):
    def center(bias, x):
        scale = bias.exp()
        return (x - x.mean(0)) * scale  # planted

    fast = compiler.compile(center, dynamic=dynamic)
    for batch in (16, 17, 18, 19):
        fast(torch.randn(8), torch.randn(batch, 8))
    top = top_finding(fast, "recompile")
    assert top.title.startswith("x.shape[0] changed: 16 → 17")
    assert top.cost == cost
    assert top.seconds > 0


@pytest.mark.parametrize("dynamic", [None, False])
def test_a_float_attribute_that_changes(dynamic):
    net = Net()
    fast = compiler.compile(net, dynamic=dynamic)
    for net.temperature in (1.5, 1.25, 0.75):
        fast(torch.randn(8, 16))
    assert "temperature changed: 1.5 → 1.25" in top_finding(fast, "recompile").title


def test_a_print_in_a_loop():
    def iterate(x):
        for step in range(5):
            x = x.sin() * 2
            print(step, x.shape)  # planted
        return x.sum()

    fast = compiler.compile(iterate)
    for _ in range(2):
        fast(torch.randn(8))
    top = top_finding(fast, "break")
    assert "print" in top.title
    assert "10 times" in top.cost


def test_a_branch_on_item():
    def clip(x):
        norm = x.square().sum().sqrt()
        if norm.item() > 1:  # planted
            x = x / norm
        return x.relu()

    fast = compiler.compile(clip)
    for scale in (1, 2, 1e-3, 3):
        fast(torch.randn(8) * scale)
    assert "item" in top_finding(fast, "break").title


def test_a_transpose_that_blocks_a_fusion():
    def mix(x):
        weights = x.softmax(1)
        return weights.t().square().sum(1)  # planted

    fast = compiler.compile(mix)
    fast(torch.randn(256, 256))
    assert "transpose" in top_finding(fast, "fusion").advice.lower()


@pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")
def test_a_kernel_that_spills():
    def attend(x):
        return x.softmax(-1)  # planted

    fast = compiler.compile(attend, gpu="sm_90", launch={"num_warps": 4, "block": 32768})
    fast(torch.randn(4, 32768))
    assert "num_warps" in top_finding(fast, "spill").advice
