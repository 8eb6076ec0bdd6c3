"""Messages that show a tensor, as in `log.debug(f"{x}")`. While the logger is off, nobody reads them.

Such a text can only be joined into a longer one, or given to a logger that is off. After any other use, or none,
the trace is taken back and breaks where the tensor was formatted.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch

from compiler.bridge.tracing_fakes import FakeTensor
from compiler.tracer.breaks import Break
from compiler.tracer.registry import model
from compiler.tracer.values import Decline, UnreadText, is_constant

if TYPE_CHECKING:
    from compiler.tracer.tracer import Tracer

# The value of each type that the fewest formats accept: "%d" refuses NaN, "%c" refuses -1, and "??" is no format.
_HARDEST = {float: math.nan, int: -1, bool: True, str: "??"}


class Texts:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._unused: dict[int, UnreadText] = {}

    def make(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> UnreadText | None:
        """The result of a function that formats, if a tensor goes into it and no value could make it raise."""
        tracer = self._tracer
        parts = [part for arg in (*args, *kwargs.values()) for part in (arg if type(arg) is tuple else (arg,))]
        texts = [part for part in parts if type(part) is UnreadText]
        if not texts and not any(type(part) is FakeTensor for part in parts):
            return None
        has_unknown_template = function in (operator.mod, str.format) and type(args[0]) is not str
        if has_unknown_template or tracer.floor:  # a nested call may be vmap's, whose tensors take no format
            return None
        try:
            function(*map(self._hardest, args), **{name: self._hardest(value) for name, value in kwargs.items()})
        except (TypeError, ValueError, LookupError, AttributeError, OverflowError):
            return None
        self.discard(texts)
        retractions = [text.retraction for text in texts] or [tracer.retraction(Break("value", "formatting"))]
        text = UnreadText(min(retractions, key=lambda retraction: retraction.step))
        self._unused[id(text)] = text
        return text

    def discard(self, values: Iterable[Any]) -> None:
        for value in values:
            self._unused.pop(id(value), None)

    def check_all_discarded(self) -> None:
        for text in self._unused.values():
            raise text.retraction

    def _hardest(self, value: Any) -> Any:
        """What to try the formatting on, in place of a value that is not known until the call runs."""
        tracer = self._tracer
        if is_constant(value):
            return value
        if type(value) is tuple:
            return tuple(map(self._hardest, value))
        if type(value) is UnreadText:
            return _HARDEST[str]
        if type(value) is FakeTensor:
            if value.ndim or value.is_complex() or value.is_meta or tracer.type_of(value) is not torch.Tensor:
                return object()  # like these tensors, it prints but takes no format
            return _HARDEST[float if value.is_floating_point() else bool if value.dtype is torch.bool else int]
        if not tracer.numbers.is_symbolic(value):
            raise TypeError("printing it may run the program's code")
        return _HARDEST[tracer.type_of(value)]


@model(str.format)
def _format(tracer: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    text = tracer.texts.make(str.format, *args, **kwargs) if args else None
    return Decline if text is None else text
