"""Dynamo's graph breaks as rows of `breaks`."""

import re
from typing import Any

from torch._guards import TracingContext

from compiler.records.location import Location, location_cells
from compiler.records.tables import Row
from explorer.stock.places import users_frames

# Dynamo gives these hints for whole families of breaks; they say nothing about the user's line.
_ROUTINE_HINTS = re.compile(r"report an issue|file an issue|open an issue|This graph break is fundamental", re.I)


def break_row(error: Any, fallback: Location | None) -> Row:
    """`error` is the exception with which Dynamo stopped tracing."""
    stack = users_frames(getattr(error, "real_stack", None) or TracingContext.extract_stack())
    place = stack[-1] if stack else fallback
    message = str(getattr(error, "msg", error))
    kind = getattr(error, "gb_type", None) or first_line(message)
    explanation = next(iter(_fields(message, "Explanation")), kind).removesuffix(". Message: None")
    names_the_call = "`" in kind and explanation != kind
    hints = [hint for hint in _fields(message, "Hint") if not _ROUTINE_HINTS.search(hint)]
    return {
        "reason": f"{kind}: {explanation}" if names_the_call else explanation,
        "hint": " ".join(hints[:2]) or None,
        "kind": kind,
        "function": place.function if place else None,
        "stack": [list(frame) for frame in stack],
        "count": None,  # Dynamo meets a break when it compiles, and says nothing when one runs
        **location_cells(place),
    }


def first_line(message: object) -> str:
    return str(message).strip().partition("\n")[0]


def _fields(message: str, label: str) -> list[str]:
    return [field.strip() for field in re.findall(rf"^\s*{label}: (.+)$", message, re.MULTILINE)]
