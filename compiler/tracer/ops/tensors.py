"""Tensors while tracing: their attributes, and what Python's own rules ask of them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
from torch import fx

from compiler.bridge import tracing_fakes
from compiler.bridge.engine import view_base
from compiler.bridge.tracing_fakes import FakeTensor
from compiler.bytecode.instructions import NULL
from compiler.tracer.core.breaks import Break
from compiler.tracer.core.context import Context, Part
from compiler.tracer.core.registry import INTRINSICS
from compiler.tracer.core.values import C_FIELDS, Decline, Opaque, Target, UnreadText
from compiler.tracer.ops import leaves
from compiler.tracer.ops.rules import Stage, apply_op
from compiler.tracer.ops.subclasses import Wrappers
from compiler.tracer.python import attributes
from compiler.tracer.record.context import RecordContext
from compiler.tracer.speculate.known_values import constant_value
from compiler.tracer.speculate.masks import selection_in
from compiler.tracer.speculate.protocol import Speculation
from compiler.tracer.speculate.shared_arrays import SharedArrays
from compiler.tracer.speculate.texts import Texts

_METADATA = frozenset({
    "dtype", "device", "ndim", "layout", "requires_grad", "itemsize", "is_sparse", "is_sparse_csr", "is_nested",
    "is_quantized", "is_mkldnn", "names",
})  # fmt: skip
_DEVICE_TESTS = {f"is_{device}": device for device in ("cpu", "cuda", "meta", "mps", "xpu", "xla", "ipu", "mtia")}
_VIEWS = frozenset({"T", "mT", "H", "mH", "real", "imag", "data"})


class TensorState(Part):
    """What Python has given to the tensors that the graph makes."""

    def __init__(self, trace: Context) -> None:
        super().__init__(trace)
        self.attributes: dict[int, dict[str, Any]] = {}
        self.taken_as_data: dict[int, FakeTensor] = {}

    def has_own_version(self, fake: FakeTensor) -> bool:
        """Whether it came from `.data`, so that autograd does not see a write to it as one to its source."""
        return id(view_base(fake)) in self.taken_as_data and not fake.requires_grad


class TracedTensors:
    def __init__(self, trace: RecordContext, speculations: Sequence[Speculation]) -> None:
        self._trace, self._speculations = trace, speculations

    def namespace(self, fake: FakeTensor) -> Any:
        heap = self._trace.heap
        known = heap.known.get(id(fake))
        if known is None:
            return TensorState.of(self._trace).attributes.setdefault(id(fake), {})
        source = heap.sources.attribute(known.source, "__dict__", known.source.label)
        source.is_scope = True
        return heap.load_part(source, vars(known.real))

    def attribute(self, fake: FakeTensor | Opaque, name: str) -> Any:
        trace = self._trace
        if isinstance(fake, Opaque):
            return self._attribute_of_opaque(fake, name)
        if name == "shape":
            return fake.shape if trace.fakes.shape_env is None else trace.numbers.size(fake.shape)
        if name in _METADATA:
            return getattr(fake, name, NULL)
        if name in _DEVICE_TESTS:
            return fake.device.type == _DEVICE_TESTS[name]
        if name in _VIEWS:
            view = trace.recorder.record(getattr, (fake, name), {}, name)
            if name == "data":
                TensorState.of(trace).taken_as_data[id(view)] = view
            return view
        if name in ("grad", "grad_fn", "is_leaf"):
            return self._autograd_attribute(fake, name)
        if name == "nbytes":
            return trace.numbers.simplify(fake.numel() * fake.itemsize)
        kind = trace.type_of(fake)
        found = trace.lookup(kind, name)
        if type(found) in C_FIELDS and name not in ("__class__", "__dict__"):
            raise Break("autograd", f"Tensor.{name}")
        return trace.finish(attributes.generic(trace, fake, name))

    def _attribute_of_opaque(self, tensor: Opaque, name: str) -> Any:
        if (selection := selection_in(tensor)) is not None:
            if name in _METADATA or name in _DEVICE_TESTS:
                return self.attribute(selection.rows, name)
            if id(found := self._trace.lookup(torch.Tensor, name)) in INTRINSICS:
                return attributes.bind(self._trace, found, tensor, torch.Tensor)
        raise tensor.refusal()

    def field(self, wrapper: torch.Tensor, descriptor: Any) -> Any:
        if (name := descriptor.__name__) in _VIEWS:
            return apply_op(self._trace, getattr, (wrapper, name), {})
        if name != "shape" and name not in _METADATA and name not in _DEVICE_TESTS:
            raise Break("autograd", f"Tensor.{name}")
        return self.attribute(Wrappers.of(self._trace).outer(wrapper), name)

    def _autograd_attribute(self, fake: FakeTensor, name: str) -> Any:
        heap = self._trace.heap
        known = heap.known.get(id(fake))
        if known is not None and fake.requires_grad:
            heap.guard_value(heap.sources.attribute(known.source, "is_leaf"), known.real.is_leaf, "requires_grad")
        if name == "is_leaf":
            return fake.is_leaf
        if not fake.is_leaf:
            raise Break("autograd", f"Tensor.{name}")
        if name == "grad_fn" or known is None:
            return None
        self._trace.reads.refuse("Tensor.grad")  # which the backward pass itself changes
        known.touched.add(name)
        if name in known.writes:
            return known.writes[name]
        return heap.load(heap.sources.attribute(known.source, name), known.real.grad)

    def assign(self, fake: FakeTensor, name: str, value: Any) -> None:
        trace = self._trace
        trace.transcript.spoil()
        known = trace.heap.known.get(id(fake))
        if name == "grad" and known is not None and (value is None or leaves.same_geometry(fake, value)):
            known.writes[name], known.written = value, True
            known.touched.add(name)
            trace.heap.effect(setattr, fake, name, value)
        elif name == "data" and type(value) is FakeTensor and self._is_own_data(fake, value):
            return  # `weight.data *= mask`, or `module.to(...)` with nothing to convert
        elif name == "data" and type(value) is FakeTensor and leaves.give_data(trace, fake, value):
            return
        elif name == "data" and type(value) is FakeTensor and self._may_swap_data(fake, value):
            data = trace.recorder.record(getattr, (value, "data"), {}, "data")
            fake.data = data
            trace.recorder.bind(fake, trace.recorder.node_of(data))
            if known is not None:
                trace.heap.every_tensor_matters = True
                trace.heap.effect(setattr, fake, name, data)
        elif name == "requires_grad" and value is fake.requires_grad and fake.is_leaf:
            self._autograd_attribute(fake, "is_leaf")
        elif name == "requires_grad" and type(value) is bool:
            leaves.remake(trace, fake, fake, value, Break("autograd", "setting Tensor.requires_grad"))
        elif name == "data" and type(value) is FakeTensor and (value.dtype, value.device) == (fake.dtype, fake.device):
            leaves.remake(trace, fake, value, fake.requires_grad, Break("storage", "setting Tensor.data"))
        elif type(trace.lookup(trace.type_of(fake), name)) in C_FIELDS:
            raise Break("storage" if name == "data" else "autograd", f"setting Tensor.{name}")
        else:
            attributes.store(trace, fake, name, value)

    def _is_own_data(self, fake: FakeTensor, value: FakeTensor) -> bool:
        """Whether `value` is `fake`, or came from it by `.data` and ops in place that keep its geometry."""
        if value is fake:
            return True
        node, own = self._trace.recorder.node_of(value), self._trace.recorder.node_of(fake)
        while node.args and node is not own and tracing_fakes.same_view(fake, node.meta["val"]):
            node = node.args[0]  # type: ignore[assignment]
            if not isinstance(node, fx.Node):
                return False
        return node is own

    def _may_swap_data(self, fake: FakeTensor, value: FakeTensor) -> bool:
        """A compiled backward may have kept the tensor for its old values, so this is only for graphs without one."""
        recorder = self._trace.recorder
        is_static = self._trace.fakes.shape_env is None
        return (
            not (recorder.modes.grad or recorder.entry_modes.grad) and is_static and leaves.same_geometry(fake, value)
        )

    def apply(self, target: Target, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return apply_op(self._trace, target, args, kwargs, Stage.MASKED)

    def read(self, reader: Callable[[Any], Any], fake: FakeTensor) -> Any:
        self._trace.transcript.spoil()
        refusal = Break("branch") if reader is bool else Break("value", f"{reader.__name__}()")
        for speculation in self._speculations:
            if (found := speculation.read(reader, fake, refusal)) is not Decline:
                return found
        raise refusal

    def value_of(self, fake: FakeTensor, reader: str) -> torch.Tensor:
        if (value := constant_value(self._trace, fake)) is None:
            raise Break("value", reader)
        return value

    def formatted(self, function: Callable[..., str], /, *args: Any, **kwargs: Any) -> UnreadText | None:
        return Texts.of(self._trace).make(function, *args, **kwargs)

    def of_array(self, array: numpy.ndarray) -> FakeTensor:
        return self._trace.recorder.constant_tensor(array)

    def readable(self, array: numpy.ndarray) -> numpy.ndarray:
        return SharedArrays.of(self._trace).readable(array)
