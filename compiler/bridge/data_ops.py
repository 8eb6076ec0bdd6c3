"""The ops by which a size that depends on data enters a graph.

`read_integer` is the only op whose result no shape rule can tell. The others are given their sizes.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from compiler.records.errors import CheckFailed

MISFIT = "a size that depends on data is not as the graph assumes"  # the message of a failed condition

_library = torch.library.Library("compile_explorer", "FRAGMENT")
_library.define("read_integer(Tensor scalar, str symbol, str check, SymInt[] others) -> SymInt")
_library.define("positions(Tensor mask, SymInt count) -> Tensor")
_library.define("distinct(Tensor rows, bool consecutive) -> (Tensor, Tensor, Tensor, Tensor)")

read_integer = torch.ops.compile_explorer.read_integer.default
positions = torch.ops.compile_explorer.positions.default
distinct = torch.ops.compile_explorer.distinct.default


@functools.lru_cache(maxsize=4096)
def _function_of(check: str) -> Callable[..., bool]:
    return eval(check, {"math": math, "torch": torch})


@torch.library.impl(_library, "read_integer", "CompositeExplicitAutograd")
def _read_integer(scalar: Tensor, symbol: str, check: str, others: Sequence[int]) -> int:
    """`check` is the text of a function of the value and `others`."""
    value = int(scalar)
    if not _function_of(check)(value, *others):
        raise CheckFailed(MISFIT)
    return value


@torch.library.register_fake("compile_explorer::read_integer", lib=_library)
def _describe_integer(scalar: Any, symbol: str, check: str, others: Sequence[int]) -> torch.SymInt:
    return scalar.fake_mode.shape_env.named(symbol)


@torch.library.impl(_library, "positions", "CompositeExplicitAutograd")
def _positions(mask: Tensor, count: int) -> Tensor:
    found = mask.nonzero()
    if len(found) != count:
        raise CheckFailed(MISFIT)
    return found


@torch.library.register_fake("compile_explorer::positions", lib=_library)
def _describe_positions(mask: Tensor, count: int) -> Tensor:
    return mask.new_empty_strided([count, mask.dim()], [1, count], dtype=torch.int64)


@torch.library.impl(_library, "distinct", "CompositeExplicitAutograd")
def _distinct(rows: Tensor, consecutive: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The distinct rows, the inverse, the counts, and how many there are. Zeros pad the first and the third."""
    find: Any = torch.unique_consecutive if consecutive else torch.unique
    found, inverse, counts = find(rows, return_inverse=True, return_counts=True, dim=0 if rows.dim() > 1 else None)
    padded, padded_counts = rows.new_zeros(rows.shape), counts.new_zeros(len(rows))
    padded[: len(found)], padded_counts[: len(found)] = found, counts
    return padded, inverse, padded_counts, counts.new_tensor(len(found))


@torch.library.register_fake("compile_explorer::distinct", lib=_library)
def _describe_distinct(rows: Tensor, consecutive: bool) -> tuple[Tensor, ...]:
    length = rows.size(0)
    return rows.new_empty(rows.shape), *(rows.new_empty(shape, dtype=torch.int64) for shape in ([length], [length], []))
