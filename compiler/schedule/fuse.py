"""Puts stages into groups, each to become one kernel, and records why each producer and consumer met or not.

Stages are taken in order. Each tries the groups that it depends on, latest first, and then those that read the same
data. A merge moves one group next to the other, and only past groups that do not depend on it: so no cycle can
form, and the pass is linear.
"""

from collections import deque
from collections.abc import Iterator, Mapping

from compiler.loops.index import Size, axes_of, dense_strides, flatten, hint, product
from compiler.loops.program import Array, Check, Input, LibraryCall, Origin, Result
from compiler.schedule.align_loops import IRREGULAR, Alignment, align_loops
from compiler.schedule.decisions import Decision, Overrides, Refusal, bytes_of
from compiler.schedule.draft import Draft
from compiler.schedule.group import Group, Member, renamed
from compiler.schedule.stage import Stage, StagedStep
from compiler.schedule.update_in_place import can_fail, sources_of

# Past these a kernel runs out of registers and prefetch streams, and its build time stops being negligible.
MOST_COST = 640
MOST_ARRAYS = 40
# Siblings further apart than this stay apart: meeting would keep their results alive for long.
SIBLING_DISTANCE = 48
SIBLINGS_TRIED = 3

TRANSPOSED = Refusal(
    "different-order",
    "{consumer} reads {producer} in another order than the rest of its kernel does, as through a transpose",
    "Transpose the inputs rather than this intermediate value, or avoid using it in two orders at once.",
)
IN_BETWEEN = Refusal("step-in-between", "another step needs {producer} and must run before {consumer}")
TOO_LARGE = Refusal("kernel-too-large", "one kernel for both would be too large to keep in registers", legal=True)
SPLIT = Refusal("split", "{producer} was split from its consumers on request", legal=True)
OTHER_DEVICE = Refusal("other-device", "{producer} and {consumer} are on different devices")
SEQUENTIAL = {
    "scan": Refusal("scan", "a cumulative op runs in order, in a kernel of its own"),
    "scatter": Refusal("scatter", "a scatter writes to places that depend on its indices, in a kernel of its own"),
}
FROM_LIBRARY = Refusal("library-call", "{producer} is a library call, which writes its whole result to memory")
INTO_LIBRARY = Refusal("library-call", "{consumer} is a library call, which reads its operands from memory")

Meeting = tuple[Size, Size]  # where an earlier and a later group touch one array, each in terms of its own loops


def fuse(
    steps: list[StagedStep], draft: Draft, overrides: Overrides, stored_because: Mapping[Array, str]
) -> tuple[list[Group], list[Decision]]:
    """`stored_because` has the arrays that could have been computed wherever they are read."""
    fusion = _Fusion(draft, overrides, stored_because)
    for position, step in enumerate(steps):
        fusion.add(step, position)
    return sorted(fusion.groups, key=lambda group: group.position), list(fusion.decisions(steps))


