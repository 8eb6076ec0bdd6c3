"""Torch functions that a trace runs in another way, because of what autograd would make of them."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from compiler.bridge.dispatcher import without_onednn
from compiler.graph.attention import attention_on_four_dimensions
from compiler.graph.operators import aten


def stand_in(function: Any) -> Callable[..., Any]:
    """`function` itself, unless it has a stand-in with the same results and gradients."""
    return _STAND_INS.get(id(function), function)


def _lstm_without_onednn(*args: Any, **kwargs: Any) -> Any:
    """oneDNN's LSTM saves a workspace whose size only a real run can tell, so training goes cell by cell."""
    if not torch.is_grad_enabled():
        return torch.lstm(*args, **kwargs)
    with without_onednn():
        return torch.lstm(*args, **kwargs)


def _index_fill_by_mask(input: torch.Tensor, dim: int, index: torch.Tensor, value: Any) -> torch.Tensor:
    """Autograd finds the gradient of `value` from the distinct indices, whose number depends on the data."""
    learns = isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled()
    if not learns or value.dim() != 0 or (value.dtype, value.device) != (input.dtype, input.device):
        return torch.index_fill(input, dim, index, value)
    filled = torch.zeros_like(input, dtype=torch.bool).index_fill(dim, index, True)
    return torch.where(filled, value, input)


def _with_masked_rows(x: torch.Tensor, indices: Any, values: Any, accumulate: bool) -> torch.Tensor | None:
    """`x` after `x[mask] = values`, if every chosen place gets the same values: that needs no list of the places."""
    indices = indices if isinstance(indices, tuple | list) else (indices,)
    if len(indices) != 1 or not all(isinstance(each, torch.Tensor) for each in (x, indices[0], values)):
        return None
    (mask,), rest = indices, x.shape[indices[0].dim() :]
    is_mask = mask.dtype == torch.bool and mask.dim() > 0 and mask.shape == x.shape[: mask.dim()]
    is_row = values.dim() <= len(rest) and all(own in (1, size) for own, size in zip(values.shape[::-1], rest[::-1]))
    if not is_mask or not is_row or values.dtype != x.dtype or not x.device == mask.device == values.device:
        return None
    return torch.where(mask.view(*mask.shape, *[1] * len(rest)), x + values if accumulate else values, x)


def _index_put(input: torch.Tensor, indices: Any, values: Any, accumulate: bool = False) -> torch.Tensor:
    result = _with_masked_rows(input, indices, values, accumulate)
    return (
        torch.index_put(input, indices, values, accumulate) if result is None else torch.empty_like(input).copy_(result)
    )


def _set_item(target: Any, index: Any, values: Any) -> None:
    result = None if isinstance(index, list) else _with_masked_rows(target, index, values, accumulate=False)
    if result is None:
        target[index] = values
    else:
        target.copy_(result)


# By id, since a captured target need not be hashable.
_STAND_INS: dict[int, Callable[..., Any]] = {
    id(torch.nn.functional.scaled_dot_product_attention): attention_on_four_dimensions,
    id(aten.scaled_dot_product_attention.default): attention_on_four_dimensions,
    id(torch.index_put): _index_put,
    id(torch.Tensor.index_put): _index_put,
    id(operator.setitem): _set_item,
    id(torch.lstm): _lstm_without_onednn,
    id(torch.index_fill): _index_fill_by_mask,
    id(torch.Tensor.index_fill): _index_fill_by_mask,
}
