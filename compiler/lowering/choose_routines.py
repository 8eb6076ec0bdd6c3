"""Chooses the matmuls, convolutions and attentions of a graph that our own routines serve, and how.

The graph is not changed. The result tells `lower_graph` what to do in place of some nodes. Whatever a routine cannot
take (other dtypes, three dimensions, narrow groups) or would not speed up is left to ATen.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import fx

from compiler.graph.geometry import same_numbers
from compiler.graph.operators import named_arguments
from compiler.lowering.epilogues import find_epilogue, is_plain_float32
from compiler.lowering.registry import qualified_name
from compiler.lowering.routines import Attention, Convolution, FilterGradient, Matmul, Routine

# Up to this many rows, reading the right operand in place beats packing it: by dot products where its columns are
# contiguous, and by adding up its rows where those are.
MOST_DOT_ROWS = 16
MOST_ADDED_ROWS = 10
SHORTEST_DOT = 32
MOST_DOT_COLUMNS = 4
# A tile is a vector wide at least, so narrower groups waste most of it; oneDNN packs several groups side by side.
NARROWEST_GROUP = 16
# With taps further apart than this, much of a sum is padding, which oneDNN skips: it was twice as fast at 12.
WIDEST_DILATION = 4
# With fewer queries, as in decoding, packing the keys costs more than our tiles gain.
FEWEST_QUERIES = 3
FEWEST_WINOGRAD_CHANNELS = 16
# ATen's thin products take at most half as long again as ours. Beside this many other routine calls, such as for a
# network's classifier, a lone one does not repay the quarter of a second that its routine takes to build.
CALLS_THAT_HIDE_A_THIN_PRODUCT = 8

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
    absorbed: tuple[fx.Node, ...] = ()  # the nodes of its epilogue


@dataclass(frozen=True)
class ChannelSum:
    """The gradient of a convolution's bias, which is an ordinary reduction."""

    node: fx.Node


@dataclass
class RoutinePlan:
    """What gives each node its value, or each of its values. A node inside an epilogue has None: it gets no value."""

    nodes: dict[fx.Node, Request | list[Request | ChannelSum | None] | None] = field(default_factory=dict)
    stored: Collection[str] = ()

    @property
    def functions(self) -> list[str]:
        parts = (part for each in self.nodes.values() for part in (each if isinstance(each, list) else [each]))
        return list(dict.fromkeys(part.routine.function for part in parts if isinstance(part, Request)))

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


def choose_routines(graph: fx.Graph, stored: Collection[str] = ()) -> RoutinePlan:
    """No epilogue goes past a node that is named in `stored`."""
    plan = RoutinePlan(stored=stored)
    # Backwards, so that of two products that are added, the later takes the sum and neither has to wait.
    for node in reversed(graph.nodes):
        choose = _CHOICES.get(qualified_name(node.target) or "")
        if choose is not None and all(is_plain_float32(each) and not _is_empty(each) for each in _tensors(node)):
            choose(plan, node, named_arguments(node.target, node.args, dict(node.kwargs)))
    _drop_lone_thin_product(plan)
    return plan


def _matmul(plan: RoutinePlan, node: fx.Node, given: dict[str, Any]) -> None:
    *addend, left, right = node.args
    assert isinstance(left, fx.Node) and isinstance(right, fx.Node)
    shape = node.meta["val"].shape
    if any(type(factor) not in (int, float) or factor != 1 for factor in (given.get("alpha", 1), given.get("beta", 1))):
        return
    if addend and not same_numbers(given["self"].meta["val"].shape, shape[-1:]):
        return
    thin = _is_thin(left.meta["val"], right.meta["val"])
    if not thin and _equals(shape[-1], 1):  # a tile would be nearly empty
        return
    arguments = {"left": Use(left, "rows" if thin else "matrix"), "right": Use(right, "matrix")}
    if addend:
        arguments["bias"] = Use(given["self"], "rows")
    routine = Matmul("thin_matmul" if thin else "matmul", node.target)
    plan.add_product(routine, node, arguments, tuple(range(len(shape))), channel_dim=len(shape) - 1)


