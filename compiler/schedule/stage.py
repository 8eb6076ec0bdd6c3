"""A stage computes one stored array, with everything inlined into it, in loops of its own."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from compiler.loops import expr as ops
from compiler.loops.expr import Expr
from compiler.loops.index import Apply, Axis, Indirect, Size, atoms_of, exact_quotient
from compiler.loops.program import Array, Check, Combine, LibraryCall, Origin
from compiler.loops.rewrite import Rewriter
from compiler.schedule.cost import own_cost


@dataclass(eq=False)
class Stage:
    """For all of `outer` in any order, and all of `inner` in order: `array[coords] = body`, as `kind` has it."""

    array: Array
    kind: Literal["map", "reduce", "scan", "scatter"]
    outer: tuple[Axis, ...]
    inner: tuple[Axis, ...]
    coords: tuple[Size, ...]
    body: Expr
    origins: list[Origin]  # the nodes that are computed here
    readers: dict[Array, Origin]  # for each array that it reads, the node that does so
    combine: Combine | None = None
    mask: Expr = ops.TRUE
    overwrites: Array | None = None  # the array whose memory it takes over: an input, or a scatter's base

    @property
    def addressing(self) -> list[Expr]:
        """The values that decide where it writes, and whether."""
        indirect = (atom.value for coord in self.coords for atom in atoms_of(coord) if isinstance(atom, Indirect))
        return [*indirect, self.mask]

    @cached_property
    def exprs(self) -> list[Expr]:
        return list(ops.walk([*self.addressing, self.body]))

    @cached_property
    def reads(self) -> list[Expr]:
        return [expr for expr in self.exprs if expr.op == "read"]

    @cached_property
    def sources(self) -> list[Array]:
        return list(dict.fromkeys(read.detail.source for read in self.reads))

    @cached_property
    def cost(self) -> int:
        return sum(map(own_cost, self.exprs))

    def reader_of(self, array: Array) -> Origin:
        return self.readers.get(array, self.array.origin)


StagedStep = Stage | LibraryCall | Check


def without_divisions(stage: Stage) -> Stage:
    """Split each loop that is indexed by `i // n` or `i % n` in two, so that reshapes leave no division behind."""
    while found := next(_divisions(stage), None):
        axis, divisor, quotient = found
        high, low = Axis(quotient, axis.name), Axis(divisor, axis.name)
        rewriter = Rewriter({axis: high * divisor + low})
        stage = replace(
            stage,
            outer=_replaced(stage.outer, {axis: (high, low)}),
            inner=_replaced(stage.inner, {axis: (high, low)}),
            coords=rewriter.coords(stage.coords),
            body=rewriter.value(stage.body),
            mask=rewriter.value(stage.mask),
        )
    return stage


def _divisions(stage: Stage) -> Iterator[tuple[Axis, Size, Size]]:
    for index in (*stage.coords, *(index for expr in stage.exprs for index in expr.indices)):
        for atom in atoms_of(index):
            if isinstance(atom, Apply) and atom.op in ("//", "%") and isinstance(atom.left, Axis):
                quotient = exact_quotient(atom.left.extent, atom.right)
                if quotient is not None and not (stage.kind == "scan" and atom.left in stage.inner):
                    yield atom.left, atom.right, quotient


def _replaced(axes: tuple[Axis, ...], parts: Mapping[Axis, tuple[Axis, ...]]) -> tuple[Axis, ...]:
    return tuple(part for axis in axes for part in parts.get(axis, (axis,)))
