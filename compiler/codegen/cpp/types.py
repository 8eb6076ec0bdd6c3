"""How dtypes and constants are spelt in C++."""

import math

import numpy
import torch

from compiler.loops.expr import Scalar

STORED = {
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "float",
    torch.float64: "double",
    torch.uint8: "unsigned char",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.bool: "bool",
}


def lane_type(dtype: torch.dtype) -> str:
    """What a register holds it as."""
    return ("f" if dtype.is_floating_point else "i") + ("64" if dtype.itemsize == 8 else "32")


def vector_type(dtype: torch.dtype, lanes: int) -> str:
    return f"{lane_type(dtype)}x{lanes}"


def scalar_type(dtype: torch.dtype) -> str:
    return "bool" if dtype == torch.bool else {"f32": "float", "f64": "double"}.get(lane_type(dtype), lane_type(dtype))


def literal(value: Scalar, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return "true" if value else "false"
    if not dtype.is_floating_point:
        suffix = "LL" if dtype == torch.int64 else ""
        is_lowest = value == -(2 ** (63 if suffix else 31))  # its negation is not a valid literal
        return f"({value + 1}{suffix} - 1)" if is_lowest else f"{value}{suffix}"
    suffix = "" if dtype == torch.float64 else "f"
    if math.isnan(value):
        return f'__builtin_nan{suffix}("")'
    if math.isinf(value):
        return f"{'-' if value < 0 else ''}__builtin_inf{suffix}()"
    return f"{numpy.float32(value)!s}f" if suffix else repr(float(value))
