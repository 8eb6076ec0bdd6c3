"""The second pass over fakes: a captured graph, run under the recorder.

A `Trace` keeps the fake tensors and their autograd graph, so that a backward pass can be recorded onto the
same ATen graph later, for whichever gradients turn out to be wanted.
"""

import bisect
import contextlib
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from compiler.bridge import engine
from compiler.bridge.dispatcher import assumptions_of, fake_execution, fake_mode_of
from compiler.bridge.tracing_modes import switch_modes
from compiler.graph.bodies import FlowRecorder
from compiler.graph.builder import Builder, Place
from compiler.graph.geometry import span
from compiler.graph.layers import Layer, LikeLayers, layers_of
from compiler.graph.memory import Memory, View
from compiler.graph.metadata import Metadata
from compiler.graph.operators import HasLowering, map_leaves
from compiler.graph.substitutes import substitute
from compiler.graph.unsupported import Unsupported
from compiler.graph.written_out_attention import AttentionFinder

_NOWHERE: Place = {"location": None, "module": "", "origin": None}
_RESHAPES_IN_PLACE = ("squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_", "swapdims_")


@dataclass(frozen=True)
class Span:
    """A stretch of storage that holds several overlapping inputs. The graph takes it as one more, flat, input."""

    starts: dict[int, int]  # for each input's position, where in the span it starts
    length: int

    @classmethod
    def around(cls, tensors: dict[int, torch.Tensor]) -> "Span":
        if len({tensor.dtype for tensor in tensors.values()}) > 1:
            raise Unsupported("the graph writes to an input that overlaps another of a different dtype")
        first = min(tensor.storage_offset() for tensor in tensors.values())
        starts = {position: int(tensor.storage_offset() - first) for position, tensor in tensors.items()}
        return cls(starts, max(starts[position] + span(tensor) for position, tensor in tensors.items()))


@dataclass(frozen=True)
class Input:
    """A tensor input, and what it was before the graph ran."""

    position: int
    tensor: torch.Tensor
    view: View
    node: fx.Node
    requires_grad: bool
    history: Any  # its `grad_fn`


