"""Chooses the matmuls, convolutions and attentions of a graph that our own routines serve, and how.

The graph is not changed. The result tells `lower_graph` what to do in place of some nodes. Whatever a routine cannot
take (other dtypes, three dimensions, narrow groups) or would not speed up is left to ATen.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx

from compiler.bridge.symbolic import is_certain, is_from_data
from compiler.graph.geometry import same_numbers
from compiler.graph.operators import is_view, named_arguments
from compiler.lowering.bottlenecks import join_bottlenecks
from compiler.lowering.epilogues import is_plain
from compiler.lowering.registry import qualified_name
from compiler.lowering.repeated_heads import before_repeating
from compiler.lowering.routine_plan import ChannelSum, Order, Request, RoutinePlan, Use
from compiler.lowering.routines import (
    Attention,
    Convolution,
    Depthwise,
    FilterGradient,
    Matmul,
    WideningMatmul,
)
from compiler.lowering.widening import HALF_DTYPES, Weight, narrow_weight

# Up to this many rows, reading the right operand in place beats packing it: by dot products where its columns are
# contiguous, and by adding up its rows where those are.
MOST_DOT_ROWS = 16
MOST_ADDED_ROWS = 10
SHORTEST_DOT = 32
MOST_DOT_COLUMNS = 4
# Where the CPU multiplies half precision as it is, we take only the products that are surely bound by memory.
MOST_ROWS_AGAINST_NATIVE = 4
# A tile is a vector wide at least, so narrower groups waste most of it; oneDNN packs several groups side by side.
NARROWEST_GROUP = 16
# With taps further apart than this, much of a sum is padding, which oneDNN skips: it was twice as fast at 12.
WIDEST_DILATION = 4
# With fewer queries, as in decoding, packing the keys costs more than our tiles gain, so they are read in place.
FEWEST_QUERIES = 3
FEWEST_WINOGRAD_CHANNELS = 16
# Beside this many other routine calls, such as for a network's classifier, a lone thin product does not repay the
# quarter of a second that its routine takes to build. With this many weights it does: ATen can take a millisecond more.
CALLS_THAT_HIDE_A_THIN_PRODUCT = 8
WEIGHTS_THAT_SHOW = 1 << 20


def choose_routines(graph: fx.Graph, stored: Collection[str] = (), native: Collection[torch.dtype] = ()) -> RoutinePlan:
    """No routine takes in a node that is named in `stored`. ATen keeps the `native` dtypes, but for decoding."""
    plan = RoutinePlan(stored=stored, native=native)
    # Backwards, so that of two products that are added, the later takes the sum and neither has to wait.
    for node in reversed(graph.nodes):
        choose = _CHOICES.get(qualified_name(node.target) or "")
        if choose and _has_usable_tensors(node, choose) and not _may_sum_nothing(node, choose):
            choose(plan, node, named_arguments(node.target, node.args, dict(node.kwargs)))
    _drop_lone_thin_product(plan)
    join_bottlenecks(plan)
    plan.count_spared_bytes()
    return plan


def _has_usable_tensors(node: fx.Node, choose: Callable[..., None]) -> bool:
    tensors = _tensors(node)
    if choose is _attention and len(node.args) > 5:  # the backward op, whose logsumexp is always float32
        tensors = [each for each in tensors if each is not node.args[5]]
    is_alike = any(all(is_plain(each, [dtype]) for each in tensors) for dtype in (torch.float32, *HALF_DTYPES))
    return is_alike and not any(map(_is_empty, tensors))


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
    if weight := narrow_weight(right, plan.stored):
        _widening_matmul(plan, node, arguments, weight)
        return
    routine = Matmul("thin_matmul" if thin else "matmul", node.target)
    plan.add_product(routine, node, arguments, tuple(range(len(shape))), channel_dim=len(shape) - 1)


def _widening_matmul(plan: RoutinePlan, node: fx.Node, arguments: dict[str, Any], weight: Weight) -> None:
    value, left = node.meta["val"], arguments["left"].node
    if value.dtype != left.meta["val"].dtype:  # `out_dtype` was given
        return
    if value.dtype in plan.native and not _at_most(value.shape[-2], MOST_ROWS_AGAINST_NATIVE):
        return
    arguments |= {"left": Use(left, "matrix"), "right": Use(weight.node, "matrix"), "transposed": weight.transposed}
    routine = WideningMatmul("widening_matmul", node.target, element=weight.node.meta["val"].dtype)
    plan.nodes[node] = Request(routine, node, arguments, tuple(range(value.dim())))
    if weight.conversion:
        plan.conversions[node] = weight.conversion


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
    if len(thin) != 1 or len(requests) <= CALLS_THAT_HIDE_A_THIN_PRODUCT:
        return
    weight = thin[0].arguments["right"]
    if _at_most(weight.node.meta["val"].numel(), WEIGHTS_THAT_SHOW) and not _is_frozen(weight):
        for node in (thin[0].node, *thin[0].absorbed):
            del plan.nodes[node]


def _is_frozen(weight: Use) -> bool:
    """Whoever freezes a model has chosen speed over a quick compile."""
    node = weight.node
    while is_view(node.target):
        node = node.all_input_nodes[0]
    return node.op == "get_attr"


def _convolution(plan: RoutinePlan, node: fx.Node, given: dict[str, Any]) -> None:
    window = _window(given)
    function = window and _convolution_function(given["weight"].meta["val"], window, given["transposed"])
    value = node.meta["val"]
    if not window or not function or value.dtype in plan.native:
        return
    arguments = _convolution_operands(function, window, given["input"], given["weight"])
    if given["transposed"]:
        arguments |= {"transposed": True, "size": list(value.shape[2:])}
    if given["bias"] is not None:
        arguments["bias"] = Use(given["bias"], "rows")
    routine, order = _convolver(function, node), _channels_last(value.dim())
    if value.dtype in HALF_DTYPES:  # an epilogue would skip a rounding
        plan.nodes[node] = Request(routine, node, arguments, order, in_float32=True)
    else:
        plan.add_product(routine, node, arguments, order, channel_dim=1)


def _convolution_backward(plan: RoutinePlan, node: fx.Node, given: dict[str, Any]) -> None:
    """Each gradient is a call of its own. That of the input is the convolution with `transposed` turned over."""
    window, transposed = _window(given), given["transposed"]
    gradient, image, filters = given["grad_output"], given["input"], given["weight"]
    function = window and _convolution_function(filters.meta["val"], window, not transposed)
    dtype = image.meta["val"].dtype
    if not window or not function or dtype in plan.native:
        return
    is_dense = function == "convolution"
    if is_dense and window["groups"] > 1 and _group_width(filters.meta["val"], window, False) < NARROWEST_GROUP:
        return
    shape, order = image.meta["val"].shape, _channels_last(image.meta["val"].dim())
    of_input = _convolution_operands(function, window, gradient, filters)
    if not transposed:
        of_input |= {"transposed": True, "size": list(shape[2:])}
    wide, narrow = (gradient, image) if transposed else (image, gradient)
    of_filters = window | {"image": Use(wide, "any" if is_dense else "exact", order)}
    of_filters |= {"gradient": Use(narrow, "exact", order), "size": list(filters.meta["val"].shape)}
    for_filters = FilterGradient("filter_gradient" if is_dense else "depthwise_gradient", node.target)
    parts: list[Request | ChannelSum] = [
        Request(_convolver(function, node), node, of_input, order, in_float32=dtype in HALF_DTYPES),
        Request(for_filters, node, of_filters, tuple(range(len(shape))), in_float32=dtype in HALF_DTYPES),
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
    if transposed and any(stride > 1 and dilation > 1 for stride, dilation in steps):
        return None
    if function := depthwise_function(filters, window["groups"]):
        return function
    if len(steps) == 2 and min(window["dilation"]) > WIDEST_DILATION:
        return None
    if window["groups"] > 1 and _group_width(filters, window, transposed) < NARROWEST_GROUP:
        return None
    return "convolution"


def _convolver(function: str, node: fx.Node) -> Convolution:
    return (Convolution if function == "convolution" else Depthwise)(function, node.target)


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
    if "grad_out" not in given:
        given |= _shared_heads(given["key"], given["value"], plan.stored)
    query, key, value = (given[name].meta["val"] for name in ("query", "key", "value"))
    mask = given["attn_mask"]
    routine = _attention_routine(plan, node, given)
    # The lengths of a cache's keys and of its values are separate symbols. The routines compare them as they run.
    fits = same_numbers(key.shape[:2], value.shape[:2]) and same_numbers(query.shape[:1], key.shape[:1])
    if mask is not None:
        fits &= mask.meta["val"].dim() in (2, 4) and same_numbers(mask.meta["val"].shape[-1:], key.shape[2:3])
    has_rows = all(result.dim() == 3 or _equals(result.stride(-1), 1) for result in node.meta["val"])
    if routine and fits and has_rows and _equals(given["dropout_p"], 0) and not isinstance(given["scale"], fx.Node):
        arguments = {
            name: Use(each, "any" if name in ("logsumexp", "grad_out") else "rows")
            if isinstance(each, fx.Node)
            else each
            for name, each in given.items()
        }
        plan.nodes[node] = Request(routine, node, arguments)


def _shared_heads(key: fx.Node, value: fx.Node, stored: Collection[str]) -> dict[str, fx.Node]:
    keys, values = before_repeating(key, stored), before_repeating(value, stored)
    if keys and values and same_numbers(keys.meta["val"].shape[:2], values.meta["val"].shape[:2]):
        return {"key": keys, "value": values}
    return {}


def _attention_routine(plan: RoutinePlan, node: fx.Node, given: dict[str, Any]) -> Attention | None:
    query, is_backward = given["query"].meta["val"], "grad_out" in given
    if _at_most(query.shape[2], FEWEST_QUERIES - 1):
        thin = Attention("thin_attention", node.target, element=query.dtype)
        return None if is_backward or given["is_causal"] else thin
    if query.dtype in plan.native:
        return None
    return Attention("attention_backward" if is_backward else "attention", node.target)


def _channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def _tensors(node: fx.Node) -> Sequence[fx.Node]:
    return [each for each in node.all_input_nodes if isinstance(each.meta.get("val"), torch.Tensor)]


def _is_empty(node: fx.Node) -> bool:
    return any(_equals(size, 0) for size in node.meta["val"].shape)


def _may_sum_nothing(node: fx.Node, choose: Callable[..., None]) -> bool:
    """Whether the data can empty an operand and not the result. A routine with an empty result is not launched."""
    sizes = [size for each in _tensors(node) for size in each.meta["val"].shape]
    if choose is _matmul:
        sizes = [node.args[-1].meta["val"].size(-2)]  # type: ignore[union-attr]
    return any(is_from_data(size) and not is_certain(size > 0) for size in sizes)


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
