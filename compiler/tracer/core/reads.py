"""Finds the Python state that a stretch of code reads, such as a custom Function's `backward`."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from compiler.bytecode.instructions import NULL
from compiler.tracer.core.breaks import Break

if TYPE_CHECKING:
    from compiler.tracer.core.context import Context


def _is_fixed(namespace: Any) -> bool:
    """Our own names, and those of the classes that are written in C, stay the same between the passes."""
    is_class = type(namespace) is MappingProxyType
    home = entry_of(namespace, "__module__" if is_class else "__name__")
    return (is_class and home is NULL) or (type(home) is str and home.partition(".")[0] == "compiler")


def entry_of(mapping: Any, key: Any) -> Any:
    return mapping.get(key, NULL) if type(mapping) is MappingProxyType else dict.get(mapping, key, NULL)


@dataclass(eq=False)
class Read:
    reader: Callable[..., Any]
    holder: Any
    key: tuple  # empty if all of the holder is read
    state: Any = None  # when the backward had been traced
    label: str | None = None  # for a call of `holder`, which no write of the trace's changes


class Reads:
    def __init__(self, trace: Context) -> None:
        self._trace = trace
        self.is_listening = False
        self._reads: dict[tuple, Read] = {}

    @contextlib.contextmanager
    def listening(self) -> Iterator[list[Read]]:
        """Gives the reads of the block, once it has ended. Those of a nested block count for the outer one too."""
        outer, was_listening, found = self._reads, self.is_listening, list[Read]()
        self._reads, self.is_listening = {}, True
        try:
            yield found
            found += self._reads.values()
        finally:
            self._reads, self.is_listening = outer | self._reads if was_listening else {}, was_listening

    def note(self, reader: Callable[..., Any], holder: Any, *key: Any) -> None:
        """The program has read what `reader(holder, *key)` gives."""
        if not issubclass(type(holder), tuple | frozenset):
            self._reads.setdefault((reader, id(holder), *map(id, key)), Read(reader, holder, key))

    def note_call(self, label: str, function: Callable[..., Any], *args: Any) -> None:
        """The program has read the state of the process, which `function(*args)` gives."""
        self._reads.setdefault((function, *map(id, args)), Read(operator.call, function, args, label=label))

    def refuse(self, what: str) -> None:
        """For a read that cannot be made again."""
        self._trace.transcript.spoil()
        if self.is_listening:
            raise Break("autograd", f"a custom backward that reads {what}")

    def note_entry(self, mapping: Any, key: Any) -> None:
        known = self._trace.heap.known.get(id(mapping))
        is_namespace = known is not None and known.source.template is None
        if not (is_namespace and (_is_fixed(mapping) or self._trace.in_library())):
            self.note(entry_of, mapping, key)
