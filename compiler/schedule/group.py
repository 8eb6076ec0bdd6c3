"""A group is a set of stages that share their loops: a kernel in the making."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from compiler.loops.index import Axis, Size, substitute
from compiler.loops.program import Array, Check, LibraryCall
from compiler.schedule.stage import Stage


@dataclass(eq=False)
class Member:
    stage: Stage
    axes: Mapping[Axis, Size]  # each loop of the stage, in terms of the group's

    def in_group(self, index: Size) -> Size:
        return renamed(index, self.axes)


@dataclass(eq=False)
class Group:
    """Stages, or else one library call or check. Groups run in the order of their positions."""

    position: int
    members: dict[Array, Member] = field(default_factory=dict)
    outer: tuple[Axis, ...] = ()
    inner: tuple[Axis, ...] = ()
    step: LibraryCall | Check | None = None
    # Dicts as ordered sets: the schedule must not depend on addresses, or the disk cache would miss.
    before: dict[Group, None] = field(default_factory=dict)
    after: dict[Group, None] = field(default_factory=dict)

    @classmethod
    def of(cls, stage: Stage, position: int) -> Group:
        member = Member(stage, {axis: axis for axis in stage.outer + stage.inner})
        return cls(position, {stage.array: member}, stage.outer, stage.inner)

    @property
    def stages(self) -> list[Stage]:
        return [member.stage for member in self.members.values()]

    def follow(self, earlier: Group) -> None:
        if earlier is not self:
            self.before[earlier] = None
            earlier.after[self] = None


def renamed(index: Size, axes: Mapping[Axis, Size]) -> Size:
    return substitute(index, lambda atom: axes.get(atom, atom))  # type: ignore[call-overload]
