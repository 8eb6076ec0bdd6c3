"""Schedules a graph of many like layers by scheduling a few of them, and repeating the steps of one.

The steps of the shortened graph are cut in three: those up to the end of a typical period, that period, which is
repeated on the buffers of each later layer, and the rest. Nothing is assumed of the scheduler. Each repeated step is
checked to compute what the graph has in its new place, from buffers that earlier steps have made in the same layout.
If no cut passes, the whole graph is scheduled.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from torch import fx

from compiler.graph.repeats import Shortened, shortened
from compiler.loops.program import Array, Constant, Input, LibraryCall, Map, Operand, Origin, Program, Repeat, Result
from compiler.schedule.decisions import Decision
from compiler.schedule.kernel import Buffer, Call, Kernel, Region, RepeatedKernel, Schedule, Step, Verify

Data = TypeVar("Data", Array, LibraryCall)

CUTS_TRIED = 12
# What the name of an array may add to that of its node, if it holds one of the node's results.
_OF_A_RESULT = re.compile(r"(_result\d+)*(_copy)*")


class _Scheduled(NamedTuple):
    schedule: Schedule
    unseen: set[str]  # the nodes that a step may compute without naming them among its origins, such as views


@dataclass
class _Decisions(Collection[Decision]):
    """Those of every layer. They are made when a report is read."""

    few: Collection[Decision]
    parts: list[tuple[set[str], dict[str, fx.Node]]]  # the consumers that a shift accounts for, and that shift

    def __iter__(self) -> Iterator[Decision]:
        for names, moved in self.parts:
            yield from (_moved_decision(each, moved) for each in self.few if each.consumer.node in names)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, decision: object) -> bool:
        return any(each == decision for each in self)


class _Mismatch(Exception):
    """The steps cannot be repeated from this cut."""


def schedule_once_per_layer(
    module: fx.GraphModule, lower: Callable[[fx.GraphModule], Program], schedule: Callable[[Program], Schedule]
) -> Schedule:
    """As `schedule(lower(module))`, but the steps of the result's program may be those of fewer layers."""

    def scheduled(module: fx.GraphModule, repeats: list[Repeat]) -> _Scheduled:
        if (short := shortened(module)) is not None:
            repeat = Repeat(frozenset(short.run), frozenset(short.run[-short.period :]), len(short.shifts))
            if (whole := _stretched(scheduled(short.module, [*repeats, repeat]), short)) is not None:
                return whole
        made = schedule(replace(lower(module), repeats=repeats))
        return _Scheduled(made, _unseen(module, made) if repeats else set())

    return scheduled(module, []).schedule


def _unseen(module: fx.GraphModule, schedule: Schedule) -> set[str]:
    seen = {origin.node for step in schedule.steps for origin in _origins(step)}
    for array in schedule.program.steps:
        is_map = isinstance(array, Array) and isinstance(array.definition, Map)
        if is_map and array.is_read_through and _OF_A_RESULT.fullmatch(_suffix(array)):  # type: ignore[union-attr, arg-type]
            seen.discard(array.origin.node)
    return {node.name for node in module.graph.nodes} - seen


def _stretched(scheduled: _Scheduled, short: Shortened) -> _Scheduled | None:
    for start, end in itertools.islice(_periods(scheduled.schedule.steps, short), CUTS_TRIED):
        try:
            return _Stretch(scheduled, short).cut_at(start, end)
        except _Mismatch:
            continue
    return None


def _periods(steps: list[Step], short: Shortened) -> Iterator[tuple[int, int]]:
    """The position of each step past the run's first period, with that of the same step a period later."""
    names = [tuple(origin.node for origin in _origins(step)) for step in steps]
    later = set(short.run[short.period :])
    for start, step in enumerate(steps):
        if names[start][-1] in later:
            shifted = tuple(short.shifts[1][name].name for name in names[start])
            ends = (end for end in range(start + 1, len(steps)) if names[end] == shifted)
            if end := next((end for end in ends if type(steps[end]) is type(step)), None):
                yield start, end


