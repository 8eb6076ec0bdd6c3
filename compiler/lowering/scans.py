"""Running sums, products and extremes."""

import functools

import torch

from compiler.loops.build import Coords
from compiler.loops.expr import Expr, eq, where
from compiler.loops.program import Array, Combine
from compiler.lowering.dtypes import is_nan, ordered, position_dtype, scalar
from compiler.lowering.op import Op, wrap_dim
from compiler.lowering.reductions import accumulated, for_dtype
from compiler.lowering.registry import lowers


@lowers("cumsum")
def running_sum(op: Op, x: Array, dim: int, dtype: object = None) -> Array:
    return op.scan(for_dtype("sum", op.dtype), x.shape, wrap_dim(dim, x), lambda at: accumulated(op, x, at))


@lowers("cumprod")
def running_product(op: Op, x: Array, dim: int, dtype: object = None) -> Array:
    # On the CPU eager keeps a float32 product in float64, where it can return from beyond float32's range.
    exact = torch.float64 if op.dtype == torch.float32 and op.device.type == "cpu" else op.wide
    return op.scan(for_dtype("prod", op.dtype), x.shape, wrap_dim(dim, x), lambda at: accumulated(op, x, at).to(exact))


def _running_extreme(combine: Combine, op: Op, x: Array, dim: int) -> tuple[Array, Array | None]:
    if not x.shape:
        return x, None
    dim = wrap_dim(dim, x)
    extreme = op.scan(combine, x.shape, dim, lambda at: x[at].to(op.wide))

    def record(at: Coords) -> Expr:
        """The position of an element that equals or beats all before it. Of those, eager names the latest."""
        value = ordered(x[at])
        leads = eq(value, ordered(extreme[at])) | is_nan(value)
        return where(leads, scalar(at[dim], position_dtype(x.shape[dim])), 0)

    return extreme, op.scan("max", x.shape, dim, record)


lowers("cummax")(functools.partial(_running_extreme, "max"))
lowers("cummin")(functools.partial(_running_extreme, "min"))
