"""What the scheduler decided about each producer and consumer, and what a user may ask it to decide otherwise."""

from dataclasses import dataclass
from typing import NamedTuple

from compiler.loops.index import hint
from compiler.loops.program import Array, Origin
from compiler.records.location import location_cells
from compiler.records.tables import Row


class Refusal(NamedTuple):
    """Why two things stay apart. `reason` may name them as {producer} and {consumer}."""

    rule: str
    reason: str
    hint: str | None = None  # only where the user can do something about it
    legal: bool = False  # fusing would be right, but is thought slower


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

    @classmethod
    def refused(cls, producer: Origin, consumer: Origin, refusal: Refusal, lost: int) -> "Decision":
        return cls(producer, consumer, False, refusal.rule, refusal.reason, lost, refusal.hint, refusal.legal)

    def row(self) -> Row:
        reason = self.reason.replace("{producer}", self.producer.node).replace("{consumer}", self.consumer.node)
        return {
            "producer": self.producer.node,
            "consumer": self.consumer.node,
            "fused": self.fused,
            "rule": self.rule,
            "reason": reason,
            "bytes_saved": self.bytes if self.fused else 0,
            "bytes_lost": 0 if self.fused else self.bytes,
            "hint": self.hint,
            "legal": self.legal,
            **location_cells(self.consumer.location or self.producer.location),
        }


@dataclass(frozen=True)
class Overrides:
    """Requests from `what_if` and the autotuner, by node name."""

    split: frozenset[str] = frozenset()  # these nodes are stored, and fuse with no later node
    fuse: frozenset[str] = frozenset()  # these nodes fuse with their consumers wherever that is legal
    split_reason: str = "{producer} was split from its consumers on request"


def bytes_of(array: Array) -> int:
    return hint(array.numel) * array.dtype.itemsize
