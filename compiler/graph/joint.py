"""The joint graph of a forward pass and its backward pass, and the backward graphs cut from it.

What is saved is settled once, with every differentiable result given a gradient. A backward graph is made
only when a backward pass asks for it, for just the results that have a gradient then. It needs no more.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import fx

from compiler.bridge.dispatcher import without_autocast
from compiler.bridge.symbolic import guard_count
from compiler.graph.boundary import Planner
from compiler.graph.extract import ancestors, extract
from compiler.graph.geometry import is_dense
from compiler.graph.gradients import vector_jacobian_product
from compiler.graph.late import LateTensors
from compiler.graph.operators import HasLowering, aten, has_effect, is_attention_seed
from compiler.graph.partition import Choice, Partitioner, is_read_in_checkpoint
from compiler.graph.roots import find_roots
from compiler.graph.trace import Trace
from compiler.graph.unsupported import Unsupported


@dataclass(frozen=True)
class Saved:
    """A tensor that the autograd nodes keep."""

    source: Literal["input", "memory of input", "result"]
    index: int
    holders: tuple[int, ...]  # the roots whose nodes keep it
    is_checked: bool = True  # whether a write to it before the backward pass is an error


@dataclass(frozen=True)
class Request:
    """Which backward graph: from these roots' gradients, to the inputs and to `stops`."""

    defined: tuple[int, ...]
    stops: tuple[int, ...] = ()


@dataclass(frozen=True)
class Backward:
    """Takes the symbols, the saved tensors `needs`, and the gradients. Gives the inputs' gradients, then the stops'."""

    module: fx.GraphModule
    needs: list[int]
    layouts: list[tuple | None]  # the shape, strides, dtype and device in which it takes each tensor, if it minds


class _Pass(NamedTuple):
    gradients: list[fx.Node | None]
    effects: list[fx.Node]  # the new nodes that have some
    order: list[fx.Node]


