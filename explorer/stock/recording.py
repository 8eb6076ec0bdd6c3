"""The history of one callable under stock `torch.compile`, and the bookkeeping that numbers its rows.

A *segment* is a piece of code that Dynamo compiles on its own: a function, or the rest of one after a break. Each
cache entry that it makes for one is a *compilation*, as for the native engine.
"""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from compiler.records.history import GraphLog, History
from compiler.records.location import Location, location_cells
from compiler.records.tables import Row
from explorer.stock.breaks import first_line
from explorer.stock.guards import place_of
from explorer.stock.kernels import BuiltKernel
from explorer.stock.misses import misses_of
from explorer.stock.places import CARRIED_VALUE, plain_source

RECENT_CALLS = 1000
SIGNATURE_ARGUMENTS = 8


@dataclass
class Call:
    """A call of the compiled callable that has not returned yet."""

    site: Location | None
    signature: str
    started: float = field(default_factory=time.perf_counter)
    compilation: int | None = None
    hit: bool = False
    missed: bool = False


@dataclass
class Segment:
    """One frame that Dynamo compiled, or is compiling."""

    recording: "Recording"
    code: CodeType
    function: str
    compilation: int
    number: int
    place: Location | None  # for rows that have no line of their own
    guard_places: dict[str, Location] = field(default_factory=dict)
    last_break: Row | None = None
    forward: GraphLog | None = None
    captured: list[Row] = field(default_factory=list)
    weights: set[str] = field(default_factory=set)
    is_partitioned: bool = False


class Recording:
    def __init__(self, history: History) -> None:
        self.history = history
        self.is_on_clones = False
        self.kernels: list[BuiltKernel] = []
        self.totals = history.add("models", calls=0, compilations=0, compile_seconds=0.0)
        self._segment_numbers: dict[CodeType, int] = {}
        self._breaks: dict[tuple[Any, ...], Row] = {}
        self._uncompiled: dict[tuple[str, str], Row] = {}
        self._notes: set[tuple[str, str]] = set()
        calls: deque[Row] = deque(maxlen=RECENT_CALLS)
        self._calls = calls
        history.provide("calls", lambda: list(calls))

    def note(self, table: str, note: str) -> None:
        """Say once why a table lacks rows."""
        if (table, note) not in self._notes:
            self._notes.add((table, note))
            self.history.add("notes", table=table, note=note)

    @contextmanager
    def filling(self, table: str) -> Iterator[None]:
        """Reading torch's private objects may fail on another release. That must never stop the user's program."""
        try:
            yield
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            self.note(table, f"Some rows could not be read from torch {torch.__version__} ({cause}).")

    def open_segment(self, code: CodeType, function: str, place: Location | None) -> Segment:
        number = self._segment_numbers.get(code, len(self._segment_numbers))
        return Segment(self, code, function, self.totals["compilations"], number, place)

    def count(self, call: Call, segment: Segment) -> None:
        """Dynamo made a cache entry of the segment."""
        self.totals["compilations"] = segment.compilation + 1
        self._segment_numbers[segment.code] = segment.number
        if call.compilation is None:
            call.compilation = segment.compilation

    def end_call(self, call: Call) -> None:
        seconds = time.perf_counter() - call.started
        outcome = "compile" if call.compilation is not None else "hit" if call.hit and not call.missed else "uncompiled"
        row = {"outcome": outcome, "compilation": call.compilation, "signature": call.signature, "seconds": seconds}
        self._calls.append({"call": self.totals["calls"], **row})
        self.totals["calls"] += 1
        if outcome == "uncompiled" and self._uncompiled:
            next(reversed(self._uncompiled.values()))["calls"] += 1
        elif outcome == "compile":
            self.read_resources()
        elif outcome == "hit" and not self.totals["compilations"]:
            self.note(
                "graphs", "What was compiled before it was observed is not shown. torch.compiler.reset() starts afresh."
            )

    def add_recompiles(self, rows: list[Row]) -> None:
        """Each clone is a new object, so a guard on identity that fails on one says nothing of the user's program."""
        for row in rows:
            if self.is_on_clones and row["kind"] == "identity":
                self.note(
                    "recompiles", "Stock compiled again for each replay, as it guards a copied object by identity."
                )
            else:
                self.history.add("recompiles", **row)

    def read_resources(self) -> None:
        with self.filling("kernels"):
            for kernel in self.kernels:
                kernel.read_resources()

    def add_break(self, segment: Segment, row: Row) -> None:
        """Dynamo meets a break in a nested call again at each level, as it compiles the callee on its own."""
        key = (row["file"], row["line"], row["kind"])
        if key not in self._breaks:
            self._breaks[key] = self.history.add("breaks", **row)
            for file, _, _ in row["stack"]:
                self.history.keep_source(file)
        segment.last_break = self._breaks[key]

    def add_uncompiled(self, segment: Segment, reason: str, hint: str | None, calls: int) -> None:
        key = (segment.function, reason)
        if key not in self._uncompiled:
            cells = {"function": segment.function, "reason": reason, "hint": hint, "calls": calls}
            self._uncompiled[key] = self.history.add("uncompiled", **cells, **location_cells(segment.place))


def recompile_rows(
    segment: Segment, entries: Iterable[tuple[int, Segment | None, Any]], frame_locals: Mapping[str, Any]
) -> Iterator[Row]:
    """Each entry is its compilation's number, its segment if that was observed, and its guard manager."""
    carried = f"<value at line {segment.place.line}>" if segment.place else CARRIED_VALUE
    for number, earlier, manager in entries:
        for position, miss in enumerate(misses_of(manager, frame_locals)):
            place = place_of(miss.source, earlier.guard_places) if earlier else None
            yield {
                "function": segment.function,
                "compilation": segment.compilation,
                "entry": number,
                "guard": miss.guard.replace(CARRIED_VALUE, carried),
                "expected": miss.expected,
                "actual": miss.actual,
                "first": position == 0,
                "hint": None if CARRIED_VALUE in miss.guard else miss.hint,
                "source": "torch" if miss.source == "L" else plain_source(miss.source).replace(CARRIED_VALUE, carried),
                "kind": miss.kind,
                **location_cells(place or segment.place),
            }


def signature_of(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str:
    def describe(value: Any) -> str:
        if isinstance(value, torch.Tensor) and not value.is_nested:
            return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
        return repr(value) if value is None or type(value) in (bool, int, float) else type(value).__name__

    return ", ".join(describe(leaf) for leaf in tree_leaves((args, kwargs))[:SIGNATURE_ARGUMENTS])