class _Stretch:
    def __init__(self, scheduled: _Scheduled, short: Shortened) -> None:
        self._schedule, self._unseen, self._short = scheduled.schedule, scheduled.unseen, short
        self._steps: list[Step] = []
        inputs = zip(short.whole.module.graph.find_nodes(op="placeholder"), self._schedule.inputs)
        self._given: dict[fx.Node, Buffer] = {node: buffer for node, buffer in inputs if buffer}  # constants too
        self._made: dict[tuple, Buffer | None] = {}  # by their contents; None for one that later parts must not read
        self._outputs: dict[tuple[str, int], tuple[Any, Any]] = {}  # by node and by how often it was returned before
        self._returned = list(_numbered(short.module.graph.output_node().args[0]))  # type: ignore[arg-type]
        self._writers = Counter(buffer for step in self._schedule.steps for buffer in _written(step))

    def cut_at(self, start: int, end: int) -> _Scheduled:
        schedule, short, steps = self._schedule, self._short, self._schedule.steps
        last = len(short.shifts) - 1
        self._add(steps[:end], [0])
        self._add(steps[start:end], range(1, last + 1))
        self._add(steps[end:], [last])

        spoken_for = self._spoken_for(steps[start:end])
        self._check_effects(spoken_for)
        decisions = _Decisions(schedule.decisions, list(zip(spoken_for, short.shifts)))
        unseen = {moved[name].name for names, moved in zip(spoken_for, short.shifts) for name in names & self._unseen}
        outputs = list(self._whole_outputs())
        program = replace(schedule.program, outputs=[output for output, _ in outputs])
        regions = [region for _, region in outputs]
        return _Scheduled(Schedule(program, schedule.inputs, self._steps, regions, decisions), unseen)

    def _add(self, steps: Sequence[Step], shifts: Iterable[int]) -> None:
        """Append the steps once for each shift."""
        written = Counter(buffer for step in steps for buffer in _written(step) if not _is_given(buffer))
        if any(count != self._writers[buffer] for buffer, count in written.items()):
            raise _Mismatch
        returned = [
            (key, output, region)
            for key, output, region in zip(self._returned, self._schedule.program.outputs, self._schedule.outputs)
            if isinstance(region, Region) and region.buffer in written
        ]
        names = [origin.node for step in steps for origin in _origins(step)]
        computed = self._with_unseen([*names, *(name for (name, _), _, _ in returned)])
        # A scatter changes the contents of its base's buffer, which keeps the base's name.
        changed = {buffer for step in steps if isinstance(step, Kernel) and step.scatters for buffer in step.written}
        changed.update(buffer for buffer, count in written.items() if count > 1)
        changed.update(buffer for buffer in written if not _OF_A_RESULT.fullmatch(_suffix(buffer.array)))
        read = list(dict.fromkeys(buffer for step in steps for buffer in step.buffers if buffer not in written))
        for shift in shifts:
            moved = self._short.shifts[shift]
            if not all(self._short.is_faithful(name, shift) for name in computed):
                raise _Mismatch
            buffers = {buffer: self._found(buffer, moved) for buffer in read}
            if len(set(buffers.values())) < len(buffers):
                raise _Mismatch
            made = {buffer: Buffer(_moved_array(buffer.array, moved), buffer.strides) for buffer in written}
            contents = {_contents(buffer): None if old in changed else buffer for old, buffer in made.items()}
            if not self._made.keys().isdisjoint(contents):
                raise _Mismatch
            self._made |= contents
            buffers |= made
            self._steps += (_moved_step(step, buffers, moved) for step in steps)
            for (name, count), output, region in returned:
                self._outputs[moved[name].name, count] = output, _moved_region(region, buffers)

    def _with_unseen(self, names: list[str]) -> set[str]:
        found, operands = set(names), self._short.operands
        while names:
            fresh = self._unseen.intersection(operands.get(names.pop(), ())) - found
            found |= fresh
            names += fresh
        return found

    def _found(self, buffer: Buffer, moved: dict[str, fx.Node]) -> Buffer:
        """The buffer that a shifted step reads in place of `buffer`."""
        array = _moved_array(buffer.array, moved)
        if not _is_given(buffer):
            if (found := self._made.get(_contents(Buffer(array, buffer.strides)))) is None:
                raise _Mismatch
            return found
        node = moved[buffer.array.origin.node]
        if node not in self._given:
            if node.op != "get_attr":
                raise _Mismatch
            array.definition = Constant(self._short.whole.value_of(node))
            self._given[node] = Buffer(array, buffer.strides)
        return self._given[node]

    def _spoken_for(self, period: Sequence[Step]) -> list[set[str]]:
        """For each shift, the nodes that it accounts for. Together they are each node of the whole graph once."""
        short, computed = self._short, {origin.node for step in period for origin in _origins(step)}
        first = next(position for position, name in enumerate(short.run) if name in computed)
        first = min(first, len(short.run) - short.period)
        positions, start = short.whole.positions, short.shifts[0]
        limit = positions[start[short.run[first]]] + short.period
        later = {name for name, node in start.items() if positions.get(node, -1) >= limit}
        typical = set(short.run[first : first + short.period])
        return [start.keys() - later, *[typical] * (len(short.shifts) - 2), typical | later]

    def _check_effects(self, spoken_for: list[set[str]]) -> None:
        """Steps that can fail or draw must run once each, in order. An input must be read and written in turn."""
        short, whole = self._short, self._short.whole
        pairs = [(name, moved) for names, moved in zip(spoken_for, short.shifts) for name in names]
        counts = Counter(_fallible(self._schedule.steps))
        expected = [moved[name] for name, moved in pairs for _ in range(counts[name])]
        if _fallible(self._steps) != [node.name for node in sorted(expected, key=whole.positions.__getitem__)]:
            raise _Mismatch
        targets = {write.args[0] for write in whole.writes}
        few, many = (_uses_of_inputs(steps) if targets else {} for steps in (self._schedule.steps, self._steps))
        for name, moved in pairs if targets else ():
            for operand in short.operands.get(name, ()):
                if moved[operand] in targets and few.get(operand) != many.get(moved[operand].name):
                    raise _Mismatch

    def _whole_outputs(self) -> Iterator[tuple[Any, Any]]:
        in_run = set(self._short.run)
        for key, output, region in zip(self._returned, self._schedule.program.outputs, self._schedule.outputs):
            is_empty = isinstance(region, Region) and 0 in region.shape and region.buffer not in self._writers
            is_input = isinstance(output, Operand) and isinstance(output.array.definition, Input)
            if (is_empty or is_input or not isinstance(output, Operand)) and key[0] not in in_run:
                self._outputs[key] = output, region
        for key in _numbered(self._short.whole.returned):
            if key not in self._outputs:
                raise _Mismatch
            yield self._outputs[key]


