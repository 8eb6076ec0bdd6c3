"""Ops whose result's size depends on data, written as the read of an integer and ops that are given that size."""

from __future__ import annotations

import functools
import inspect
import operator
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from compiler.bridge import data_ops
from compiler.bridge.expressions import assume, is_from_data
from compiler.bridge.tracing_fakes import FakeTensor, storage_id
from compiler.tracer.breaks import Break
from compiler.tracer.data_sizes import numbers_in
from compiler.tracer.op_kinds import is_mask
from compiler.tracer.value_ops import masks_fit
from compiler.tracer.values import Decline

if TYPE_CHECKING:
    from compiler.tracer.tracer import Tracer

_NEED_ELEMENTS = re.compile(r"(?P<batched>conv[123_]|pool|upsample|interpolate)|attention|(batch|instance|group)_norm")
_VIEW_IF_POSSIBLE = frozenset({"contiguous", "reshape", "reshape_as", "flatten", "ravel", "to"})


def record(tracer: Tracer, name: str, args: Sequence[Any], kwargs: dict[str, Any], refusal: Break) -> Any:
    """The op's result, or Decline."""
    rewrite = _REWRITES.get(name)
    if name == "arange" and _counts_from_zero(*args):
        args = args[1:2] or args
    if rewrite is None or not (args and type(args[0]) is FakeTensor and tracer.data_sizes.are_allowed()):
        return Decline
    try:
        inspect.signature(rewrite).bind(None, *args, **kwargs)
    except TypeError:
        return Decline
    return rewrite(_Sizer(tracer, refusal), *args, **kwargs)


def record_given_sizes(tracer: Tracer, target: Any, args: Sequence[Any], kwargs: dict[str, Any], name: str) -> Any:
    """Any op, once the graph has read an integer."""
    if name == "setitem" and numbers_in(args[2]):  # it may have a row for each place that a mask selects
        written = record(tracer, name, args, kwargs, Break("size", "indexing with a mask"))
        if written is not Decline:
            return written
    _assume_filled(name, args, kwargs)
    result = tracer.recorder.record(target, args, kwargs, name)
    _note_copy(tracer, name, args[0] if args else kwargs.get("input"), result)
    return result


