"""Activation functions and their gradients.

At NaN, a few of eager's gradients differ between its vector loops and their scalar tails. These follow the loops.
"""

import math

from compiler.loops import expr as ops
from compiler.loops.build import Coords
from compiler.loops.expr import Expr, where
from compiler.loops.program import Array
from compiler.lowering.dtypes import Number
from compiler.lowering.op import Op, broadcast, replaced, wrap_dim
from compiler.lowering.pointwise import (
    Value,
    absolute,
    at_least,
    at_most,
    elementwise,
    erf,
    exp,
    expm1,
    log1p,
    pointwise,
    sigmoid,
    tanh,
)
from compiler.lowering.registry import lowers

# The tanh form of GELU is `x * (1 + tanh(u)) / 2`, which is `x * sigmoid(2u)`: 2u is `x * (LINEAR + CUBIC * x * x)`.
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = GELU_LINEAR * 0.044715


@pointwise("relu")
def relu(x: Expr) -> Expr:
    return at_least(x, 0)


@pointwise("threshold")
def threshold(x: Expr, limit: Expr, value: Expr) -> Expr:
    return where(x <= limit, value, x)


@pointwise("threshold_backward")
def threshold_backward(grad: Expr, x: Expr, limit: Expr) -> Expr:
    return where(x <= limit, 0, grad)


@pointwise("hardtanh")
def hardtanh(x: Expr, low: Value = -1, high: Value = 1) -> Expr:
    return at_most(at_least(x, low), high)


@pointwise("hardtanh_backward")
def hardtanh_backward(grad: Expr, x: Expr, low: Expr, high: Expr) -> Expr:
    return where((x > low) & (x < high), grad, 0)


@pointwise("leaky_relu", "_prelu_kernel")
def leaky_relu(x: Expr, slope: Value = 0.01) -> Expr:
    return where(x > 0, x, x * slope)


@pointwise("leaky_relu_backward")
def leaky_relu_backward(grad: Expr, x: Expr, slope: Expr, is_result: Value = False) -> Expr:
    return where(x > 0, grad, grad * slope)


@lowers("_prelu_kernel_backward")
def prelu_backward(op: Op, grad: Array, x: Array, weight: Array) -> tuple[Array, Array]:
    grad_weight = elementwise(op, lambda slope, value: where(value > 0, 0, slope * value), grad, x)
    return elementwise(op, leaky_relu_backward, grad, x, weight), grad_weight


