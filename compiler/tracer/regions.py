"""A stretch of a trace that is cut out of the graph to become a function of its own, such as a custom backward."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from compiler.bridge import tracing_modes
from compiler.bridge.tracing_fakes import FakeTensor
from compiler.tracer.breaks import Break

if TYPE_CHECKING:
    from compiler.tracer.tracer import Tracer


class Watch:
    """Notices whether the code traced from now on does anything but compute values."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._effects = len(tracer.outside.effects)
        self._draws = tracer.draws.count
        self._first_write = len(tracer.recorder.written)
        self._first_tensor = len(tracer.recorder.allocated)

    def require_purity(self, what: str) -> None:
        recorder = self._tracer.recorder
        own = set(recorder.allocated[self._first_tensor :])
        has_effects = len(self._tracer.outside.effects) > self._effects or self._tracer.draws.count > self._draws
        if has_effects or not own.issuperset(recorder.written[self._first_write :]):
            raise Break("effects", what)


class Subgraph:
    """A callable graph. It takes its parameters and then the values that it uses from the graph around it."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph

    def __call__(self, *inputs: Any) -> tuple:
        values: dict[fx.Node, Any] = dict(zip(self.graph.nodes, inputs))
        for node in self.graph.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "call_method":
                values[node] = getattr(args[0], node.target)(*args[1:], **kwargs)
            elif node.op == "call_function":
                values[node] = node.target(*args, **kwargs)
        return tuple(args[0])


class Region:
    """Records ops under `modes`, which whoever calls the subgraph is to set."""

    def __init__(self, tracer: Tracer, modes: tracing_modes.Modes) -> None:
        self._tracer, self._recorder, self._modes = tracer, tracer.recorder, modes
        self._watch = Watch(tracer)
        self._outer = self._recorder.open_region(modes)
        self.nodes = self._recorder.region_nodes
        self.parameters: list[fx.Node] = []

    def parameter(
        self, shape: Sequence[Any], like: torch.Tensor, requires_grad: bool = False, strides: Any = None
    ) -> FakeTensor:
        """A tensor that the subgraph's caller will supply. Without `strides` it is contiguous."""
        fakes = self._tracer.fakes
        make, sizes = (torch.empty, (shape,)) if strides is None else (torch.empty_strided, (shape, strides))
        fake = fakes.run(make, sizes, {"dtype": like.dtype, "device": like.device})
        if requires_grad:
            fakes.require_grad(fake, leaf=False)
        self.parameters.append(self._recorder.add("call_function", torch.empty, (), {}, fake))
        self._recorder.bind(fake, self.parameters[-1])
        return fake

    def close(self, what: str) -> None:
        self._watch.require_purity(what)
        self._recorder.sync_modes(self._modes)
        self._recorder.close_region(self._outer)

    def needs(self, outputs: Sequence[fx.Node | None]) -> list[fx.Node]:
        """The nodes from outside the region that it uses."""
        used = [source for node in self.nodes for source in node.all_input_nodes] + list(outputs)
        inside = set(self.nodes)
        return list(dict.fromkeys(node for node in used if node is not None and node not in inside))

    def extract(self, outer: Sequence[fx.Node], outputs: Sequence[fx.Node | None]) -> Subgraph:
        graph = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        for position, node in enumerate((*self.parameters, *outer)):
            copies.setdefault(node, graph.placeholder(f"input{position}"))
        for node in self.nodes:
            if node not in copies:
                copies[node] = graph.node_copy(node, copies.__getitem__)
                copies[node].meta = {}
        graph.output(tuple(None if node is None else copies[node] for node in outputs))
        return Subgraph(graph)

    def erase(self) -> None:
        for node in reversed(self.nodes):
            self._recorder.graph.erase_node(node)
        self._recorder.forget(set(self.nodes))


def values_of(nodes: Sequence[fx.Node]) -> list[Any]:
    return [node.meta["val"] for node in nodes]
