"""Called from Python, a routine computes on ATen what its C function does. The reference evaluator relies on it."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from compiler.loops.evaluate import evaluate
from compiler.lowering import lower_graph
from compiler.lowering.choose_routines import choose_routines
from tests.agreement import assert_agrees

aten = torch.ops.aten


def normed_matmul(x, w, bias, variance):
    y = aten._native_batch_norm_legit_no_training(torch.addmm(bias, x, w), None, bias, bias, variance, 0.1, 1e-3)[0]
    return F.leaky_relu(y + x, 0.3)


def bottleneck(x, expand, filters, project):
    return F.conv2d(F.conv2d(F.conv2d(x, expand).relu(), filters, padding=1, groups=96).clamp(0, 1), project) + x


def gradients(g, x, w):
    return aten.convolution_backward(g, x, w, [4], [2, 2], [1, 1], [1, 1], False, [0, 0], 1, [True] * 3)


def attention(q, k, v):
    return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, True)


@pytest.mark.parametrize(
    ("function", "shapes", "routines"),
    [
        (normed_matmul, [(20, 8), (8, 8), (8,), (8,)], ["matmul"]),
        (bottleneck, [(1, 4, 32, 32), (96, 4, 1, 1), (96, 1, 3, 3), (4, 96, 1, 1)], ["depthwise"]),
        (gradients, [(2, 4, 3, 3), (2, 3, 6, 5), (4, 3, 3, 3)], ["convolution", "filter_gradient"]),
        (attention, [(1, 2, 5, 8)] * 3, ["attention"]),
    ],
)
def test_evaluator_runs_a_program_with_routines(function, shapes, routines):
    inputs = [torch.rand(shape) for shape in shapes]
    module = make_fx(function, tracing_mode="fake")(*inputs)
    plan = choose_routines(module.graph)
    assert plan.functions == routines
    assert_agrees(evaluate(lower_graph(module, plan), inputs), function(*inputs))
