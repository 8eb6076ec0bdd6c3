"""The tracer: the machine, run on fake tensors and guarded reads, until the call returns or a break is met."""

import contextlib
import importlib
import inspect
import os
import pkgutil
import types
from collections.abc import Iterable, Iterator, Sequence
from types import FunctionType
from typing import Any, NoReturn

import torch
from torch import nn

from compiler.bridge import tracing_fakes, tracing_modes
from compiler.bytecode.concrete import Generator, builtins_of, cell_value, finish_import, set_cell
from compiler.bytecode.decode import decode
from compiler.bytecode.frames import Frame, Suspendable
from compiler.bytecode.instructions import NULL
from compiler.bytecode.machine import Raised, Unread
from compiler.guards.checks import Check
from compiler.guards.sources import Source
from compiler.records.location import Location
from compiler.tracer import intrinsics, ops, python
from compiler.tracer.core.breaks import GiveUp, Restart, Stop
from compiler.tracer.core.files import is_internal, is_library
from compiler.tracer.core.markers import are_statements
from compiler.tracer.core.registry import register_imported
from compiler.tracer.core.settings import Settings
from compiler.tracer.core.targets import Call, argument_names, first_use, roots_of
from compiler.tracer.core.transcript import transcribed
from compiler.tracer.core.values import Decline, TracedGenerator
from compiler.tracer.intrinsics import data_parallel
from compiler.tracer.ops.tensors import TracedTensors
from compiler.tracer.python import calls, dicts, iteration, operators, polyfills
from compiler.tracer.python.classes import Classes
from compiler.tracer.python.plain import natively
from compiler.tracer.record.context import RecordContext
from compiler.tracer.repeat.like_calls import LikeCalls
from compiler.tracer.speculate.data_sizes import DataSizes
from compiler.tracer.speculate.table import SPECULATIONS

MOST_STEPS = 3_000_000  # a transformer's layer takes about 10,000
MOST_TURNS = 10_000  # of the loops in one frame
DEEPEST_STACK = 400

# Library code that a break stays inside, because there is tensor work on both sides of it.
_MODEL_CODE = (
    *(os.path.dirname(inspect.getfile(package)) + os.sep for package in (nn.modules, torch.optim, nn.parallel)),
    data_parallel.__file__,
)

# Importing a file registers its intrinsics and its op rules.
for _package in (python, ops, intrinsics):
    for _module in pkgutil.iter_modules(_package.__path__, f"{_package.__name__}."):
        importlib.import_module(_module.name)


