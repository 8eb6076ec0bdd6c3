"""How a kernel's loops become a grid of programs, each of which holds a tile of `block` elements.

A tile has one or two dimensions, and each runs over a few of the kernel's axes, flattened:

- pointwise: all the axes in one dimension; or in two, where a read runs the other way;
- reduction or scan: the outer axes, then the inner ones. If a whole row fits the tile, its values stay in registers
  from one sweep to the next. Otherwise each sweep is a loop;
- scatter: like a pointwise kernel, with atomics. Where there is no atomic for it, a loop of single updates.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch

from compiler.loops import expr as ops
from compiler.loops.index import Axis, Size, exact_quotient, hint, product, stride_along
from compiler.schedule.kernel import Kernel, Store

# Two 16-byte loads of float32 in flight for each thread.
ELEMENTS_PER_THREAD = 8
POINTWISE_BLOCK = 1024
# A row that is swept once gains nothing from staying in registers, so it takes a loop from this length on.
LOOPED_BLOCK = 2048
# 32 elements for each of 512 threads. A kernel that spills at this length is given a smaller block afterwards.
LONGEST_RESIDENT_ROW = 16384
# Four warps reach every partition of a multiprocessor. Beyond sixteen, a thread has fewer than 128 registers.
THREADS_BY_DEFAULT = (128, 512)
# When rows run across memory, a tile takes between a 32-byte sector and two cache lines of neighbouring rows ...
NEIGHBOURING_ROWS = (8, 64)
# ... as many as leave about this many programs.
ENOUGH_PROGRAMS = 128
# An axis shorter than this is not worth a dimension of a tile.
SHORTEST_TILED_AXIS = 8

_WORDS = (torch.int32, torch.int64, *ops.FLOATS)
ATOMICS = {"sum": (*_WORDS, *ops.HALVES), "max": _WORDS, "min": _WORDS}


@dataclass(frozen=True, eq=False)
class Dimension:
    name: str
    axes: tuple[Axis, ...]
    size: int  # of the tile
    # "grid": shared among programs. "whole": all in the tile. "loop": a tile at a time. "serial": a point at a time.
    kind: Literal["grid", "whole", "loop", "serial"] = "grid"

    @cached_property
    def extent(self) -> Size:
        return _extent(self.axes)

    @cached_property
    def flat(self) -> Axis:
        """The position among all the points of `axes`."""
        return self.axes[0] if len(self.axes) == 1 else Axis(self.extent, self.name)

    @property
    def steps(self) -> Size:
        return (self.extent + self.size - 1) // self.size

    @property
    def is_scalar(self) -> bool:
        return self.size == 1 and self.kind in ("grid", "serial")

    @property
    def is_ragged(self) -> bool:
        """Whether some tile may reach beyond the extent, so that it needs a mask."""
        return self.size > 1 and exact_quotient(self.extent, self.size) is None

    @property
    def constant(self) -> str:
        return f"BLOCK_{self.name.upper()}"


@dataclass(frozen=True)
class Tiling:
    grid: tuple[Dimension, ...]
    inner: Dimension | None = None
    stages: int = 1  # how many steps of a loop have their loads in flight at once

    @property
    def dimensions(self) -> tuple[Dimension, ...]:
        return (*self.grid, self.inner) if self.inner else self.grid

    @property
    def lanes(self) -> tuple[Dimension, ...]:
        """The dimensions of a Triton tensor that holds the whole tile."""
        return tuple(dimension for dimension in self.dimensions if not dimension.is_scalar)

    @property
    def form(self) -> str:
        if self.inner is None:
            return "tiled" if len(self.grid) == 2 else "pointwise"
        return {"whole": "persistent", "loop": "looped", "serial": "serial"}[self.inner.kind]


def default_block(kernel: Kernel) -> int:
    rows, length = _covering(kernel.outer), _covering(kernel.inner)
    if kernel.scatters or not kernel.inner:
        return min(POINTWISE_BLOCK, rows * length)
    if _rows_run_across_memory(kernel):
        return min(LOOPED_BLOCK, rows * length)
    can_stay = len(kernel.sweeps) > 1 and isinstance(_extent(kernel.inner), int) and length <= LONGEST_RESIDENT_ROW
    if can_stay and length > LOOPED_BLOCK:
        return length
    return min(max(length, POINTWISE_BLOCK), LOOPED_BLOCK, rows * length)


def default_warps(block: int, warp_size: int) -> int:
    fewest, most = THREADS_BY_DEFAULT
    return max(1, min(max(block // ELEMENTS_PER_THREAD, fewest), most, block) // warp_size)


def tile(kernel: Kernel, block: int, deterministic: bool) -> Tiling:
    """With `deterministic`, the updates of a scatter that may meet are made in order."""
    if isinstance(_extent(kernel.outer + kernel.inner), int):  # lanes with no work would only slow the build
        block = min(block, _covering(kernel.outer) * _covering(kernel.inner))
    if not kernel.inner:
        return _pointwise(kernel, block)
    if not kernel.scatters:
        return _rows(kernel, block)
    if deterministic or not all(map(_is_atomic, kernel.all_stores)):
        rows = min(block, _covering(kernel.outer))
        return Tiling(_grid(kernel.outer, rows), Dimension("r", kernel.inner, 1, "serial"))
    offset = kernel.all_stores[0].offset
    outer_is_dense = bool(kernel.outer) and stride_along(offset, kernel.outer[-1]) == 1
    return Tiling(_grid(kernel.inner + kernel.outer if outer_is_dense else kernel.outer + kernel.inner, block))


def _pointwise(kernel: Kernel, block: int) -> Tiling:
    cut = _transposed_cut(kernel)
    if cut is None:
        return Tiling(_grid(kernel.outer, block))
    high, low = kernel.outer[:cut], kernel.outer[cut:]
    square = 1 << block.bit_length() // 2
    columns = min(max(square, block // _covering(high)), _covering(low), block)
    return Tiling((Dimension("i", high, block // columns), Dimension("j", low, columns)))


def _transposed_cut(kernel: Kernel) -> int | None:
    """Where to part the axes so that each dimension ends with one along which some access is dense."""
    for offset in _offsets(kernel):
        if kernel.outer and stride_along(offset, kernel.outer[-1]) not in (0, 1, None):
            for cut, axis in enumerate(kernel.outer[:-1], start=1):
                shortest = min(hint(axis.extent), hint(_extent(kernel.outer[cut:])))
                if stride_along(offset, axis) == 1 and shortest >= SHORTEST_TILED_AXIS:
                    return cut
    return None


def _rows(kernel: Kernel, block: int) -> Tiling:
    fewest_rows = 1
    if _rows_run_across_memory(kernel):
        rows, (fewest, most) = _covering(kernel.outer), NEIGHBOURING_ROWS
        fewest_rows = min(max(rows // ENOUGH_PROGRAMS, fewest), most, rows, block)
    length = min(block // fewest_rows, _covering(kernel.inner)) if kernel.outer else block
    extent = _extent(kernel.inner)
    fits = isinstance(extent, int) and extent <= length
    return Tiling(
        _grid(kernel.outer, block // length), Dimension("r", kernel.inner, length, "whole" if fits else "loop")
    )


def _rows_run_across_memory(kernel: Kernel) -> bool:
    """Whether more accesses are dense from one row to the next than along a row, as in a sum over columns."""
    if not kernel.outer:
        return False
    across, along = kernel.outer[-1], kernel.inner[-1]
    strides = [(stride_along(offset, across), stride_along(offset, along)) for offset in _offsets(kernel)]
    moving = [pair for pair in strides if 0 not in pair]
    return sum(pair[0] == 1 for pair in moving) > sum(pair[1] == 1 for pair in moving)


def _is_atomic(store: Store) -> bool:
    return store.combine is None or store.buffer.dtype in ATOMICS.get(store.combine, ())


def _offsets(kernel: Kernel) -> list[Size]:
    return [load.detail.coords[0] for load in kernel.loads] + [store.offset for store in kernel.all_stores]


def _grid(axes: tuple[Axis, ...], size: int) -> tuple[Dimension, ...]:
    return (Dimension("i", axes, size),) if axes else ()


def _extent(axes: tuple[Axis, ...]) -> Size:
    return product(axis.extent for axis in axes)


def _covering(axes: tuple[Axis, ...]) -> int:
    """The least power of two that covers all the points of `axes`, at the traced sizes."""
    return 1 << max(hint(_extent(axes)) - 1, 0).bit_length()
