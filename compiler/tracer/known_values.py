"""Tensors whose values can be had while tracing, so that Python can use them without a break.

They are small, and are computed from constants and from buffers that keep their values, which are then guarded.
A random draw counts too, if it can be made before the graph runs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import fx

from compiler.bridge import tracing_fakes, tracing_names
from compiler.bridge.expressions import example_value, is_from_data
from compiler.bridge.tracing_fakes import FakeTensor
from compiler.guards.checks import Check
from compiler.guards.sources import Source, name_of
from compiler.tracer.numbers import INFIX
from compiler.tracer.op_kinds import name_of_op
from compiler.tracer.regions import Subgraph

if TYPE_CHECKING:
    from compiler.tracer.recorder import GraphInput
    from compiler.tracer.tracer import Tracer

LARGEST_CONSTANT = 1 << 16  # elements; more than this is not worth computing to save a break
LARGEST_GUARDED = 1 << 12  # elements; a buffer of this size is compared in about 3 µs
MOST_CONSTANT_OPS = 500
COMPILATIONS_FOR_VALUES = 2  # enough for a flag that the first call sets; a counter is a break from then on

# The position of an operand whose values the op does not read.
_TAKES_DTYPE = {"new_zeros": 0, "new_ones": 0, "new_full": 0, "type_as": 1, "to": 1}
_TAKES_GEOMETRY = {"zeros_like": 0, "ones_like": 0, "full_like": 0, "view_as": 1, "reshape_as": 1, "expand_as": 1}


class Found(NamedTuple):
    value: torch.Tensor
    drawn: Source | None  # if it follows from a random draw: how a later call finds its own value


def constant_value(tracer: Tracer, fake: FakeTensor, from_buffers: bool = True) -> torch.Tensor | None:
    """The tensor's value, which the guards then insist on."""
    found = find(tracer, fake, from_buffers)
    if found is not None and found.drawn is not None:
        _guard_contents(tracer, found.drawn, found.value)
    return None if found is None else found.value


def find(tracer: Tracer, fake: FakeTensor, from_buffers: bool = True) -> Found | None:
    recorder, last = tracer.recorder, tracer.recorder.node_of(fake)
    needed = _ancestors(tracer, last, from_buffers)
    if needed is None or recorder.has_autocast:
        return None
    if not needed.isdisjoint(tracer.draws.in_graph):
        return find(tracer, fake) if from_buffers and tracer.draws.hoist() else None
    inputs = {item.node: item for item in recorder.inputs if item.tensor and item.node in needed}
    drawn = [item for item in inputs.values() if item.source.drawn]
    buffers = [item for item in inputs.values() if item.source.template is not None and not item.source.drawn]
    if not all(_is_steady(tracer, item) for item in buffers):
        return None
    if drawn and any(node in needed for nodes in recorder.writers.values() for node in nodes):
        return None
    values: dict[fx.Node, Any] = {node: item.real.detach() for node, item in inputs.items()}
    state = torch.get_rng_state()
    try:
        for node in sorted(needed - values.keys()):
            values[node] = _evaluate(tracer, node, values)
        if not torch.equal(state, torch.get_rng_state()):
            return None
    except Exception:
        return None  # eager will raise it
    finally:
        torch.set_rng_state(state)
    for item in buffers:
        _guard_contents_of_buffer(tracer, item)
    return Found(values[last], _recomputed(tracer, drawn, values, last) if drawn else None)


def _recomputed(tracer: Tracer, drawn: list[GraphInput], values: dict[fx.Node, Any], last: fx.Node) -> Source:
    """A source that runs the ops between the draws and `last`. What follows from no draw is a constant there."""
    graph = fx.Graph()
    copies = {item.node: graph.placeholder(item.node.name) for item in drawn}

    def operand(node: fx.Node) -> Any:
        value = copies.get(node, values.get(node))
        return value.clone() if isinstance(value, torch.Tensor) else value

    for node in sorted(values.keys() - copies.keys()):
        if not copies.keys().isdisjoint(_read_by(tracer, node)):
            copies[node] = graph.call_function(*_as_call(tracer, node, operand))
    graph.output((copies[last],))
    sources, label = tracer.outside.sources, _label(last)
    results = sources.apply(Subgraph(graph), *[item.source for item in drawn], label=label)
    return sources.item(results, sources.constant(0), label)


def _label(value: Any, depth: int = 4) -> str:
    """Such as `torch.rand(1) < 0.5`."""
    if not isinstance(value, fx.Node):
        return name_of(value)
    if value.op == "placeholder" or not depth:
        return value.meta.get("source", "...")
    parts = [_label(arg, depth - 1) for arg in value.args]
    if value.target is torch.clone:
        return parts[0]
    return (
        f" {INFIX[value.target]} ".join(parts) if value.target in INFIX else f"{name_of_op(value)}({', '.join(parts)})"
    )


