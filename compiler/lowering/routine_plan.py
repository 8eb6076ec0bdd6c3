"""Which nodes of a graph our own routines compute, and from what: `lower_graph` follows this in place of them."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import fx

from compiler.bridge.symbolic import example_value
from compiler.graph.operators import is_view, tensors_in
from compiler.lowering.epilogues import find_epilogue
from compiler.lowering.routines import Routine

Order = tuple[int, ...]


@dataclass(frozen=True)
class Use:
    """A tensor argument, with what `Operand` calls its need, and the order of dimensions that it would best have."""

    node: fx.Node
    need: Literal["exact", "matrix", "rows", "any"]
    order: Order | None = None  # None: eager's


@dataclass(frozen=True)
class Request:
    routine: Routine
    node: fx.Node
    arguments: dict[str, Any]
    order: Order | None = None  # of the result's dimensions, outermost first; None: eager's strides
    absorbed: tuple[fx.Node, ...] = ()  # the later nodes that it also computes, in order
    in_float32: bool = False  # kernels widen its operands, and round its result


@dataclass(frozen=True)
class ChannelSum:
    """The gradient of a convolution's bias, which is an ordinary reduction."""

    node: fx.Node


@dataclass
class RoutinePlan:
    """What gives each node its value, or each of its values. A node inside an epilogue has None: it gets no value."""

    nodes: dict[fx.Node, Request | list[Request | ChannelSum | None] | None] = field(default_factory=dict)
    stored: Collection[str] = ()
    native: Collection[torch.dtype] = ()  # the half-precision dtypes that ATen multiplies without widening them
    conversions: dict[fx.Node, fx.Node] = field(default_factory=dict)  # for a product, that of the weight it reads

    @property
    def functions(self) -> list[str]:
        parts = (part for each in self.nodes.values() for part in (each if isinstance(each, list) else [each]))
        return list(dict.fromkeys(part.routine.build for part in parts if isinstance(part, Request)))

    def add_product(
        self, routine: Routine, node: fx.Node, arguments: dict[str, Any], order: Order, channel_dim: int
    ) -> None:
        """Request a routine that takes an epilogue. The call is made where the epilogue's last node stands."""
        epilogue = find_epilogue(node, self.nodes, self.stored, channel_dim)
        arguments |= {name: Use(vector, "rows") for name, vector in epilogue.vectors.items()} | epilogue.settings
        if epilogue.residual is not None:
            arguments["residual"] = Use(epilogue.residual, "exact", order)
        self.nodes |= dict.fromkeys([node, *epilogue.nodes])
        self.nodes[epilogue.last] = Request(routine, node, arguments, order, tuple(epilogue.nodes))

    def free_conversions(self) -> set[fx.Node]:
        """The conversions whose values nothing reads, since the products read what they were made from."""

        def is_read(node: fx.Node, conversion: fx.Node) -> bool:
            return any(
                is_read(user, conversion)
                if is_view(user.target)
                else self.conversions.get(user) is not conversion or node in user.args[:-1]
                for user in node.users
            )

        return {conversion for conversion in self.conversions.values() if not is_read(conversion, conversion)}

    def count_spared_bytes(self) -> None:
        """Tell each routine how much its absorbed nodes spare, for the `fusions` table."""
        for last, request in self.nodes.items():
            if isinstance(request, Request):
                spared = tuple(map(_traced_bytes, (request.node, *request.absorbed)[:-1]))
                self.nodes[last] = replace(request, routine=replace(request.routine, spared_bytes=spared))


def _traced_bytes(node: fx.Node) -> int:
    value = next(tensors_in(node.meta["val"]))
    return math.prod(map(example_value, value.shape)) * value.dtype.itemsize
