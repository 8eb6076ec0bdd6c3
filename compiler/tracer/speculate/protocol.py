"""The one protocol of speculation.

A speculation goes on where the tracer would otherwise break. Its assumption is checked in one of three places:

- By the tracer, as the trace goes on or ends. It raises the Restart that `start` gave, and the trace is made again.
- By the guards, like anything else that the trace has read.
- By the graph. It raises `CheckFailed` with the speculation's name, before it has written anything. Eager then runs
  the call, and the log of failures makes the next call compile without that speculation.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from compiler.bridge.engine import saved_tensors_are_hooked
from compiler.bridge.tracing_fakes import FakeTensor
from compiler.guards.checks import Check
from compiler.tracer.core.breaks import Break, FailedSite, Restart, Stop
from compiler.tracer.core.context import Part
from compiler.tracer.core.values import Decline
from compiler.tracer.record.context import RecordContext


class Speculation(Part):
    name: ClassVar[str]  # in the log of failures. One that the graph checks is also a kind in the catalogue of breaks
    assumption: ClassVar[str | None] = None  # for one that the graph checks: the words and the topic of its guard
    topic: ClassVar[str] = ""
    bodies = 0  # the open regions in which it may start all the same
    _trace: RecordContext

    def may_start(self) -> bool:
        trace = self._trace
        if trace.recorder.region_depth > self.bodies or trace.settings.failures.rules_out(self.name, trace.location()):
            return False
        return self.assumption is None or self._may_replay()

    def _may_replay(self) -> bool:
        """A custom op's effects must come once. And a `checkpoint` must meet the same graphs when it recomputes."""
        settings = self._trace.settings
        is_steady = settings.fullgraph or not saved_tensors_are_hooked()
        return settings.replays and is_steady and not self._trace.recorder.calls_foreign_ops

    def start(self, refusal: Break, rules_out: Sequence[FailedSite] = ()) -> Restart:
        """Call this in place of raising `refusal`. It gives what to raise if the assumption turns out wrong."""
        trace = self._trace
        trace.transcript.spoil()
        if self.assumption is not None:
            sources, holds = trace.heap.sources, trace.settings.failures.holds
            holds.setdefault(self.name, True)
            source = sources.item(sources.constant(holds), sources.constant(self.name), self.assumption)
            trace.heap.guard(Check.TRUE, source, topic=self.topic)
            if not trace.settings.fullgraph:
                trace.modes.guard(saved_tensors_are_hooked, "checkpoint or saved_tensors_hooks is active")
        trace.locate(refusal)
        return Restart(trace.step_to_stop_at() or trace.steps, refusal, rules_out)

    def read(self, reader: Callable[[Any], Any], fake: FakeTensor, refusal: Break) -> Any:
        """What `bool`, `float`, `item` or one of their kin is to give for a tensor, or Decline."""
        return Decline

    def end(self, stop: Stop | None) -> None:
        """The trace has stopped, or returned."""

    def close(self, kept: Sequence[Any]) -> None:
        """The graph is complete. `kept` are the tensors, and the integers from data, that outlive it."""

    def before_op_by_op(self) -> None:
        """The graph cannot be compiled as it is."""
