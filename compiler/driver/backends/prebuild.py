"""Starts to build a routine when the tracer first meets an op that will probably need it.

A routine takes a third to half of a second to build, about as long as a model takes to trace, so on a second core
most of that is hidden. A wrong guess costs only the build: which routines run is decided from the ATen graph.
"""

from collections.abc import Callable, Sequence

import torch

from compiler.codegen.routines.builds import natively_multiplied, routines_are_used, start_routines
from compiler.driver.backends.protocol import OpObserver
from compiler.lowering.choose_routines import FEWEST_QUERIES, MOST_DOT_ROWS, depthwise_function
from compiler.lowering.routines import build_name
from compiler.lowering.widening import HALF_DTYPES
from compiler.runtime.host import Value
from compiler.toolchain.cpp import find_compiler, usable_cores
from compiler.toolchain.isa import native_isa


def prebuild_routines() -> OpObserver | None:
    if usable_cores() == 1:
        return None
    started: set[str] = set()

    def observe(name: str, args: Sequence[Value], result: torch.Tensor) -> None:
        guess = _GUESSES.get(result.dtype, {}).get(name)
        if guess and result.device.type == "cpu":
            functions = set(guess(args, result)) - started
            started.update(functions)
            if functions and find_compiler() is not None and routines_are_used(native_isa()):
                start_routines(sorted(functions), native_isa())

    return observe


def _for_matmul(args: Sequence[Value], result: torch.Tensor) -> list[str]:
    rows = result.shape[:-1].numel() if all(type(size) is int for size in result.shape) else None
    return [] if rows is not None and rows <= MOST_DOT_ROWS else ["matmul"]


def _for_half_matmul(args: Sequence[Value], result: torch.Tensor) -> list[str]:
    return [build_name("widening_matmul", result.dtype)]


def _for_convolution(args: Sequence[Value], result: torch.Tensor) -> list[str]:
    if result.dtype in natively_multiplied():
        return []
    if len(args) < 7 or not all(type(size) is int for size in (*args[1].shape, args[6])):
        return []  # not called as the modules call it
    if function := depthwise_function(args[1], groups=args[6]):
        return [function, "depthwise_gradient"] if result.requires_grad else [function]
    return ["convolution", "filter_gradient"] if result.requires_grad else ["convolution"]


def _for_attention(args: Sequence[Value], result: torch.Tensor) -> list[str]:
    """In training it may have dropout, and then becomes matmuls."""
    queries = result.shape[-2]
    if result.requires_grad:
        return []
    if type(queries) is int and queries < FEWEST_QUERIES:
        return [build_name("thin_attention", result.dtype)]
    return [] if result.dtype in natively_multiplied() else ["attention"]


_Guess = Callable[[Sequence[Value], torch.Tensor], list[str]]
_PRODUCTS = ("linear", "addmm", "mm", "bmm", "matmul")
_FLOAT32_GUESSES: dict[str, _Guess] = {
    **dict.fromkeys(_PRODUCTS, _for_matmul),
    **dict.fromkeys(("conv1d", "conv2d"), _for_convolution),
    "scaled_dot_product_attention": _for_attention,
}
_HALF_GUESSES = _FLOAT32_GUESSES | dict.fromkeys(_PRODUCTS, _for_half_matmul)
_GUESSES = {torch.float32: _FLOAT32_GUESSES} | dict.fromkeys(HALF_DTYPES, _HALF_GUESSES)