class _Fusion:
    def __init__(self, draft: Draft, overrides: Overrides, stored_because: Mapping[Array, str]) -> None:
        self.groups: dict[Group, None] = {}
        self._draft, self._overrides, self._stored_because = draft, overrides, stored_because
        self._group_of: dict[Array | LibraryCall | Check, Group] = {}
        self._readers: dict[Array, list[Array | LibraryCall | Check]] = {}
        self._refusals: dict[tuple[Array, Stage], Refusal] = {}
        self._siblings: list[Decision] = []
        self._last_fallible: Group | None = None
        self._last_read: Group | None = None  # of an integer, which any later stage may have among its sizes

    def add(self, step: StagedStep, position: int) -> None:
        group = Group.of(step, position) if isinstance(step, Stage) else Group(position, step=step)
        key = step.array if isinstance(step, Stage) else step
        self.groups[group] = None
        self._group_of[key] = group
        sources = sources_of(step, self._draft)
        for earlier in self._dependencies(step, sources):
            group.follow(earlier)
        if isinstance(step, Stage):
            self._join_siblings(step, self._join_producers(step, group))
        elif isinstance(step, LibraryCall):
            self._group_of.update(dict.fromkeys(step.results, group))
        if can_fail(step):
            self._last_fallible = group
        if isinstance(step, LibraryCall) and step.gives:
            self._last_read = group
        for source in sources:
            self._readers.setdefault(source, []).append(key)

    def _dependencies(self, step: StagedStep, sources: list[Array]) -> Iterator[Group]:
        yield from (self._group_of[source] for source in sources if source in self._group_of)
        if self._last_read:
            yield self._last_read
        if isinstance(step, Stage) and (old := step.overwrites) is not None:
            yield from (self._group_of[reader] for reader in self._readers.get(old, ()))
            if old in self._group_of:
                yield self._group_of[old]
            elif self._last_fallible:
                yield self._last_fallible

    def _join_producers(self, stage: Stage, group: Group) -> Group:
        producers = [source for source in stage.sources if source in self._group_of]
        waiting = deque(sorted(producers, key=lambda source: -self._group_of[source].position))
        while waiting:
            source = waiting.popleft()
            other = self._group_of[source]
            if other is group or other.step is not None:
                continue
            first, second = sorted((other, group), key=lambda each: each.position)
            outcome = self._try(first, second, None, forced=source.origin.node in self._overrides.fuse)
            if isinstance(outcome, Refusal):
                self._refusals[source, stage] = outcome
            else:
                group = outcome
        return group

    def _join_siblings(self, stage: Stage, group: Group) -> None:
        """Share the loops of a group that reads the same large array, so that it is read once."""
        points = hint(product(axis.extent for axis in stage.outer + stage.inner))
        for source in stage.sources:
            if 2 * hint(source.numel) < points:
                continue
            for reader in self._readers.get(source, [])[: -SIBLINGS_TRIED - 1 : -1]:
                other = self._group_of[reader]
                if other is group or other.step is not None or abs(group.position - other.position) > SIBLING_DISTANCE:
                    continue
                assert isinstance(reader, Array)
                sibling = other.members[reader].stage
                if self._overrides.split & {sibling.array.origin.node, stage.array.origin.node}:
                    continue
                first, second = sorted((other, group), key=lambda each: each.position)
                if not isinstance(outcome := self._try(first, second, source, forced=False), Refusal):
                    group = outcome
                    reason = "{producer} and {consumer} both read {third}, and now read it once"
                    pair = sibling.reader_of(source), stage.reader_of(source)
                    decision = Decision(*pair, True, "shared-read", reason, bytes_of(source), third=source.origin)
                    self._siblings.append(decision)

    def _try(self, first: Group, second: Group, shared: Array | None, forced: bool) -> Group | Refusal:
        if refusal := self._never(first, second):
            return refusal
        meetings = list(_meetings(first, second))
        guides = meetings or (
            [] if shared is None else [(_read_position(first, shared), _read_position(second, shared))]
        )
        if not guides:
            return IN_BETWEEN
        alignment = align_loops(first, second, *max(guides, key=lambda meeting: len(axes_of(meeting[0]))))
        if isinstance(alignment, Refusal):
            return alignment
        for written, read in meetings:
            written, read = renamed(written, alignment.first), renamed(read, alignment.second)
            if written != read:
                return TRANSPOSED if _is_reordering(written, read) else IRREGULAR
        if all(earlier.position <= first.position for earlier in second.before):
            position = first.position
        elif all(later.position >= second.position for later in first.after):
            position = second.position
        else:
            return IN_BETWEEN
        if not forced and _too_large(first, second):  # last, so that it is the reason only where force would do
            return TOO_LARGE
        return self._merge(first, second, alignment, position)

    def _never(self, first: Group, second: Group) -> Refusal | None:
        leaders = [next(iter(group.members.values())).stage for group in (first, second)]
        if leaders[0].array.device != leaders[1].array.device:
            return OTHER_DEVICE
        for stage in leaders:
            if stage.kind in SEQUENTIAL:
                return SEQUENTIAL[stage.kind]
        if self._overrides.split:
            for stage in second.stages:
                for source in stage.sources:
                    node = source.origin.node
                    if (
                        source in first.members
                        and node in self._overrides.split
                        and stage.reader_of(source).node != node
                    ):
                        return SPLIT
        return None

    def _merge(self, first: Group, second: Group, alignment: Alignment, position: int) -> Group:
        if any(axis is not shared for axis, shared in alignment.first.items()):
            first.members = _moved(first, alignment.first)
        first.members |= _moved(second, alignment.second)
        first.outer, first.inner, first.position = alignment.outer, alignment.inner, position
        for earlier in second.before:
            del earlier.after[second]
            first.follow(earlier)
        for later in second.after:
            del later.before[second]
            later.follow(first)
        self._group_of.update(dict.fromkeys(second.members, first))
        del self.groups[second]
        return first

    def decisions(self, steps: list[StagedStep]) -> Iterator[Decision]:
        for step in steps:
            for source in dict.fromkeys(sources_of(step, self._draft)):
                if source in self._group_of and not isinstance(step, Check):
                    yield self._decision(source, step)
        yield from self._siblings

    def _is_all_recomputable(self, array: Array) -> bool:
        """Not if it only finishes a reduction of its own node, which the consumer would then read in its place."""
        sources = self._group_of[array].members[array].stage.sources
        stored = (each for each in sources if each.origin == array.origin and each not in self._stored_because)
        return all(bytes_of(each) < bytes_of(array) for each in stored)

    def _decision(self, source: Array, step: Stage | LibraryCall) -> Decision:
        group, size = self._group_of[source], bytes_of(source)
        if isinstance(step, LibraryCall):
            return Decision.refused(source.origin, step.origin, INTO_LIBRARY, 2 * size)
        consumer: Origin = step.reader_of(source)
        if group is not self._group_of[step.array]:
            refusal = FROM_LIBRARY if isinstance(source.definition, Result) else self._refusals[source, step]
            if (why := self._stored_because.get(source)) is not None:
                more = None if refusal.rule == "broadcast" else f"and {{producer}} is not recomputed, as {why}"
                refusal = refusal._replace(sequel=more, legal=self._is_all_recomputable(source))
            return Decision.refused(source.origin, consumer, refusal, 2 * size)
        readers = self._readers[source]
        unstored = source not in self._draft.pinned and all(self._group_of[reader] is group for reader in readers)
        saved = size + (size // len(readers) if unstored else 0)
        if group.members[source].stage.kind == "reduce":
            reason = "{consumer} uses each result of {producer} as soon as its row is finished"
            return Decision(source.origin, consumer, True, "same-rows", reason, saved)
        reason = "{consumer} uses each element of {producer} in the loop that computes it"
        return Decision(source.origin, consumer, True, "same-loops", reason, saved)


def _position(array: Array, coords: tuple[Size, ...], member: Member) -> Size:
    return member.in_group(flatten(coords, dense_strides(array.shape)))


def _meetings(first: Group, second: Group) -> Iterator[Meeting]:
    """Each read by `second` of what `first` computes, and each read by `first` of an input that `second` writes."""
    for member in second.members.values():
        stage = member.stage
        for read in stage.reads:
            source, coords = read.detail
            if writer := first.members.get(source):
                yield _position(source, writer.stage.coords, writer), _position(source, coords, member)
        if (target := stage.overwrites) is not None and isinstance(target.definition, Input):
            for reader in first.members.values():
                for read in reader.stage.reads:
                    if read.detail.source is target:
                        yield _position(target, read.detail.coords, reader), _position(target, stage.coords, member)


def _read_position(group: Group, array: Array) -> Size:
    reads = ((read, member) for member in group.members.values() for read in member.stage.reads)
    return next(_position(array, read.detail.coords, member) for read, member in reads if read.detail.source is array)


def _is_reordering(written: Size, read: Size) -> bool:
    """Whether both start at the same element, and differ only in which loop has which stride."""
    starts = [renamed(position, dict.fromkeys(axes_of(position), 0)) for position in (written, read)]
    return starts == [0, 0] and len(axes_of(written)) == len(axes_of(read))


def _too_large(first: Group, second: Group) -> bool:
    stages = first.stages + second.stages
    arrays = {array for stage in stages for array in (stage.array, *stage.sources)}
    return len(arrays) > MOST_ARRAYS or sum(stage.cost for stage in stages) > MOST_COST


def _moved(group: Group, axes: dict) -> dict[Array, Member]:
    return {
        array: Member(member.stage, {axis: renamed(index, axes) for axis, index in member.axes.items()})
        for array, member in group.members.items()
    }
