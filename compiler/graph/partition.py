"""Chooses what the forward graph saves and what the backward graph computes again.

Each forward value has a price: the memory traffic that saving it adds. The backward pass must be able to reach
all that it reads from what is saved, through ops that are cheap enough to repeat. The cheapest such set of
values is a minimum cut between the ops that may not be repeated and the backward pass.
"""

import itertools
import math
import operator
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import fx

from compiler.bridge.dispatcher import OpOverload, name_of
from compiler.bridge.symbolic import example_value
from compiler.graph.extract import ancestors
from compiler.graph.mincut import SINK, SOURCE, Network
from compiler.graph.operators import HasLowering, has_effect, is_contraction, is_view
from compiler.graph.random import Repeatable
from compiler.graph.rows import op_name
from compiler.records.location import location_cells
from compiler.records.tables import Row

# Elementwise in effect, though torch does not tag them so.
_MOVES_DATA = {
    *("_to_copy", "clone", "copy", "full", "empty_strided", "arange", "constant_pad_nd", "flip", "tril", "triu"),
    *("repeat", "slice_scatter", "select_scatter", "gelu", "hardswish", "hardtanh", "hardsigmoid", "leaky_relu"),
}
# Saving a value inside a checkpointed function is the last resort.
_CHECKPOINT_PENALTY = 1 << 20


@dataclass(frozen=True)
class Choice:
    node: fx.Node
    recomputed: bool
    reason: str

    def row(self) -> Row:
        cells = {"node": self.node.name, "op": op_name(self.node), "module": self.node.meta.get("module", "")}
        cells |= {"recomputed": self.recomputed, "bytes": size_in_bytes(self.node), "reason": self.reason}
        return cells | location_cells(self.node.meta.get("location"))


def size_in_bytes(node: fx.Node) -> int:
    """On the call that was compiled, where sizes are symbolic."""
    value = node.meta["val"]
    return math.prod(example_value(size) for size in value.shape) * value.element_size()


