"""Two tensors of a trace hold equal values if they are computed alike from what nothing has written since."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import fx

from compiler.bridge.tracing_fakes import FakeTensor, storage_id
from compiler.tracer.op_kinds import name_of_op

if TYPE_CHECKING:
    from compiler.tracer.recorder import Recorder

# Two calls of one of these on equal arguments give equal results.
_REPEATABLE = frozenset({
    "lt", "le", "gt", "ge", "eq", "ne", "invert", "and_", "or_", "xor", "logical_not", "logical_and", "logical_or",
    "bool", "isnan", "isinf", "isfinite", "abs", "neg", "add", "sub", "mul", "view", "reshape", "flatten",
    "squeeze", "unsqueeze", "expand", "expand_as", "getitem", "any", "all", "max", "min", "sum",
})  # fmt: skip
_DEEPEST = 5


def key_of(recorder: Recorder, fake: FakeTensor) -> Any:
    """Equal for tensors whose present values are sure to be equal."""
    return _key(recorder, recorder.node_of(fake), None, _DEEPEST)


def _key(recorder: Recorder, value: Any, reader: fx.Node | None, depth: int) -> Any:
    """What `reader` found in `value`: how that was computed, and which writes had reached it."""
    if isinstance(value, tuple | list):
        return isinstance(value, list), *[_key(recorder, item, reader, depth) for item in value]
    if type(value) is slice:
        return slice, _key(recorder, (value.start, value.stop, value.step), reader, depth)
    if not isinstance(value, fx.Node):
        return repr(value)
    if type(fake := value.meta["val"]) is not FakeTensor:
        return value
    writes = [node for node in recorder.writers.get(storage_id(fake), ()) if reader is None or node < reader]
    name = name_of_op(value)
    if name == "clone" and not writes:
        return _key(recorder, value.args[0], value, depth)
    if name not in _REPEATABLE or not depth:
        return value, *writes
    return value.target, _key(recorder, (value.args, tuple(value.kwargs.items())), value, depth - 1), *writes
