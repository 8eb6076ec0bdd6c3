"""Gives a layer the ATen nodes of an earlier, like one, without running its ops on fakes.

A *layer* here is a stretch of captured nodes under one numbered module, such as `layers.3`. The path only suggests
where to cut: two layers are alike if their nodes and the geometry of their inputs are equal. This is for graphs that
need no gradient, since autograd must see each op.
"""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch
from torch import fx

from compiler.bridge.symbolic import SYMBOLIC
from compiler.bridge.tracing_modes import current_modes, switch_modes
from compiler.graph.builder import Place, Request
from compiler.graph.memory import Memory, View
from compiler.graph.metadata import argument_key
from compiler.graph.operators import map_leaves
from compiler.graph.recorder import Recorder

FEWEST_ALIKE = 3  # one is run, and making its copies costs about as much again
_NUMBERED = re.compile(r"(.*(?:^|[.\[])\d+)(?:[.\]]|$)")

Values = dict[fx.Node, Any]


@dataclass
class Layer:
    nodes: list[fx.Node]
    form: int | None = None  # equal for layers with equal nodes, if there are enough of them
    inputs: Sequence[fx.Node] = ()
    outputs: Sequence[fx.Node] = ()


def layers_of(nodes: Sequence[fx.Node], is_separable: Callable[[set[fx.Node]], bool]) -> list[Layer]:
    """All the nodes, in order. `is_separable` tells whether some can run with no look at the values of others."""
    numbered: dict[str, str | None] = {}

    def path_of(node: fx.Node) -> str | None:
        if (path := node.meta.get("module", "")) not in numbered:
            numbered[path] = (found := _NUMBERED.match(path)) and found[1]
        return numbered[path]

    layers, forms = [], dict[Hashable, int]()
    for path, members in groupby(nodes, path_of):
        layers.append(layer := Layer(list(members)))
        if path and all(map(_is_plain, layer.nodes)) and is_separable(set(layer.nodes)):
            layer.form = forms.setdefault(_form(layer), len(forms))
    counts = Counter(layer.form for layer in layers)
    return [layer if counts[layer.form] >= FEWEST_ALIKE else Layer(layer.nodes) for layer in layers]


def _is_plain(node: fx.Node) -> bool:
    is_call = node.op in ("call_function", "call_method") and node.target is not switch_modes
    return is_call and node.meta.get("checkpoint") is None


def _form(layer: Layer) -> Hashable:
    """This also finds the layer's inputs and outputs."""
    own = {node: position for position, node in enumerate(layer.nodes)}
    inputs: dict[fx.Node, int] = {}

    def key(value: Any) -> Any:
        kind = type(value)
        if kind is fx.Node:
            return (fx.Node, own[value] if value in own else ~inputs.setdefault(value, len(inputs)))
        if kind is slice:
            return kind, key(value.start), key(value.stop), key(value.step)
        return (kind, *map(key, value)) if isinstance(value, list | tuple) else argument_key(value)

    calls = [
        (node.target if node.op == "call_method" else id(node.target), key(node.args), key([*node.kwargs.items()]))
        for node in layer.nodes
    ]
    layer.inputs = list(inputs)
    layer.outputs = [node for node in layer.nodes if not all(user in own for user in node.users)]
    return *calls, *[own[node] for node in layer.outputs]


class _Unlike(Exception):
    pass


@dataclass
class _Pattern:
    """What the recorder did for one layer."""

    inputs: list[tuple[View, fx.Node]]  # of the tensors that it was given
    requests: list[tuple[Request, int]]  # each with the position of the captured node that it comes from
    origins: dict[str, int]
    outputs: list[Any]  # a `View` for a tensor
    memories: dict[Memory, Memory]  # as the layer left them


