"""ATen's CTC loss, as an op whose results have sizes that are known beforehand.

ATen's own also returns a table for the backward pass, whose width is that of the longest target. Here the backward
pass works that table out again.
"""

from typing import Any

import torch
from torch import Tensor

_library = torch.library.Library("compile_explorer", "FRAGMENT")
_ARGUMENTS = "Tensor scores, Tensor targets, Tensor input_lengths, Tensor target_lengths, int blank, bool zero_infinity"
_library.define(f"ctc_loss({_ARGUMENTS}) -> Tensor")
_library.define(f"ctc_loss_backward(Tensor grad, {_ARGUMENTS}) -> Tensor")

negative_log_likelihoods = torch.ops.compile_explorer.ctc_loss.default


@torch.library.impl(_library, "ctc_loss", "CompositeExplicitAutograd")
def _losses(*arguments: Any) -> Tensor:
    return torch.ops.aten._ctc_loss.Tensor(*arguments)[0]


@torch.library.impl(_library, "ctc_loss_backward", "CompositeExplicitAutograd")
def _gradient(grad: Tensor, *arguments: Any) -> Tensor:
    losses, table = torch.ops.aten._ctc_loss.Tensor(*arguments)
    return torch.ops.aten._ctc_loss_backward.Tensor(grad, *arguments[:4], losses, table, *arguments[4:]).contiguous()


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return torch.ops.compile_explorer.ctc_loss_backward(grad, *ctx.saved_tensors, *ctx.options), *[None] * 5


def _no_second_derivative(ctx: Any, grad: Tensor) -> None:
    raise NotImplementedError("the derivative for '_ctc_loss_backward' is not implemented")


_FORWARD, _BACKWARD = "compile_explorer::ctc_loss", "compile_explorer::ctc_loss_backward"
torch.library.register_fake(_FORWARD, lambda scores, *rest: scores.new_empty([scores.size(1)]), lib=_library)
torch.library.register_fake(_BACKWARD, lambda grad, scores, *rest: scores.new_empty(scores.shape), lib=_library)
torch.library.register_autograd(_FORWARD, _backward, setup_context=_keep, lib=_library)
torch.library.register_autograd(_BACKWARD, _no_second_derivative, lib=_library)
