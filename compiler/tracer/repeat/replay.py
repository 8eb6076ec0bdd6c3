"""One traced call, reduced to the questions that it asked of its arguments, its nodes and its result."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from types import MethodType
from typing import Any, NamedTuple

import torch

from compiler.bridge.tracing_fakes import FakeTensor
from compiler.bytecode.instructions import NULL
from compiler.bytecode.machine import Raised
from compiler.guards.checks import same_constant
from compiler.tracer.core.breaks import Break
from compiler.tracer.core.heap import Heap, Known
from compiler.tracer.core.transcript import Question
from compiler.tracer.core.values import SEQUENCES, Decline, is_constant
from compiler.tracer.intrinsics.modules import path_of
from compiler.tracer.python.classes import Classes
from compiler.tracer.record.context import RecordContext
from compiler.tracer.record.stencil import Mark, Stencil, Unrepeatable
from compiler.tracer.repeat.likeness import likeness, may_vary


class Start(NamedTuple):
    """Where a call began."""

    arguments: list[Any]  # those that may vary
    held: list[Any]  # all of them, so that their ids stay their own
    scope: str
    depth: int  # how many of the user's lines led to it
    mark: Mark
    questions: int


class Replay:
    """The *varying* objects are the call's arguments, and those found in them. A like call has others in their places.

    Only the questions about them are asked again, and they make that call's guards. All other objects are the same in
    both calls. So their answers hold, and are guarded, for as long as the trace writes to none of them.
    """

    def __init__(self, trace: RecordContext, start: Start, result: Any, reaches_users_code: bool) -> None:
        self._trace, self._start, self._result = trace, start, result
        self.reaches_users_code = reaches_users_code
        self._varying = {id(value): value for value in start.arguments}
        self._questions: list[Question] = []
        self._consulted: dict[Known, None] = {}
        asked = trace.transcript.questions[start.questions :]
        self._fixed = self._sort(asked)
        # As keys, as in the memo of `named_modules`, objects that were distinct must be so again.
        self._compares = any(question.reader is Heap.identity_matters for question in asked)
        self._likenesses = {key: likeness(trace, value) for key, value in self._varying.items()}
        self._steady = [(fake, likeness(trace, fake)) for fake in self._fixed.values() if type(fake) is FakeTensor]
        self._tensors = [value for value in (self._varying | self._fixed).values() if type(value) is FakeTensor]
        returned = [part for part in _parts(result) if not self._is_settled(part)]
        if not all(type(part) is FakeTensor and likeness(trace, part) for part in returned):
            raise Unrepeatable
        if type(result) is tuple and id(result) in trace.heap.known:  # a copy would be another object
            raise Unrepeatable
        if None in self._likenesses.values() or not all(like for _, like in self._steady) or self._is_stale():
            raise Unrepeatable
        self._stencil = Stencil(trace, start.mark, self._tensors, returned, start.depth)

    def _sort(self, questions: Sequence[Question]) -> dict[int, Any]:
        """Keep the questions about varying objects. Gives the objects that the call also reaches without those."""
        trace, varying, fixed, asked = self._trace, self._varying, dict[int, Any](), set[tuple]()
        for question in questions:
            reader, args = question.reader, question.args
            if varying.keys().isdisjoint(map(id, args)):
                if any(id(known.value) in varying for known in question.consulted):
                    raise Unrepeatable
                self._consulted.update(dict.fromkeys(question.consulted))
                # A key of the trace's own table can be compared with a varying one.
                answer = args[1] if reader is Heap.identity_matters else question.answer
                is_listing = type(answer) in SEQUENCES and id(answer) not in trace.heap.known
                parts = _reachable(answer if is_listing else [answer])
                fixed.update((id(part), part) for part in parts if may_vary(trace, part))
            elif (key := (reader, *map(id, args))) not in asked:
                asked.add(key)
                self._take(question)
        found = _reachable(Classes.of(trace).found())
        return fixed | {id(part): part for part in found if id(part) in varying or type(part) is FakeTensor}

    def _take(self, question: Question) -> None:
        trace, answer = self._trace, question.answer
        if not all(map(self._is_settled, question.args[1:])):
            raise Unrepeatable
        # A list from a reader is a copy of the contents. One that a pending write holds is the program's to change.
        is_listing = type(answer) is list and id(answer) not in trace.heap.known
        if is_listing and any(known.written for known in question.consulted):
            raise Unrepeatable
        for item in answer if is_listing else [answer]:
            for part in _parts(item):
                if id(part) in trace.heap.known and may_vary(trace, part):
                    self._varying[id(part)] = part
                elif not self._is_settled(part):
                    raise Unrepeatable
        self._questions.append(question._replace(lines=question.lines[self._start.depth :]))

    def _is_settled(self, value: Any) -> bool:
        """Whether a replay has it, or knows what it has in its place."""
        if value is NULL or id(value) in self._varying or is_constant(value):
            return True
        if type(value) is torch.Size or type(value) is torch.SymInt:
            return True
        return id(value) in self._trace.heap.known and not isinstance(value, tuple | MethodType)

    def _is_stale(self) -> bool:
        return any(known.written for known in self._consulted)

    def attempt(self, arguments: Sequence[Any], scope: str) -> Any:
        """The result of a call with these in place of the varying arguments, or Decline if it may go another way."""
        trace, fixed = self._trace, self._fixed
        if self._is_stale() or any(likeness(trace, fake) != like for fake, like in self._steady):
            return Decline
        moved, scopes = dict(fixed), {self._start.scope: scope}
        if not all(moved.setdefault(id(old), new) is new for old, new in zip(self._start.arguments, arguments)):
            return Decline
        try:
            if not all(self._is_answered_alike(question, moved, scopes) for question in self._questions):
                return Decline
        except (Break, Raised):
            return Decline
        finally:
            trace.replayed = None
        if self._compares and len(set(map(id, moved.values()))) < len(moved):
            return Decline
        tensors = [moved[id(fake)] for fake in self._tensors]
        if not self._stencil.shares_memory_like(tensors):
            return Decline
        if trace.transcript.is_open:
            trace.transcript.questions.append(Question(None, (), list(fixed.values()), list(self._consulted)))
        moved |= self._stencil.stamp(tensors, lambda old: scopes.get(old, old))
        return _mapped(self._result, lambda part: moved.get(id(part), part))

    def _is_answered_alike(self, question: Question, moved: dict[int, Any], scopes: dict[str, str]) -> bool:
        reader, args, old, _, lines, scope = question
        assert reader is not None
        self._trace.replayed = lines, scopes.get(scope, scope)
        new = reader(*[moved.get(id(arg), arg) for arg in args])
        if reader is path_of:
            return scopes.setdefault(old, new) == new
        return self._corresponds(old, new, moved)

    def _corresponds(self, old: Any, new: Any, moved: dict[int, Any]) -> bool:
        if (like := self._likenesses.get(id(old))) is not None:
            if id(old) in moved:
                return moved[id(old)] is new
            moved[id(old)] = new
            return likeness(self._trace, new) == like
        kind = type(old)
        if kind is not tuple and kind is not list:
            return old is new or (is_constant(old) and same_constant(old, new))
        if type(new) is not kind or len(new) != len(old) or (kind is list and id(new) in self._trace.heap.known):
            return False
        return all(self._corresponds(*pair, moved) for pair in zip(old, new))


def _parts(value: Any) -> list[Any]:
    return [part for item in value for part in _parts(item)] if type(value) is tuple else [value]


def _reachable(values: Iterable[Any]) -> Iterator[Any]:
    """These, and all that the program can take out of them without a question."""
    for value in values:
        yield value
        kind = type(value)
        if kind is MethodType:
            yield from _reachable((value.__self__, value.__func__))
        elif kind is slice:
            yield from _reachable((value.start, value.stop, value.step))
        elif issubclass(kind, tuple):
            yield from _reachable(tuple.__iter__(value))


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    return tuple([_mapped(item, change) for item in value]) if type(value) is tuple else change(value)