class LikeLayers:
    def __init__(self, recorder: Recorder, place_of: Callable[[fx.Node], Place]) -> None:
        self._recorder, self._builder, self._place_of = recorder, recorder.builder, place_of
        self._patterns: dict[Hashable, _Pattern] = {}

    def run(self, layer: Layer, values: Values, run_nodes: Callable[[list[fx.Node]], None]) -> None:
        """Give values to the layer's outputs at least."""
        recorder, given = self._recorder, [values[node] for node in layer.inputs]
        tensors = [value for value in given if isinstance(value, torch.Tensor)]
        views = list(map(recorder.view_of, tensors))
        is_plain = all(isinstance(value, (torch.Tensor, *SYMBOLIC)) for value in given) and not recorder.integers
        if layer.form is None or not is_plain or any(step.obstacle for view in views for step in view.lineage()):
            run_nodes(layer.nodes)
            return
        inputs = [(view, recorder.memories.read(view)) for view in views]
        numbers = [value for value in given if not isinstance(value, torch.Tensor)]
        geometries = [(id(view.description), tensor.requires_grad) for view, tensor in zip(views, tensors)]
        key = layer.form, current_modes(), argument_key(numbers), *geometries
        if (pattern := self._patterns.get(key)) is not None:
            last = self._builder.last()
            try:
                values.update(zip(layer.outputs, self._repeated(pattern, layer, inputs)))
                return
            except _Unlike:
                self._builder.discard_after(last)
        last, surprises, writes = self._builder.last(), recorder.surprises, [view.memory.writes for view in views]
        with self._builder.listening() as requests:
            run_nodes(layer.nodes)
        is_untouched = all(
            recorder.view_of(tensor) is view and view.memory.writes == count
            for tensor, view, count in zip(tensors, views, writes)
        )
        if is_untouched and recorder.surprises == surprises:
            made = self._builder.nodes_after(last)
            if (pattern := self._pattern(layer, inputs, requests, made, values)) is not None:
                self._patterns[key] = pattern

    def _pattern(
        self,
        layer: Layer,
        inputs: list[tuple[View, fx.Node]],
        requests: list[Request],
        made: list[fx.Node],
        values: Values,
    ) -> _Pattern | None:
        origins = {node.name: position for position, node in enumerate(layer.nodes)}
        requests = [request for request in requests if "discarded" not in request.result.meta]
        known = {node for _, node in inputs}
        for request in requests:
            operands: list[fx.Node] = []
            fx.node.map_arg((request.args, request.kwargs), operands.append)
            if not known.issuperset(operands):
                return None
            known.add(request.result)
        outputs = [values[node] for node in layer.outputs]
        if not known.issuperset(made) or not all(isinstance(value, (torch.Tensor, *SYMBOLIC)) for value in outputs):
            return None
        # An output that shares memory with an input or with another output has a tie to it that a copy would lack.
        tensors = [value for value in outputs if isinstance(value, torch.Tensor)]
        memories = [self._recorder.view_of(tensor).memory for tensor in tensors]
        given = {view.memory for view, _ in inputs}
        if len(set(memories) - given) < len(memories) or any(tensor.requires_grad for tensor in tensors):
            return None
        if any(memory.external or memory.contents not in known for memory in memories):
            return None
        placed = [(each, origins.get(each.result.meta.get("origin"), origins[each.origin])) for each in requests]  # type: ignore[arg-type]
        outputs = [self._recorder.view_of(value) if isinstance(value, torch.Tensor) else value for value in outputs]
        return _Pattern(inputs, placed, origins, outputs, {memory: replace(memory) for memory in (*memories, *given)})

    def _repeated(self, pattern: _Pattern, layer: Layer, inputs: list[tuple[View, fx.Node]]) -> list[Any]:
        builder, nodes = self._builder, dict[fx.Node, fx.Node]()
        places = list(map(self._place_of, layer.nodes))

        def pair(old: fx.Node, new: fx.Node) -> None:
            """Where the pattern has one node for two things, a like layer must too."""
            if nodes.setdefault(old, new) is not new:
                raise _Unlike

        def moved(value: Any) -> Any:
            return nodes[value] if type(value) is fx.Node else value

        for (_, old), (_, new) in zip(pattern.inputs, inputs):
            pair(old, new)
        for (op, args, kwargs, value, result, _), position in pattern.requests:
            arguments = map_leaves(moved, args), kwargs and map_leaves(moved, kwargs)
            pair(result, builder.add(op, *arguments, value, places[position]))
        for (earlier, _), (view, _) in zip(pattern.inputs, inputs):
            view.memory.viewed |= pattern.memories[earlier.memory].viewed
        return [*self._outputs(pattern, nodes, places)]

    def _outputs(self, pattern: _Pattern, nodes: dict[fx.Node, fx.Node], places: list[Place]) -> Iterator[Any]:
        for output in pattern.outputs:
            if not isinstance(output, View):
                yield output
                continue
            before = pattern.memories[output.memory]
            memory, view = replace(before, contents=nodes[before.contents]), None
            for step in output.lineage():
                place = step.place and places[pattern.origins[step.place["origin"]]]
                view = replace(step, memory=memory, parent=view, place=place, node=None, node_reads=None)
            assert view is not None
            yield self._recorder.tensor(view)
