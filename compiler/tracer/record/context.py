"""A trace as the layers that make the graph see it."""

from __future__ import annotations

from abc import abstractmethod
from contextlib import AbstractContextManager

from compiler.tracer.core.breaks import Stop
from compiler.tracer.core.settings import Settings
from compiler.tracer.core.targets import Call
from compiler.tracer.python.context import PythonContext
from compiler.tracer.record.modes import ModeState
from compiler.tracer.record.recorder import Recorder


class RecordContext(PythonContext):
    recorder: Recorder

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.recorder = Recorder(self)
        self.modes = ModeState(self)
        self.forward_mode_depth = 0  # the calls of `torch.func.jvp` that are being traced

    @abstractmethod
    def trial(self, call: Call) -> AbstractContextManager[tuple[RecordContext, Stop | None]]:
        """A trace of another call, as far as it gets, to look at and throw away."""
