"""The verifier names each broken rule, and the evaluator gives each definition its meaning."""

import pytest
import torch

from compiler.loops import expr as ops
from compiler.loops.build import Builder
from compiler.loops.evaluate import evaluate
from compiler.loops.index import Axis, Symbol, dense_strides
from compiler.loops.program import Array, Binding, Input, Operand, Origin, Program
from compiler.loops.verify import InvalidProgram, verify
from compiler.records.errors import CheckFailed

CPU = torch.device("cpu")


def started(*inputs):
    """A builder for a program that takes tensors like these, and their arrays."""
    origin, program = Origin("step", "step"), Program()
    for position, tensor in enumerate(inputs):
        shape = tuple(tensor.shape)
        program.inputs.append(Array(f"x{position}", tensor.dtype, shape, CPU, Input(position), origin, tensor.stride()))
    return Builder(program, origin, CPU), *program.inputs


def run(builder, result, *inputs):
    builder.program.outputs.append(Operand(result, dense_strides(result.shape)))
    verify(builder.program)
    return evaluate(builder.program, inputs)[0]


FAULTS = {
    "cannot give": lambda b, x: b.map([12], lambda at: x[at] + x[at].to(torch.float64)),
    "exp of": lambda b, x: b.map([12], lambda at: ops.apply("exp", x[at].to(torch.int32))),
    "add of": lambda b, x: b.map([12], lambda at: x[at].to(torch.float16) + 1),
    "no loop binds": lambda b, x: b.map([12], lambda at: x[(Axis(12),)]),
    "is read at": lambda b, x: b.map([12], lambda at: ops.read(x, (*at, 0))),
    "half precision": lambda b, x: b.reduce("sum", [], [12], lambda _, at: x[at].to(torch.bfloat16)),
    "has no value": lambda b, x: b.map([Symbol("n", 3)], lambda at: x[(0,)]),
    "is not a size": lambda b, x: b.map([Symbol("n", 3) + 1], lambda at: x[(0,)]),
    "before it is defined": lambda b, x: (
        b.map([12], b.map([12], lambda at: -x[at]).read),
        b.program.steps.reverse(),
    ),
    "not an input": lambda b, x: b.program.writes.append((b.map([12], x.read), x)),
    "is written to": lambda b, x: b.program.writes.append((x, b.map([3], x.read))),
}


@pytest.mark.parametrize("complaint", FAULTS)
def test_a_broken_rule_is_named(complaint):
    builder, x = started(torch.randn(12))
    FAULTS[complaint](builder, x)
    with pytest.raises(InvalidProgram, match=complaint):
        verify(builder.program)


def test_a_read_out_of_range_is_an_error_unless_it_is_masked():
    values = torch.arange(4.0)
    builder, x = started(values)
    masked = builder.map([4], lambda at: x.read((at[0] + 1,), ops.holds(2 - at[0])))
    assert run(builder, masked, values).tolist() == [1, 2, 3, 0]
    with pytest.raises(InvalidProgram, match="leaves range"):
        run(builder, builder.map([4], lambda at: x[(at[0] + 1,)]), values)


@pytest.mark.parametrize(("combine", "expected"), [(None, [3, 9, 2]), ("sum", [13, 9, 11]), ("min", [1, 9, 2])])
def test_a_scatter_visits_its_points_in_order_and_clamps_its_indices(combine, expected):
    ids = torch.tensor([0, 7, 0, 1])
    builder, index = started(ids)

    def update(at):
        return (ops.indirect(index[at], 3),), ops.index_value(at[0] + 1), ops.holds(2 - at[0])

    result = builder.scatter(builder.map([3], lambda _: ops.const(9, torch.int64)), [4], update, combine)
    assert run(builder, result, ids).tolist() == expected


def test_symbols_come_from_the_inputs_and_an_empty_reduction_gives_the_identity():
    builder, x = started(torch.randn(5))
    n = Symbol("n", 5)
    x.shape, builder.program.bindings[n] = (n,), Binding(0, "size", 0)
    largest = builder.reduce("max", [], [n], lambda _, at: x[at])
    assert run(builder, largest, torch.tensor([1.0, 3.0])) == 3
    assert evaluate(builder.program, [torch.empty(0)])[0] == -torch.inf


def test_writes_happen_last_and_only_if_every_check_passes():
    values = torch.tensor([1.0, 2.0])
    builder, x = started(values)
    builder.program.writes.append((x, builder.map([2], lambda at: x[(1 - at[0],)] * 2)))
    builder.require([2], lambda at: x[at] < 3, "too large")
    assert run(builder, builder.map([2], x.read), values).tolist() == [1, 2] and values.tolist() == [4, 2]
    with pytest.raises(CheckFailed, match="too large"):
        evaluate(builder.program, [values])
    assert values.tolist() == [4, 2]
