"""Decides which calls to transcribe, and which to replay.

The first call of a code object is only interpreted, so code that runs once pays nothing. A later one is replayed if it
can be, and else transcribed. A call that cannot be replayed, such as one that updates a cache, still has calls inside
it that can.
"""

import inspect
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from compiler.bytecode.frames import Frame
from compiler.tracer.core.context import Part
from compiler.tracer.core.files import is_internal
from compiler.tracer.core.values import Decline
from compiler.tracer.ops.tensors import TensorState
from compiler.tracer.record.context import RecordContext
from compiler.tracer.record.stencil import Mark, Unrepeatable
from compiler.tracer.repeat.likeness import arguments_of, surroundings
from compiler.tracer.repeat.replay import Replay, Start

# Code is given up on once its calls have cost this much more than they saved. A replay counts as one.
MOST_LOSS = 64
LOSS_IF_UNLIKE = 4
LOSS_IF_UNREPEATABLE = 20
MOST_QUESTIONS = 2500  # a transformer's layer asks about 700. A whole model's call is not worth transcribing
MOST_REPLAYS_TRIED = 6  # for equal arguments, such as linear layers of several widths


@dataclass
class _Callee:
    loss: int = 0
    replays: dict[Hashable, list[Replay]] = field(default_factory=dict)


class _Running(NamedTuple):
    """A call that is being transcribed."""

    frame: Frame
    height: int  # of the stack below it
    callee: _Callee
    key: Hashable
    start: Start
    state: tuple


class LikeCalls(Part):
    _trace: RecordContext

    def __init__(self, trace: RecordContext) -> None:
        super().__init__(trace)
        self.running: list[_Running] = []
        self.reached_users_code = False  # in the last replay
        self._callees: dict[tuple[int, int], _Callee] = {}

    def enter(self, frame: Frame) -> Any:
        """For a frame that is about to start: its result from a replay, or Decline."""
        trace, code = self._trace, frame.code.raw
        if self.running:
            self._drop_failed()
        if frame.index or code.co_flags & inspect.CO_GENERATOR or is_internal(frame):
            return Decline
        if (callee := self._callees.get((id(code), id(frame.globals)))) is None:
            self._callees[id(code), id(frame.globals)] = _Callee()
            trace.kept.append(code)
            return Decline
        if callee.loss > MOST_LOSS or (around := surroundings(trace)) is None:
            return Decline
        try:
            arguments, varying, held = arguments_of(trace, frame)
        except Unrepeatable:
            callee.loss += LOSS_IF_UNLIKE
            return Decline
        key = around, trace.recorder.graph_modes, arguments
        for replay in callee.replays.get(key, ())[: -MOST_REPLAYS_TRIED - 1 : -1]:
            if (result := replay.attempt(varying, frame.scope)) is not Decline:
                callee.loss -= 1
                self.reached_users_code = replay.reaches_users_code
                return result
        callee.loss += LOSS_IF_UNLIKE if key in callee.replays else 1
        trace.transcript.open()
        mark, asked = Mark.of(trace.recorder), len(trace.transcript.questions)
        start = Start(varying, held, frame.scope, len(trace.user_lines()), mark, asked)
        self.running.append(_Running(frame, len(trace.frames), callee, key, start, (around, *self._state())))
        return Decline

    def leave(self, frame: Frame, result: Any) -> None:
        """For a frame that is about to return, while some call is being transcribed."""
        self._drop_failed()
        if not self.running or self.running[-1].frame is not frame:
            return
        trace, call = self._trace, self.running.pop()
        try:
            if surroundings(trace) != call.state[0]:
                raise Unrepeatable
            replay = Replay(trace, call.start, result, frame.started_at is None)
            call.callee.replays.setdefault(call.key, []).append(replay)
        except Unrepeatable:
            call.callee.loss += LOSS_IF_UNREPEATABLE
        if not self.running:
            trace.transcript.close()

    def _state(self) -> tuple:
        """What a call that can be replayed leaves as it was."""
        trace = self._trace
        counted = trace.heap.effects, trace.numbers.fixed, TensorState.of(trace).taken_as_data
        return trace.transcript.times_spoilt, trace.recorder.previewed, *map(len, counted)

    def _drop_failed(self) -> None:
        """Stop transcribing the calls that have raised, have grown too long, or can no longer be replayed."""
        frames, state, asked = self._trace.frames, self._state(), len(self._trace.transcript.questions)
        going = []
        for call in self.running:
            is_running = call.height < len(frames) and frames[call.height] is call.frame
            if is_running and call.state[1:] == state and asked - call.start.questions <= MOST_QUESTIONS:
                going.append(call)
            else:
                call.callee.loss += LOSS_IF_UNREPEATABLE
        self.running = going
        if not going:
            self._trace.transcript.close()