def _is_thin(left: torch.Tensor, right: torch.Tensor) -> bool:
    """A symbolic size may be anything, so it never counts as small."""
    rows, depth, columns = *left.shape[-2:], right.shape[-1]
    if _equals(right.stride(-2), 1):
        is_narrow = _at_most(columns, MOST_DOT_COLUMNS) and _equals(left.stride(-1), 1)
        return not _at_most(depth, SHORTEST_DOT - 1) and (_at_most(rows, MOST_DOT_ROWS) or is_narrow)
    return _equals(right.stride(-1), 1) and _at_most(rows, MOST_ADDED_ROWS)


def _drop_lone_thin_product(plan: RoutinePlan) -> None:
    requests = [each for each in plan.nodes.values() if isinstance(each, Request)]
    thin = [request for request in requests if request.routine.function == "thin_matmul"]
    if len(thin) == 1 and len(requests) > CALLS_THAT_HIDE_A_THIN_PRODUCT:
        for node in (thin[0].node, *thin[0].absorbed):
            del plan.nodes[node]


def _convolution(plan: RoutinePlan, node: fx.Node, given: dict[str, Any]) -> None:
    window = _window(given)
    function = window and _convolution_function(given["weight"].meta["val"], window, given["transposed"])
    if not window or not function:
        return
    value = node.meta["val"]
    arguments = _convolution_operands(function, window, given["input"], given["weight"])
    if given["transposed"]:
        arguments |= {"transposed": True, "size": list(value.shape[2:])}
    if given["bias"] is not None:
        arguments["bias"] = Use(given["bias"], "rows")
    plan.add_product(Convolution(function, node.target), node, arguments, _channels_last(value.dim()), channel_dim=1)


def _convolution_backward(plan: RoutinePlan, node: fx.Node, given: dict[str, Any]) -> None:
    """Each gradient is a call of its own. That of the input is the convolution with `transposed` turned over."""
    window, transposed = _window(given), given["transposed"]
    gradient, image, filters = given["grad_output"], given["input"], given["weight"]
    function = window and _convolution_function(filters.meta["val"], window, not transposed)
    if (
        not window
        or not function
        or (window["groups"] > 1 and _group_width(filters.meta["val"], window, False) < NARROWEST_GROUP)
    ):
        return
    shape, order = image.meta["val"].shape, _channels_last(image.meta["val"].dim())
    of_input = _convolution_operands(function, window, gradient, filters)
    if not transposed:
        of_input |= {"transposed": True, "size": list(shape[2:])}
    wide, narrow = (gradient, image) if transposed else (image, gradient)
    of_filters = window | {"image": Use(wide, "any", order), "gradient": Use(narrow, "exact", order)}
    of_filters["size"] = list(filters.meta["val"].shape)
    parts: list[Request | ChannelSum] = [
        Request(Convolution(function, node.target), node, of_input, order),
        Request(FilterGradient("filter_gradient", node.target), node, of_filters, tuple(range(len(shape)))),
        ChannelSum(gradient),
    ]
    plan.nodes[node] = [part if wanted else None for part, wanted in zip(parts, given["output_mask"])]


