"""The geometry of sliding windows, along one dimension and along several."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from compiler.loops import expr as ops
from compiler.loops.build import Coords
from compiler.loops.expr import Expr
from compiler.loops.index import Size, exact_quotient, maximum, minimum, product
from compiler.lowering.op import Op


class Window(Protocol):
    """Windows along one dimension. Each has up to `taps` elements, and each element up to `overlap` windows."""

    @property
    def taps(self) -> Size: ...

    @property
    def overlap(self) -> Size: ...

    def source(self, window: Size, tap: Size) -> tuple[Size, Expr]:
        """The position of one element of a window, and whether there is such an element."""

    def cover(self, position: Size, number: Size) -> tuple[Size, Expr]:
        """One of the windows that span a position, and whether there is such a window."""

    def length(self, window: Size, with_padding: bool) -> Size: ...


@dataclass(frozen=True)
class Regular:
    size: Size
    count: Size
    taps: Size
    stride: Size
    padding: Size = 0
    dilation: Size = 1

    @property
    def span(self) -> Size:
        return (self.taps - 1) * self.dilation + 1

    @property
    def overlap(self) -> Size:
        return 1 if self.count == 1 else (self.span + self.stride - 1) // self.stride

    def source(self, window: Size, tap: Size) -> tuple[Size, Expr]:
        position = window * self.stride - self.padding + tap * self.dilation
        return position, ops.within(position, 0, self.size)

    def cover(self, position: Size, number: Size) -> tuple[Size, Expr]:
        padded = position + self.padding
        if self.count == 1:
            return 0, ops.holds(self.span - 1 - padded)
        window = padded // self.stride - number
        reaches = ops.holds(self.span - 1 - padded % self.stride - number * self.stride)
        return window, ops.within(window, 0, self.count) & reaches

    def length(self, window: Size, with_padding: bool) -> Size:
        start = window * self.stride - self.padding
        if with_padding:
            return minimum(self.taps, self.size + self.padding - start)
        return minimum(start + self.taps, self.size) - maximum(start, 0)


@dataclass(frozen=True)
class Adaptive:
    """Window `w` runs from `floor(w * size / count)` to `ceil((w + 1) * size / count)`."""

    size: Size
    count: Size

    @property
    def taps(self) -> Size:
        return (self.size + 2 * self.count - 2) // self.count

    @property
    def overlap(self) -> Size:
        return (self.count + 2 * self.size - 2) // self.size

    def source(self, window: Size, tap: Size) -> tuple[Size, Expr]:
        return window * self.size // self.count + tap, ops.holds(self.length(window, False) - 1 - tap)

    def cover(self, position: Size, number: Size) -> tuple[Size, Expr]:
        # Spanning is symmetric: the windows over an element are the elements of a window with the roles swapped.
        return Adaptive(self.count, self.size).source(position, number)

    def length(self, window: Size, with_padding: bool) -> Size:
        return ((window + 1) * self.size + self.count - 1) // self.count - window * self.size // self.count


def adaptive(size: Size, count: Size) -> Window:
    taps = exact_quotient(size, count) if size != 0 and count != 0 else 1
    return Adaptive(size, count) if taps is None else Regular(size, count, taps, taps)


class Windows:
    """Windows over the last dimensions of a tensor. The dimensions before them pass through."""

    def __init__(self, op: Op, dims: Sequence[Window]) -> None:
        self._op, self._dims = op, dims
        self.rank = len(dims)

    @property
    def taps(self) -> list[Size]:
        return [self._op.sizes.extent(dim.taps) for dim in self._dims]

    @property
    def overlaps(self) -> list[Size]:
        return [self._op.sizes.extent(dim.overlap) for dim in self._dims]

    def source(self, at: Coords, taps: Coords) -> tuple[Coords, Expr]:
        return self._joined(at, [dim.source(*pair) for dim, *pair in zip(self._dims, at[-self.rank :], taps)])

    def cover(self, at: Coords, numbers: Coords) -> tuple[Coords, Expr]:
        return self._joined(at, [dim.cover(*pair) for dim, *pair in zip(self._dims, at[-self.rank :], numbers)])

    def volume(self, at: Coords, with_padding: bool) -> Size:
        return product(dim.length(window, with_padding) for dim, window in zip(self._dims, at[-self.rank :]))

    def _joined(self, at: Coords, parts: list[tuple[Size, Expr]]) -> tuple[Coords, Expr]:
        exists = ops.TRUE
        for _, condition in parts:
            exists &= condition
        return (*at[: -self.rank], *(coord for coord, _ in parts)), exists


def regular_windows(op: Op, sizes: Sequence[Size], counts: Sequence[Size], *settings: int | Sequence[Size]) -> Windows:
    """`settings` are the kernel, stride, padding and dilation, each with one value in all or for each dimension."""
    rank = len(sizes)
    listed = [[setting] if isinstance(setting, int) else list(setting) for setting in settings]
    listed[1] = listed[1] or listed[0]  # by default the stride is the kernel's size
    columns = [setting * rank if len(setting) == 1 else setting for setting in listed]
    return Windows(op, [Regular(*values) for values in zip(sizes, counts, *columns, strict=True)])
