"""The C++ for each arithmetic op of the loop IR, on scalars and on vectors."""

from typing import NamedTuple

import torch

from compiler.codegen.cpp.rounding import has_clean_nans, is_already_rounded
from compiler.codegen.cpp.types import scalar_type, vector_type
from compiler.loops.expr import HALVES, Expr

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_ON_ANYTHING = ("minimum", "maximum", "truncdiv", "rem", "if_larger", "if_smaller")
_CAN_OVERFLOW = ("add", "sub", "mul", "neg", "abs", "not", "shl", "truncdiv")
_WRAP = {torch.uint8: "({}) & 255", torch.int8: "({}) << 24 >> 24", torch.int16: "({}) << 16 >> 16"}


class Form(NamedTuple):
    lanes: int | None  # None for a scalar
    by_mask: bool = False  # a `where` whose condition differs between lanes

    def type(self, dtype: torch.dtype) -> str:
        return scalar_type(dtype) if self.lanes is None else vector_type(dtype, self.lanes)


def operation(expr: Expr, operands: list[str], form: Form) -> str:
    if expr.op == "cast" and expr.dtype in HALVES and is_already_rounded(expr):
        return operands[0]
    if expr.op == "cast" and expr.dtype == torch.bfloat16 and has_clean_nans(expr):
        return _on_vectors("round_clean_bf16", operands, torch.float32, form)
    if expr.op == "nearest_bf16":
        clean = operands[0] if has_clean_nans(expr) else _on_vectors("with_clean_nan", operands, torch.float32, form)
        return _on_vectors("nearest_bf16", [clean], torch.float32, form)
    if expr.op == "cast":
        return _cast(operands[0], expr.args[0].dtype, expr.dtype, form)
    text = _unwrapped(expr, operands, form)
    return _WRAP.get(expr.dtype, "{}").format(text) if expr.op in _CAN_OVERFLOW else text


def bare(text: str) -> str:
    """`text` without the brackets around the whole of it, if it has any."""
    depth = 0
    for position, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if depth == 0:
            return text[1:-1] if position == len(text) - 1 > 0 else text
    return text


def _arguments(operands: list[str]) -> str:
    return ", ".join(map(bare, operands))


def _unwrapped(expr: Expr, operands: list[str], form: Form) -> str:
    op, dtype, first = expr.op, expr.dtype, operands[0]
    if op in _INFIX:
        return f"{first} {_INFIX[op]} {operands[1]}"
    if op in _COMPARISONS:
        return _as_mask(f"{first} {_COMPARISONS[op]} {operands[1]}", expr.args[0].dtype, form)
    if op in _ON_ANYTHING:
        return f"{op}({_arguments(operands)})"
    match op:
        case "where":
            return f"select({_arguments(operands)})" if form.by_mask else "{} ? {} : {}".format(*operands)
        case "neg":
            return f"-{first}"
        case "not":
            return f"!{first}" if dtype == torch.bool and form.lanes is None else f"~{first}"
        case "shl" | "shr":
            return f"{first} {'<<' if op == 'shl' else '>>'} ({operands[1]} & {63 if dtype == torch.int64 else 31})"
        case "abs" if not dtype.is_floating_point:
            return f"maximum({first}, -{first})"
        case "bitcast":
            return f"bitcast<{form.type(dtype)}>({first})"
    return _on_vectors(f"ce::{op}", operands, dtype, form)


def _on_vectors(function: str, operands: list[str], dtype: torch.dtype, form: Form) -> str:
    """A scalar goes through the vector function too, so that a value never depends on how it was scheduled."""
    if form.lanes is not None:
        return f"{function}({_arguments(operands)})"
    kind = vector_type(dtype, 2 if dtype == torch.float64 else 4)
    return f"{function}({', '.join(f'splat<{kind}>({bare(operand)})' for operand in operands)})[0]"


def _as_mask(comparison: str, compared: torch.dtype, form: Form) -> str:
    is_wide = form.lanes is not None and compared.itemsize == 8
    return f"convert<{form.type(torch.bool)}>({comparison})" if is_wide else comparison


def _cast(value: str, source: torch.dtype, dtype: torch.dtype, form: Form) -> str:
    if source in HALVES:
        return value
    if dtype in HALVES:
        return _on_vectors("round_f16" if dtype == torch.float16 else "round_bf16", [value], torch.float32, form)
    if dtype == torch.bool:
        return _as_mask(f"{value} != 0", source, form)
    if form.lanes is None:
        converted = f"({form.type(dtype)}){value}"
    else:
        converted = f"convert<{form.type(dtype)}>({'-' if source == torch.bool else ''}{value})"
    return converted if source == torch.bool else _WRAP.get(dtype, "{}").format(converted)