class Joint:
    def __init__(self, trace: Trace, planner: Planner, kept: Sequence[fx.Node], has_lowering: HasLowering) -> None:
        self._trace = trace
        self._builder = trace.builder
        self._symbols = planner.boundary.symbols
        self._inputs = [given for given in trace.inputs if given.requires_grad]
        self._result_count = len(planner.results)
        self._recorded: dict[Request, _Pass] = {}
        self.input_positions = [given.position for given in self._inputs]
        self.forward_outputs = [result.node for result in planner.results]
        self.saved: list[Saved] = []
        self._saved_nodes: dict[fx.Node, int] = {}
        with trace.resumed():
            self.roots, self._root_tensors = find_roots(trace, planner.results)
            self._tangents = {
                number: self._tangent_of(self.forward_outputs[root.result])
                for number, root in enumerate(self.roots)
                if root.result is not None
            }
            forward = ancestors([*self.forward_outputs, *kept, *(source for _, source in planner.writes)])
            self._late = LateTensors(trace, planner)
            self.gradients, self.effects, _ = self._record(Request(tuple(self._tangents)))
            self.choices = self._partition(planner, forward, has_lowering)
        self._numbers = [self._builder.placeholder(name, number) for name, number in self._symbols.numbers.items()]
        self.tangents = list(self._tangents.values())

    @property
    def spare_positions(self) -> set[int]:
        """The forward outputs that only the backward pass sees."""
        return {saved.index for saved in self.saved if saved.source == "result"} - set(range(self._result_count))

    def backward(self, request: Request, orders: dict[int, Any]) -> Backward:
        """`orders` gives the dimension orders that the back end chose for the forward outputs."""
        guards = guard_count(self._trace.fake_mode)
        with self._trace.resumed():
            gradients, effects, order = self._record(request)
        if guard_count(self._trace.fake_mode) != guards:
            raise Unsupported("this backward pass assumes more about the sizes than the forward pass checks")
        tangents = [self._tangents[root] for root in request.defined]
        used = ancestors([*filter(None, gradients), *effects], self._saved_nodes)
        if any(node.op == "placeholder" and node not in self._saved_nodes and node not in tangents for node in used):
            raise Unsupported("this backward pass needs a value that the forward pass did not save")
        saved = [node for node in self._saved_nodes if node in used]
        module = extract(self._builder, [*self._numbers, *saved, *tangents], gradients, effects, backward=order)
        needs = [self._saved_nodes[node] for node in saved]
        placeholders = module.graph.find_nodes(op="placeholder")[len(self._numbers) :]
        for placeholder, need in zip(placeholders, needs):
            if self.saved[need].source == "result" and self.saved[need].index in orders:
                placeholder.meta["order"] = orders[self.saved[need].index]
        return Backward(module, needs, [None if is_attention_seed(each) else _layout_of(each) for each in placeholders])

    def is_private(self, need: int) -> bool:
        """Whether the caller has no name for a saved tensor."""
        return self.saved[need].source == "result" and self.saved[need].index >= self._result_count

    def _tangent_of(self, result: fx.Node) -> fx.Node:
        """A gradient most often comes in the layout of its tensor."""
        value = result.meta["val"]
        if not is_dense(value):
            value = self._builder.infer(aten.clone.default, (value,), {"memory_format": torch.contiguous_format})
        return self._builder.placeholder(
            "gradient", self._builder.blank(value).meta["val"], result.meta | {"backward": True}
        )

    def _record(self, request: Request) -> _Pass:
        """Run autograd on the fakes."""
        if request in self._recorded:
            return self._recorded[request]
        trace, recorder, last = self._trace, self._trace.recorder, self._builder.last()
        first = len(self._builder.asked)
        trace.in_backward, recorder.on_read = True, self._late.note_read
        recorder.masked_writes.in_backward = True
        edges = [
            given.tensor if given.history is None else torch.autograd.graph.GradientEdge(given.history, 0)
            for given in self._inputs
        ]
        outputs, stops = ([self._root_tensors[root] for root in roots] for roots in (request.defined, request.stops))
        try:
            with without_autocast(), torch.autograd.set_detect_anomaly(False):
                with recorder:
                    tangents = [recorder.fresh(self._tangents[root]) for root in request.defined]
                    found = vector_jacobian_product(outputs, tangents, edges, stops)
                gradients = [None if gradient is None else self._packed(gradient) for gradient in found]
        except RuntimeError as error:
            raise Unsupported.because("the backward pass cannot be traced", error) from error
        finally:
            trace.in_backward = False
        effects = [node for node in self._builder.nodes_after(last) if has_effect(node)]
        self._recorded[request] = _Pass(gradients, effects, self._builder.asked[first:])
        return self._recorded[request]

    def _packed(self, gradient: torch.Tensor) -> fx.Node:
        node = self._trace.recorder.read(gradient)
        if is_dense(node.meta["val"]) and not gradient.is_conj() and not gradient.is_neg():
            return node
        return self._builder.call(aten.clone.default, node, memory_format=torch.contiguous_format)

    def _partition(self, planner: Planner, forward: set[fx.Node], has_lowering: HasLowering) -> list[Choice]:
        outputs, late = [*filter(None, self.gradients), *self.effects], self._late.by_node
        needed = ancestors(outputs, late)
        in_order = [node for node in self._builder.graph.nodes if node in needed]
        backward = {node for node in in_order if node.meta.get("backward") and node not in late}
        read = [tensor for tensor in late.values() if tensor.readers]
        # A checkpoint recomputes from its inputs as they are then. All else needs them as they were.
        fragile = {*(given.node for given in self._trace.inputs), *(result.node for result in planner.results)}
        fragile -= {tensor.original for tensor in read if is_read_in_checkpoint(tensor.original)}
        fragile |= {target for target, _ in planner.writes}
        fragile -= {self._trace.placeholders[position] for position in planner.boundary.isolated}
        partitioner = Partitioner(forward, backward, set(self.forward_outputs), fragile, has_lowering)
        choices = partitioner.choose(in_order, outputs, late)
        saved = [choice.node for choice in choices if not choice.recomputed]
        needed_for = self._roots_that_need(in_order, backward, {*saved, *late})
        for node in saved:
            self._saved_nodes[node] = len(self.saved)
            self._save(self._builder.distinct_copy(node) if node in fragile else node, needed_for[node])
        # Eager keeps these, needed or not, and raises an error if they are written before the backward pass.
        for tensor in read:
            self._saved_nodes[tensor.node] = len(self.saved)
            holders = self._holders(needed_for[tensor.node])
            self.saved.append(Saved(tensor.source, tensor.index, holders, tensor.is_checked()))
        kept = dict.fromkeys(tensor.original for tensor in read if tensor.node in needed)
        return choices + [partitioner.kept_anyway(node) for node in kept if node in fragile or node not in saved]

    def _roots_that_need(
        self, in_order: list[fx.Node], backward: set[fx.Node], stops: set[fx.Node]
    ) -> dict[fx.Node, int]:
        """For each forward node, a bit for each root whose gradient needs it, looking no further than `stops`."""
        fed_by: defaultdict[fx.Node, int] = defaultdict(int, {node: 1 << root for root, node in self._tangents.items()})
        for node in in_order:
            for source in node.all_input_nodes:
                fed_by[node] |= fed_by[source]
        needed_for: defaultdict[fx.Node, int] = defaultdict(int)
        for node in reversed(in_order):
            if node in backward or node not in stops:
                for source in node.all_input_nodes:
                    needed_for[source] |= fed_by[node] or needed_for[node]
        return needed_for

    def _holders(self, needed_for: int) -> tuple[int, ...]:
        """A pass that runs a root's node runs those upstream of it too, so the furthest upstream can keep a tensor."""
        users = {root for root in self._tangents if needed_for >> root & 1 or not needed_for}
        return tuple(root for root in sorted(users) if not self.roots[root].upstream & users)

    def _save(self, node: fx.Node, needed_for: int) -> None:
        holders = self._holders(needed_for)
        if node.op == "placeholder":
            self.saved.append(Saved("input", self._trace.placeholders.index(node), holders))
            return
        if node not in self.forward_outputs[: self._result_count]:
            self.forward_outputs.append(node)
            self.saved.append(Saved("result", len(self.forward_outputs) - 1, holders))
        else:
            self.saved.append(Saved("result", self.forward_outputs.index(node), holders))


def _layout_of(placeholder: fx.Node) -> tuple:
    value = placeholder.meta["val"]
    strides = list(value.stride())
    if (order := placeholder.meta.get("order")) is not None:
        stride = 1
        for dim in reversed(order):
            strides[dim], stride = stride, stride * value.size(dim)
    return tuple(value.shape), tuple(strides), value.dtype, value.device
