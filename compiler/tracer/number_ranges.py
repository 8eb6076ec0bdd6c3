"""Changing numbers that an op converts to a tensor's dtype, where eager raises if the dtype cannot hold them.

Such a number stays an input of the graph only while a guard finds it in range. Outside, it is a constant, and the
back end asks ATen about constants.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from compiler.bridge.expressions import is_from_data
from compiler.bridge.tracing_fakes import FakeTensor
from compiler.guards.checks import Check

if TYPE_CHECKING:
    from compiler.tracer.tracer import Tracer

_CONVERTS = re.compile(r"clamp|clip|fill|full|scalar_tensor|where|pow|lerp|hardtanh|threshold|shrink|scatter")
_SCALES = ("alpha", "value")


def within_range(
    tracer: Tracer, name: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """The same arguments, with each number that is out of range fixed."""
    converts, first = bool(_CONVERTS.search(name)), 2 * (name == "setitem")
    if not (converts or first or any(key in kwargs for key in _SCALES)):
        return args, kwargs
    dtypes = (arg.dtype for arg in args if type(arg) is FakeTensor and arg.dtype is not torch.bool)
    dtype = kwargs.get("dtype") or next(dtypes, torch.float32)
    if type(dtype) is not torch.dtype or dtype.is_complex or dtype in (torch.bool, torch.float64):
        return args, kwargs
    if converts or first:
        args = [*args[:first], *(_bounded(tracer, arg, dtype) for arg in args[first:])]
    return args, {
        key: _bounded(tracer, arg, dtype) if converts or key in _SCALES else arg for key, arg in kwargs.items()
    }


def _bounded(tracer: Tracer, number: Any, dtype: torch.dtype) -> Any:
    numbers, kind = tracer.numbers, tracer.type_of(number)
    if is_from_data(number) and (dtype.is_floating_point or dtype is torch.int64) and dtype is not torch.float16:
        return number
    if not numbers.is_free(number) or kind not in (int, float):
        return number
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    if kind is int and info.max >= torch.iinfo(torch.int64).max:
        return number
    variable = numbers.variable(number)
    template = f"{info.min!r} <= {{0}} <= {info.max!r}"
    label = f"{variable.source.label} fits in {str(dtype).removeprefix('torch.')}"
    if not info.min <= variable.value <= info.max:
        return numbers.fix(number)
    tracer.outside.guard(Check.TRUE, tracer.outside.sources.derive(template, (variable.source,), label), topic="number")
    return number
