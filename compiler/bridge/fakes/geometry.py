"""The one key by which results of fake ops are remembered, and the one way in which they are made again.

A call on fakes costs 0.1 to 5 ms. Making a fake from its geometry costs about 20 µs, and from a meta tensor 10.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from compiler.bridge.dispatcher import FakeTensor, FakeTensorMode, on_meta_device
from compiler.bridge.symbolic import SYMBOLIC, expression_key

Size = int | torch.SymInt
NumberKey = Callable[[Any], Hashable]
_META = torch.device("meta")


class Geometry(NamedTuple):
    """All that a shape rule can see of a dense tensor."""

    shape: Sequence[Size]
    strides: Sequence[Size]
    dtype: torch.dtype
    device: torch.device
    offset: Size = 0
    is_conj: bool = False
    is_neg: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Geometry":
        device = tensor.fake_device if isinstance(tensor, FakeTensor) else tensor.device
        offset = tensor.storage_offset()
        return cls(tensor.shape, tensor.stride(), tensor.dtype, device, offset, tensor.is_conj(), tensor.is_neg())

    def with_numbers(self, change: Callable[[Any], Any]) -> "Geometry":
        shape, strides, dtype, device, offset, *flags = self
        return Geometry((*map(change, shape),), (*map(change, strides),), dtype, device, change(offset), *flags)


def geometry_key(tensor: torch.Tensor, number_key: NumberKey = expression_key) -> Geometry:
    """Hashable, and equal for tensors that no shape rule can tell apart. It adds no guard."""
    geometry = Geometry.of(tensor)
    is_static = isinstance(tensor, FakeTensor) and not tensor._has_symbolic_sizes_strides
    return geometry if is_static else geometry.with_numbers(number_key)


def arguments_key(
    value: Any, tensor_key: Callable[[torch.Tensor], Hashable], number_key: NumberKey = expression_key
) -> Any:
    """A key for nested arguments. Types count, since 1 and 1.0 promote differently, and `x[[0]]` is not `x[0,]`."""

    def key(value: Any) -> Any:
        kind = type(value)
        if kind is int or value is None:
            return value
        if isinstance(value, torch.Tensor):
            return tensor_key(value)
        if isinstance(value, (list, tuple)):
            return kind, *map(key, value)
        if kind is slice:
            return kind, key(value.start), key(value.stop), key(value.step)
        return kind, number_key(value) if kind in SYMBOLIC else value

    return key(value)


def meta_tensor(geometry: Geometry, storage: torch.UntypedStorage | None = None) -> torch.Tensor:
    """Without a storage it has one of its own, and starts at its beginning."""
    with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
        if storage is None:
            meta = torch.empty_strided(geometry.shape, geometry.strides, dtype=geometry.dtype, device=_META)
        else:
            meta = torch.empty(0, dtype=geometry.dtype, device=_META)
            meta.set_(storage, geometry.offset, geometry.shape, geometry.strides)  # type: ignore[call-overload]
    if geometry.is_conj or geometry.is_neg:
        torch._C._set_conj(meta, geometry.is_conj)
        torch._C._set_neg(meta, geometry.is_neg)
    return meta


def fake_of(mode: FakeTensorMode, meta: torch.Tensor, device: torch.device) -> FakeTensor:
    """A fake with the geometry and the storage of a meta tensor, and a version counter of its own."""
    blanks = vars(mode).setdefault("blank_attributes", {})
    with torch._C._DisableTorchDispatch():
        if (blank := blanks.get(device)) is None:
            fake = FakeTensor(mode, meta.data, device)
            if fake.fake_device == device:
                blanks[device] = dict(vars(fake))
            return fake
        # The constructor spends four fifths of its time on checking and setting attributes that are always the same.
        fake = torch.Tensor._make_subclass(FakeTensor, meta.data, dispatch_device=True, device_for_backend_keys=device)
    torch._C._set_warn_deprecated_on_mutable_data_ptr(fake)
    vars(fake).update(blank)
    return fake


def new_fake(mode: FakeTensorMode, geometry: Geometry, storage: torch.UntypedStorage | None = None) -> FakeTensor:
    return fake_of(mode, meta_tensor(geometry, storage), geometry.device)


def take_geometry(tensor: torch.Tensor, source: torch.Tensor) -> None:
    """Give a fake tensor the sizes, strides and offset of another, as an in-place view op would."""
    with (
        torch._C._DisableTorchDispatch(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
        on_meta_device(source.fake_mode),  # type: ignore[attr-defined]
    ):
        tensor.set_(source.untyped_storage(), source.storage_offset(), source.shape, source.stride())
