"""Softmax, log-softmax and their gradients."""

import math

import torch

from compiler.loops.expr import eq, where
from compiler.loops.program import Array
from compiler.lowering.op import Op
from compiler.lowering.pointwise import exp, log
from compiler.lowering.registry import lowers
from compiler.lowering.rows import Rows


def _rows_and_maxima(op: Op, x: Array, dim: int) -> tuple[Rows, Array]:
    op.expect_floats(x)
    rows = Rows(op, x.shape, [dim])
    return rows, rows.reduce("max", lambda at: x[at].to(op.wide))


@lowers("_softmax")
def softmax(op: Op, x: Array, dim: int, half_to_float: bool = False) -> Array:
    rows, largest = _rows_and_maxima(op, x, dim)
    powers = op.map(x.shape, lambda at: exp(x[at].to(op.wide) - largest[at]))
    total = rows.sum(powers.read)
    scale = rows.map(lambda at: 1 / total[at])
    return op.map(x.shape, lambda at: (powers[at] * scale[at]).to(op.dtype))


@lowers("_safe_softmax")
def softmax_with_masked_rows(op: Op, x: Array, dim: int, dtype: torch.dtype | None = None) -> Array:
    """A row that is all -inf gives zeros. Per-row substitutes for its shift and scale see to that."""
    x = op.converted(x, op.dtype)
    rows, largest = _rows_and_maxima(op, x, dim)
    shift = rows.map(lambda at: where(eq(largest[at], -math.inf), 0, largest[at]))
    powers = op.map(x.shape, lambda at: exp(x[at].to(op.wide) - shift[at]))
    total = rows.sum(powers.read)
    scale = rows.map(lambda at: where(eq(total[at], 0), 0, 1 / total[at]))
    return op.map(x.shape, lambda at: (powers[at] * scale[at]).to(op.dtype))


@lowers("_log_softmax")
def log_softmax(op: Op, x: Array, dim: int, half_to_float: bool = False) -> Array:
    rows, largest = _rows_and_maxima(op, x, dim)
    total = rows.sum(lambda at: exp(x[at].to(op.wide) - largest[at]))
    excess = rows.map(lambda at: log(total[at]))
    return op.map(x.shape, lambda at: (x[at].to(op.wide) - largest[at] - excess[at]).to(op.dtype))


@lowers("_softmax_backward_data")
def softmax_backward(op: Op, grad: Array, result: Array, dim: int, input_dtype: torch.dtype) -> Array:
    op.expect_floats(grad, result)
    along = Rows(op, grad.shape, [dim]).sum(lambda at: grad[at].to(op.wide) * result[at].to(op.wide))
    return op.map(grad.shape, lambda at: (result[at].to(op.wide) * (grad[at].to(op.wide) - along[at])).to(op.dtype))


@lowers("_log_softmax_backward_data")
def log_softmax_backward(op: Op, grad: Array, result: Array, dim: int, input_dtype: torch.dtype) -> Array:
    op.expect_floats(grad, result)
    total = Rows(op, grad.shape, [dim]).sum(lambda at: grad[at].to(op.wide))
    return op.map(grad.shape, lambda at: (grad[at].to(op.wide) - exp(result[at].to(op.wide)) * total[at]).to(op.dtype))