def _assume_filled(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Eager chooses other kernels for these ops on empty tensors, or refuses them. An empty batch it mostly takes."""
    if found := _NEED_ELEMENTS.search(name):
        tensors = [value for value in (*args, *kwargs.values()) if type(value) is FakeTensor]
        for position, tensor in enumerate(tensors):
            has_batch = not position and bool(found["batched"]) and tensor.ndim > 3
            for size in filter(is_from_data, tensor.shape[has_batch:]):
                assume(size > 0)


def _note_copy(tracer: Tracer, name: str, source: Any, result: Any) -> None:
    """`contiguous` and its kin copy where the fakes cannot tell that a view would do. With real sizes one may."""
    is_copy = type(source) is type(result) is FakeTensor and storage_id(source) != storage_id(result)
    if is_copy and name in _VIEW_IF_POSSIBLE and source.dtype is result.dtype and numbers_in([source, result]):
        tracer.copies.add(storage_id(source), result, Break("size", name))


class _Sizer:
    def __init__(self, tracer: Tracer, refusal: Break) -> None:
        self.tracer, self.call, self._refusal = tracer, tracer.call, refusal

    def integer(self, scalar: FakeTensor, most: Any = None) -> Any:
        return self.tracer.data_sizes.integer(scalar, self._refusal, most)

    def length(self, scalar: FakeTensor) -> Any:
        number = self.integer(scalar)
        assume(number >= 0)
        return number

    def positions(self, mask: FakeTensor) -> FakeTensor:
        count = self.tracer.data_sizes.count(mask, self._refusal)
        return self.tracer.recorder.record(data_ops.positions, (self.call(Tensor.detach, mask), count), {}, "nonzero")

    def columns(self, mask: FakeTensor) -> tuple:
        found = self.positions(mask)
        return tuple(self.call(Tensor.select, found, 1, dim) for dim in range(mask.ndim))

    def is_tracked(self, fake: FakeTensor) -> bool:
        return fake.requires_grad and self.tracer.recorder.modes.grad


def _nonzero(sizer: _Sizer, input: FakeTensor, *, as_tuple: Any = False) -> Any:
    if not input.ndim or input.is_complex() or type(as_tuple) is not bool:
        return Decline
    return sizer.columns(input) if as_tuple else sizer.positions(input)


def _index(function: Any, sizer: _Sizer, source: FakeTensor, key: Any, *value: Any) -> Any:
    """Eager too puts the positions in the place of each mask."""
    items = tuple(sizer.tracer.items_of(key)) if type(key) is tuple else (key,)
    if not any(map(is_mask, items)) or not masks_fit(sizer.tracer, source, items):
        return Decline
    index = [column for item in items for column in (sizer.columns(item) if is_mask(item) else [item])]
    return sizer.call(function, source, tuple(index), *value)


def _masked_select(sizer: _Sizer, input: FakeTensor, mask: Any) -> Any:
    if type(mask) is FakeTensor and not mask.ndim:
        mask = sizer.call(Tensor.unsqueeze, mask, 0)
    if not is_mask(mask) or mask.device != input.device:
        return Decline
    if not sizer.tracer.equal(input.shape, mask.shape):
        input, mask = sizer.call(torch.broadcast_tensors, input, mask)
    return sizer.call(operator.getitem, input, sizer.columns(mask))


def _distinct(
    consecutive: bool, sizer: _Sizer, input: FakeTensor, wants_inverse: Any, wants_counts: Any, dim: Any
) -> Any:
    has_dim = type(dim) is int and -input.ndim <= dim < input.ndim and input.ndim > 1
    is_flat = dim is None
    if not (has_dim or is_flat) or sizer.is_tracked(input) or {type(wants_inverse), type(wants_counts)} != {bool}:
        return Decline
    rows = sizer.call(Tensor.flatten, input) if is_flat else sizer.call(Tensor.movedim, input, dim, 0)
    values, inverse, counts, found = sizer.tracer.recorder.record(data_ops.distinct, (rows, consecutive), {}, "unique")
    length = sizer.integer(found, rows.size(0))
    results = [sizer.call(_first_rows, values, length, dim)]
    results += [sizer.call(_shaped_like, inverse, input) if is_flat else inverse] if wants_inverse else []
    results += [sizer.call(_first_rows, counts, length, None)] if wants_counts else []
    return tuple(results) if len(results) > 1 else results[0]


def _first_rows(padded: Tensor, length: int, dim: int | None) -> Tensor:
    rows = padded[:length].clone()
    return rows if dim is None else rows.movedim(0, dim)


def _shaped_like(flat: Tensor, like: Tensor) -> Tensor:
    return flat.view(like.shape).clone()


def _unique(
    sizer: _Sizer, input: FakeTensor, sorted: Any = True, return_inverse: Any = False, return_counts: Any = False,
    dim: Any = None,
) -> Any:  # fmt: skip
    return _distinct(False, sizer, input, return_inverse, return_counts, dim) if sorted is True else Decline


def _unique_consecutive(
    sizer: _Sizer, input: FakeTensor, return_inverse: Any = False, return_counts: Any = False, dim: Any = None
) -> Any:
    return _distinct(True, sizer, input, return_inverse, return_counts, dim)


def _bincount(sizer: _Sizer, input: FakeTensor, weights: Any = None, minlength: Any = 0) -> Any:
    is_weight = type(weights) is FakeTensor and weights.dtype in (torch.float32, torch.float64) and weights.ndim == 1
    if not (weights is None or (is_weight and not sizer.is_tracked(weights))):
        return Decline
    if input.ndim != 1 or input.dtype not in (torch.int32, torch.int64) or sizer.tracer.type_of(minlength) is not int:
        return Decline
    if is_from_data(minlength) or sizer.call(operator.lt, minlength, 0):
        return Decline
    length = sizer.integer(sizer.call(_bins_needed, input, minlength))
    assume(length >= sizer.tracer.numbers.for_size(minlength))
    return sizer.call(_counted, input, weights, length)


def _bins_needed(values: Tensor, least: int) -> Tensor:
    return torch.cat([values.long() + 1, values.new_full([1], least, dtype=torch.int64)]).max()


def _counted(values: Tensor, weights: Tensor | None, length: int) -> Tensor:
    """A negative value fails as an index, as it does in eager."""
    if weights is None:
        weights = torch.ones_like(values, dtype=torch.int64)
    elif not values.numel():  # eager then gives integers
        return torch.bincount(values, weights)
    return weights.new_zeros(length).index_add_(0, values, weights)


def _repeat_interleave(sizer: _Sizer, input: FakeTensor, repeats: Any = None, dim: Any = None) -> Any:
    counts = input if repeats is None else repeats
    if type(counts) is not FakeTensor or counts.dtype not in (torch.int32, torch.int64) or counts.ndim > 1:
        return Decline
    if repeats is None:
        return sizer.call(torch.repeat_interleave, input, output_size=sizer.length(sizer.call(Tensor.sum, counts)))
    total = sizer.length(sizer.call(_repeated_length, input, counts, dim))
    return sizer.call(torch.repeat_interleave, input, counts, dim, output_size=total)


def _repeated_length(input: Tensor, repeats: Tensor, dim: int | None) -> Tensor:
    return repeats.expand(input.numel() if dim is None else input.size(dim)).sum()


def _one_hot(sizer: _Sizer, tensor: FakeTensor, num_classes: Any = -1) -> Any:
    if num_classes != -1 or tensor.dtype is not torch.int64:
        return Decline
    largest = sizer.length(sizer.call(Tensor.max, tensor))
    return sizer.call(torch.nn.functional.one_hot, tensor, largest + 1)


def _counts_from_zero(start: Any = None, end: Any = None, *step: Any) -> bool:
    return all(type(each) is int for each in (start, *step)) and (start, *step) in ((0,), (0, 1))


def _arange(sizer: _Sizer, end: FakeTensor, *, dtype: Any = None, device: Any = None) -> Any:
    """Up to a float, as when lengths have been through a division."""
    dtype = dtype or sizer.call(torch.get_default_dtype)
    if end.ndim or not end.is_floating_point() or end.requires_grad or dtype not in (torch.float32, torch.float64):
        return Decline
    return sizer.call(torch.arange, sizer.length(sizer.call(_steps_below, end)), dtype=dtype, device=device)


def _steps_below(end: Tensor) -> Tensor:
    """Or -1, which fails the read, where eager refuses the bound."""
    return torch.where((end >= 0) & (end.double() < 2**53), end.ceil(), -1).long()


_REWRITES: dict[str, Callable[..., Any]] = {
    "nonzero": _nonzero,
    "argwhere": lambda sizer, input: _nonzero(sizer, input),
    "where": lambda sizer, condition: _nonzero(sizer, condition, as_tuple=True),
    "getitem": functools.partial(_index, operator.getitem),
    "setitem": functools.partial(_index, operator.setitem),
    "masked_select": _masked_select,
    "unique": _unique,
    "unique_consecutive": _unique_consecutive,
    "bincount": _bincount,
    "repeat_interleave": _repeat_interleave,
    "one_hot": _one_hot,
    "arange": _arange,
}
