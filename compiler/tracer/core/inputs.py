"""Tensors from outside: their guards, their symbolic sizes, and the fakes that stand for them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from compiler.bridge import tracing_fakes
from compiler.bridge.dispatcher import storage_id
from compiler.bridge.fakes.geometry import Geometry, Size, new_fake
from compiler.guards.checks import Check, TensorFacts
from compiler.guards.sources import Source
from compiler.tracer.core.breaks import GiveUp
from compiler.tracer.core.profile import COMPILATIONS_BEFORE_DYNAMIC_WEIGHTS
from compiler.tracer.core.values import Function, Opaque

if TYPE_CHECKING:
    from compiler.tracer.core.context import Context


# A size is guarded to stay below this, so that C++ kernels can compute positions along it in int32 lanes.
ORDINARY_SIZES = 1 << 27


@dataclass(eq=False)
class TensorInput:
    source: Source
    real: torch.Tensor
    shape: list[Size]  # as they were before the graph
    strides: list[Size]

    @property
    def is_static(self) -> bool:
        return all(type(number) is int for number in (*self.shape, *self.strides))


class Inputs:
    def __init__(self, trace: Context) -> None:
        self._trace = trace
        self._storages: dict[int, torch.UntypedStorage] = {}

    def load(self, source: Source, real: torch.Tensor) -> Any:
        trace, heap = self._trace, self._trace.heap
        if not tracing_fakes.is_ordinary(real):
            heap.guard(Check.TYPE, source, type(real))
            ordinary = heap.sources.apply(tracing_fakes.is_ordinary, source, label=f"{source.label} is dense")
            heap.guard(Check.FALSE, ordinary, topic="layout")
            return Opaque(type(real), source)
        shape, strides = tuple(real.shape), real.stride()
        dynamic, seen_to_change = self._dynamic_dimensions(source, real, shape)
        loose = trace.settings.profile.changed_dimensions(source, strides, "stride")
        geometry = (None, None) if dynamic else (shape, strides)
        heap.guard(
            Check.TENSOR, source, TensorFacts(type(real), real.dtype, real.device, real.requires_grad, *geometry)
        )
        tensor = TensorInput(source, real, list(shape), list(strides))
        if dynamic:
            self._make_sizes_symbolic(tensor, dynamic, seen_to_change)
            self._make_strides_symbolic(tensor, loose)
        fake = self.fake_of(tensor, self._storages)
        trace.recorder.tensor_input(fake, tensor)
        return fake

    def fake_of(self, tensor: TensorInput, storages: dict[int, torch.UntypedStorage]) -> tracing_fakes.FakeTensor:
        """A new fake. Those made with the same `storages` share memory as the real tensors do."""
        real, fakes = tensor.real, self._trace.fakes
        memory, offset = storage_id(real), real.storage_offset()
        storage = storages.get(memory)
        if storage is None and tensor.is_static and real.untyped_storage().nbytes() != real.nbytes:
            storage = tracing_fakes.meta_storage(real.untyped_storage().nbytes())
        fake = new_fake(
            fakes.mode, Geometry(tensor.shape, tensor.strides, real.dtype, real.device, int(offset)), storage
        )
        if storage is not None or not offset:
            storages[memory] = fake.untyped_storage()
        if real.requires_grad:
            fakes.require_grad(fake, real.is_leaf)
        return fake

    def _dynamic_dimensions(self, source: Source, real: torch.Tensor, shape: tuple) -> tuple[set[int], set[int]]:
        """All of them, and those among them that nobody has asked for."""
        settings = self._trace.settings
        changed = settings.profile.changed_dimensions(source, shape, "size")
        is_weight = issubclass(type(real), torch.nn.Parameter)
        if not is_weight:
            changed |= self._trace.families.growing_dimensions(source)
        declared = tracing_fakes.marked_dimensions(real).union(settings.marked.get(source.label, ()))
        if settings.dynamic is False or (
            is_weight and settings.profile.compilations < COMPILATIONS_BEFORE_DYNAMIC_WEIGHTS
        ):
            changed = set()
        elif settings.dynamic and source.passed and not is_weight:
            declared = set(range(real.ndim))
        # Broadcasting and contiguity treat sizes 0 and 1 apart, so no symbol stands for them.
        return {dim for dim in changed | declared if dim < len(shape) and shape[dim] >= 2}, changed - declared

    def _make_sizes_symbolic(self, tensor: TensorInput, dynamic: set[int], seen_to_change: set[int]) -> None:
        heap, sources = self._trace.heap, self._trace.heap.sources
        shape = sources.attribute(tensor.source, "shape")
        heap.guard(
            Check.EQUAL, sources.apply(len, shape, label=f"{tensor.source.label}.ndim"), len(tensor.shape), "rank"
        )
        for dim, size in enumerate(tensor.shape):
            source = sources.item(shape, sources.constant(dim))
            if dim not in dynamic:
                heap.guard(Check.EQUAL, source, size, "shape")
                continue
            if dim in seen_to_change:
                first, symbol = self._trace.families.symbol(tensor.source, dim, source, int(size))
            else:
                first, symbol = source, self._trace.numbers.new_symbol(source, int(size), is_size=True)
            tensor.shape[dim] = symbol
            if first is not source:
                heap.guard(Check.EQUAL, source, first, "size")
                continue
            heap.guard(Check.TRUE, sources.derive("{0} >= 2", (source,), f"{source.label} >= 2"), topic="size")
            if size < ORDINARY_SIZES and self._trace.settings.bounds_sizes and tensor.real.is_cpu:
                self._trace.numbers.simplify(symbol < ORDINARY_SIZES)

    def _make_strides_symbolic(self, tensor: TensorInput, changed: set[int]) -> None:
        """A stride that is the extent of a denser dimension follows that dimension's size."""
        heap, numbers, sources = self._trace.heap, self._trace.numbers, self._trace.heap.sources
        real = tensor.real
        strides = sources.derive("{0}.stride()", (tensor.source,), f"{tensor.source.label}.stride()")
        extents: dict[int, Size] = {0: 0, 1: 1}
        for dim in sorted(range(real.ndim), key=lambda dim: (real.stride(dim), real.shape[dim] != 1, -dim)):
            stride, source = real.stride(dim), sources.item(strides, sources.constant(dim))
            if stride not in extents and dim in changed:
                heap.guard(Check.TRUE, sources.derive("{0} >= 2", (source,), f"{source.label} >= 2"), topic="stride")
                tensor.strides[dim] = extents[stride] = numbers.new_symbol(source, stride, is_size=True)
            else:
                tensor.strides[dim] = extents.get(stride, stride)
                heap.guard(Check.EQUAL, source, heap.source_of(tensor.strides[dim]), "stride")
            if real.shape[dim] > 1 and stride:
                extents[stride * real.shape[dim]] = tensor.strides[dim] * tensor.shape[dim]

    def guard_sharing(self, tensors: list[TensorInput]) -> None:
        heap, sources = self._trace.heap, self._trace.heap.sources
        together = sources.gather([tensor.source for tensor in tensors])
        source = sources.apply(shared_memory, together, label="the inputs that share memory")
        heap.guard(Check.EQUAL, source, shared_memory([tensor.real for tensor in tensors]), "aliasing")

    def guard_memory(
        self,
        tensors: list[TensorInput],
        written: list[TensorInput],
        uses_offsets: bool,
        in_inference: Callable[[], bool],
    ) -> None:
        """Guard what matters only to a graph that writes to its inputs, or that addresses their storage."""
        heap, sources = self._trace.heap, self._trace.heap.sources
        for tensor in written:
            if tensor.real.requires_grad:
                heap.guard_value(sources.attribute(tensor.source, "is_leaf"), tensor.real.is_leaf, "requires_grad")
        if written:
            self._guard_writable(tensors, written, in_inference)
        if written and len(tensors) > 1:
            self.guard_sharing(tensors)
        if uses_offsets:
            for tensor in tensors:
                offset = sources.derive(
                    "{0}.storage_offset()", (tensor.source,), f"{tensor.source.label}.storage_offset()"
                )
                heap.guard(Check.EQUAL, offset, tensor.real.storage_offset(), "stride")

    def _guard_writable(
        self, tensors: list[TensorInput], written: list[TensorInput], in_inference: Callable[[], bool]
    ) -> None:
        heap, sources = self._trace.heap, self._trace.heap.sources

        def holds(test: Function, label: str, *groups: list[TensorInput]) -> bool:
            gathered = [sources.gather([tensor.source for tensor in group]) for group in groups]
            found = test(*[[tensor.real for tensor in group] for group in groups])
            source = sources.apply(test, *gathered, label=label)
            heap.guard(Check.TRUE if found else Check.FALSE, source, topic="aliasing")
            return found

        is_inference = holds(any_is_inference, "an inference tensor is written", written)
        if is_inference and not in_inference():
            raise GiveUp("unwritable", "an inference tensor outside inference_mode")
        if holds(storages_overlap, "two storages hold the same memory", written, tensors):
            raise GiveUp("unwritable", "memory that another argument reaches through a storage of its own")


def any_is_inference(tensors: Sequence[torch.Tensor]) -> bool:
    return any(map(torch.Tensor.is_inference, tensors))


def storages_overlap(written: Sequence[torch.Tensor], tensors: Sequence[torch.Tensor]) -> bool:
    """Only a storage that has borrowed or lent its memory can overlap another, and it cannot be resized."""
    for tensor in written:
        if not (own := tensor.untyped_storage()).resizable():
            start, end = own.data_ptr(), own.data_ptr() + own.nbytes()
            others = (other.untyped_storage() for other in tensors)
            if any(other is not own and start - other.nbytes() < other.data_ptr() < end for other in others):
                return True
    return False


def shared_memory(tensors: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    """The position of each tensor that lies in the storage of an earlier one, with that one's position."""
    storages = list(map(storage_id, tensors))
    if len(set(storages)) == len(storages):
        return []
    first: dict[int, int] = {}
    return [(index, first[key]) for index, key in enumerate(storages) if first.setdefault(key, index) != index]
