"""Dropout masks from torch's CPU generator, bit for bit as ATen draws them, but in vectors.

ATen takes one number at a time from its Mersenne Twister, at about 7 ns for an element of a mask. That is a tenth of
a GPT-2 training step. A torch whose masks are not the ones that twister.cpp gives is left to draw its own.
"""

import ctypes
import functools
import math
from collections.abc import Callable
from importlib import resources
from pathlib import Path

import torch

from compiler.graph.geometry import is_dense
from compiler.records.errors import ToolchainError
from compiler.toolchain import cache
from compiler.toolchain.cpp import Build, CppCompiler, find_compiler

# Reading and setting the generator's state costs as much as drawing this many elements with ATen.
SMALLEST_MASK = 4096
_STATE_BYTES = 5056

_Draw = Callable[[int, int, int, int], None]


def start() -> Build | None:
    """The build, under way or done. None if there is no C++ compiler."""
    compiler = find_compiler()
    return _build(compiler, cache.root()) if compiler else None


def fill_mask(mask: torch.Tensor, chance: float = 0.5) -> bool:
    """Do `mask.bernoulli_(chance)`, or nothing and give False."""
    if type(mask) is not torch.Tensor or not mask.is_cpu or mask.dtype is not torch.bool:
        return False
    if mask.numel() < SMALLEST_MASK or not 0 <= chance <= 1 or not is_dense(mask) or (draw := _checked_draw()) is None:
        return False
    return _fill(draw, mask, chance, torch.default_generator)


def _fill(draw: _Draw, mask: torch.Tensor, chance: float, generator: torch.Generator) -> bool:
    before = generator.get_state()
    after = before.clone()
    draw(after.data_ptr(), mask.data_ptr(), mask.numel(), math.ceil(chance * 2**53))
    if not torch.equal(before, generator.get_state()):  # another thread has taken the same numbers
        return False
    generator.set_state(after)
    return True


@functools.cache
def _build(compiler: CppCompiler, cache_folder: Path) -> Build:
    source = resources.files(__package__).joinpath("twister.cpp").read_text(encoding="utf-8")
    build = Build(source, flags=["-O3", "-ftree-vectorize"])  # which the usual flags turn off
    build.start()
    return build


@functools.cache
def _checked_draw() -> _Draw | None:
    ours, atens = torch.Generator(), torch.Generator()
    try:
        if len(ours.get_state()) != _STATE_BYTES or (build := start()) is None:
            return None
        draw = build.load().draw_mask
    except ToolchainError:
        return None
    draw.argtypes, draw.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_uint64], None
    got, want = torch.empty(2, SMALLEST_MASK, dtype=torch.bool, device="cpu")
    _fill(draw, got, 0.6, ours)
    want.bernoulli_(0.6, generator=atens)
    return draw if torch.equal(got, want) and torch.equal(ours.get_state(), atens.get_state()) else None
