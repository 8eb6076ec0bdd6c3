"""The Triton for each constant and arithmetic op of the loop IR.

Triton's own `/`, `tl.sqrt` and `tl.exp` are approximate in float32, so kernels use the correctly rounded forms and
the vendor's math library, as eager does.
"""

import math
import struct

import torch

from compiler.loops import expr as ops
from compiler.loops.expr import Expr

_INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "truncdiv": "//",
    "rem": "%",
    "shl": "<<",
    "shr": ">>",
    "and": "&",
    "or": "|",
    "xor": "^",
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
}
# Python's, except that bitwise operators share a level, so that a mixture of them gets brackets.
_PRECEDENCE = {
    **dict.fromkeys(("==", "!=", "<", "<=", ">="), 0),
    **dict.fromkeys(("&", "|", "^", "<<", ">>"), 1),
    **dict.fromkeys(("+", "-"), 2),
    **dict.fromkeys(("*", "/", "//", "%"), 3),
}
_UNARY, _TERM = 4, 5
_NARROW = (torch.uint8, torch.int8, torch.int16)
_OWN_FUNCTIONS = ("abs", "floor", "ceil", "fma")


def type_name(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else f"tl.{str(dtype).removeprefix('torch.')}"


def literal(value: ops.Scalar) -> str:
    return repr(value) if math.isfinite(value) else f'float("{value}")'


def constant(expr: Expr, has_partner: bool = False) -> str:
    """A Python number where Triton is sure to give it the right type and value; else a typed scalar.

    With `has_partner`, it stands beside a tensor of its dtype, to which Triton promotes it.
    """
    value, dtype = expr.detail, expr.dtype
    if dtype in ops.HALVES:
        return converted(constant(ops.const(value, torch.float32)), dtype)
    if dtype.is_floating_point and value == 0 and math.copysign(1, value) < 0:  # Triton reads -0.0 as 0.0
        bits = torch.int32 if dtype == torch.float32 else torch.int64
        return from_bits(torch.iinfo(bits).min, dtype)
    text = _shortest_float32(value) if dtype == torch.float32 else literal(value)
    return text if has_partner and _is_plain(value, dtype) else f"tl.full([], {text}, {type_name(dtype)})"


def from_bits(bits: int, dtype: torch.dtype) -> str:
    return f"tl.full([], {bits}, tl.int{8 * dtype.itemsize}).to({type_name(dtype)}, bitcast=True)"


def takes_numbers(expr: Expr) -> bool:
    """Whether a Python number may stand for one of its operands."""
    promotes = expr.op in (*_INFIX, "where", "minimum", "maximum") and expr.op not in ("shl", "shr")
    return promotes or expr.args[0].dtype == torch.float32


def operation(expr: Expr, operands: list[str]) -> str:
    op, dtype, first = expr.op, expr.dtype, operands[0]
    match op:
        case "cast":
            return _cast(first, expr.args[0].dtype, dtype)
        case "bitcast":
            return f"{grouped(first)}.to({type_name(dtype)}, bitcast=True)"
        case "where":
            return call("tl.where", *operands)
        case "not":  # the interpreter cannot make the all-ones of an unsigned type
            return infix(first, "^", "255") if dtype == torch.uint8 else f"~{grouped(first)}"
        case "neg":  # before Triton 3.8, -x is 0 - x, which loses the sign of zero
            return infix(first, "*", "-1.0") if dtype.is_floating_point else f"-{grouped(first)}"
        case "minimum" | "maximum":
            return call(op if dtype.is_floating_point else f"tl.{op}", *operands)
        case "div":
            return _divided(first, operands[1], dtype)
        case "sqrt" if dtype == torch.float32:
            return call("tl.sqrt_rn", first)
        case "sigmoid":
            return _divided("1.0", f"1.0 + libdevice.exp(-{grouped(first)})", dtype)
        case "round":
            return call("libdevice.rint", first)
        case "truncdiv" | "rem":
            divisor = operands[1]
            if expr.args[1].op != "const" or expr.args[1].detail == 0:
                divisor = infix(divisor, "+", converted(infix(divisor, "==", "0"), dtype))
            return infix(first, _INFIX[op], divisor)
        case "shl" | "shr":
            return _shifted(expr, operands)
    if op in _INFIX:
        return infix(first, _INFIX[op], operands[1])
    return call(f"{'tl' if op in _OWN_FUNCTIONS else 'libdevice'}.{op}", *operands)


def call(function: str, *arguments: str) -> str:
    return f"{function}({', '.join(arguments)})"


def converted(value: str, dtype: torch.dtype) -> str:
    return f"{grouped(value)}.to({type_name(dtype)})"


def infix(left: str, operator: str, right: str) -> str:
    level = _PRECEDENCE[operator]
    chains = level > 1 or all(each == operator for each in _operators(left) if _PRECEDENCE[each] == level)
    return f"{_bracketed(left, level if chains and level else level + 1)} {operator} {_bracketed(right, level + 1)}"


def grouped(text: str) -> str:
    """`text` as one term."""
    return _bracketed(text, _TERM)


def _bracketed(text: str, level: int) -> str:
    own = min(map(_PRECEDENCE.__getitem__, _operators(text)), default=_UNARY if text[0] in "-~" else _TERM)
    return text if own >= level else f"({text})"


def _operators(text: str) -> list[str]:
    """The binary operators of `text` that are outside all brackets."""
    outside, depth = [], 0
    for character in text:
        depth += character in "(["
        outside.append(" " if depth else character)
        depth -= character in ")]"
    return [word for word in "".join(outside).split() if word in _PRECEDENCE and f" {word} " in text]


def _cast(value: str, source: torch.dtype, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return infix(value, "!=", "0")
    if source.is_floating_point and dtype in _NARROW:  # eager wraps around, where a GPU would saturate
        value = converted(value, torch.int32)
    return converted(value, dtype)


def _divided(dividend: str, divisor: str, dtype: torch.dtype) -> str:
    return call("tl.div_rn", dividend, divisor) if dtype == torch.float32 else infix(dividend, "/", divisor)


def _shifted(expr: Expr, operands: list[str]) -> str:
    is_narrow = expr.dtype in _NARROW
    value, count = (converted(operand, torch.int32) if is_narrow else operand for operand in operands)
    bits = 64 if expr.dtype == torch.int64 else 32
    count = str(expr.args[1].detail % bits) if expr.args[1].op == "const" else infix(count, "&", str(bits - 1))
    shifted = infix(value, _INFIX[expr.op], count)
    return converted(shifted, expr.dtype) if is_narrow else shifted


def _is_plain(value: ops.Scalar, dtype: torch.dtype) -> bool:
    """Whether the type that Triton gives a lone Python number holds it exactly, and is no wider than `dtype`."""
    if not dtype.is_floating_point:
        return dtype in (torch.int32, torch.int64) and -(2**31) <= value < 2**31
    if value == 0 or not math.isfinite(value):
        return True
    limits = torch.finfo(torch.float32)
    return limits.smallest_normal < abs(value) < limits.max and _to_float32(value) == value


def _to_float32(value: float) -> float:
    return struct.unpack("f", struct.pack("f", value))[0]


def _shortest_float32(value: float) -> str:
    """0.1, not 0.10000000149011612."""
    if not _is_plain(value, torch.float32) or not math.isfinite(value):
        return literal(value)
    shorter = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    limit = torch.finfo(torch.float32).max
    return repr(next((each for each in shorter if abs(each) < limit and _to_float32(each) == value), value))
