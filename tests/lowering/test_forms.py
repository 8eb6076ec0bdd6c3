"""The forms that the scheduler counts on: free views, small scatters into caches, and library calls with reasons."""

import pytest
import torch
import torch.nn.functional as F

import compiler
from compiler.loops import expr as ops
from compiler.loops.evaluate import evaluate
from compiler.loops.index import dense_strides, product
from compiler.loops.program import Map, Reduce, Scatter
from compiler.lowering import has_lowering, lower_graph
from tests.lowering.graphs import assert_evaluates_as_eager, definitions, library_calls, lowered, traced
from tests.one_graph import compile_and_compare


def test_a_chain_of_views_and_copies_is_one_read_of_the_input():
    program = lowered(lambda x: x.t().contiguous().view(2, 6)[1:, None].expand(3, 2, 6).clone(), torch.randn(3, 4))
    result = program.outputs[0].array
    assert result.is_view and result.definition.body.detail.source is program.inputs[0]


def test_outputs_have_eagers_strides_and_arrays_of_their_own():
    x = torch.randn(3, 4).t()
    program = lowered(lambda x: (x.exp(), x.contiguous(), x.clone(), x.nan_to_num()), x)
    assert [output.strides for output in program.outputs] == [(1, 4), (3, 1), (1, 4), (1, 4)]
    assert len({output.array for output in program.outputs} - {program.inputs[0]}) == 4


def test_saved_values_may_have_any_layout_and_come_back_in_the_order_given():
    module = traced(lambda x: (x + 1, x * 2), torch.randn(2, 3, 4))
    module.meta["any_layout"] = {1}
    next(iter(module.graph.nodes)).meta["order"] = (2, 0, 1)
    program = lower_graph(module)
    assert [output.need for output in program.outputs] == ["exact", "any"]
    assert program.inputs[0].strides == (3, 1, 6)


@pytest.mark.parametrize(
    "write",
    [
        lambda cache, new: cache[:, 5:6].copy_(new),
        lambda cache, new: cache[:2, 5:6, :].copy_(new),
        lambda cache, new: cache[0][7].copy_(new[0, 0]),
        lambda cache, new: cache[:2].index_copy_(1, torch.arange(1) + 3, new),
    ],
)
def test_a_write_to_a_cache_touches_only_the_new_elements(write):
    def step(cache, new):
        write(cache, new)
        return cache.sum(1)

    cache, new = torch.randn(2, 100, 4), torch.randn(2, 1, 4)
    program = lowered(step, cache, new)
    ((target, value),) = program.writes
    scatter = value.definition
    assert isinstance(scatter, Scatter) and scatter.base is target
    assert product(axis.extent for axis in scatter.axes) <= new.numel()
    assert_evaluates_as_eager(program, step, cache, new)


def test_a_write_to_an_intermediate_is_a_selection_that_can_fuse():
    def function(x):
        y = x * 2
        y[:, 1::2] = 0
        return y

    x = torch.randn(3, 5)
    program = lowered(function, x)
    assert not definitions(program, Scatter)
    assert_evaluates_as_eager(program, function, x)


def test_positions_and_causal_masks_use_no_int64_lanes():
    program = lowered(lambda x: x.argmax(1), torch.randn(3, 50))
    assert {definition.body.dtype for definition in definitions(program, Reduce)} == {torch.float32, torch.int32}
    mask = lowered(lambda: torch.arange(9)[:, None] + 2 >= torch.arange(9)).outputs[0].array.definition
    assert isinstance(mask, Map) and [expr.op for expr in ops.walk([mask.body])] == ["holds"]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: torch.linalg.inv(x), "no form as loops"),
        (lambda x: torch.complex(x, x).exp().abs(), "complex64"),
        (lambda x: x.topk(2), "ties"),
        (lambda x: x.view(torch.int16) + 1, "bytes"),
        (lambda x: (x + 1).as_strided((2, 2), (1, 2), 1) * 2, "memory"),
        (lambda x: x.long() ** x.long().abs(), "integer powers"),
    ],
)
def test_what_has_no_loops_is_a_library_call_with_its_reason(function, words):
    x = torch.randn(4, 4).t().contiguous()
    program = lowered(function, x)
    assert words in library_calls(program)[0].reason
    assert_evaluates_as_eager(program, function, x)


def test_a_library_call_sees_eagers_strides_even_after_a_convolution():
    def function(x, weight):
        return F.conv2d(x, weight).view(torch.int16)

    x, weight = torch.randn(2, 3, 6, 6).round(), torch.randn(4, 3, 3, 3).round()
    convolution, reinterpretation = library_calls(lowered(function, x, weight))
    (result,) = convolution.results
    assert result.strides == dense_strides(result.shape, (0, 2, 3, 1)) and not convolution.can_fail
    assert reinterpretation.operands[0].strides == dense_strides(result.shape) and reinterpretation.aliases


def test_bits_are_reinterpreted_in_a_kernel_where_the_widths_match():
    x = torch.randn(5)
    program = lowered(lambda x: (x.view(torch.int32) >> 23).view(torch.float32), x)
    assert not library_calls(program)
    assert torch.equal(evaluate(program, [x])[0].view(torch.int32), x.view(torch.int32) >> 23)


def test_steps_name_their_node_and_the_op_as_users_say_it():
    program = lowered(lambda x: F.layer_norm(x.softmax(1), (20,)).half(), torch.randn(2, 20))
    assert {step.origin.op for step in program.steps} == {"softmax", "layer_norm", "to"}
    assert len({step.name for step in program.steps}) == len(program.steps)


def test_composite_ops_are_kept_whole():
    aten = torch.ops.aten
    assert all(map(has_lowering, (aten._softmax.default, aten.native_layer_norm_backward.default, aten.gelu.default)))
    assert not has_lowering(aten.linalg_inv_ex.default) and not has_lowering(len)


def test_a_norm_over_three_close_values_has_the_best_mean_that_a_float_holds():
    x = torch.randn(2000, 1) + torch.randn(2000, 3) / 100
    fast = compiler.compile(lambda x: torch.native_layer_norm(x, (3,), None, None, 1e-5)[1], fullgraph=True)
    is_far_from_zero = x[:, 0].abs() > 0.5
    assert torch.equal(fast(x)[is_far_from_zero], x.double().mean(1, keepdim=True).float()[is_far_from_zero])
    assert compiler.report(fast).table("kernels")


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_group_norm_with_channels_last_sums_all_channels_side_by_side(dynamic):
    def function(x, weight, bias):
        return torch.native_group_norm(x, weight, bias, x.shape[0], x.shape[1], x.shape[2] * x.shape[3], 8, 1e-5)

    x = (torch.randn(2, 24, 9, 7) + 3).contiguous(memory_format=torch.channels_last)
    report = compile_and_compare(function, x, torch.randn(24), torch.randn(24), dynamic=dynamic)
    assert any("WideTotal" in row["source"] for row in report.table("kernels"))