def _numbered(returned: Iterable[Any]) -> Iterator[tuple[str, int]]:
    """Each output's name, and how often it came before. Those that are no nodes have no name."""
    counts = Counter[str]()
    for each in returned:
        name = each.name if isinstance(each, fx.Node) else ""
        yield name, counts[name]
        counts[name] += 1


def _origins(step: Step) -> Sequence[Origin]:
    if isinstance(step, Call):
        return step.call.origin, *step.call.absorbed
    return step.origins if isinstance(step, Kernel) else [step.failed.array.origin]


def _written(step: Step) -> Sequence[Buffer]:
    return step.written if isinstance(step, Kernel) else step.results if isinstance(step, Call) else ()


def _is_given(buffer: Buffer) -> bool:
    return isinstance(buffer.array.definition, Input | Constant)


def _fallible(steps: list[Step]) -> list[str]:
    chosen = (step for step in steps if isinstance(step, Verify) or (isinstance(step, Call) and step.call.can_fail))
    return [_origins(step)[0].node for step in chosen]


def _uses_of_inputs(steps: list[Step]) -> dict[str, list[bool]]:
    """For each input, whether each step that uses it writes to it."""
    uses = defaultdict(list)
    for step in steps:
        for buffer in filter(_is_given, step.buffers):
            uses[buffer.name].append(buffer in _written(step))
    return uses


def _suffix(array: Array) -> str:
    node = array.origin.node
    return array.name.removeprefix(node) if array.name.startswith(node) else f"_{array.name}"


def _contents(buffer: Buffer) -> tuple:
    return buffer.array.origin.node, buffer.name, buffer.dtype, buffer.array.shape, buffer.strides


def _moved(origin: Origin, moved: dict[str, fx.Node]) -> Origin:
    node = moved[origin.node]
    return Origin(node.name, origin.op, node.meta.get("location"))


def _moved_decision(decision: Decision, moved: dict[str, fx.Node]) -> Decision:
    producer, consumer = _moved(decision.producer, moved), _moved(decision.consumer, moved)
    return replace(
        decision, producer=producer, consumer=consumer, third=decision.third and _moved(decision.third, moved)
    )


def _changed(original: Data, **changes: Any) -> Data:
    """As `replace`, in a fifth of the time."""
    made = object.__new__(type(original))
    vars(made).update(vars(original), **changes)
    return made


def _moved_array(array: Array, moved: dict[str, fx.Node]) -> Array:
    """Its definition stays that of the layer that was lowered, and serves only to tell who provides its memory."""
    origin = _moved(array.origin, moved)
    return _changed(array, name=origin.node + _suffix(array), origin=origin)


def _moved_region(region: Region, buffers: dict[Buffer, Buffer]) -> Region:
    return Region(buffers[region.buffer], region.shape, region.strides, region.offset)


def _moved_step(step: Step, buffers: dict[Buffer, Buffer], moved: dict[str, fx.Node]) -> Step:
    if isinstance(step, Kernel):
        return RepeatedKernel(step, buffers, [_moved(origin, moved) for origin in step.origins])
    if isinstance(step, Verify):
        return replace(step, failed=buffers[step.failed])
    origin, *absorbed = (_moved(each, moved) for each in _origins(step))
    results = [buffers[result] for result in step.results]
    call = _changed(step.call, origin=origin, absorbed=tuple(absorbed), results=[each.array for each in results])
    for array in call.results:
        assert isinstance(array.definition, Result)
        array.definition = Result(call, array.definition.path)
    return Call(call, {operand: _moved_region(region, buffers) for operand, region in step.operands.items()}, results)
