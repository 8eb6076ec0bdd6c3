"""The narrowest view of a trace: the machine and where it is, the heap, the numbers and the inputs."""

import types
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn, Protocol, Self

import torch

from compiler.bridge.tracing_fakes import Fakes, FakeTensor
from compiler.bytecode.frames import Frame
from compiler.bytecode.instructions import Code
from compiler.bytecode.machine import Machine
from compiler.guards.sources import Source
from compiler.records.location import Location, Site
from compiler.records.privacy import Everything
from compiler.tracer.core.breaks import Stop
from compiler.tracer.core.families import Families
from compiler.tracer.core.files import is_internal, is_library, place_of
from compiler.tracer.core.heap import Heap
from compiler.tracer.core.inputs import Inputs, TensorInput
from compiler.tracer.core.list_data import ListData
from compiler.tracer.core.numbers import Numbers
from compiler.tracer.core.reads import Reads
from compiler.tracer.core.settings import Settings
from compiler.tracer.core.transcript import Transcript
from compiler.tracer.core.values import Identity, Opaque, TracedGenerator, UnreadText, Variable


class GraphInputs(Protocol):
    def tensor_input(self, fake: FakeTensor, tensor: TensorInput) -> None: ...

    def number_input(self, symbol: torch.SymInt | torch.SymFloat, source: Source, value: float) -> None: ...


class Context(Machine):
    recorder: GraphInputs

    def __init__(self, settings: Settings) -> None:
        super().__init__([])
        self.settings = settings
        self.literals = settings.literals if settings.guards_values else Everything()
        self.fakes = Fakes()
        self.transcript = Transcript(self)
        self.heap = Heap(self)
        self.numbers = Numbers(self)
        self.inputs = Inputs(self)
        self.families = Families(self)
        self.list_data = ListData(self)
        self.reads = Reads(self)
        self.parts: dict[type, Any] = {}
        self.roots: Mapping[str, Any] = {}  # what the guards' sources start from
        # In a replay, which has no frames: the user's lines inside the call, and the path of the module.
        self.replayed: tuple[tuple[Location, ...], str] | None = None
        self.is_stale = False  # what it read earlier does not show what it has since learnt or initialised
        self._lines: dict[tuple[Code, int], Location | None] = {}
        self.steps = 0
        self.outer_step = 0  # the step of the instruction that a break would be at

    @abstractmethod
    def decide(self, condition: torch.SymBool) -> bool:
        """Python's own test of integers that the graph reads from data."""

    @abstractmethod
    def need_values(self, numbers: Iterable[Any] = ()) -> NoReturn:
        """Restart, with a break where the last of these integers was read from data, or else the last of all."""

    def touch(self) -> None:
        """Note that the current instruction has changed something, so that it cannot simply be run again."""
        self.steps += 1

    def locate(self, stop: Stop) -> None:
        if stop.location is None:
            stop.stack = [place_of(frame) for frame in self.frames if not is_internal(frame)]
            stop.location = self.location()

    def step_to_stop_at(self) -> int | None:
        """For a break: the step at which a second trace should stop, or None if this one can stop where it is.

        A break inside a library's helper moves out to the call of that helper, which then runs natively.
        """
        step = self.outer_step
        for frame in reversed(self.frames):
            if frame.started_at is None:
                break
            step = frame.started_at
        return None if step == self.steps else step

    def type_of(self, value: Any) -> type:
        """The type that the program would see."""
        kind = type(value)
        if kind not in _DISGUISED:
            return kind
        if kind is FakeTensor:
            return type(self.heap.known[id(value)].real) if id(value) in self.heap.known else torch.Tensor
        if kind is Variable:
            return type(value.value)
        if kind is Opaque:
            return value.kind
        if kind is UnreadText:
            raise value.restart
        return types.GeneratorType if kind is TracedGenerator else int

    def is_tensor(self, value: Any) -> bool:
        return issubclass(type(value), torch.Tensor) or type(value) is Opaque

    def in_library(self) -> bool:
        return bool(self.frames) and is_library(self.frames[-1].code.raw.co_filename)

    def scope(self) -> str:
        if self.replayed is not None:
            return self.replayed[1]
        return self.frames[-1].scope if self.frames else ""

    def location(self) -> Location | None:
        """The innermost frame of the user's, or failing that the caller's line."""
        if self.replayed is not None and self.replayed[0]:
            return self.replayed[0][-1]
        for frame in reversed(self.frames):
            if (line := self._line_of(frame)) is not None:
                return line
        return self.settings.call_site

    def site(self) -> Location | None:
        """As `location`, with the user's lines that led there."""
        return self.site_of(self.user_lines())

    def site_of(self, lines: Sequence[Location]) -> Location | None:
        return Site.of(lines) if lines else self.settings.call_site

    def user_lines(self) -> tuple[Location, ...]:
        """Those that are running, outermost first."""
        lines = filter(None, map(self._line_of, self.frames))
        return tuple(lines) if self.replayed is None else (*lines, *self.replayed[0])

    def _line_of(self, frame: Frame) -> Location | None:
        """None in a library. Each guard and each node asks this of many frames."""
        key = frame.code, frame.index
        if key not in self._lines:
            self._lines[key] = None if is_library(frame.code.raw.co_filename) else place_of(frame)
        return self._lines[key]


class Part:
    """State that one file keeps for the length of a trace. The contexts need not know of it."""

    def __init__(self, trace: Context) -> None:
        self._trace, self.transcript = trace, trace.transcript

    @classmethod
    def of(cls, trace: Context) -> Self:
        return trace.parts.get(cls) or trace.parts.setdefault(cls, cls(trace))


_DISGUISED = frozenset({FakeTensor, Variable, torch.SymInt, Opaque, TracedGenerator, Identity, UnreadText})
