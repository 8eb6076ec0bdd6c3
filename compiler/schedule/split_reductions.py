"""Turns a long reduction with few results into two, so that the first has enough independent rows."""

from compiler.loops import expr as ops
from compiler.loops.build import identity, new_axes
from compiler.loops.index import Axis, Size, hint, product
from compiler.loops.program import Array, Reduce
from compiler.loops.rewrite import Rewriter
from compiler.schedule.draft import Draft, DraftStep
from compiler.schedule.target import Target

# Chunks start on a multiple of this, so that whole vectors fit them.
CHUNK_ALIGNMENT = 16


def split_reductions(draft: Draft, target: Target) -> None:
    steps: list[DraftStep] = []
    for step in draft.steps:
        if isinstance(step, Array) and isinstance(step.definition, Reduce):
            length = hint(product(axis.extent for axis in step.definition.over))
            if 0 < hint(step.numel) < target.few_rows and length >= target.long_reduction:
                steps.append(_split(step, step.definition, draft, target))
        steps.append(step)
    draft.steps = steps


def _split(array: Array, whole: Reduce, draft: Draft, target: Target) -> Array:
    """Define the partial results, and redefine `array` as their total."""
    wanted = -(-target.partial_results // hint(array.numel))
    over = [axis for axis in whole.over if axis.extent != 1]
    parts: list[Axis] = []
    while len(over) > 1 and wanted > 1 and hint(over[0].extent) <= 4 * wanted:
        parts.append(over.pop(0))
        wanted = -(-wanted // hint(parts[-1].extent))
    body = whole.body
    if wanted > 1:
        axis = over[0]
        count, length = _chunks(axis.extent, wanted, CHUNK_ALIGNMENT if len(over) == 1 else 1)
        part, over[0] = Axis(count, "part"), Axis(length, axis.name)
        parts.append(part)
        position = part * length + over[0]
        inside = ops.holds(axis.extent - 1 - position)
        body = Rewriter({axis: position}, mask=inside).value(body)
        body = ops.where(inside, body, identity(whole.combine, body.dtype))
    shape = array.shape + tuple(part.extent for part in parts)
    definition = Reduce((*whole.axes, *parts), tuple(over), whole.combine, body)
    partial = Array(f"{array.name}_partial", array.dtype, shape, array.device, definition, array.origin)
    axes, rest = new_axes(array.shape, "i"), new_axes(shape[len(array.shape) :], "r")
    draft.redefined[array] = Reduce(axes, rest, whole.combine, partial[axes + rest])
    return partial


def _chunks(extent: Size, wanted: int, alignment: int) -> tuple[int, Size]:
    """How many chunks, and how long. Chunks that divide the extent need no mask."""
    if isinstance(extent, int):
        for count in range(wanted, 2 * wanted):
            if extent % count == 0:
                return count, extent // count
    block = wanted * alignment
    return wanted, (extent + block - 1) // block * alignment