def _window(given: dict[str, Any]) -> dict[str, Any] | None:
    """The stride, padding and dilation of each spatial dimension, if the routines can take them."""
    shape = given["weight"].meta["val"].shape
    rank = len(shape) - 2
    window = {name: list(given[name]) * (rank // len(given[name])) for name in ("stride", "padding", "dilation")}
    is_static = all(type(number) is int for number in (*shape, *window["stride"], *window["dilation"], given["groups"]))
    return window | {"groups": given["groups"]} if rank in (1, 2) and is_static else None


def _convolution_function(filters: torch.Tensor, window: dict[str, Any], transposed: bool) -> str | None:
    steps = list(zip(window["stride"], window["dilation"]))
    if function := depthwise_function(filters, window["groups"]):
        return None if transposed and max(window["stride"]) > 1 else function
    if len(steps) == 2 and min(window["dilation"]) > WIDEST_DILATION:
        return None
    if window["groups"] > 1 and _group_width(filters, window, transposed) < NARROWEST_GROUP:
        return None
    if transposed and any(stride > 1 and dilation > 1 for stride, dilation in steps):
        return None
    return "convolution"


def depthwise_function(filters: torch.Tensor, groups: int) -> str | None:
    if groups == 1 or tuple(filters.shape[:2]) != (groups, 1):
        return None
    return "wide_depthwise" if filters.shape[-1] in (5, 7) else "depthwise"


def _group_width(filters: torch.Tensor, window: dict[str, Any], transposed: bool) -> int:
    return filters.shape[1] if transposed else filters.shape[0] // window["groups"]


def _convolution_operands(function: str, window: dict[str, Any], image: fx.Node, filters: fx.Node) -> dict[str, Any]:
    """The direct convolution reads any layout. The depthwise one and Winograd's need contiguous channels."""
    outputs, inputs, *taps = filters.meta["val"].shape
    is_small_square = taps == [3, 3] and window["stride"] == window["dilation"] == [1, 1]
    suits_winograd = is_small_square and min(outputs, inputs) >= FEWEST_WINOGRAD_CHANNELS
    order = _channels_last(len(taps) + 2)
    use = Use(image, "any" if function == "convolution" and not suits_winograd else "exact", order)
    return window | {"image": use, "filters": Use(filters, "any")}


def _attention(plan: RoutinePlan, node: fx.Node, given: dict[str, Any]) -> None:
    query, key, value = (given[name].meta["val"] for name in ("query", "key", "value"))
    mask = given["attn_mask"]
    fits = same_numbers(key.shape[:3], value.shape[:3]) and same_numbers(query.shape[:1], key.shape[:1])
    if mask is not None:
        fits &= mask.meta["val"].dim() in (2, 4) and same_numbers(mask.meta["val"].shape[-1:], key.shape[2:3])
    has_rows = all(result.dim() == 3 or _equals(result.stride(-1), 1) for result in node.meta["val"])
    if fits and has_rows and not _at_most(query.shape[2], FEWEST_QUERIES - 1) and _equals(given["dropout_p"], 0):
        arguments = {
            name: Use(each, "any" if name in ("logsumexp", "grad_out") else "rows")
            if isinstance(each, fx.Node)
            else each
            for name, each in given.items()
        }
        function = "attention_backward" if "grad_out" in given else "attention"
        if not isinstance(given["scale"], fx.Node):
            plan.nodes[node] = Request(Attention(function, node.target), node, arguments)


def _channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def _tensors(node: fx.Node) -> Sequence[fx.Node]:
    return [each for each in node.all_input_nodes if isinstance(each.meta.get("val"), torch.Tensor)]


def _is_empty(node: fx.Node) -> bool:
    return any(_equals(size, 0) for size in node.meta["val"].shape)


def _equals(number: Any, constant: int) -> bool:
    """Without adding a guard."""
    return type(number) in (int, float) and number == constant


def _at_most(size: Any, limit: int) -> bool:
    return type(size) is int and size <= limit


_CHOICES: dict[str, Callable[[RoutinePlan, fx.Node, dict[str, Any]], None]] = {
    **{f"aten::{name}": _matmul for name in ("mm", "addmm", "bmm", "baddbmm")},
    "aten::convolution": _convolution,
    "aten::convolution_backward": _convolution_backward,
    "aten::_scaled_dot_product_flash_attention_for_cpu": _attention,
    "aten::_scaled_dot_product_flash_attention_for_cpu_backward": _attention,
}