class Partitioner:
    """`fragile` values may be overwritten before the backward pass with no error in eager, so saving takes a copy."""

    def __init__(
        self,
        forward: Collection[fx.Node],
        backward: Collection[fx.Node],
        results: Collection[fx.Node],
        fragile: Collection[fx.Node],
        has_lowering: HasLowering,
    ) -> None:
        self._forward = forward
        self._backward = backward
        self._results = results
        self._fragile = fragile
        self._has_lowering = has_lowering

    def choose(
        self, in_order: Sequence[fx.Node], outputs: Sequence[fx.Node], given: Collection[fx.Node]
    ) -> list[Choice]:
        """A choice for each forward tensor that the backward graph ends up reading, apart from views and `given`."""
        reads = {source for node in self._backward for source in node.all_input_nodes}.union(outputs)
        wanted = {node for node in reads if node not in self._backward and node not in given}
        obstacles = {node: reason for node in ancestors(wanted) if (reason := self._obstacle(node))}
        candidates = ancestors(wanted, obstacles)
        network = Network()
        for node in (node for node in in_order if node in candidates):
            network.connect((node, "made"), (node, "used"), self._price(node))
            if node in wanted:
                network.connect((node, "used"), SINK, math.inf)
            if node in obstacles:
                network.connect(SOURCE, (node, "made"), math.inf)
            for source in node.all_input_nodes if node not in obstacles else ():
                network.connect((source, "used"), (node, "made"), math.inf)
        late = network.sink_side()
        saved = {node for node in candidates if (node, "used") in late and (node, "made") not in late}
        used = ancestors(wanted, saved)
        return [choice for node in in_order if node in used for choice in self._explain(node, node in saved, obstacles)]

    def kept_anyway(self, node: fx.Node) -> Choice:
        """For an input or a result that the backward pass reads as it is."""
        return Choice(node, False, self._obstacle(node) if node.op == "placeholder" else "a result of the graph")  # type: ignore[arg-type]

    def _explain(self, node: fx.Node, saved: bool, obstacles: dict[fx.Node, str]) -> Iterator[Choice]:
        if saved:
            reason = obstacles.get(node, "saving it moves no more bytes than saving what it is computed from")
            copied = "; copied, since the original may be overwritten first" if node in self._fragile else ""
            yield Choice(node, False, reason + copied)
        elif isinstance(node.meta["val"], torch.Tensor) and not is_view(node.target) and node.op == "call_function":
            cheap = "cheap to compute again from values that cost less to save"
            yield Choice(node, True, "inside a checkpointed function" if _checkpointed(node) else cheap)

    def _obstacle(self, node: fx.Node) -> str | None:
        """Why the node may not run again in the backward pass."""
        if node.op == "placeholder":
            return "a parameter, which is in memory anyway" if node.meta.get("parameter") else "an input of the graph"
        if node.op == "get_attr" or is_view(node.target):
            return None
        maker = _maker(node)
        if has_effect(maker) and not isinstance(maker.target, Repeatable):
            return f"{op_name(maker)} draws random numbers or has an effect, so it runs only once"
        if _checkpointed(node):
            regions = {user.meta.get("checkpoint") for user in _readers(node) if user in self._forward}
            # Else the last function's backward pass would start by running all the others again, and hold all of it.
            return "the input of a later checkpointed function" if regions - {None, node.meta["checkpoint"]} else None
        if is_contraction(maker.target):
            return f"{op_name(maker)} is dear to compute again"
        if not self._is_elementwise(maker):
            return f"{op_name(maker)} is not elementwise, so computing it again would take a pass of its own"
        if node.all_input_nodes and any(self._needs_memory(user) for user in _readers(node) if user in self._backward):
            return "a library call in the backward pass reads it, so it has to be in memory there anyway"
        return None

    def _price(self, node: fx.Node) -> float:
        """Backward reads a saved value once. Forward writes it once more, unless it is in memory anyway."""
        if not isinstance(node.meta["val"], torch.Tensor) or is_view(node.target) or node.op == "get_attr":
            return math.inf
        size = max(size_in_bytes(node), 1)
        if node in self._fragile:
            return 2 * size
        if node.op == "placeholder":
            return 1 if node.meta.get("parameter") or is_read_in_checkpoint(node) else size
        readers = [user for user in _readers(node) if user in self._forward]
        region = node.meta.get("checkpoint")
        stays_inside = all(user.meta.get("checkpoint") == region for user in readers) and node not in self._results
        if region is not None and stays_inside:
            return size * _CHECKPOINT_PENALTY
        stored = node in self._results or self._needs_memory(_maker(node)) or self._lie_apart(readers)
        return size if stored or any(not self._is_elementwise(user) for user in readers) else 2 * size

    def _lie_apart(self, readers: Sequence[fx.Node]) -> bool:
        """Whether a matmul comes between them, as between those of a residual stream. One kernel cannot hold them."""
        return len({self._products_before[reader] for reader in readers}) > 1

    @cached_property
    def _products_before(self) -> dict[fx.Node, int]:
        nodes = sorted(self._forward)
        return dict(zip(nodes, itertools.accumulate(is_contraction(node.target) for node in nodes)))

    def _is_elementwise(self, node: fx.Node) -> bool:
        op = node.target
        if not isinstance(op, OpOverload) or not self._has_lowering(op):
            return False
        return torch.Tag.pointwise in op.tags or name_of(op) in _MOVES_DATA

    def _needs_memory(self, node: fx.Node) -> bool:
        return is_contraction(node.target) or not self._has_lowering(node.target)


def is_read_in_checkpoint(node: fx.Node) -> bool:
    return any(map(_checkpointed, _readers(node)))


def _checkpointed(node: fx.Node) -> bool:
    return node.meta.get("checkpoint") is not None


def _maker(node: fx.Node) -> fx.Node:
    """The op that computes a value, which for one of several results is not the value's own node."""
    while node.target is operator.getitem:
        node = node.args[0]  # type: ignore[assignment]
    return node


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    """The ops that read a value, directly or through views."""
    pending = list(node.users)
    while pending:
        user = pending.pop()
        if "late" in user.meta:
            continue
        if is_view(user.target):
            pending += user.users
        else:
            yield user
