"""Broadcasting and type promotion, so that a pointwise op is written as a function of single values."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from compiler.loops import expr as ops
from compiler.loops.build import Coords
from compiler.loops.expr import Expr, Scalar
from compiler.loops.program import Array
from compiler.lowering.dtypes import widened
from compiler.lowering.op import Op, broadcast
from compiler.lowering.registry import lowers

Value = Expr | Scalar
Formula = TypeVar("Formula", bound=Callable[..., Expr])

# The ops that are lowered by a formula. torch does not tag all of them as pointwise.
POINTWISE: set[str] = set()


def pointwise(*names: str, round_scalars: bool = False) -> Callable[[Formula], Formula]:
    """Lower ops by a formula. Its tensor and number arguments arrive as values of the result's arithmetic dtype."""

    def enter(formula: Formula) -> Formula:
        def lowering(op: Op, *args: Any, **kwargs: Any) -> Array:
            bound = formula
            if kwargs:
                values = {key: _value(item, (), op.dtype, False) for key, item in kwargs.items()}
                bound = functools.partial(formula, **values)  # type: ignore[assignment]
            return elementwise(op, bound, *args, round_scalars=round_scalars)

        lowers(*names)(lowering)
        POINTWISE.update(f"aten::{name}" for name in names)
        return formula

    return enter


def elementwise(
    op: Op, formula: Callable[..., Expr], *args: Any, common: torch.dtype | None = None, round_scalars: bool = False
) -> Array:
    """`formula` of the broadcast arguments, promoted to `common`, which is by default the result's dtype.

    Halves are widened to float32 and bools to int32. Numbers and 0-d tensors go straight to the wide dtype, as in
    eager's arithmetic; with `round_scalars` they are first rounded to `common`, as in its comparisons.
    """
    dtype = common or op.dtype
    return op.map(op.shape, lambda at: formula(*[_value(arg, at, dtype, round_scalars) for arg in args]).to(op.dtype))


def _value(argument: Any, at: Coords, common: torch.dtype, round_scalars: bool) -> Any:
    if argument is None or isinstance(argument, str):
        return argument
    wide = torch.int32 if common == torch.bool else widened(common)
    is_scalar = not (isinstance(argument, Array) and argument.shape)
    if common in ops.HALVES and is_scalar and not round_scalars:
        return broadcast(argument, at, wide)
    return broadcast(argument, at, common).to(wide)


def known(value: Value | None) -> Scalar | None:
    """The number that `value` always is, if there is one."""
    if isinstance(value, Expr):
        return value.detail if value.op == "const" else None
    return value


def _unary(name: str) -> Callable[[Expr], Expr]:
    return functools.partial(ops.apply, name)


absolute, erf, exp, expm1, floor, log, log1p, rsqrt, sigmoid, sqrt, tanh = map(
    _unary, ("abs", "erf", "exp", "expm1", "floor", "log", "log1p", "rsqrt", "sigmoid", "sqrt", "tanh")
)


def at_least(value: Expr, low: Value) -> Expr:
    """The maximum. Against a number it is a plain selection, which is one instruction and still keeps NaN."""
    limit = known(low)
    if limit is None or limit != limit:
        return ops.apply("maximum", value, low)
    return ops.where(value < low, _like(low, value), value)


def at_most(value: Expr, high: Value) -> Expr:
    limit = known(high)
    if limit is None or limit != limit:
        return ops.apply("minimum", value, high)
    return ops.where(value > high, _like(high, value), value)


def sign(value: Expr) -> Expr:
    """-1, 0 or 1, and 0 for NaN."""
    return (value > 0).to(value.dtype) - (value < 0).to(value.dtype)


def _like(value: Value, other: Expr) -> Expr:
    return value if isinstance(value, Expr) else ops.const(value, other.dtype)
