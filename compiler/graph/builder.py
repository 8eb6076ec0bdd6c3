"""Appends nodes to a functional ATen graph, simplified and free of repeats from the start."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from compiler.bridge.dispatcher import add_node, name_of
from compiler.graph.geometry import same_layout
from compiler.graph.metadata import Metadata, argument_key
from compiler.graph.operators import aten, draws_random, map_leaves
from compiler.graph.simplify import simplified

# The part of a node's meta that says where it comes from: location, module, origin, checkpoint, backward.
Place = dict[str, Any]


def append(graph: fx.Graph, op: Any, args: Sequence[Any], kwargs: dict[str, Any], name: str) -> fx.Node:
    return add_node(graph, "call_function", op, tuple(args), kwargs, name)


def value_of(argument: Any) -> Any:
    return argument.meta["val"] if isinstance(argument, fx.Node) else argument


class Request(NamedTuple):
    """A call of `Builder.add`."""

    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    value: Any
    result: fx.Node
    origin: str


class Builder:
    def __init__(self, metadata: Metadata, place: Callable[[], Place]) -> None:
        self.graph = fx.Graph()
        self.metadata = metadata
        self.constants: dict[str, torch.Tensor] = {}
        self.place = place
        self.asked: list[fx.Node] = []  # the calls, in the order in which they were added or were found again
        self._requests: list[Request] | None = None
        self._known: dict[tuple[Any, ...], fx.Node] = {}

    def placeholder(self, name: str, value: Any, meta: Place | None = None) -> fx.Node:
        node = self.graph.create_node("placeholder", name, name=name)
        node.meta.update({"location": None, "module": "", **(meta or {}), "val": value})
        return node

    def constant(self, tensor: torch.Tensor) -> fx.Node:
        name = f"constant_{len(self.constants)}"
        self.constants[name] = tensor
        node = self.graph.create_node("get_attr", name, name=name)
        node.meta = {**self.place(), "val": self.metadata.describe(tensor)}
        return node

    def call(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """The node for `op` applied to nodes."""
        return self.add(op, args, kwargs, self.infer(op, args, kwargs))

    def infer(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return self.metadata.infer(op, map_leaves(value_of, args), map_leaves(value_of, kwargs))

    @contextlib.contextmanager
    def listening(self) -> Iterator[list[Request]]:
        self._requests = []
        try:
            yield self._requests
        finally:
            self._requests = None

    def add(
        self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], value: Any, place: Place | None = None
    ) -> fx.Node:
        """The node for a call whose result is already described: an earlier node, if one has the same value."""
        node = self._found_or_added(op, args, kwargs, value, place)
        if self._requests is not None:
            self._requests.append(Request(op, args, kwargs, value, node, self.place()["origin"]))
        return node

    def _found_or_added(
        self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], value: Any, place: Place | None
    ) -> fx.Node:
        if (simpler := simplified(op, args, kwargs, value)) is not None:
            return simpler
        if value is None or draws_random(op, args, kwargs):
            return self.add_distinct(op, args, kwargs, value, place)
        key = (op, argument_key(args), argument_key(kwargs) if kwargs else (), argument_key(value))
        node = self._known.get(key)
        if node is None or node.meta.get("discarded"):
            node = self._known[key] = self.add_distinct(op, args, kwargs, value, place)
        else:
            self.asked.append(node)
        return node

    def add_distinct(
        self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], value: Any, place: Place | None = None
    ) -> fx.Node:
        name = name_of(op) if hasattr(op, "overloadpacket") else op.__name__
        node = append(self.graph, op, args, kwargs, name.strip("_"))
        node.meta.update(place or self.place(), val=value)
        self.asked.append(node)
        return node

    def item(self, node: fx.Node, position: int) -> fx.Node:
        return self.add(operator.getitem, (node, position), {}, node.meta["val"][position])

    def conform(self, node: fx.Node, like: torch.Tensor) -> fx.Node:
        """The same values, broadcast and cast to the shape and dtype of `like`, in its strides."""
        if same_layout(node.meta["val"], like) and node.meta["val"].device == like.device:
            return node
        return self.add(aten.copy.default, (self.blank(like), node), {}, self.blank(like).meta["val"])

    def distinct_copy(self, node: fx.Node) -> fx.Node:
        """A node of its own, for a result that must not share memory with an equal one."""
        blank = self.blank(node.meta["val"])
        return self.add_distinct(aten.copy.default, (blank, node), {}, blank.meta["val"])

    def blank(self, like: torch.Tensor) -> fx.Node:
        size, stride = list(like.shape), list(like.stride())
        return self.call(aten.empty_strided.default, size, stride, dtype=like.dtype, device=like.device)

    def last(self) -> fx.Node | None:
        return next(iter(reversed(self.graph.nodes)), None)

    def nodes_after(self, last: fx.Node | None) -> list[fx.Node]:
        newest_first = itertools.takewhile(lambda node: node is not last, reversed(self.graph.nodes))
        return [node for node in newest_first if "discarded" not in node.meta][::-1]

    def discard_after(self, last: fx.Node | None) -> None:
        """Take back an attempt. A discarded node is never offered again, nor kept for its effects."""
        for node in self.nodes_after(last):
            node.meta["discarded"] = True
