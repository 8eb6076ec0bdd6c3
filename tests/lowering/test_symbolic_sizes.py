"""A graph that is lowered once, with symbolic sizes, is right for other sizes."""

import pytest
import torch
import torch.nn.functional as F

from compiler.loops.evaluate import evaluate
from compiler.loops.index import Apply, atoms_of, dense_strides
from compiler.loops.verify import verify
from compiler.lowering import lower_graph
from tests.lowering.graphs import assert_evaluates_as_eager, library_calls, lowered, traced

aten = torch.ops.aten

CASES = {
    "reshapes": lambda x: (x.flatten(1).exp().view(-1, x.shape[-1]).t().reshape(-1), x.transpose(1, 3).flatten(0, 2)),
    "slices": lambda x: (x[:, 1:, -3:, ::2] + 1, x[..., x.shape[3] // 2 :] * 2, x[:, -1].select(1, x.shape[2] - 2) + 1),
    "sums of sizes": lambda x: torch.cat([x, x[:, :, 1:], x.mean(2, keepdim=True)], 2).flatten(1).softmax(1),
    "many pieces": lambda x: torch.cat([x + k for k in range(8)], 3),
    "sizes as values": lambda x: (x * x.shape[2] / x.shape[3] ** 0.5, torch.arange(2, x.shape[2]), x.var((0, 2))),
    "positions": lambda x: (x.argmax(), x.flatten(2).max(2), x.cummax(3), x.tril(-1), x[0, 0].trace()),
    "regions": lambda x: (x.slice_scatter(x[..., 2:] * 2, 3, 1, -1), x.select_scatter(x[:, :, 0], 2, -1)),
    "rearranging": lambda x: (x.flip(2), aten.roll.default(x, [2, -1], [2, 3]), x.repeat(1, 1, 2, 3)),
    "padding": lambda x: [F.pad(x, (2, 1, -1, 3), mode) for mode in ("constant", "reflect", "replicate")],
    "pooling": lambda x: (F.max_pool2d(x, 3, 2, 1, return_indices=True), F.avg_pool2d(x, 3, 2, 1, False, False)),
    "adaptive pooling": lambda x: (aten._adaptive_avg_pool2d(x, [3, 2]), F.adaptive_max_pool2d(x, (4, 3))),
    "upsampling": lambda x: (
        aten.upsample_bilinear2d(x, [9, 2 * x.shape[3]], False),
        aten.upsample_nearest2d(x, [5, 9]),
    ),
    "norms": lambda x: (F.layer_norm(x, x.shape[2:]), F.group_norm(x, 2)),
    "indices": lambda x: (x[:, :, torch.arange(x.shape[2] - 1) + 1], x.gather(3, x.argmax(3, keepdim=True))),
    "gradients": lambda x: (
        aten._adaptive_avg_pool2d_backward(x[..., :3, :2], x),
        aten.avg_pool2d_backward(F.avg_pool2d(x, 3, 2, 1), x, [3, 3], [2, 2], [1, 1], False, True, None),
        aten.slice_backward(x[..., 1::2], x.shape, 3, 1, 2**63 - 1, 2),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_other_sizes_agree_and_no_guard_is_added(name):
    module = traced(CASES[name], torch.randn(3, 4, 7, 10), dynamic=True)
    shape_env = next(iter(module.graph.nodes)).meta["val"].fake_mode.shape_env
    guards = len(shape_env.guards)
    program = lower_graph(module)
    verify(program)
    assert len(shape_env.guards) == guards and not library_calls(program)
    for shape in ((3, 4, 7, 10), (2, 6, 12, 9), (5, 4, 8, 8)):
        assert_evaluates_as_eager(program, CASES[name], torch.randn(shape))


def test_strides_are_the_products_of_the_same_symbols_as_sizes():
    program = lowered(lambda x: torch.cat([x, x[:, 1:]], 1).repeat(2, 1, 2), torch.randn(3, 4, 5), dynamic=True)
    (output,) = program.outputs
    assert output.strides == dense_strides(output.array.shape)


def test_merging_and_splitting_again_leaves_no_division():
    program = lowered(lambda x: x.flatten().view(x.shape), torch.randn(3, 4, 5), dynamic=True)
    coords = program.outputs[0].array.definition.body.detail.coords
    assert not any(isinstance(atom, Apply) for coord in coords for atom in atoms_of(coord))


def test_a_position_may_change_its_sign():
    program = lowered(lambda x, y: x.roll(x.shape[0] - y.shape[0], 0), torch.randn(9), torch.randn(4), dynamic=True)
    x = torch.randn(5)
    assert torch.equal(evaluate(program, [x, torch.randn(7)])[0], x.roll(-2))


def test_a_size_that_a_guard_holds_at_one_broadcasts():
    def function(x):
        return x[::4] + x

    program = lowered(function, torch.randn(3, 5), dynamic=True)
    assert_evaluates_as_eager(program, function, torch.randn(4, 6))


def test_a_size_is_bound_to_its_input_and_knows_its_least_value():
    program = lowered(lambda x: x + 1, torch.randn(3, 4), dynamic=True)
    found = {binding: (symbol.hint, symbol.low) for symbol, binding in program.bindings.items()}
    assert found == {(0, "size", 0): (3, 2), (0, "size", 1): (4, 2)}
