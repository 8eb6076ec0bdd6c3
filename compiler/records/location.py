"""Places in the user's program."""

from typing import NamedTuple


class Location(NamedTuple):
    """The innermost frame outside torch, at the moment that an op was recorded or a value was read."""

    file: str
    line: int
    function: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def location_cells(location: Location | None) -> dict[str, str | int | None]:
    """The `file` and `line` cells of a table row."""
    return {"file": location.file, "line": location.line} if location else {"file": None, "line": None}
