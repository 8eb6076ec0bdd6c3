"""Tensors in the same place of like objects, such as the keys of each layer's cache, and the sizes that they share.

A *family* is a source with its indices left out: `cache.layers[*].keys`.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import torch

from compiler.bridge.symbolic import example_value, is_from_data
from compiler.bridge.tracing_fakes import FakeTensor
from compiler.guards.sources import Source
from compiler.tracer.core.breaks import GiveUp

if TYPE_CHECKING:
    from compiler.tracer.core.context import Context


class Families:
    def __init__(self, trace: Context) -> None:
        self._trace = trace
        self._keys: dict[Source, int] = {}
        self._symbols: dict[Hashable, tuple[Source, torch.SymInt]] = {}

    def note_replaced(self, old: Any, new: Any) -> None:
        """If the program puts a longer tensor in the place of an input, the next call is sure to have other sizes.

        A place that compiles again anyway then takes that size as symbolic at once, which spares it a compilation.
        """
        trace, profile = self._trace, self._trace.settings.profile
        if type(new) is not FakeTensor or not profile.compilations or trace.settings.dynamic is False:
            return
        known = trace.heap.loaded_as(old)
        if known is None or type(known.value) is not FakeTensor or old.ndim != new.ndim or is_from_data(new.numel()):
            return
        changed = [dim for dim in range(old.ndim) if example_value(new.shape[dim]) != old.shape[dim]]
        if len(changed) == 1 and type(known.value.shape[dim := changed[0]]) is int:
            grows = example_value(new.shape[dim]) > old.shape[dim] >= 2 and not isinstance(old, torch.nn.Parameter)
            if grows and dim not in (dims := profile.growing.setdefault(self._key(known.source), set())):
                dims.add(dim)
                trace.is_stale = True

    def growing_dimensions(self, source: Source) -> set[int]:
        growing = self._trace.settings.profile.growing
        dims = growing.get(self._key(source), set()) if growing else set()
        if dims and self._trace.is_stale:  # one layer has shown all that grows, and the trace is to be made again
            raise GiveUp("limit", "a trace that is out of date")
        return dims

    def symbol(self, tensor: Source, dim: int, size: Source, value: int) -> tuple[Source, torch.SymInt]:
        """A symbol for a size that has changed, and the size that it was made for.

        Sizes in one family that have been equal in every compilation share one, so like layers have like graphs.
        """
        key = self._key(tensor), dim, value, self._trace.settings.profile.history(tensor)
        if key not in self._symbols:
            self._symbols[key] = size, self._trace.numbers.new_symbol(size, value, is_size=True)
        return self._symbols[key]

    def _key(self, source: Source) -> int:
        if source not in self._keys:
            is_index = type(source.value) is int or (type(source.value) is str and source.value.isdigit())
            if source.operands and _holds_variables(source.operands[0]):
                self._keys[source] = source.key
            elif source.operands:
                self._keys[source] = hash((source.template, *map(self._key, source.operands)))
            else:
                self._keys[source] = 0 if is_index else source.key
        return self._keys[source]


def _holds_variables(source: Source) -> bool:
    """The arguments of a call and the locals of a frame are numbered too, but they are not like objects."""
    return source.template in ("args", "{0}.locals", "{0}.stack")
