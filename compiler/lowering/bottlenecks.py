"""Joins a depthwise convolution with the 1x1 convolutions before and after it, into one call of its routine.

The images between them then never leave the cache. That pays where those images are large and the weights, which
are read again for each band of rows, are small: in the early blocks of MobileNet and its kin.
"""

import math
from dataclasses import replace
from typing import Any

from torch import fx

from compiler.lowering.routine_plan import Request, RoutinePlan, Use
from compiler.lowering.routines import Depthwise

MOST_WEIGHTS = 16 * 1024
FEWEST_FLOATS_IN_AN_IMAGE = 96 * 1024
_WINDOW = {"stride": [1, 1], "padding": [0, 0], "dilation": [1, 1], "groups": 1}


def join_bottlenecks(plan: RoutinePlan) -> None:
    last_nodes = {each.node: last for last, each in plan.nodes.items() if isinstance(each, Request)}
    for last in list(last_nodes.values()):
        request = plan.nodes[last]
        if not isinstance(request, Request) or not isinstance(request.routine, Depthwise):
            continue
        image = request.arguments["image"].node
        if request.arguments.get("transposed") or request.in_float32 or not _is_large(image):
            continue
        before = plan.nodes.get(image)
        if _is_small_pointwise(before) and isinstance(before, Request) and _feeds_only(image, before, request, plan):
            arguments = request.arguments | _stage("before", before) | {"image": _gapless_image(before)}
            absorbed = (*before.absorbed, request.node, *request.absorbed)
            request = replace(request, node=before.node, arguments=arguments, absorbed=absorbed)
            plan.nodes |= {image: None, last: request}
        end = last_nodes.get(next(iter(last.users), None))  # type: ignore[arg-type]
        after = plan.nodes[end] if end else None
        if (
            end
            and _is_small_pointwise(after)
            and isinstance(after, Request)
            and _feeds_only(last, request, after, plan)
        ):
            absorbed = (*request.absorbed, after.node, *after.absorbed)
            joined = replace(request, arguments=request.arguments | _stage("after", after), absorbed=absorbed)
            plan.nodes |= {last: None, end: joined}


def _is_large(image: fx.Node) -> bool:
    """An image of symbolic size may well be."""
    sizes = image.meta["val"].shape[1:]
    is_static = all(type(size) is int for size in sizes)
    return len(sizes) == 3 and (not is_static or math.prod(sizes) >= FEWEST_FLOATS_IN_AN_IMAGE)


def _is_small_pointwise(request: Any) -> bool:
    if not isinstance(request, Request) or request.routine.function != "convolution":
        return False
    given = request.arguments
    shape = given["filters"].node.meta["val"].shape
    is_plain = not given.get("transposed") and all(repr(given[name]) == repr(value) for name, value in _WINDOW.items())
    return is_plain and tuple(shape[2:]) == (1, 1) and math.prod(shape) <= MOST_WEIGHTS


def _feeds_only(value: fx.Node, producer: Request, consumer: Request, plan: RoutinePlan) -> bool:
    """Whether nothing needs `value` but the consumer, as its image. A residual needs its sum to be in memory."""
    uses = [name for name, use in consumer.arguments.items() if isinstance(use, Use) and use.node is value]
    is_private = len(value.users) == 1 and uses == ["image"] and value.name not in plan.stored
    return is_private and "residual" not in producer.arguments


def _stage(prefix: str, request: Request) -> dict[str, Any]:
    own = {name: value for name, value in request.arguments.items() if name != "image" and name not in _WINDOW}
    return {f"{prefix}_{name}": value for name, value in own.items()}


def _gapless_image(request: Request) -> Use:
    return replace(request.arguments["image"], need="exact")
