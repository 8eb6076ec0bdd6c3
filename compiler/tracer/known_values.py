"""Two cases in which a tensor's value can be used in Python without a break.

A tensor that was computed from constants alone can be computed now. And a test whose one outcome only raises can be
assumed to pass: the graph checks it, and if the check fails, eager runs the call again and raises the real exception.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from compiler.bridge import tracing_fakes, tracing_names
from compiler.bridge.tracing_fakes import FakeTensor
from compiler.bytecode.flow import always_raises
from compiler.bytecode.instructions import Op

if TYPE_CHECKING:
    from compiler.tracer.tracer import Tracer

LARGEST_CONSTANT = 1 << 16  # elements; more than this is not worth computing to save a break
MOST_CONSTANT_OPS = 200


def constant_value(tracer: Tracer, fake: FakeTensor) -> torch.Tensor | None:
    recorder = tracer.recorder
    needed = _ancestors(tracer, recorder.node_of(fake))
    if needed is None or recorder.has_autocast:
        return None
    values: dict[fx.Node, Any] = {}
    state = torch.get_rng_state()
    try:
        for node in sorted(needed):
            values[node] = _evaluate(tracer, node, values)
        is_random = not torch.equal(state, torch.get_rng_state())
        return None if is_random else values[recorder.node_of(fake)]
    except Exception:
        return None  # eager will raise it
    finally:
        torch.set_rng_state(state)


def with_sizes_as_ints(tracer: Tracer, args: Sequence[Any]) -> list[Any] | None:
    """An op's arguments with constant integer scalars as ints, as in `x.view(torch.tensor(6))`. None if none is."""
    changed = False

    def convert(value: Any) -> Any:
        nonlocal changed
        if type(value) is tuple or type(value) is list:
            return type(value)(map(convert, tracer.items_of(value)))
        is_scalar = type(value) is FakeTensor and not value.ndim and value.dtype in (torch.int32, torch.int64)
        if not is_scalar or (known := constant_value(tracer, value)) is None:
            return value
        changed = True
        return int(known)

    converted = [convert(arg) for arg in args]
    return converted if changed else None


def _ancestors(tracer: Tracer, last: fx.Node) -> set[fx.Node] | None:
    """The nodes that `last` is computed from, if they are few, small, never written to, and start from constants."""
    written = set(tracer.recorder.written)
    constants = {item.node for item in tracer.recorder.inputs if item.source.template is None}
    found, pending = {last}, [last]
    while pending:
        node = pending.pop()
        value = node.meta["val"]
        if type(value) is torch.SymInt:
            continue
        if (
            (node.op == "placeholder" and node not in constants)
            or "empty" in node.name
            or len(found) > MOST_CONSTANT_OPS
        ):
            return None
        if type(value) is FakeTensor:
            size = value.numel()
            is_small = (size if type(size) is int else tracing_fakes.hint_of(size)) <= LARGEST_CONSTANT
            if not is_small or value.device.type != "cpu" or tracing_fakes.storage_id(value) in written:
                return None
        if type(node.target) in tracing_names.OPERATOR_TYPES:  # a custom op may have effects
            return None
        pending += [source for source in node.all_input_nodes if source not in found]
        found.update(node.all_input_nodes)
    return found


def _evaluate(tracer: Tracer, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    if type(node.meta["val"]) is torch.SymInt:
        return tracer.numbers.fix(node.meta["val"])
    if node.op == "placeholder":
        return next(item.real for item in tracer.recorder.inputs if item.node is node)
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    function: Any = getattr(torch.Tensor, node.target) if type(node.target) is str else node.target
    return function(*args, **kwargs)


def assumed_truth(tracer: Tracer, fake: FakeTensor) -> bool | None:
    """If the current instruction tests `fake` only to raise, check it in the graph and give the truth that passes."""
    frame = tracer.frames[-1]
    instructions, index, negated = frame.routine.instructions, frame.index - 1, False
    if not frame.stack or frame.stack[-1] is not fake or not tracer.equal(tracer.numbers.simplify(fake.numel()), 1):
        return None
    while instructions[index].op is Op.APPLY and instructions[index].arg[0] in (operator.truth, operator.not_):
        negated ^= instructions[index].arg[0] is operator.not_
        index += 1
    if instructions[index].op is not Op.BRANCH or tracer.recorder.in_region:
        return None
    target, jumps_if = instructions[index].arg
    raises_if_jumping = always_raises(frame.routine, target)
    if raises_if_jumping == always_raises(frame.routine, index + 1):
        return None
    truth = (jumps_if != raises_if_jumping) != negated
    tracer.call(tracing_names.assert_in_graph, fake if truth else tracer.call(torch.logical_not, fake))
    return truth
