"""Sizes, strides and dtypes of results, asked of torch's fake tensors once for each distinct question.

Layers of a model repeat, so most questions do. A repeat costs a dictionary look-up, with symbolic sizes too.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.fx import Node

from compiler.bridge.dispatcher import FakeTensor, FakeTensorMode, OpOverload
from compiler.bridge.fakes.geometry import Geometry, fake_of, geometry_key, meta_tensor
from compiler.bridge.symbolic import SYMBOLIC, expression_key, is_unknown, note_sizes
from compiler.graph.operators import SEQUENCES, map_leaves
from compiler.graph.unsupported import Unsupported


class Metadata:
    """Hands out *descriptions*: fake tensors, one for each geometry, that nothing mutates and autograd never sees."""

    def __init__(self, fake_mode: FakeTensorMode) -> None:
        self.fake_mode = fake_mode
        self._descriptions: dict[Geometry, torch.Tensor] = {}
        self._twins: dict[int, torch.Tensor] = {}
        self._answers: dict[tuple[Any, ...], Any] = {}

    def describe(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise Unsupported(f"the graph makes or takes a tensor that is not dense ({tensor.layout})")
        if any(map(is_unknown, tensor.shape)):
            raise Unsupported("the size of a tensor depends on data")
        key = geometry_key(tensor)
        if (description := self._descriptions.get(key)) is None:
            note_sizes(tensor.shape)
            storage = tensor.untyped_storage() if isinstance(tensor, FakeTensor) else None
            twin = meta_tensor(Geometry.of(tensor), storage)
            description = self._descriptions[key] = fake_of(self.fake_mode, twin, key.device)
            self._twins[id(description)] = twin
        return description

    def instance(self, description: torch.Tensor) -> torch.Tensor:
        """A new fake tensor that the traced program may hold and change."""
        return fake_of(self.fake_mode, self._twins[id(description)], description.fake_device)  # type: ignore[attr-defined]

    def infer(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Describe the result of an op that writes nothing, from descriptions of its tensor arguments."""
        key = (op, argument_key(args), argument_key(kwargs), torch.get_default_dtype())
        if key not in self._answers:
            self._answers[key] = map_leaves(self._describe_leaf, op(*args, **kwargs))
        return self._answers[key]

    def _describe_leaf(self, value: Any) -> Any:
        if is_unknown(value):
            raise Unsupported("a number that depends on data is read out of a tensor")
        return self.describe(value) if isinstance(value, torch.Tensor) else value


def argument_key(value: Any) -> Any:
    """Tensors count by identity and numbers by type and bits: 1, 1.0 and True differ, as do 0.0 and -0.0."""
    kind = type(value)
    if kind is int or kind is Node or value is None:
        return value
    if kind is FakeTensor:
        return ("tensor", id(value))
    if isinstance(value, SEQUENCES):
        return tuple([argument_key(item) for item in value])
    if isinstance(value, torch.Tensor):
        return ("tensor", id(value))
    if isinstance(value, dict):
        return tuple([(name, argument_key(item)) for name, item in value.items()])
    if isinstance(value, SYMBOLIC):
        return (kind, expression_key(value))
    if isinstance(value, float | complex | bool):
        return (kind, repr(value))
    return value if isinstance(value, Hashable) else ("object", id(value))
