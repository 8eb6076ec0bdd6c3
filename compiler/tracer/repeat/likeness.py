"""Which values may stand in each other's place from one call to a like one, and what they must have in common."""

import inspect
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

import torch

from compiler.bridge import tracing_fakes, tracing_modes
from compiler.bridge.fakes.geometry import geometry_key
from compiler.bridge.symbolic import expression_key
from compiler.bridge.tracing_fakes import FakeTensor
from compiler.bytecode.frames import Frame
from compiler.bytecode.instructions import NULL
from compiler.bytecode.machine import Unread
from compiler.tracer.core.values import is_constant, is_mutable_class, native_base
from compiler.tracer.ops.tensors import TensorState
from compiler.tracer.python.classes import Classes
from compiler.tracer.record.context import RecordContext
from compiler.tracer.record.stencil import Unrepeatable
from compiler.tracer.speculate.data_sizes import DataSizes
from compiler.tracer.speculate.masks import Masks

# No native code is ever given one of these from outside, so all that is learnt of it is transcribed.
_OPAQUE_BASES = (object, dict, OrderedDict, list)
_BY_VALUE = frozenset({type(None), bool, int, str, torch.dtype, torch.device})


def may_vary(trace: RecordContext, value: Any) -> bool:
    """Whether a like call may have another object in its place."""
    kind = type(value)
    if kind is FakeTensor:
        return True
    is_plain = kind in _OPAQUE_BASES[1:] or (is_mutable_class(kind) and native_base(kind) in _OPAQUE_BASES)
    return is_plain and id(value) in trace.heap.known and not is_constant(value)


def likeness(trace: RecordContext, value: Any) -> object:
    """All that can be learnt of a value that may vary without a transcribed question. None if it is like no other."""
    is_outside = id(value) in trace.heap.known
    if type(value) is not FakeTensor:
        return type(value) if is_outside else None
    if tracing_fakes.known_value(value) is not None or trace.recorder.is_lost(value):
        return None
    if TensorState.of(trace).attributes.get(id(value)) or (is_outside and trace.heap.awaits_first_use(value)):
        return None
    return geometry_key(value), value.requires_grad, value.is_leaf, trace.type_of(value), is_outside


def surroundings(trace: RecordContext) -> Hashable:
    """The state of the trace that a call can see, or None in the parts of a trace where nothing is replayed."""
    recorder, modes = trace.recorder, trace.modes
    if recorder.in_region or trace.reads.is_listening or trace.heap.has_wrappers or modes.attention_flags:
        return None
    if DataSizes.of(trace).any_read or Masks.of(trace).any_made:
        return None
    for frame in trace.frames:
        if frame.handled is not None and (type(frame.handled) is not Unread or frame.handled.value is not None):
            return None
    autocast = tracing_modes.autocast_dtypes(), modes.caching, modes.nesting
    return recorder.modes, autocast, len(modes.inference_blocks), recorder.checkpoint is None, Classes.of(trace).edits


def arguments_of(trace: RecordContext, frame: Frame) -> tuple[Hashable, list[Any], list[Any]]:
    """A key for the locals of a new frame, those among them that may vary, and all whose ids the key may hold."""
    varying: list[Any] = []
    places: dict[int, int] = {}

    def key(value: Any) -> object:
        kind = type(value)
        if value is NULL or kind in _BY_VALUE:
            return kind, value
        if kind is tuple or kind is torch.Size:
            return kind, *map(key, value)
        if kind is float or kind is torch.SymInt:
            return kind, repr(value) if kind is float else expression_key(value)
        if id(value) in places:
            return places[id(value)]
        if may_vary(trace, value):
            if (like := likeness(trace, value)) is None:
                raise Unrepeatable
            places[id(value)] = len(varying)
            varying.append(value)
            return (like,)
        if id(value) in trace.heap.known or is_constant(value):
            return "same", id(value)
        raise Unrepeatable  # the trace has made it, so it is read and written with no note

    values, code = list(frame.locals), frame.code.raw
    if code.co_flags & inspect.CO_VARKEYWORDS:
        slot = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & inspect.CO_VARARGS)
        values[slot] = tuple(values[slot].items())
    return tuple([NULL if value is NULL else key(value) for value in values]), varying, values