@pointwise("gelu")
def gelu(x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        return x / (1 + exp(x * (x * x * -GELU_CUBIC - GELU_LINEAR)))
    return x * 0.5 * (1 + erf(x * math.sqrt(0.5)))


@pointwise("gelu_backward")
def gelu_backward(grad: Expr, x: Expr, approximate: str = "none") -> Expr:
    square = x * x
    if approximate == "tanh":
        gate = sigmoid(x * (square * GELU_CUBIC + GELU_LINEAR))
        return grad * (gate + x * gate * (1 - gate) * (square * (3 * GELU_CUBIC) + GELU_LINEAR))
    density = exp(square * -0.5) * (1 / math.sqrt(2 * math.pi))
    return grad * (0.5 * (1 + erf(x * math.sqrt(0.5))) + x * density)


@pointwise("silu")
def silu(x: Expr) -> Expr:
    return x / (1 + exp(-x))


@pointwise("silu_backward")
def silu_backward(grad: Expr, x: Expr) -> Expr:
    gate = sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


@pointwise("mish")
def mish(x: Expr) -> Expr:
    return x * tanh(log1p(exp(x)))


@pointwise("mish_backward")
def mish_backward(grad: Expr, x: Expr) -> Expr:
    gate = tanh(log1p(exp(x)))
    return grad * (gate + x * sigmoid(x) * (1 - gate * gate))


@pointwise("sigmoid_backward")
def sigmoid_backward(grad: Expr, result: Expr) -> Expr:
    return grad * (1 - result) * result


@pointwise("tanh_backward")
def tanh_backward(grad: Expr, result: Expr) -> Expr:
    return grad * (1 - result * result)


@pointwise("elu")
def elu(x: Expr, alpha: Value = 1, scale: Value = 1, input_scale: Value = 1) -> Expr:
    return where(x > 0, x, expm1(x * input_scale) * alpha) * scale


@pointwise("celu")
def celu(x: Expr, alpha: Value = 1) -> Expr:
    return where(x > 0, x, expm1(x / alpha) * alpha)


@lowers("elu_backward")
def elu_backward(op: Op, grad: Array, alpha: Number, scale: Number, inner: Number, is_result: bool, x: Array) -> Array:
    def slope(grad: Expr, x: Expr, alpha: Expr, scale: Expr, inner: Expr) -> Expr:
        below = x + alpha * scale if is_result else exp(x * inner) * (alpha * scale)
        return where(x <= 0, grad * inner * below, grad * scale)

    return elementwise(op, slope, grad, x, alpha, scale, inner)


@pointwise("softplus")
def softplus(x: Expr, beta: Value = 1, limit: Value = 20) -> Expr:
    return where(x * beta > limit, x, log1p(exp(x * beta)) / beta)


@pointwise("softplus_backward")
def softplus_backward(grad: Expr, x: Expr, beta: Expr, limit: Expr) -> Expr:
    return where(x * beta > limit, grad, grad * sigmoid(x * beta))


@pointwise("hardsigmoid")
def hardsigmoid(x: Expr) -> Expr:
    return hardtanh(x + 3, 0, 6) / 6


@pointwise("hardsigmoid_backward")
def hardsigmoid_backward(grad: Expr, x: Expr) -> Expr:
    return where((x > -3) & (x < 3), grad * (1 / 6), 0)


@pointwise("hardswish")
def hardswish(x: Expr) -> Expr:
    return x * hardtanh(x + 3, 0, 6) / 6


@pointwise("hardswish_backward")
def hardswish_backward(grad: Expr, x: Expr) -> Expr:
    return where(x <= -3, 0, where(x >= 3, grad, grad * (x / 3 + 0.5)))


@pointwise("hardshrink", round_scalars=True)
def hardshrink(x: Expr, limit: Value = 0.5) -> Expr:
    return where(absolute(x) <= limit, 0, x)


@pointwise("softshrink")
def softshrink(x: Expr, limit: Value = 0.5) -> Expr:
    return where(x > limit, x - limit, where(x < -limit, x + limit, x * 0))


@pointwise("hardshrink_backward", "softshrink_backward", round_scalars=True)
def shrink_backward(grad: Expr, x: Expr, limit: Expr) -> Expr:
    return where(absolute(x) > limit, grad, 0)


def log_sigmoid(x: Expr) -> Expr:
    return at_most(x, 0) - log1p(exp(-absolute(x)))


@lowers("log_sigmoid_forward")
def log_sigmoid_forward(op: Op, x: Array) -> tuple[Array, Array]:
    op.expect_floats(x)
    return elementwise(op, log_sigmoid, x), elementwise(op, lambda value: exp(-absolute(value)), x)


@lowers("log_sigmoid_backward")
def log_sigmoid_backward(op: Op, grad: Array, x: Array, buffer: Array) -> Array:
    return elementwise(op, lambda slope, value: slope * sigmoid(-value), grad, x)


@pointwise("native_dropout_backward")
def dropout_backward(grad: Expr, kept: Expr, scale: Expr) -> Expr:
    return grad * kept * scale


@lowers("glu")
def glu(op: Op, x: Array, dim: int = -1) -> Array:
    op.expect_floats(x)
    dim = wrap_dim(dim, x)
    half = op.shape[dim]
    return op.map(op.shape, lambda at: x[at].to(op.wide) * sigmoid(x[replaced(at, dim, at[dim] + half)].to(op.wide)))


@lowers("glu_backward")
def glu_backward(op: Op, grad: Array, x: Array, dim: int) -> Array:
    dim = wrap_dim(dim, x)
    half = grad.shape[dim]

    def element(at: Coords) -> Expr:
        first = replaced(at, dim, at[dim] % half)
        gate = sigmoid(x[replaced(at, dim, first[dim] + half)].to(op.wide))
        through = broadcast(grad, first, op.wide) * gate
        return where(ops.holds(at[dim] - half), through * (1 - gate) * x[first].to(op.wide), through)

    return op.map(op.shape, element)
