"""Why a callable was compiled again: the failing guards, gathered into causes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from compiler.records.tables import Row
from explorer.analysis.snapshot import Snapshot, total

_COMPARISON = re.compile(r" (?:==|!=|<=|>=|<|>|is not|is|in|has|was) ")


# How the tracer names a value that crossed a break and has no variable of its own.
_CROSSED_A_BREAK = re.compile(r"<value at line (\d+)>")


@dataclass
class Cause:
    """One thing that changed between calls. It has a row, its failing guard, for each recompile that it caused."""

    subject: str
    rows: list[Row] = field(default_factory=list)
    echoes: list[Row] = field(default_factory=list)  # the same change, met again after each break
    after: Row | None = None  # the break without which this would not be a guard

    @property
    def compilations(self) -> list[int]:
        return [row["compilation"] for row in self.rows + self.echoes]

    @property
    def values(self) -> list[Any]:
        """What the subject was, in order. A guard that states no value gives none."""
        if any(row["expected"] is None and row["actual"] is None for row in self.rows):
            return []
        return [self.rows[0]["expected"], *(row["actual"] for row in self.rows)]

    @property
    def is_only_the_break(self) -> bool:
        """Where the code goes after a break, such as round a loop again or out of it, is not the user's to steady."""
        is_control_flow = self.rows[0].get("kind") == "condition" or bool(_CROSSED_A_BREAK.search(self.subject))
        return self.after is not None and is_control_flow


def causes(model: Snapshot) -> list[Cause]:
    resumed = {graph["compilation"] for graph in model["graphs"] if graph["segment"]}
    by_subject: dict[tuple[Any, ...], Cause] = {}
    for culprit in _culprits(model):
        subject = subject_of(culprit)
        by_subject.setdefault((subject, culprit["file"], culprit["line"]), Cause(subject)).rows.append(culprit)
    found: list[Cause] = []
    for cause in by_subject.values():
        row = cause.rows[0]
        if _CROSSED_A_BREAK.search(cause.subject) or resumed & {row["compilation"], row["entry"]}:
            if original := next((other for other in found if _is_same_change(other, cause)), None):
                original.echoes += cause.rows
                continue
            cause.after = _break_before(model, cause)
        found.append(cause)
    return found


def _culprits(model: Snapshot) -> Iterator[Row]:
    """Blame each recompile on the first failing guard of the entry that came nearest to matching."""
    by_recompile: dict[tuple[Any, Any], dict[int, list[Row]]] = {}
    for row in model["recompiles"]:
        entries = by_recompile.setdefault((row["function"], row["compilation"]), {})
        entries.setdefault(row["entry"] or 0, []).append(row)
    for entries in by_recompile.values():
        nearest = entries[min(entries, key=lambda entry: (len(entries[entry]), -entry))]
        yield next((row for row in nearest if row["first"]), nearest[0])


def _is_same_change(first: Cause, second: Cause) -> bool:
    is_telling = bool(first.values) and not isinstance(first.values[0], bool)
    return is_telling and first.values == second.values and first.rows[0].get("kind") == second.rows[0].get("kind")


def _break_before(model: Snapshot, cause: Cause) -> Row | None:
    """The nearest break, unless the subject is an attribute, which would be guarded with no break too."""
    row = cause.rows[0]
    crossed = _CROSSED_A_BREAK.search(cause.subject)
    if not crossed and "." in (row.get("source") or ""):
        return None
    line = int(crossed[1]) if crossed else row["line"] or 0
    return min(
        model["breaks"], key=lambda each: (each["file"] != row["file"], abs((each["line"] or 0) - line)), default=None
    )


def subject_of(failure: Row) -> str:
    """What a failing guard is about: `x.shape[0]`, of "x.shape[0] == 16"."""
    guard = failure["guard"] or "a guard"
    return str(failure.get("subject") or _COMPARISON.split(guard, maxsplit=1)[0].strip("`"))


def compile_seconds(model: Snapshot, compilations: list[int]) -> float | None:
    """The time of the calls that made these compilations, or of their graphs where no call is on record."""
    calls = {call["compilation"]: call["seconds"] for call in reversed(model["calls"]) if call["outcome"] == "compile"}
    entries = [compilation for compilation in compilations if calls.get(compilation)]
    if entries:
        return sum(calls[compilation] for compilation in entries)
    return total(graph["seconds"] for graph in model["graphs"] if graph["compilation"] in compilations)
