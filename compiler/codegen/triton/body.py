"""The lines of a kernel's body. A line that does not depend on the open loop goes in front of that loop."""

import keyword
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from compiler.codegen.naming import Names
from compiler.codegen.triton.helpers import HELPERS
from compiler.loops.index import Axis
from compiler.loops.program import Origin

_RESERVED = (*keyword.kwlist, "range", "float", *HELPERS, "tl", "triton", "libdevice", "start")


class Line(NamedTuple):
    text: str
    origin: Origin | None = None


@dataclass
class Scope:
    axes: frozenset[Axis] = frozenset()  # those that its loop runs over
    hoists: bool = True
    lines: list[Line] = field(default_factory=list)
    known: dict[Hashable, str] = field(default_factory=dict)  # the values, axes and indices that it has computed


class Body:
    def __init__(self, taken: Iterable[str]) -> None:
        self.names = Names([*_RESERVED, *taken])
        self.top = self.current = Scope()

    def line(self, text: str, origin: Origin | None = None) -> None:
        self.current.lines.append(Line(text, origin))

    def assign(self, wish: str, text: str, origin: Origin | None, scope: Scope | None = None) -> str:
        name = self.names.new(wish)
        (scope or self.current).lines.append(Line(f"{name} = {text}", origin))
        return name

    def home_of(self, axes: frozenset[Axis]) -> Scope:
        return self.top if self.current.hoists and self.current.axes.isdisjoint(axes) else self.current

    def lookup(self, key: Hashable) -> str | None:
        return self.current.known.get(key) or self.top.known.get(key)

    @contextmanager
    def loop(self, opening: str, axes: Iterable[Axis], hoists: bool) -> Iterator[None]:
        """A loop that reads what its earlier steps wrote must not hoist."""
        self.current = Scope(frozenset(axes), hoists)
        yield
        self.top.lines += [Line(opening), *(Line(f"    {text}", origin) for text, origin in self.current.lines)]
        self.current = self.top
