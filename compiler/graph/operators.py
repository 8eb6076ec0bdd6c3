"""What the passes need to know about an ATen op, read from its schema, tags and name."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from compiler.bridge.data_ops import read_integer
from compiler.bridge.dispatcher import OpOverload, name_of, schema_of
from compiler.bridge.versions import aten as aten
from compiler.flow.constructs import Construct

HasLowering = Callable[[Any], bool]

SEQUENCES = (list, tuple)  # as a union, it would be made anew at each test
_CONTAINERS = (list, tuple, dict)

# Their schemas promise a fresh tensor, to spare autograd the bookkeeping, but they return aliases.
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_CHECK_AN_INDEX = {
    *("index", "index_put", "_index_put_impl", "index_select", "index_add", "index_copy", "index_fill"),
    *("index_reduce", "gather", "scatter", "scatter_add", "scatter_reduce", "take", "put", "masked_scatter"),
    *("embedding", "_embedding_bag", "_embedding_bag_forward_only", "nll_loss_forward", "nll_loss2d_forward"),
    *("max_unpool2d", "max_unpool3d", "binary_cross_entropy", "multi_margin_loss"),
}
_CHECK_AN_INTEGER_DIVISOR = {"div", "floor_divide", "remainder", "fmod"}
_CONTRACTIONS = {"mm", "bmm", "addmm", "baddbmm", "convolution", "convolution_backward"}


@functools.cache
def is_view(op: Any) -> bool:
    return isinstance(op, OpOverload) and (op.is_view or name_of(op) in _UNDECLARED_VIEWS)


@functools.cache
def is_contraction(op: Any) -> bool:
    """Matmul, convolution and attention: what the libraries do best, so it is kept whole."""
    return isinstance(op, OpOverload) and (name_of(op) in _CONTRACTIONS or "_attention" in name_of(op))


@functools.cache
def is_random(op: Any) -> bool:
    """Attention carries the tag because it can drop out; `draws_random` looks at its arguments too."""
    return isinstance(op, OpOverload) and torch.Tag.nondeterministic_seeded in op.tags


def draws_random(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether this call may advance one of torch's generators. Foreign code may, for all that we know."""
    if is_random(op):
        return named_arguments(op, args, kwargs).get("dropout_p", 1) != 0
    return op.draws if isinstance(op, Construct) else is_foreign(op)


@functools.cache
def is_foreign(op: Any) -> bool:
    """Code that is neither torch's nor ours, and so may do anything."""
    if isinstance(op, OpOverload):
        return op.namespace not in ("aten", "prims", "compile_explorer")
    return op is not operator.getitem


@functools.cache
def is_gpu_attention(op: Any) -> bool:
    """One of the fused kernels for attention on a GPU, or its gradient."""
    kernels = [f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")]
    return isinstance(op, OpOverload) and name_of(op).removesuffix("_backward") in kernels


def is_attention_seed(node: fx.Node) -> bool:
    """Whether a backward graph's input is part of the random state of a GPU's attention.

    Its fake is always on the GPU. The real one may be on the CPU, and the kernel then reads it from the host.
    """
    value = node.meta.get("val")
    is_integer = isinstance(value, torch.Tensor) and value.dtype == torch.int64 and not value.dim()
    return is_integer and bool(node.users) and all(is_gpu_attention(user.target) for user in node.users)


def has_effect(node: fx.Node) -> bool:
    """Whether the node does more than compute its result, so that it runs once, in its place, used or not."""
    if node.op != "call_function":
        return False
    returns_nothing = isinstance(node.target, OpOverload) and not schema_of(node.target).returns
    return returns_nothing or node.target is read_integer or draws_random(node.target, node.args, node.kwargs)


def can_fail_on_data(node: fx.Node, has_lowering: HasLowering) -> bool:
    op = node.target
    if not isinstance(op, OpOverload) or is_view(op) or is_contraction(op):
        return isinstance(op, Construct)
    if name_of(op) in _CHECK_AN_INTEGER_DIVISOR:
        divisor = node.args[1]
        return not node.meta["val"].is_floating_point() and not (isinstance(divisor, int) and divisor != 0)
    if name_of(op) in _CHECK_AN_INDEX:
        return True
    reads_data = bool(node.all_input_nodes)
    return reads_data and not has_lowering(op) and not {torch.Tag.pointwise, torch.Tag.core} & set(op.tags)


def named_arguments(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument by its name in the schema, defaults included."""
    formals = schema_of(op).arguments
    named = {formal.name: formal.default_value for formal in formals if formal.has_default_value()}
    return named | dict(zip((formal.name for formal in formals), args)) | kwargs


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, SEQUENCES):
        for item in value:
            yield from tensors_in(item)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` throughout an op's arguments or results."""
    if isinstance(value, SEQUENCES):
        items = [map_leaves(function, item) if isinstance(item, _CONTAINERS) else function(item) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if isinstance(value, dict):
        return {name: map_leaves(function, item) for name, item in value.items()}
    return function(value)
