"""The nodes that one call has made, in a form that can be added to the graph again for other tensors."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from compiler.bridge import tracing_fakes
from compiler.bridge.dispatcher import add_node, storage_id
from compiler.bridge.fakes.geometry import Geometry, new_fake
from compiler.bridge.symbolic import SYMBOLIC, expression_key
from compiler.bridge.tracing_fakes import FakeTensor
from compiler.records.location import Location
from compiler.tracer.core.heap import make_tuple
from compiler.tracer.record.context import RecordContext
from compiler.tracer.record.recorder import Recorder

_NUMBERING = re.compile(r"_\d+$")


class Unrepeatable(Exception):
    """A call has done something that a copy of its nodes would not do."""


class Mark(NamedTuple):
    """How far a recorder's lists had got."""

    nodes: int
    writes: int
    draws: int
    operations: int

    @classmethod
    def of(cls, recorder: Recorder) -> "Mark":
        return cls(len(recorder.region_nodes), len(recorder.written), len(recorder.random_ops), recorder.operations)


class _Node(NamedTuple):
    original: fx.Node
    op: str
    target: Any
    arguments: tuple[tuple, dict[str, Any]]
    name: str
    value: Any
    lines: tuple[Location, ...]  # the user's, inside the call
    scope: str


class _Tensor(NamedTuple):
    geometry: Geometry
    storage: int
    requires_grad: bool
    node: fx.Node | None  # if the call returns it


class Stencil:
    """`given` are the tensors that the call did not make, and `returned` those among its results."""

    def __init__(
        self, trace: RecordContext, start: Mark, given: Sequence[FakeTensor], returned: Sequence[FakeTensor], depth: int
    ) -> None:
        recorder, self._trace = trace.recorder, trace
        self._given = [(recorder.present_node(fake), storage_id(fake)) for fake in given]
        self._operations = recorder.operations - start.operations
        self._draws = recorder.random_ops[start.draws :]
        self._written = recorder.written[start.writes :]
        self._writers = {storage: list(recorder.writers[storage]) for storage in self._written}
        self._graph_modes = recorder.graph_modes
        self._nodes = [_described(node, depth) for node in recorder.region_nodes[start.nodes :]]
        self._tensors: dict[int, _Tensor] = {}
        made = {id(fake): fake for node in self._nodes for fake in _fakes_in(node.value)}
        self._check_nodes(given, made)

        outside = {storage for _, storage in self._given}
        escaping = {id(fake): fake for fake in returned if all(fake is not other for other in given)}
        storages = [*outside, *map(storage_id, escaping.values())]
        for key, fake in escaping.items():
            has_history = fake.requires_grad and (fake.is_leaf or storages.count(storage_id(fake)) > 1)
            if key not in made or has_history or tracing_fakes.known_value(fake) is not None:
                raise Unrepeatable  # autograd's rules for a view depend on more than a copy would have
        if not outside.isdisjoint(self._written):
            raise Unrepeatable
        # No code can reach any other fake again, so the copies of its node can share it.
        distinct = {*storages, *self._written}
        for key, fake in made.items():
            if storage_id(fake) in distinct:
                node = recorder.present_node(fake) if key in escaping else None
                self._tensors[key] = _Tensor(Geometry.of(fake), storage_id(fake), fake.requires_grad, node)

    def _check_nodes(self, given: Sequence[FakeTensor], made: dict[int, FakeTensor]) -> None:
        allowed = {node for node, _ in self._given}
        if len(allowed) < len(given) or any(id(fake) in made for fake in given):
            raise Unrepeatable
        for node in (each.original for each in self._nodes):
            others = (source for source in node.all_input_nodes if source not in allowed)
            if not all(isinstance(source.meta["val"], SYMBOLIC) for source in others):
                raise Unrepeatable
            if node.meta.get("checkpoint") != self._trace.recorder.checkpoint:
                raise Unrepeatable
            allowed.add(node)

    def shares_memory_like(self, given: Sequence[FakeTensor]) -> bool:
        """Whether the tensors that were views of one storage still are."""
        storages: dict[int, int] = {}
        pairs = zip(self._given, map(storage_id, given))
        return all(storages.setdefault(old, new) == new for (_, old), new in pairs)

    def stamp(self, given: Sequence[FakeTensor], scope_for: Callable[[str], str]) -> dict[int, FakeTensor]:
        """Add the nodes. Gives the new fakes, by the ids of those that they stand for."""
        trace, recorder = self._trace, self._trace.recorder
        nodes = {node: recorder.present_node(fake) for (node, _), fake in zip(self._given, given)}
        holders = {storage: fake for (_, storage), fake in zip(self._given, given)}
        fakes = {key: self._made_again(tensor, holders) for key, tensor in self._tensors.items()}
        outer, sites = trace.user_lines(), dict[tuple, Location | None]()

        def operand(node: fx.Node) -> fx.Node:
            return nodes.get(node, node)

        for each in self._nodes:
            if each.lines not in sites:
                sites[each.lines] = trace.site_of((*outer, *each.lines))
            args, kwargs = fx.node.map_arg(each.arguments, operand)
            node = nodes[each.original] = add_node(recorder.graph, each.op, each.target, args, kwargs, each.name)
            recorder.place(node, _replaced(each.value, fakes), sites[each.lines], scope_for(each.scope))
        for key, tensor in self._tensors.items():
            if tensor.node is not None:
                recorder.bind(fakes[key], nodes[tensor.node])
        for storage, writers in self._writers.items():
            recorder.writers[storage_id(holders[storage])] = [nodes[node] for node in writers]
        recorder.written += (storage_id(holders[storage]) for storage in self._written)
        recorder.random_ops += (nodes[node] for node in self._draws)
        recorder.graph_modes = self._graph_modes
        recorder.count(self._operations)
        return fakes

    def _made_again(self, tensor: _Tensor, holders: dict[int, FakeTensor]) -> FakeTensor:
        fakes, holder = self._trace.fakes, holders.get(tensor.storage)
        if holder is not None:
            fake = new_fake(fakes.mode, tensor.geometry, holder.untyped_storage())
        else:
            storage = tracing_fakes.meta_storage(0) if expression_key(tensor.geometry.offset) != 0 else None
            fake = holders[tensor.storage] = new_fake(fakes.mode, tensor.geometry, storage)
            self._trace.recorder.allocated.append(storage_id(fake))
        if tensor.requires_grad:
            fakes.require_grad(fake, leaf=tensor.node is None)
        return fake


def _described(node: fx.Node, depth: int) -> _Node:
    site = node.meta["location"]
    lines = (*site.callers, Location(*site))[depth:] if hasattr(site, "callers") else ()
    name, arguments = _NUMBERING.sub("", node.name), (node.args, node.kwargs)
    return _Node(node, node.op, node.target, arguments, name, node.meta["val"], lines, node.meta["module"])


def _fakes_in(value: Any) -> list[FakeTensor]:
    if isinstance(value, tuple | list):
        return [fake for item in value for fake in _fakes_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []  # type: ignore[list-item]


def _replaced(value: Any, fakes: dict[int, FakeTensor]) -> Any:
    if type(value) is FakeTensor or not isinstance(value, tuple | list):
        return fakes.get(id(value), value)
    items = [_replaced(item, fakes) for item in value]
    return items if type(value) is list else make_tuple(type(value), items)
