"""What a call's arguments looked like, kept without keeping the arguments."""

import weakref
from typing import Any, NamedTuple

import torch

from compiler.guards.sources import name_of
from compiler.records.errors import CompilerError
from compiler.tracer.values import SCALARS

DEEPEST = 3  # containers are described this far down,
LONGEST = 64  # and up to this many items

_new, _TENSORS, _STRIDED = tuple.__new__, (torch.Tensor, torch.nn.Parameter), torch.strided


class TensorSpec(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool


class ObjectSpec(NamedTuple):
    name: str
    reference: Any  # weak, or None


class Signature(NamedTuple):
    args: tuple
    kwargs: dict[str, Any]
    grad_enabled: bool

    def text(self) -> str:
        return ", ".join([*map(_text, self.args), *(f"{name}={_text(spec)}" for name, spec in self.kwargs.items())])

    def example(self, make: Any = torch.empty_strided) -> tuple[tuple, dict[str, Any]]:
        """Arguments of this signature. By default no page of the tensors' memory is ever touched."""
        return _example(self.args, make), _example(self.kwargs, make)


def signature_of(args: tuple, kwargs: dict[str, Any]) -> Signature:
    """This runs at every call of an entry with symbolic sizes, so it skips the named tuples' Python constructors."""
    named = {name: _spec(value) for name, value in kwargs.items()} if kwargs else {}
    return _new(Signature, (tuple(map(_spec, args)), named, torch.is_grad_enabled()))


def _spec(value: Any, depth: int = 0) -> Any:
    kind = type(value)
    if kind in _TENSORS and value.layout is _STRIDED and not value.is_nested:
        return _new(TensorSpec, (value.shape, value.stride(), value.dtype, value.device, value.requires_grad))
    if kind in SCALARS or kind is torch.dtype or kind is torch.device or kind is torch.Size:
        return value
    if kind in (tuple, list, dict) and depth < DEEPEST and len(value) <= LONGEST:
        if kind is not dict:
            return kind([_spec(item, depth + 1) for item in value])
        if all(type(key) in SCALARS for key in value):
            return {key: _spec(item, depth + 1) for key, item in value.items()}
    return ObjectSpec(kind.__name__, weakref.ref(value) if kind.__weakrefoffset__ else None)


def _text(spec: Any) -> str:
    kind = type(spec)
    if kind is TensorSpec:
        device = "" if spec.device.type == "cpu" else f" on {spec.device}"
        return f"{str(spec.dtype).removeprefix('torch.')}{list(spec.shape)}{device}"
    if kind is ObjectSpec:
        return spec.name
    if kind is dict:
        return "{" + ", ".join(f"{key!r}: {_text(item)}" for key, item in spec.items()) + "}"
    if kind is tuple or kind is list:
        return ("({})" if kind is tuple else "[{}]").format(", ".join(map(_text, spec)))
    return name_of(spec)


def _example(spec: Any, make: Any) -> Any:
    kind = type(spec)
    if kind is TensorSpec:
        return make(spec.shape, spec.strides, dtype=spec.dtype, device=spec.device).requires_grad_(spec.requires_grad)
    if kind is ObjectSpec:
        if spec.reference is None or (value := spec.reference()) is None:
            raise CompilerError(f"a recorded call took a {spec.name}, which no longer exists and cannot be made up")
        return value
    if kind is dict:
        return {key: _example(item, make) for key, item in spec.items()}
    return kind([_example(item, make) for item in spec]) if kind is tuple or kind is list else spec