def _ancestors(tracer: Tracer, last: fx.Node, from_buffers: bool) -> set[fx.Node] | None:
    """The nodes that make `last` or write to it, if they are few and small, and start from constants and buffers."""
    recorder = tracer.recorder
    found, pending = {last}, [last]
    while pending:
        node = pending.pop()
        value, sources = node.meta["val"], _read_by(tracer, node)
        if type(value) is torch.SymInt or type(value) is torch.SymFloat:
            if is_from_data(value) or not _may_specialise(tracer):
                return None
            continue
        is_foreign = type(node.target) in tracing_names.OPERATOR_TYPES  # a custom op may have effects
        if is_foreign or "empty" in node.name or len(found) > MOST_CONSTANT_OPS or tracing_fakes.is_erased(node):
            return None
        if node.op == "placeholder" and not _may_be_read(tracer, node, from_buffers):
            return None
        if type(value) is FakeTensor:
            is_small = not is_from_data(value.numel()) and example_value(value.numel()) <= LARGEST_CONSTANT
            if not is_small or value.device.type != "cpu":
                return None
            if name_of_op(node) in _TAKES_GEOMETRY and _has_symbols(value) and not _may_specialise(tracer):
                return None
            sources = sources + recorder.writers.get(tracing_fakes.storage_id(value), [])
        pending += set(sources) - found
        found.update(sources)
    return found


def _read_by(tracer: Tracer, node: fx.Node) -> list[fx.Node]:
    unread, sources = _unread_position(tracer, node), list[fx.Node]()
    fx.node.map_arg(([arg for at, arg in enumerate(node.args) if at != unread], node.kwargs), sources.append)
    return sources


def _unread_position(tracer: Tracer, node: fx.Node) -> int | None:
    """Where `x` is among the arguments of `x.new_ones(3)`, `zeros_like(x)`, `y.type_as(x)` or their kin."""
    name = name_of_op(node)
    position = _TAKES_DTYPE.get(name, _TAKES_GEOMETRY.get(name))
    model = node.args[position] if position is not None and position < len(node.args) else None
    if not (isinstance(model, fx.Node) and type(fake := model.meta["val"]) is FakeTensor):
        return None
    writers = tracer.recorder.writers.get(tracing_fakes.storage_id(fake), ())
    # After `x.t_()`, the fake no longer has the geometry that the op saw.
    return None if name in _TAKES_GEOMETRY and any(writer > node for writer in writers) else position


def _has_symbols(fake: FakeTensor) -> bool:
    return any(type(size) is torch.SymInt for size in fake.shape)


def _blank_like(tracer: Tracer, fake: FakeTensor, with_geometry: bool) -> torch.Tensor:
    sizes, strides = (fake.shape, fake.stride()) if with_geometry else ((), ())
    fix = tracer.numbers.fix
    return torch.empty_strided([*map(fix, sizes)], [*map(fix, strides)], dtype=fake.dtype, device="cpu")


def _may_be_read(tracer: Tracer, node: fx.Node, from_buffers: bool) -> bool:
    recorder = tracer.recorder
    item = recorder.input_of(node.meta["val"])
    if item is None or item.memory in recorder.writers:
        return False
    if item.source.template is None:
        return True
    if item.source.drawn:
        return from_buffers
    is_trained = item.real.requires_grad and recorder.entry_modes.grad
    is_member = tracer.modules.is_member(item.source) and item.real.numel() <= LARGEST_GUARDED
    return from_buffers and tracer.settings.guards_values and is_member and not is_trained


def _is_steady(tracer: Tracer, buffer: GraphInput) -> bool:
    return not tracer.settings.profile.changed(buffer.source, _bytes_of(buffer.real), "values") or _may_specialise(
        tracer
    )


def _may_specialise(tracer: Tracer) -> bool:
    """Whether to compile for the present value of something that changes. Soon a break is cheaper."""
    return tracer.settings.fullgraph or tracer.settings.profile.compilations < COMPILATIONS_FOR_VALUES


def _guard_contents_of_buffer(tracer: Tracer, buffer: GraphInput) -> None:
    if written := [item for item in tracer.recorder.inputs if item.memory in tracer.recorder.writers]:
        tracer.inputs.guard_sharing([item.tensor for item in (buffer, *written) if item.tensor])
    _guard_contents(tracer, buffer.source, buffer.real)


def _guard_contents(tracer: Tracer, source: Source, real: torch.Tensor) -> None:
    outside = tracer.outside
    if real.numel() == 1:
        number = outside.sources.derive("{0}.item()", (source,), f"{source.label}.item()")
        outside.guard_value(number, real.item(), "value")
    else:
        operands = source, outside.sources.constant(_bytes_of(real))
        same = outside.sources.apply(_has_bytes, *operands, label=f"{source.label} has the same values")
        outside.guard(Check.TRUE, same, topic="value")


def _bytes_of(tensor: torch.Tensor) -> bytes:
    return tensor.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()


def _has_bytes(tensor: torch.Tensor, contents: bytes) -> bool:
    return _bytes_of(tensor) == contents


def _evaluate(tracer: Tracer, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    if type(node.meta["val"]) is torch.SymInt:
        return tracer.numbers.fix(node.meta["val"])
    if type(node.meta["val"]) is torch.SymFloat:
        number = next(item for item in tracer.recorder.inputs if item.node is node)
        tracer.outside.guard_value(number.source, number.real)
        return number.real
    function, args, kwargs = _as_call(tracer, node, values.__getitem__)
    return function(*args, **kwargs)


def _as_call(tracer: Tracer, node: fx.Node, operand: Callable[[fx.Node], Any]) -> tuple[Any, tuple, dict[str, Any]]:
    operands: list[Any] = list(node.args)
    if (unread := _unread_position(tracer, node)) is not None:
        operands[unread] = _blank_like(tracer, operands[unread].meta["val"], name_of_op(node) in _TAKES_GEOMETRY)
    args, kwargs = fx.node.map_arg((tuple(operands), node.kwargs), operand)
    return getattr(torch.Tensor, node.target) if type(node.target) is str else node.target, args, kwargs
