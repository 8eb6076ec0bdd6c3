"""The strides of results that torch's fake kernels lay out otherwise than its real ones."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

Rule = Callable[[Tensor, Sequence[Any]], Tensor]


def _as_in_a_product(result: Tensor, args: Sequence[Any]) -> Tensor:
    """Real binary kernels all order their result's dimensions by one rule. Fakes that take several steps lose it."""
    operands = [operand for operand in args[:2] if isinstance(operand, Tensor)]
    if len(operands) < 2 or all(operand.is_contiguous() for operand in operands):
        return result
    return result.new_empty_strided(result.shape, torch.mul(*operands).stride())


def _in_the_inputs_format(result: Tensor, args: Sequence[Any]) -> Tensor:
    """Channels-last if the input is nearest to that, and otherwise contiguous."""
    return result.contiguous(memory_format=suggest_memory_format(args[0])) if result.is_cpu else result


def _batch_normalised(result: Tensor, args: Sequence[Any]) -> Tensor:
    return result.contiguous() if result.is_cpu and args[0].is_contiguous() else _in_the_inputs_format(result, args)


def _rolled(result: Tensor, args: Sequence[Any]) -> Tensor:
    """On the CPU it is a `cat` of two pieces for each dimension."""
    rolled, shifts, dims = args[0], args[1], args[2] if len(args) > 2 else ()
    if not (result.is_cpu and dims and result.numel()) or suggest_memory_format(rolled) is torch.contiguous_format:
        return result
    for shift, dim in zip(shifts, dims):
        start = -shift % rolled.size(dim)
        rolled = torch.cat([rolled.narrow(dim, start, rolled.size(dim) - start), rolled.narrow(dim, 0, start)], dim)
    return rolled


def _contiguous(result: Tensor, args: Sequence[Any]) -> Tensor:
    return result.contiguous() if result.is_cpu else result


_BINARY = (
    *("copysign.Tensor", "div.Tensor_mode", "floor_divide", "logaddexp", "logaddexp2", "heaviside", "xlogy.Tensor"),
    *("special_xlog1py", "logical_and", "logical_or", "logical_xor", "native_dropout_backward"),
)
_BATCH_NORMS = (
    *("native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit.no_stats", "_batch_norm_with_update"),
    *("_native_batch_norm_legit_functional", "_native_batch_norm_legit_no_training", "_batch_norm_no_update"),
)
_RULES: dict[str, Rule] = {
    **dict.fromkeys(_BINARY, _as_in_a_product),
    **dict.fromkeys(_BATCH_NORMS, _batch_normalised),
    **dict.fromkeys(("native_group_norm", "channel_shuffle"), _in_the_inputs_format),
    **{f"{kind}_pad{rank}d": _in_the_inputs_format for kind in ("reflection", "replication") for rank in (2, 3)},
    **dict.fromkeys(("nll_loss2d_forward", "normal.Tensor_float", "normal.Tensor_Tensor"), _contiguous),
    "roll": _rolled,
}
LAYOUT_RULES = {f"aten::{name}": rule for name, rule in _RULES.items()}


def in_eager_layout(rule: Rule, result: Any, args: Sequence[Any]) -> Any:
    """Of several results, only the first is concerned."""
    return rule(result, args) if isinstance(result, Tensor) else (rule(result[0], args), *result[1:])
