"""Questions put to an autograd graph, the same for fake tensors and for real ones."""

import contextlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch


def vector_jacobian_product(
    outputs: Sequence[torch.Tensor],
    tangents: Sequence[torch.Tensor],
    inputs: Sequence[Any],
    stops: Sequence[torch.Tensor] = (),
    create_graph: bool = False,
) -> list[torch.Tensor | None]:
    """The gradients of `inputs`, then of `stops`. No gradient flows on from a stop."""
    with contextlib.ExitStack() as stack:
        for stop in stops:
            stack.enter_context(stop.grad_fn.register_prehook(_withholding(stop.output_nr)))  # type: ignore[union-attr, arg-type]
        targets = [*inputs, *stops]
        return list(torch.autograd.grad(outputs, targets, tangents, True, create_graph, allow_unused=True))


def _withholding(position: int) -> Any:
    return lambda gradients: tuple(None if index == position else item for index, item in enumerate(gradients))


def edge_key(tensor: torch.Tensor) -> Hashable:
    """Names the place in the autograd graph where the gradient of `tensor` arrives, as of now."""
    return id(tensor) if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)


def nearest(tensor: torch.Tensor, landmarks: Mapping[Hashable, Any]) -> set[Any]:
    """The landmarks that the gradient of `tensor` reaches without passing another."""
    found, seen, pending = set(), {tensor.grad_fn}, [tensor.grad_fn]
    while pending:
        for node, position in pending.pop().next_functions:  # type: ignore[union-attr]
            key = id(node.variable) if hasattr(node, "variable") else (node, position)  # type: ignore[union-attr]
            if key in landmarks:
                found.add(landmarks[key])
            elif node is not None and node not in seen:
                seen.add(node)
                pending.append(node)
    return found
