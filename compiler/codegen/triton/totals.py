"""The accumulators of a sweep as Triton: reductions and scans, over a whole row or a tile of it at a time."""

from collections.abc import Mapping

import torch

from compiler.codegen.triton.body import Body
from compiler.codegen.triton.operations import call, constant, converted, infix, literal, type_name
from compiler.codegen.triton.tiling import Dimension, Tiling
from compiler.codegen.triton.values import Values
from compiler.loops import expr as ops
from compiler.loops.build import identity
from compiler.loops.expr import Expr
from compiler.loops.program import Combine, Origin
from compiler.schedule.kernel import Accumulator

# A lane that adds more float32 values than this in a row adds them in float64. Eager's cascaded sum starts a new
# level at the same count.
MOST_NARROW_ADDITIONS = 16

_NAMES = {"sum": "total", "prod": "product", "max": "largest", "min": "smallest"}
_FUNCTIONS = {"prod": "multiply", "max": "maximum", "min": "minimum"}


class Totals:
    def __init__(self, tiling: Tiling, body: Body, values: Values, origins: Mapping[Expr, Origin]) -> None:
        self._tiling, self._body, self._values, self._origins = tiling, body, values, origins
        self._rows = [axis for dimension in tiling.grid for axis in dimension.axes]
        self._axis = len(tiling.lanes) - 1
        self._carried: dict[Accumulator, str] = {}

    @property
    def _inner(self) -> Dimension:
        assert self._tiling.inner is not None
        return self._tiling.inner

    def start(self, total: Accumulator) -> None:
        """Before the sweep. A loop carries a partial result for each lane; or, for a scan, one for each row."""
        if self._inner.kind == "loop":
            shape = self._values.indices.shape(self._rows if total.running else [*self._rows, *self._inner.axes])
            dtype = self._dtype(total)
            text = call("tl.full", shape, literal(self._empty(total).detail), type_name(dtype))
            wish = "carry" if total.running else f"{_NAMES[_combine(total)]}_so_far"
            self._carried[total] = self._body.assign(wish, text, self._origins.get(total.result))

    def add(self, total: Accumulator) -> None:
        """Inside the sweep."""
        tile, origin = self._tile(total), self._origins.get(total.result)
        if self._inner.kind == "whole":
            self._publish(total, self._scanned(total, tile) if total.running else self._reduced(total, tile))
            return
        carried = self._carried[total]
        if total.running:
            tile = tile if tile.isidentifier() else self._body.assign("terms", tile, origin)
            self._publish(total, self._combined(total, carried, self._scanned(total, tile)))
            tile = self._reduced(total, tile)
        self._body.line(f"{carried} = {self._combined(total, carried, tile)}", origin)

    def finish(self, total: Accumulator) -> None:
        """After the sweep."""
        if self._inner.kind == "loop" and not total.running:
            self._publish(total, self._reduced(total, self._carried[total]))

    def _dtype(self, total: Accumulator) -> torch.dtype:
        dtype, combine = total.value.dtype, total.combine
        if dtype == torch.float32 and combine in ("sum", "prod"):
            steps = self._inner.steps
            is_short_sum = combine == "sum" and isinstance(steps, int) and steps <= MOST_NARROW_ADDITIONS
            return dtype if is_short_sum and not total.running else torch.float64
        return torch.int32 if dtype.itemsize < 4 else dtype

    def _empty(self, total: Accumulator) -> Expr:
        return ops.const(identity(total.combine, total.value.dtype).detail, self._dtype(total))

    def _tile(self, total: Accumulator) -> str:
        """What is combined, in the shape of the whole tile, with no effect in the lanes beyond the row."""
        values, axes = self._values, set(total.value.axes)
        text = values.value(total.value)
        if self._dtype(total) != total.value.dtype:
            text = converted(text, self._dtype(total))
        if mask := values.mask(self._inner.axes):
            text = call("tl.where", mask, text, constant(self._empty(total), has_partner=True))
            axes.update(self._inner.axes)
        everywhere = [*self._rows, *self._inner.axes]
        if values.indices.lanes(axes) != values.indices.lanes(everywhere):
            text = call("tl.broadcast_to", text, values.indices.shape(everywhere))
        return text

    def _publish(self, total: Accumulator, text: str) -> None:
        dtype, name = total.value.dtype, _NAMES[_combine(total)]
        if dtype == torch.bool:
            text, name = infix(text, "!=", "0"), "any_true" if _combine(total) == "max" else "all_true"
        elif dtype != self._dtype(total):
            text = converted(text, dtype)
        wish = f"running_{name}" if total.running else name
        self._body.current.known[total.result] = self._body.assign(wish, text, self._origins.get(total.result))

    def _combined(self, total: Accumulator, left: str, right: str) -> str:
        combine = _combine(total)
        if combine in ("sum", "prod"):
            return infix(left, "+" if combine == "sum" else "*", right)
        return call(("" if total.value.dtype.is_floating_point else "tl.") + _FUNCTIONS[combine], left, right)

    def _reduced(self, total: Accumulator, tile: str) -> str:
        combine, axis = _combine(total), str(self._axis)
        keep = ["keep_dims=True"] if self._axis else []
        # `tl.max` and `tl.min` skip NaN.
        if combine == "sum" or (combine != "prod" and not total.value.dtype.is_floating_point):
            return call(f"tl.{combine}", tile, axis, *keep)
        return call("tl.reduce", tile, axis, _FUNCTIONS[combine], *keep)

    def _scanned(self, total: Accumulator, tile: str) -> str:
        combine, axis = _combine(total), str(self._axis)
        if combine in ("sum", "prod"):
            return call(f"tl.cum{combine}", tile, axis)
        return call("tl.associative_scan", tile, axis, _FUNCTIONS[combine])


def _combine(total: Accumulator) -> Combine:
    if total.value.dtype == torch.bool:
        return "max" if total.combine in ("sum", "max") else "min"
    return total.combine
