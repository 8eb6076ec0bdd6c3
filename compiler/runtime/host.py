"""Runs host programs, with the functions that their source calls by name."""

import math
import struct
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch

from compiler.bridge.allocation import allocator_on, empty_on_cpu, reinterpreted
from compiler.bridge.custom_ops import taped
from compiler.bridge.profiler import PROFILER
from compiler.codegen.host.python import PythonHost
from compiler.graph.alignment import aligned
from compiler.records.errors import CheckFailed
from compiler.runtime.admission import conform, sound
from compiler.runtime.huge_pages import in_huge_pages
from compiler.runtime.scratch import POOL

# What a graph takes and gives: the user's tensors and numbers, and whatever a custom op returns.
Value = Any
HostFunction = Callable[[list[Value]], list[Value]]  # it empties the list, so that each input is freed when it is dead
Observer = Callable[[list[Value]], None]
Functions = Mapping[str, Callable[..., object]]

_DOUBLE, _WORD = struct.Struct("d"), struct.Struct("q")


def float_bits(number: float) -> int:
    return _WORD.unpack(_DOUBLE.pack(number))[0]


def in_turn(*launches: tuple) -> None:
    """Each is a function and its arguments. `launcher` has the same in C."""
    for launch in launches:
        launch[0](*launch[1:])


def _marked_in_turn(mark: Callable[[float], None], *launches: tuple) -> None:
    clock = time.perf_counter
    for function, words in [(launch[0], launch[1:]) for launch in launches]:
        mark(clock())
        function(*words)
        mark(clock())


def detached(view: torch.Tensor) -> torch.Tensor:
    """The same view of a copy of its storage, which a later write to an input leaves alone."""
    copy = view.new_empty(0).set_(view.untyped_storage().clone(), view.storage_offset(), view.shape, view.stride())
    return copy.conj() if view.is_conj() else copy


def load_host(
    host: PythonHost,
    functions: Functions,
    observers: Sequence[Observer],
    from_list: bool,
    metered: tuple[object, HostFunction] | None = None,
) -> Callable[..., list[Value]]:
    """The host program as a function. Each of `observers`, a list that may change, sees the inputs of every run.

    `metered` is a flag, and what runs in the program's place while that flag is true or torch's profiler is on.
    """
    namespace = _namespace(host, functions, observers) | {"profiler": PROFILER}
    namespace["clocks"], namespace["metered"] = metered or ((), None)
    return _function(host.source(from_list, metered is not None), namespace)


def load_marking_host(
    host: PythonHost, functions: Functions, observers: Sequence[Observer]
) -> Callable[..., list[Value]]:
    return _function(host.marking_source(), _namespace(host, functions, observers) | {"clock": time.perf_counter})


def _function(source: str, namespace: dict[str, object]) -> Callable[..., list[Value]]:
    exec(compile(source, "<compiled graph>", "exec"), namespace)
    return cast(Callable[..., list[Value]], namespace.pop("run"))


def _namespace(host: PythonHost, functions: Functions, observers: Sequence[Observer]) -> dict[str, object]:
    return {
        "math": math,
        "torch": torch,
        "empty_on_cpu": empty_on_cpu,
        "in_huge_pages": in_huge_pages,
        "conform": conform,
        "sound": sound,
        "in_turn": in_turn,
        "marked_in_turn": _marked_in_turn,
        "detached": detached,
        "aligned": aligned,
        "allocator_on": allocator_on,
        "reinterpreted": reinterpreted,
        "float_bits": float_bits,
        "take_scratch": POOL.take,
        "give_back": POOL.give_back,
        "CheckFailed": CheckFailed,
        "observers": observers,
        **{name: taped(value) for name, value in host.constants.items()},
        **functions,
    }
