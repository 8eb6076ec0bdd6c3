"""What can be told of a torch-level op from its target and its name."""

import functools
import operator
from typing import Any

import torch

from compiler.bridge.tracing_fakes import FakeTensor

# Their other arguments, if any, are not operands.
CONVERSIONS = frozenset({
    "to", "type_as", "float", "double", "half", "bfloat16", "long", "int", "bool", "detach", "clone", "zeros_like",
    "ones_like", "full_like",
})  # fmt: skip
_UNTAGGED = frozenset({
    "where", "softplus", "log_sigmoid", "leaky_relu", "elu", "gelu", "hardtanh", "clip", "square", "isfinite",
    "subtract", "multiply", "divide", "floor_divide", "masked_fill",
})  # fmt: skip


@functools.cache
def is_elementwise(target: Any, name: str) -> bool:
    """Whether some form of it is: `max` is with two tensors, so the caller must look at the result's shape too."""
    if getattr(operator, name, None) is target:
        return "matmul" not in name and "item" not in name
    packet = getattr(torch.ops.aten, name, None)
    tags = {tag for overload in packet.overloads() for tag in getattr(packet, overload).tags} if packet else set()
    return name in _UNTAGGED or (torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags)


def is_mask(item: Any) -> bool:
    return type(item) is FakeTensor and item.dtype is torch.bool and item.ndim > 0


def name_of_op(node: torch.fx.Node) -> str:
    """Empty for an input."""
    return str(node.target) if node.op == "call_method" else getattr(node.target, "__name__", "")
