"""Why a callable was compiled again: the failing guards, gathered into causes."""

import re
from dataclasses import dataclass, field
from typing import Any

from compiler.records.tables import Row
from explorer.analysis.snapshot import Snapshot, total

_COMPARISON = re.compile(r" (?:==|!=|<=|>=|<|>|is not|is|in|has|was) ")


@dataclass
class Cause:
    """One thing that changed between calls. It has a row, its failing guard, for each recompile that it caused."""

    subject: str
    rows: list[Row] = field(default_factory=list)

    @property
    def compilations(self) -> list[int]:
        return [row["compilation"] for row in self.rows]

    @property
    def values(self) -> list[Any]:
        """What the subject was, in order. A guard that states no value gives none."""
        if any(row["expected"] is None and row["actual"] is None for row in self.rows):
            return []
        return [self.rows[0]["expected"], *(row["actual"] for row in self.rows)]


def causes(model: Snapshot) -> list[Cause]:
    """Blame each recompile on the first failing guard of the entry that came nearest to matching."""
    by_recompile: dict[tuple[Any, Any], dict[int, list[Row]]] = {}
    for row in model["recompiles"]:
        entries = by_recompile.setdefault((row["function"], row["compilation"]), {})
        entries.setdefault(row["entry"] or 0, []).append(row)
    found: dict[tuple[Any, ...], Cause] = {}
    for entries in by_recompile.values():
        nearest = entries[min(entries, key=lambda entry: (len(entries[entry]), -entry))]
        culprit = next((row for row in nearest if row["first"]), nearest[0])
        subject = subject_of(culprit)
        found.setdefault((subject, culprit["file"], culprit["line"]), Cause(subject)).rows.append(culprit)
    return list(found.values())


def subject_of(failure: Row) -> str:
    """What a failing guard is about: `x.shape[0]`, of "x.shape[0] == 16"."""
    guard = failure["guard"] or "a guard"
    return str(failure.get("subject") or _COMPARISON.split(guard, maxsplit=1)[0].strip("`"))


def compile_seconds(model: Snapshot, compilations: list[int]) -> float | None:
    """The measured time of some compilations."""
    return total(graph["seconds"] for graph in model["graphs"] if graph["compilation"] in compilations)
