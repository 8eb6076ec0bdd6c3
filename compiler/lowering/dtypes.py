"""Eager's rules for dtypes: promotion, the type in which arithmetic happens, and numbers as values."""

import functools
import math

import torch

from compiler.loops import expr as ops
from compiler.loops.expr import Expr, Real
from compiler.loops.index import Index, Size, fits_int32
from compiler.loops.program import Array
from compiler.lowering.registry import Declined

Number = bool | int | float | Index | Real


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which arithmetic on `dtype` happens."""
    return torch.float32 if dtype in ops.HALVES else dtype


def scalar(number: Number, dtype: torch.dtype) -> Expr:
    if isinstance(number, Real):
        return ops.real(number).to(dtype)
    if isinstance(number, Index):
        return ops.index_value(number, torch.int32 if dtype == torch.int32 else torch.int64).to(dtype)
    if not isinstance(number, int | float):
        raise Declined(f"kernels do not handle {type(number).__name__} numbers")
    if isinstance(number, float) and dtype in ops.INTEGERS and not math.isfinite(number):
        raise Declined(f"{number} is not an integer")
    return ops.const(number, dtype)


def position_dtype(largest: Size) -> torch.dtype:
    """int32 where an index is known to fit it, since int64 values halve the lanes of a float32 kernel."""
    return torch.int32 if fits_int32(largest) else torch.int64


def limits(dtype: torch.dtype) -> tuple[float, float]:
    """The numbers that eager converts to `dtype` without complaint. Negative ones wrap into uint8."""
    if dtype == torch.bool:
        return 0, 1
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return (-info.max if dtype == torch.uint8 else info.min), info.max


def promoted(*operands: Array | Number) -> torch.dtype:
    """`torch.result_type`: tensors outrank 0-d tensors, which outrank numbers, unless those are of a higher kind."""
    ranks: list[list[torch.dtype]] = [[], [], []]
    for operand in operands:
        if isinstance(operand, Array):
            ranks[0 if operand.shape else 1].append(operand.dtype)
        elif isinstance(operand, float | Real):
            ranks[2].append(torch.get_default_dtype())
        else:
            ranks[2].append(torch.bool if isinstance(operand, bool) else torch.int64)
    candidates = [functools.reduce(torch.promote_types, dtypes) for dtypes in ranks if dtypes]
    return max(candidates, key=lambda dtype: (dtype.is_floating_point, dtype != torch.bool))


def is_nan(value: Expr) -> Expr:
    return ops.ne(value, value) if value.dtype.is_floating_point else ops.FALSE


def ordered(value: Expr) -> Expr:
    """`value` in a dtype that can be compared."""
    return value.to(torch.int32 if value.dtype == torch.bool else widened(value.dtype))
