"""The scheduler's working copy of a program. The program itself never changes, so it can be scheduled again."""

from dataclasses import dataclass, field

from compiler.loops import expr as ops
from compiler.loops.build import new_axes
from compiler.loops.expr import Expr
from compiler.loops.index import Axis, Size
from compiler.loops.program import (
    Array,
    Check,
    Computed,
    Definition,
    LibraryCall,
    Map,
    Operand,
    Origin,
    Program,
    Scatter,
    values_of,
)

DraftStep = Array | LibraryCall | Check


@dataclass(frozen=True)
class Placement:
    """Where an operand lies in the memory of `array`. With no strides it is all of it, in whatever layout."""

    array: Array
    strides: tuple[Size, ...] | None
    offset: Size = 0


@dataclass
class Draft:
    program: Program
    steps: list[DraftStep]
    writes: list[tuple[Array, Array]]
    layouts: dict[Array, tuple[Size, ...]] = field(default_factory=dict)  # the strides that are settled
    placements: dict[Operand, Placement] = field(default_factory=dict)
    pinned: set[Array] = field(default_factory=set)  # needed in memory by a library, the host or the caller
    copies: dict[tuple, Array] = field(default_factory=dict)  # those made for operands, by their contents
    places: dict[Size, Axis] = field(default_factory=dict)  # one axis for each length, to compare contents by
    redefined: dict[Array, Computed] = field(default_factory=dict)

    def definition(self, array: Array) -> Definition:
        return self.redefined.get(array, array.definition)

    def drop_unused(self) -> None:
        """Keep just the arrays that something pinned or written is computed from."""
        live = self.pinned | {value for _, value in self.writes}
        kept: list[DraftStep] = []
        for step in reversed(self.steps):
            if isinstance(step, Array):
                if step not in live:
                    continue
                definition = self.definition(step)
                if isinstance(definition, Computed):
                    live.update(load.detail.source for load in ops.reads(values_of(definition)))
                if isinstance(definition, Scatter):
                    live.add(definition.base)
            kept.append(step)
        self.steps = kept[::-1]


def copy_of(array: Array, origin: Origin | None = None) -> Array:
    """A new array with the same elements, which can have memory and a layout of its own."""
    axes = new_axes(array.shape, "i")
    definition = Map(axes, array[axes])
    return Array(f"{array.name}_copy", array.dtype, array.shape, array.device, definition, origin or array.origin)


def same_elements(array: Array) -> Array:
    """The array that `array` is a mere alias or clone of; otherwise itself."""
    if not isinstance(array.definition, Map) or not array.is_view:
        return array
    body: Expr = array.definition.body
    source, coords = body.detail
    unchanged = all(coord is axis or axis.extent == 1 for coord, axis in zip(coords, array.definition.axes))
    return source if source.shape == array.shape and unchanged else array
