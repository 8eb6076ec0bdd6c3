"""Orders a kernel's loops by the strides of the memory that it touches, and joins those that run on from each other."""

from collections.abc import Sequence
from typing import NamedTuple

from compiler.loops.index import Axis, Size, hint, stride_along


class Touch(NamedTuple):
    """One load or store: its offset, and how much a poor order would cost it."""

    offset: Size
    weight: int


def order_loops(axes: Sequence[Axis], touches: Sequence[Touch]) -> list[Axis]:
    """`axes` from the largest stride to the smallest. Each touch votes on the pairs that it moves along."""
    if len(axes) < 2:
        return list(axes)
    strides = {axis: [abs(hint(stride_along(touch.offset, axis) or 0)) for touch in touches] for axis in axes}

    def votes_for_outside(axis: Axis, other: Axis) -> int:
        pairs = zip(touches, strides[axis], strides[other])
        return sum(touch.weight * ((own > theirs) - (own < theirs)) for touch, own, theirs in pairs if own and theirs)

    ordered: list[Axis] = []
    for axis in axes:
        place = len(ordered)
        for earlier in reversed(range(len(ordered))):
            votes = votes_for_outside(axis, ordered[earlier])
            if votes < 0:
                break
            if votes > 0:
                place = earlier
        ordered.insert(place, axis)
    return ordered


def join_loops(axes: Sequence[Axis], indices: Sequence[Size], prefix: str) -> tuple[tuple[Axis, ...], dict[Axis, Size]]:
    """The fewest loops that cover `axes` in the same order, and what each of `axes` becomes in all of `indices`."""
    runs: list[list[Axis]] = []
    for axis in axes:
        if runs and all(_runs_on(index, runs[-1][-1], axis) for index in indices):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    joined, renaming = [], dict[Axis, Size]()
    for number, run in enumerate(runs):
        extent = run[0].extent
        for axis in run[1:]:
            extent = extent * axis.extent
        joined.append(Axis(extent, f"{prefix}{number}" if len(runs) > 1 else prefix))
        renaming |= dict.fromkeys(run, 0)
        renaming[run[-1]] = joined[-1]
    return tuple(joined), renaming


def _runs_on(index: Size, outer: Axis, inner: Axis) -> bool:
    step, stride = stride_along(index, outer), stride_along(index, inner)
    return step is not None and stride is not None and step == stride * inner.extent
