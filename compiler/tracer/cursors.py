"""Iterators over builtin containers, with their position in plain sight.

CPython's own hide their state. These can be rebuilt at a break, work natively afterwards, and are read back
like any other object, so that the position is a changing number and one segment serves every turn of a loop.
"""

from typing import Any

from compiler.tracer.values import SEQUENCES, base_of


class Cursor:
    __slots__ = ("position", "sequence")

    def __init__(self, sequence: Any) -> None:
        self.sequence = sequence
        self.position = 0

    def __iter__(self) -> "Cursor":
        return self

    def __next__(self) -> Any:
        base: Any = base_of(self.sequence, SEQUENCES) or type(self.sequence)
        if self.position >= base.__len__(self.sequence):
            self.sequence = ()
            raise StopIteration
        self.position += 1
        return base.__getitem__(self.sequence, self.position - 1)


class DictCursor(Cursor):
    """`sequence` holds the keys. Values are read as they are reached."""

    __slots__ = ("kind", "mapping")

    def __init__(self, keys: list, mapping: Any, kind: str) -> None:
        super().__init__(keys)
        self.mapping = mapping
        self.kind = kind

    def __next__(self) -> Any:
        if self.sequence != () and dict.__len__(self.mapping) != len(self.sequence):
            raise RuntimeError(RESIZED)
        key = super().__next__()
        if self.kind == "keys":
            return key
        value = dict.__getitem__(self.mapping, key)
        return value if self.kind == "values" else (key, value)


RESIZED = "dictionary changed size during iteration"
