"""`x[:, i]` for an `i` that changes. torch's indexing takes an integer only as a constant, and `select` takes any."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from compiler.bridge.tracing_fakes import FakeTensor
from compiler.tracer import sequences
from compiler.tracer.breaks import Break
from compiler.tracer.data_sizes import numbers_in
from compiler.tracer.values import Decline

if TYPE_CHECKING:
    from compiler.tracer.tracer import Tracer


def rewrite(tracer: Tracer, function: Any, args: Sequence[Any]) -> Any:
    """The result of `getitem` or `setitem`, or Decline if it is to be recorded as it is.

    Eager too applies the integers of an index before its tensors, so they can be taken out one by one.
    """
    source, key, *value = args
    index = sequences.contents(tracer, key) if type(key) is tuple else [key]
    if any(_is_changing_list(tracer, item) for item in index):
        index = [_as_tensor(tracer, item) if _is_changing_list(tracer, item) else item for item in index]
        return tracer.call(function, source, tuple(index), *value)
    changing = [at for at, item in enumerate(index) if tracer.numbers.is_free(item) and tracer.numbers.is_integer(item)]
    if not changing:
        return Decline
    at = changing[0]
    before, after = index[:at], index[at + 1 :]
    counts_from_end = any(item is Ellipsis for item in before)
    widths = [_width(tracer, item) for item in (after if counts_from_end else before)]
    if None in widths:
        return Decline
    skipped = sum(filter(None, widths))
    picked = tracer.call(torch.select, source, -1 - skipped if counts_from_end else skipped, index[at])
    if function is operator.getitem and not (before or after):
        return picked
    return tracer.call(function, picked, (*before, *after) or Ellipsis, *value)


def guard_bounds(tracer: Tracer, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """The fake `select` and `one_hot` of torch 2.11 take a changing number that the real ones refuse."""
    bounds = _BOUNDS[name]
    try:
        inspect.signature(bounds).bind(*args, **kwargs)
    except TypeError:
        return
    if numbers_in([*args, *kwargs.values()]):  # our own shape rules have the graph check those
        return
    numbers = [arg for arg in (*args[1:], *kwargs.values()) if tracer.numbers.is_integer(arg)]
    is_plain = bool(args) and type(args[0]) is FakeTensor and len(numbers) == len(args) + len(kwargs) - 1
    if is_plain and not tracer.truth(tracer.call(bounds, *args, **kwargs)):
        raise Break("op-error", f"an argument of {name} is out of range")


def _selects_a_row(input: Any, dim: Any, index: Any) -> bool:
    return -input.ndim <= dim < input.ndim and -input.size(dim) <= index < input.size(dim)


def _has_classes(input: Any, num_classes: Any) -> bool:
    return num_classes != 0


_BOUNDS: dict[str, Any] = {"select": _selects_a_row, "one_hot": _has_classes}
BOUNDED = frozenset(_BOUNDS)


def _is_changing_list(tracer: Tracer, item: Any) -> bool:
    entries = sequences.contents(tracer, item) if type(item) is list else ()
    return any(map(tracer.numbers.is_free, entries)) and all(tracer.type_of(entry) is int for entry in entries)


def _as_tensor(tracer: Tracer, positions: list) -> Any:
    return tracer.call(torch.tensor, positions, dtype=torch.int64, device="cpu")


def _width(tracer: Tracer, item: Any) -> int | None:
    """How many dimensions an item of an index takes, where that is plain."""
    if item is None:
        return 0
    if type(item) is list:
        return 1 if all(map(tracer.numbers.is_integer, sequences.contents(tracer, item))) else None
    if type(item) is FakeTensor:
        return item.ndim if item.dtype in (torch.bool, torch.uint8) else 1
    return 1 if type(item) is slice or tracer.numbers.is_integer(item) else None
