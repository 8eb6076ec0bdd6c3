"""What the scheduler decided about each producer and consumer, and what a user may ask it to decide otherwise."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from compiler.loops.index import hint
from compiler.loops.program import Array, LibraryCall, Origin, Program
from compiler.lowering.routines import Routine
from compiler.records.location import location_cells
from compiler.records.tables import Row


class Refusal(NamedTuple):
    """Why two things stay apart. `reason` may name them as {producer} and {consumer}."""

    rule: str
    reason: str
    hint: str | None = None  # only where the user can do something about it
    legal: bool = False  # fusing would be right, but is thought slower
    sequel: str | None = None  # a second cause, which a headline leaves out


@dataclass(frozen=True)
class Decision:
    producer: Origin
    consumer: Origin
    fused: bool
    rule: str
    reason: str
    bytes: int  # the traffic to memory that fusing saves, or would have saved
    hint: str | None = None
    legal: bool = True
    sequel: str | None = None
    seconds: float | None = None  # of the fused kernel, if the autotuner timed it ...
    parts_seconds: float | None = None  # ... and of a kernel for each of its nodes
    third: Origin | None = None  # another node, which the reason names as {third}

    @classmethod
    def refused(cls, producer: Origin, consumer: Origin, refusal: Refusal, lost: int) -> "Decision":
        return cls(producer, consumer, False, bytes=lost, **refusal._asdict())

    def timed(self, seconds: float, parts_seconds: float, undone: bool) -> "Decision":
        decision = replace(self, seconds=seconds, parts_seconds=parts_seconds)
        if not undone or self.fused:
            return decision
        reason = f"fused, the kernel took {1e6 * seconds:.1f} µs; its parts take {1e6 * parts_seconds:.1f} µs"
        return replace(decision, rule="slower-when-timed", reason=reason, sequel=None)

    def row(self) -> Row:
        def named(text: str) -> str:
            text = text.replace("{third}", self.third.node) if self.third else text
            return text.replace("{producer}", self.producer.node).replace("{consumer}", self.consumer.node)

        return {
            "producer": self.producer.node,
            "consumer": self.consumer.node,
            "fused": self.fused,
            "rule": self.rule,
            "reason": named(f"{self.reason}; {self.sequel}" if self.sequel else self.reason),
            "headline": named(self.reason),
            "bytes_saved": self.bytes if self.fused else 0,
            "bytes_lost": 0 if self.fused else self.bytes,
            "hint": self.hint,
            "legal": self.legal,
            "seconds": self.seconds,
            "parts_seconds": self.parts_seconds,
            **location_cells(self.consumer.location or self.producer.location),
        }


@dataclass(frozen=True)
class Overrides:
    """Requests from `what_if` and the autotuner, by node name."""

    split: frozenset[str] = frozenset()  # these nodes are stored, and fuse with no later node
    fuse: frozenset[str] = frozenset()  # these nodes fuse with their consumers wherever that is legal


def epilogue_decisions(program: Program) -> Iterator[Decision]:
    """The fusions that were made before scheduling, into the routines for matmul and convolution."""
    for call in program.steps:
        if isinstance(call, LibraryCall) and isinstance(call.target, Routine):
            reason = "the routine for {third} also does {consumer}, so {producer} never goes to memory"
            pairs = itertools.pairwise([call.origin, *call.absorbed])
            for (producer, consumer), spared in zip(pairs, call.target.spared_bytes):
                yield Decision(producer, consumer, True, "epilogue", reason, 2 * spared, third=call.origin)


def bytes_of(array: Array) -> int:
    return hint(array.numel) * array.dtype.itemsize