class Tracer(RecordContext):
    invoke, interpret, invoke_special = calls.invoke, calls.interpret, calls.invoke_special
    advance, items_of, pairs_of = iteration.advance, iteration.items_of, dicts.pairs
    truth, equal = operators.truth, operators.equal

    def __init__(self, settings: Settings, stop: Restart | None = None) -> None:
        super().__init__(settings)
        register_imported()
        self.speculations = [kind.of(self) for kind in SPECULATIONS]
        self.tensors = TracedTensors(self, self.speculations)
        self.adopted: dict[int, tuple[Generator, TracedGenerator]] = {}  # generators from an earlier segment
        self._classes = Classes.of(self)
        self._like_calls = LikeCalls.of(self)
        self._raised_at: Location | None = None
        self._stop = stop

    def follow(self, start: Call | list[Frame]) -> tuple[Any, Stop | None]:
        """Trace until the call returns, or cannot go on."""
        stop: Stop
        self.roots = roots_of(start)
        try:
            self.modes.guard_entry()
            if isinstance(start, Call):
                self._begin_call(start)
            else:
                self._begin_after_break(start)
            return self.run(), None
        except Stop as found:
            stop = found.with_traceback(None)
            stop.__context__ = None
        except Raised as raised:
            message = [self.heap.shown_message(text) for text in raised.exception.args[:1] if type(text) is str]
            stop = GiveUp("raises", ": ".join([type(raised.exception).__name__, *message]))
            stop.location = self._raised_at
        except RecursionError:
            stop = GiveUp("limit", "Python's recursion depth")
        except tracing_fakes.UNDECIDED:
            self.need_values()
        finally:
            self.transcript.close()
        self.locate(stop)
        return None, stop

    def _begin_call(self, call: Call) -> None:
        heap, sources = self.heap, self.heap.sources
        target, args, kwargs = call
        is_object = not inspect.isroutine(target)
        source = sources.root("target", "self" if is_object else getattr(target, "__name__", "target"))
        if type(target) is FunctionType:
            self.pinned = heap.note(target, source).value
            if are_statements(target):
                heap.source_of(heap.namespace(target.__globals__)).passed = True
        else:
            target = heap.load(source, target)
        positional, named = sources.root("args", "args", passed=True), sources.root("kwargs", "", passed=True)
        named.is_scope = True
        heap.guard(Check.EQUAL, sources.apply(len, positional, label="the number of arguments"), len(args), "length")
        if kwargs:
            self.literals.add_keys(kwargs)
            heap.guard(Check.EQUAL, sources.apply(list, named, label="the keyword arguments"), list(kwargs), "keys")
        else:
            heap.guard(Check.FALSE, sources.derive("{0}", (named,), "the keyword arguments"), topic="keys")
        frame = Frame(decode(polyfills.call_target.__code__), heap.namespace(vars(polyfills)), [], [])
        self.frames.append(frame)
        first = len(heap.guards)
        labels = argument_names(call.target, len(args))
        loaded = tuple(
            heap.load(sources.item(positional, sources.constant(at), labels[at]), arg) for at, arg in enumerate(args)
        )
        keywords = {
            name: heap.load(sources.item(named, sources.constant(name)), value) for name, value in kwargs.items()
        }
        heap.locate_arguments(first, lambda argument: first_use(call.target, argument) or self.settings.call_site)
        frame.locals = [target, loaded, keywords]

    def _begin_after_break(self, frames: list[Frame]) -> None:
        sources = self.heap.sources
        root = sources.root("frames", "frames", passed=True)
        for depth, frame in enumerate(frames):
            source = sources.item(root, sources.constant(depth))
            copy = self._copy_frame(frame, source)
            self.frames.append(copy)
            if frame.owner is not None:
                copy.owner = self.heap.load(sources.attribute(source, "owner", frame.code.raw.co_name), frame.owner)
                self._adopt(copy.owner, copy)
        self.wake(self.frames[-1])

    def run(self) -> Any:
        frames, handlers, stop = self.frames, self.handlers, self._stop
        while len(frames) > self.floor:
            frame = frames[-1]
            self.steps += 1
            if not self.floor:
                self.outer_step = self.steps
            op, arg, _, _ = frame.code.instructions[frame.index]
            frame.index += 1
            if stop is not None and self.steps == stop.step:
                raise stop.stop
            try:
                handlers[op](self, frame, arg)
                continue
            except Raised as error:
                raised = error
            self.unwind(raised)
        return self.returned

    def release(self) -> None:
        """Let go of the program's objects now: a tracer's parts form cycles, which only the collector would free."""
        for part in (self.heap, self.recorder, self.reads, self.transcript, *self.parts.values(), self):
            vars(part).clear()

    @contextlib.contextmanager
    def trial(self, call: Call) -> Iterator[tuple[RecordContext, Stop | None]]:
        other = Tracer(Settings(previews_draws=True))
        try:
            with tracing_modes.modes_for_tracing():
                stop = other.follow(call)[1]
        except Restart as restart:
            stop = restart.stop
        yield other, stop
        other.release()

    def lookup(self, kind: type, name: str) -> Any:
        return self._classes.lookup(kind, name)

    def decide(self, condition: torch.SymBool) -> bool:
        return DataSizes.of(self).decide(condition)

    def need_values(self, numbers: Iterable[Any] = ()) -> NoReturn:
        DataSizes.of(self).give_up(numbers)

    def enter(self, frame: Frame) -> None:
        if len(self.frames) >= DEEPEST_STACK:
            raise GiveUp("limit", f"{DEEPEST_STACK} nested calls")
        self._check_steps()
        self.literals.add_code(frame.code.raw)
        file, result = frame.code.raw.co_filename, self._like_calls.enter(frame)
        is_helper = is_library(file) and not file.startswith(_MODEL_CODE)
        if self.floor or (is_helper and (result is Decline or not self._like_calls.reached_users_code)):
            frame.started_at = self.outer_step
        else:
            # The helpers below have reached the user's code, so from now on a break must stay inside them.
            frame.started_at = None
            for below in reversed(self.frames):
                if below.started_at is None:
                    break
                below.started_at = None
        self.frames.append(frame)
        if result is not Decline:
            self.touch()
            self._leave(result)

    def _return(self, frame: Frame, _: None) -> None:
        if self._like_calls.running:
            self._like_calls.leave(frame, frame.stack[-1])
        super()._return(frame, _)

    def _jump(self, frame: Frame, target: int) -> None:
        super()._jump(frame, target)
        if frame.loops > MOST_TURNS:
            raise GiveUp("limit", f"{MOST_TURNS:,} turns of a loop")
        self._check_steps()

    def _check_steps(self) -> None:
        if self.steps > MOST_STEPS:
            raise GiveUp("limit", f"{MOST_STEPS:,} instructions")

    def wake(self, frame: Frame) -> None:
        if self.settings.resumed or self.adopted:
            frame.stack[:] = [self.read(value) if type(value) is Unread else value for value in frame.stack]

    def read(self, unread: Unread) -> Any:
        return self.heap.load(unread.source, unread.value)

    def _copy_frame(self, frame: Frame, source: Source) -> Frame:
        """A frame from an earlier segment. Nothing in it is guarded until it is read."""
        sources = self.heap.sources
        self.literals.add_code(frame.code.raw)

        def unread(name: str, values: list[Any], labels: Sequence[str]) -> list[Any]:
            table = sources.attribute(source, name)
            return [
                Unread(sources.item(table, sources.constant(at), labels[at]), value) for at, value in enumerate(values)
            ]

        slots = unread("locals", frame.locals, frame.code.local_names)
        stack = unread("stack", frame.stack, [f"<line {frame.current.line}>"] * len(frame.stack))
        handled = Unread(sources.attribute(source, "handled", "<exception>"), frame.handled)
        return Frame(frame.code, self.heap.namespace(frame.globals), slots, stack, frame.index, handled, frame.scope)

    def state_of(self, generator: Any) -> Suspendable:
        if type(generator) is TracedGenerator:
            return generator
        if id(generator) not in self.adopted:
            self._adopt(generator, self._suspended_frame(generator))
        return self.adopted[id(generator)][1]

    def _adopt(self, generator: Generator, frame: Frame | None) -> None:
        self.heap.identity_matters(generator)
        self.adopted[id(generator)] = generator, TracedGenerator(frame)

    def _suspended_frame(self, generator: Generator) -> Frame | None:
        heap, frame = self.heap, generator.frame
        source = heap.sources.attribute(heap.source_of(generator), "frame", heap.source_of(generator).label)
        if frame is None:
            heap.guard(Check.IDENTITY, source, None)
            return None
        for name in ("code", "globals", "owner"):
            heap.guard(Check.IDENTITY, heap.sources.attribute(source, name), getattr(frame, name), "condition")
        heap.guard(Check.EQUAL, heap.sources.attribute(source, "index"), frame.index, "condition")
        if frame.owner is not None:
            raise Raised(ValueError("generator already executing"))
        return self._copy_frame(frame, source)

    def read_global(self, frame: Frame, name: str) -> Any:
        if is_internal(frame):  # our own globals never change
            value = frame.globals.get(name, NULL)
            return builtins_of(frame.globals).get(name, NULL) if value is NULL else value
        natively(finish_import, frame.globals, name)
        value = dicts.get(self, frame.globals, name)
        return dicts.get(self, self.heap.namespace(builtins_of(frame.globals)), name) if value is NULL else value

    def write_global(self, frame: Frame, name: str, value: Any) -> None:
        if value is NULL and not dicts.has(self, frame.globals, name):
            raise Raised(NameError(f"name '{name}' is not defined", name=name))
        dicts.put(self, frame.globals, name, value)

    @transcribed
    def read_cell(self, cell: types.CellType) -> Any:
        value = self._read_cell(cell)
        if self.reads.is_listening:
            self.reads.note(cell_value, cell)
        return value

    def _read_cell(self, cell: types.CellType) -> Any:
        known = self.heap.known.get(id(cell))
        if known is None:
            return cell_value(cell)
        known.touched.add(None)
        if known.written:
            return known.writes[None]
        real, sources, label = cell_value(cell), self.heap.sources, known.source.label
        if real is NULL:
            return self.heap.load(sources.apply(cell_value, known.source, label=label), real)
        return self.heap.load(sources.attribute(known.source, "cell_contents", label), real)

    def write_cell(self, cell: types.CellType, value: Any) -> None:
        known = self.heap.known.get(id(cell))
        if known is None:
            set_cell(cell, value)
            return
        known.writes[None], known.written = value, True
        known.touched.add(None)
        self.heap.effect(set_cell, cell, value)

    def import_module(self, frame: Frame, name: str, names: Any, level: int) -> Any:
        """Importing fills a cache, and happens once, so it is done while tracing."""
        try:
            with self.modes.as_in_eager():
                return __import__(name, frame.globals, None, names, level)
        except ImportError as error:
            raise Raised(error.with_traceback(None)) from None

    def note_raise(self, frame: Frame, raised: Raised, origin: bool) -> None:
        exception = raised.exception
        if origin:
            self._raised_at = self.location()
        is_new = origin and not raised.again and id(exception) not in self.heap.known
        if is_new and exception.__context__ is None and (handled := self.handled_exception()) is not exception:
            exception.__context__ = handled
