"""`explorer.watch()`: a report of the `torch.compile` calls that a program already makes."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

import torch

from compiler.records.history import History
from compiler.records.report import Report
from explorer.stock.observer import Observer
from explorer.stock.places import function_name
from explorer.stock.recording import Recording


@contextmanager
def watch() -> Iterator[Report]:
    """Observe stock `torch.compile` inside the block. The report grows as the block runs.

    Results do not change, and every hook and setting is restored at the end, after an error too.
    """
    report = Report()
    recordings: dict[int, tuple[Any, Recording]] = {}  # The callable is kept so that its id is not reused.

    def recording_for(compiled: Any) -> Recording:
        original = _original(compiled)
        if id(original) not in recordings:
            history = History(_name_of(original), engine="torch")
            report.histories.append(history)
            recordings[id(original)] = (original, Recording(history))
        return recordings[id(original)][1]

    try:
        with Observer(recording_for).listening():
            yield report
    finally:
        for _, recording in recordings.values():
            recording.read_resources()


def _original(compiled: Any) -> Any:
    """`torch.compile` reaches a module through a wrapper, or through a bound method."""
    compiled = inspect.unwrap(compiled)
    owner = getattr(compiled, "__self__", None)
    return owner if isinstance(owner, torch.nn.Module) else compiled


def _name_of(original: Any) -> str:
    if isinstance(original, CodeType):
        return function_name(original.co_name)
    return getattr(original, "__name__", type(original).__name__)
