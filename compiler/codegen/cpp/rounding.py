"""Which casts to half precision have less to do. Eager rounds after every op, and that can cost more than the op."""

from collections.abc import Callable

import torch

from compiler.loops import expr as ops
from compiler.loops.expr import HALVES, Expr
from compiler.schedule.cost import own_cost
from compiler.schedule.kernel import Accumulator

ROUNDING_COST = 5
# The result of these is one of their operands, or differs from it only in its sign or by lower bits set to zero.
_KEEP_PRECISION = ("where", "minimum", "maximum", "abs", "neg", "copysign", "floor", "ceil", "trunc", "round")
# A NaN from these is the processor's own, or one that came in.
_KEEP_NANS = (*_KEEP_PRECISION, "add", "sub", "mul", "div", "fma", "sqrt", "rsqrt")


def vector_ops(expr: Expr) -> int:
    """As `own_cost`, with what a cast to or from half precision really takes."""
    if expr.op == "cast" and expr.args[0].dtype in HALVES:
        return 0
    return ROUNDING_COST if expr.op == "cast" and expr.dtype in HALVES else own_cost(expr)


def is_already_rounded(cast: Expr) -> bool:
    """Whether a cast to half precision changes no value, as after a relu or an `amax`."""

    def is_exact(expr: Expr) -> bool:
        if expr.op == "const":
            return ops.const(expr.detail, cast.dtype).detail == expr.detail
        return expr.op == "cast" and expr.args[0].dtype in (cast.dtype, torch.bool)

    return _all_sources(cast.args[0], _KEEP_PRECISION, ("max", "min"), is_exact)


def has_clean_nans(cast: Expr) -> bool:
    """Whether any NaN that a cast to bfloat16 meets has no bits in its low half, and so is rounded like a number."""

    def is_clean(expr: Expr) -> bool:
        source = expr.args[0].dtype if expr.op == "cast" else None
        return expr.op == "const" or (source is not None and (source == torch.bfloat16 or not source.is_floating_point))

    return _all_sources(cast.args[0], _KEEP_NANS, ("max", "min", "sum", "prod"), is_clean)


def before_rounding(accumulator: Accumulator) -> Expr:
    """What it takes at each step. Rounding keeps the order of values, so an extreme needs it only once, at the end."""
    value = accumulator.value
    is_rounded = value.op == "cast" and value.args[0].op == "cast" and value.args[0].dtype in HALVES
    is_extreme = accumulator.combine in ("max", "min") and not accumulator.running
    return value.args[0].args[0] if is_rounded and is_extreme else value


def for_storing(value: Expr) -> Expr:
    """A value that memory cannot tell from this one. A store rounds to float16, and cuts a bfloat16 short."""
    if value.op != "cast" or value.dtype not in HALVES:
        return value
    if value.dtype == torch.float16 or is_already_rounded(value):
        return value.args[0]
    return ops.node("nearest_bf16", value.dtype, value.args)


def _all_sources(root: Expr, through: tuple[str, ...], totals: tuple[str, ...], test: Callable[[Expr], bool]) -> bool:
    """Whether `test` holds for each float that reaches `root` through these ops and accumulators."""
    stack, seen = [root], {root}
    while stack:
        expr = stack.pop()
        if expr.op in through:
            sources = {arg for arg in expr.args if arg.dtype.is_floating_point}
        elif expr.op == "accumulated" and expr.detail.combine in totals:
            sources = {expr.detail.value}
        elif test(expr):
            continue
        else:
            return False
        stack += sources - seen
        seen |= sources
    return True
