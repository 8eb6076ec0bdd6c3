"""What a traced call asks about objects from outside, kept so that a like call can ask the same and skip the rest.

Whatever looks into such an object must first find its note in the heap. While a transcript is open, that is allowed
only inside a function that is marked `transcribed`. Anywhere else it spoils the transcript, as does any other state
that a replay would not see. So code that knows nothing of transcripts can cost a replay, but cannot make one wrong.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from compiler.records.location import Location

if TYPE_CHECKING:
    from compiler.tracer.core.context import Context
    from compiler.tracer.core.heap import Known

Reader = TypeVar("Reader", bound=Callable[..., Any])


class Notes(dict[int, "Known"]):
    """The heap's notes. An open transcript puts its own `get` on the instance."""


class Question(NamedTuple):
    reader: Callable[..., Any] | None  # None for those that a replay has left out
    args: tuple
    answer: Any
    consulted: list[Known]
    lines: tuple[Location, ...] = ()  # the user's, outermost first
    scope: str = ""


class Transcript:
    def __init__(self, trace: Context) -> None:
        self._trace = trace
        self.questions: list[Question] = []
        self.is_open = False
        self.times_spoilt = 0
        self._consulted: list[Known] | None = None  # a list while a transcribed function runs
        self._has_loaded = False

    def open(self) -> None:
        self.is_open = True
        vars(self._trace.heap.known)["get"] = self._consult

    def close(self) -> None:
        self.is_open, self.questions = False, []
        vars(self._trace.heap.known).clear()

    def spoil(self) -> None:
        """The calls that are being traced depend on more than their arguments and the answers."""
        self.times_spoilt += 1

    def note_load(self) -> None:
        self._has_loaded = True
        self.times_spoilt += self._consulted is None

    def ask(self, reader: Callable[..., Any], function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        is_about_own = type(args[1]) in (dict, set) and id(args[1]) not in self._trace.heap.known
        if self._consulted is not None or is_about_own:  # the keys of the trace's own table raise their own questions
            return function(*args, **kwargs)
        trace, steps = self._trace, self._trace.steps
        consulted = self._consulted = []
        self._has_loaded = False
        try:
            answer = function(*args, **kwargs)
        except BaseException:
            self.times_spoilt += bool(consulted)
            raise
        finally:
            self._consulted = None
        if trace.steps != steps:  # it has run some of the program
            self.spoil()
        elif consulted or self._has_loaded:
            again = functools.partial(reader, **kwargs) if kwargs else reader
            self.questions.append(Question(again, args, answer, consulted, trace.user_lines(), trace.scope()))
        return answer

    def _consult(self, key: int) -> Known | None:
        known = dict.get(self._trace.heap.known, key)
        if known is not None and self._consulted is not None:
            self._consulted.append(known)
        elif known is not None:
            self.spoil()
        return known


def transcribed(function: Reader) -> Reader:
    """For a function that reads objects from outside, and that does no harm if it is called once more.

    Its first argument is the trace or a part of it, and its second what it reads.
    Its result is all that its caller learns.
    """

    @functools.wraps(function)
    def reader(*args: Any, **kwargs: Any) -> Any:
        if args[0].transcript.is_open:
            return args[0].transcript.ask(reader, function, args, kwargs)
        return function(*args, **kwargs)

    return cast(Reader, reader)
