"""Nested C++ blocks, in which each line goes into the outermost block that has all the loops that it needs."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from compiler.loops.expr import Expr
from compiler.loops.index import Axis


@dataclass
class Block:
    axes: frozenset[Axis]  # the loop variables that it introduces
    lines: list[str] = field(default_factory=list)
    known: dict[Expr, str] = field(default_factory=dict)  # the values that it has computed
    pinned: Collection[Expr] = ()  # those that are valid only under its condition, and must not be hoisted


class Blocks:
    def __init__(self) -> None:
        self.stack = [Block(frozenset())]

    @property
    def current(self) -> Block:
        return self.stack[-1]

    def line(self, text: str) -> None:
        self.current.lines.append(text)

    @contextmanager
    def nested(self, opening: str, axes: Iterable[Axis] = (), closing: str = "}") -> Iterator[Block]:
        """The block joins its parent only when it ends, so lines that are hoisted out of it come before it."""
        self.stack.append(Block(frozenset(axes)))
        yield self.current
        block = self.stack.pop()
        self.current.lines += [opening, *(f"  {line}" for line in block.lines), closing]

    def home_of(self, expr: Expr) -> Block:
        for block in reversed(self.stack):
            if not block.axes.isdisjoint(expr.axes) or expr in block.pinned:
                return block
        return self.stack[0]

    def lookup(self, expr: Expr) -> str | None:
        for block in reversed(self.stack):
            if expr in block.known:
                return block.known[expr]
        return None
