"""The first use of torch.compile patches nn.Module and the optimizers for the rest of the process."""

import pytest
import torch
from torch import nn

import compiler


@pytest.fixture(autouse=True, scope="module")
def after_torch_compile():
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(2))
    torch.compiler.reset()


def test_modules_made_on_the_way_cause_no_break():
    layers, x = nn.ModuleList([nn.Tanh(), nn.ReLU()]), torch.randn(5)
    fast = compiler.compile(lambda x: nn.Softmax(0)(layers[:1][0](x)), fullgraph=True)
    torch.testing.assert_close(fast(x), x.tanh().softmax(0))
    assert compiler.report(fast).table("kernels")


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD])
def test_an_optimizer_step_is_still_one_graph(optimizer, fused):
    ours, eagers = (nn.Parameter(torch.ones(5)) for _ in range(2))
    ours.grad, eagers.grad = torch.arange(5.0), torch.arange(5.0)
    fast = compiler.compile(optimizer([ours], fused=fused).step, fullgraph=True)
    fast()
    optimizer([eagers], fused=fused).step()
    torch.testing.assert_close(ours, eagers)
    assert compiler.report(fast).table("kernels")