class Trace:
    def __init__(
        self,
        captured: fx.GraphModule,
        fake_inputs: Sequence[Any],
        has_lowering: HasLowering,
        spans: Sequence[Span] = (),
    ) -> None:
        self.fake_mode = fake_mode_of(fake_inputs)
        self.builder = Builder(Metadata(self.fake_mode), self._place)
        self.recorder = FlowRecorder(self.builder, has_lowering)
        self.recorder.on_write = self._check_write
        self.spans = spans
        self._records_history = not torch.is_inference_mode_enabled()  # whatever grad mode the graph switches to
        self.input_count = len(fake_inputs)
        self.placeholders: list[fx.Node] = []
        self.inputs: list[Input] = []
        self.span_memories: list[Memory] = []
        self.in_backward = False
        self._here = _NOWHERE
        self._places: list[Place] = []
        self._sequence_numbers: list[int] = []  # autograd's counter at the start of each of `_places`
        with fake_execution(self.fake_mode):
            values = self._take_inputs(captured, fake_inputs)
            with self.recorder:
                self.outputs = self._run(captured, values)

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """Add nodes after the captured graph has run."""
        with fake_execution(self.fake_mode):
            yield

    def _place(self) -> Place:
        """A backward op is placed where the forward op that it differentiates is."""
        if not self.in_backward:
            return self._here
        number = engine.running_sequence_number()
        known = number is not None and self._sequence_numbers[0] <= number < self._sequence_numbers[-1]
        place = self._places[bisect.bisect_right(self._sequence_numbers, number or 0) - 1] if known else _NOWHERE
        return {**place, "checkpoint": None, "backward": True}

    def _check_write(self, memory: Memory) -> None:
        if memory.external and self.in_backward:
            raise Unsupported("the backward pass writes to an input")
        if memory.external and self._here.get("checkpoint") is not None and torch.is_grad_enabled():
            raise Unsupported("a checkpointed function writes to an input, which eager does again in the backward pass")

    def _take_inputs(self, captured: fx.GraphModule, fake_inputs: Sequence[Any]) -> list[Any]:
        metadata, views = self.builder.metadata, dict[int, View]()
        for node, fake in zip(captured.graph.find_nodes(op="placeholder"), fake_inputs, strict=True):
            value = metadata.describe(fake) if isinstance(fake, torch.Tensor) else fake
            meta = _place_of(node) | {"parameter": bool(node.meta.get("parameter"))}
            self.placeholders.append(self.builder.placeholder(node.name, value, meta))
        for shared in self.spans:
            views |= self._views_of_span(shared, fake_inputs)
        values, tensors = list(fake_inputs), dict[int, torch.Tensor]()
        for position, (fake, node) in enumerate(zip(fake_inputs, self.placeholders)):
            if isinstance(fake, torch.Tensor) and id(fake) not in tensors:
                view = views.get(position) or View(Memory(node, external=True), node.meta["val"])
                tensor = metadata.instance(view.description)
                tensor = tensors[id(fake)] = _with_history_like(tensor, fake) if self._records_history else tensor
                self.recorder.bind(tensor, view)
                self.inputs.append(Input(position, tensor, view, node, tensor.requires_grad, tensor.grad_fn))
            values[position] = tensors.get(id(fake), fake)
        return values

    def _views_of_span(self, shared: Span, fake_inputs: Sequence[Any]) -> dict[int, View]:
        member = fake_inputs[next(iter(shared.starts))]
        flat = self.builder.metadata.describe(torch.empty(shared.length, dtype=member.dtype, device=member.device))
        self.placeholders.append(self.builder.placeholder("span", flat))
        root = View(Memory(self.placeholders[-1], external=True), flat)
        self.span_memories.append(root.memory)
        views = {}
        for position, start in shared.starts.items():
            size, stride = (
                list(map(int, numbers)) for numbers in (fake_inputs[position].shape, fake_inputs[position].stride())
            )
            views[position] = self.recorder.memories.strided(root, size, stride, start)
        return views

    def _run(self, captured: fx.GraphModule, inputs: list[Any]) -> list[Any]:
        values: dict[fx.Node, Any] = dict(zip(captured.graph.find_nodes(op="placeholder"), inputs))
        attention = AttentionFinder(captured.graph, lambda tensor: self.recorder.view_of(tensor).memory.contents)

        def run_nodes(nodes: list[fx.Node]) -> None:
            for node in nodes:
                self._run_node(captured, node, values, attention)

        *nodes, output = (node for node in captured.graph.nodes if node.op != "placeholder")
        if output.op != "output":
            raise Unsupported("the captured graph has no output")
        like_layers = LikeLayers(self.recorder, _place_of)
        for layer in [Layer(nodes)] if self._may_differentiate(nodes) else layers_of(nodes, attention.is_separable):
            like_layers.run(layer, values, run_nodes)
        self._sequence_numbers.append(engine.next_sequence_number())
        return list(_arguments(output, values)[0][0])

    def _may_differentiate(self, nodes: list[fx.Node]) -> bool:
        switches_on = any(node.target is switch_modes and node.args[0] for node in nodes)
        return (switches_on or torch.is_grad_enabled()) and any(given.requires_grad for given in self.inputs)

    def _run_node(
        self, captured: fx.GraphModule, node: fx.Node, values: dict[fx.Node, Any], attention: AttentionFinder
    ) -> None:
        args, kwargs = _arguments(node, values)
        self._sequence_numbers.append(engine.next_sequence_number())
        self._here = _place_of(node)
        self._places.append(self._here)
        if self._reshapes_among_views(node, args):
            values[node] = self._reshaped(node, args, kwargs, values)
            return
        assumed = len(assumptions_of(self.fake_mode))
        values[node] = self._evaluate(captured, node, args, kwargs)
        if new := assumptions_of(self.fake_mode)[assumed:]:  # a substitute may fix a size that the op left free
            node.meta["assumes"] = [guard.expr for guard in new]
        values[node] = attention.result_of(node, values)

    def _reshapes_among_views(self, node: fx.Node, args: Any) -> bool:
        if node.op != "call_method" or node.target not in _RESHAPES_IN_PLACE or not torch.is_grad_enabled():
            return False
        memory = self.recorder.view_of(args[0]).memory
        return args[0].grad_fn is not None and memory.viewed and not memory.external

    def _reshaped(self, node: fx.Node, args: Any, kwargs: Any, values: dict[fx.Node, Any]) -> torch.Tensor:
        """Autograd cannot replay views through a change of shape in place, so all holders get a new view instead."""
        tensor = args[0]
        torch.autograd.graph.increment_version(tensor)
        view = getattr(tensor, str(node.target).removesuffix("_"))(*args[1:], **kwargs)
        values.update({holder: view for holder, value in values.items() if value is tensor})
        return view

    def _evaluate(self, captured: fx.GraphModule, node: fx.Node, args: Any, kwargs: Any) -> Any:
        if node.op == "call_method":
            return substitute(getattr(type(args[0]), str(node.target)))(*args, **kwargs)
        if node.op == "call_function":
            return substitute(node.target)(*args, **kwargs)
        attribute = operator.attrgetter(str(node.target))(captured)
        if node.op == "call_module":
            return attribute(*args, **kwargs)
        return (
            self.recorder.tensor(self.recorder.view_of(attribute)) if isinstance(attribute, torch.Tensor) else attribute
        )


def _arguments(node: fx.Node, values: dict[fx.Node, Any]) -> tuple[Any, Any]:
    """FX freezes lists and dicts, and some functions change the ones that they are given."""
    arguments = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    has_containers = any(isinstance(value, (list, dict)) for value in (*node.args, *node.kwargs.values()))
    return map_leaves(lambda leaf: leaf, arguments) if has_containers else arguments


def _place_of(node: fx.Node) -> Place:
    meta = node.meta
    place = {"location": meta.get("location"), "module": meta.get("module", ""), "origin": node.name}
    return place if meta.get("checkpoint") is None else place | {"checkpoint": meta["checkpoint"]}


class _Computed(torch.autograd.Function):
    """Gives an input a history of its own, so that it may be written in place as the real one may."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, boxed: list[torch.Tensor]) -> torch.Tensor:
        return boxed[0]


def _with_history_like(tensor: torch.Tensor, fake: torch.Tensor) -> torch.Tensor:
    if not fake.requires_grad or fake.is_leaf:
        return tensor.requires_grad_(fake.requires_grad)
    with torch.enable_grad():
        return _Computed.apply(torch.empty(0, requires_grad=True), [tensor])
