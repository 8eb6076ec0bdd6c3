"""What an entry does before its body, as a list: reads and checks, on values that have names."""

from typing import NamedTuple


class Step(NamedTuple):
    """A Python expression over `operands`. With no `result` to name it, it is a check, and must be true."""

    template: str
    operands: tuple[str, ...]
    result: str | None = None
