"""The dispatcher, as far as recording ATen ops needs it: modes, schemas, and fake tensors made directly."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from compiler.bridge.tracing_modes import default_device
from compiler.bridge.versions import Need, private

if TYPE_CHECKING:
    from torch._ops import OpOverload
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    OpOverload = private("torch._ops.OpOverload", Need.COMPILING)
    FakeTensor = private("torch._subclasses.fake_tensor.FakeTensor", Need.COMPILING)
    FakeTensorMode = private("torch._subclasses.fake_tensor.FakeTensorMode", Need.COMPILING)
    TorchDispatchMode = private("torch.utils._python_dispatch.TorchDispatchMode", Need.COMPILING)

__all__ = ["FakeTensor", "FakeTensorMode", "OpOverload", "TorchDispatchMode"]

_COMPOSITE = private("torch._C.DispatchKey.CompositeImplicitAutograd", Need.COMPILING)
_with_python_kernels = private("torch._dispatch.python.enable_python_dispatcher")
LazyGraphModule = private("torch.fx._lazy_graph_module._LazyGraphModule", Need.COMPILING)
_AUTOCAST_DEVICES = ("cpu", "cuda")

storage_id = private("torch._C._storage_id", Need.COMPILING)  # equal for live tensors that share a storage
without_autocast = private("torch._C._DisableAutocast", Need.COMPILING)
autocast_is_on = private("torch._C._is_any_autocast_enabled", Need.COMPILING)
without_modes = private("torch.utils._python_dispatch._disable_current_modes", Need.COMPILING)
without_fakes = private("torch._subclasses.fake_tensor.unset_fake_temporarily")
on_meta_device = private("torch._subclasses.fake_tensor.in_kernel_invocation_manager")


class DispatchMode(TorchDispatchMode):
    """A mode whose handler torch leaves as it is, where it would wrap it in a call that imports Dynamo."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def schema_of(op: OpOverload) -> Any:
    return op._schema


def name_of(op: OpOverload) -> str:
    """`add_` for `aten.add_.Tensor`."""
    return op._opname


def overload_of(op: OpOverload) -> str:
    """`Tensor` for `aten.add_.Tensor`."""
    return op._overloadname


def overloads_named(namespace: str, name: str) -> list[OpOverload]:
    """The overloads that the dispatcher has kernels for, which leaves out TorchScript's own."""
    packet = getattr(getattr(torch.ops, namespace), name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return [op for op in overloads if torch._C._dispatch_has_kernel(op.name())]


def is_composite(op: OpOverload) -> bool:
    """Whether eager runs the op as a sequence of other ops."""
    if not torch._C._dispatch_has_kernel(op.name()):
        return False
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return has_kernel(op.name(), _COMPOSITE) and not has_kernel(op.name(), torch._C.DispatchKey.CPU)


def run_composite(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], symbolic: bool) -> Any:
    """Eager's own sequence where sizes are static; torch's Python one, which keeps sizes symbolic, elsewhere."""
    return op.decompose(*args, **kwargs) if symbolic else op._op_dk(_COMPOSITE, *args, **kwargs)


def library_decomposition(op: OpOverload) -> Callable[..., Any] | None:
    """torch's definition of an op in terms of others."""
    if op.namespace == "prims":
        return getattr(op, "impl_aten", None)
    return torch._decomp.decomposition_table.get(op)


def fake_mode_of(values: Sequence[Any]) -> FakeTensorMode:
    """The mode of the fake tensors among `values`, or a new one that knows their symbols."""
    for value in values:
        if isinstance(value, FakeTensor):
            return value.fake_mode
    symbolic = (value for value in values if isinstance(value, torch.SymInt | torch.SymFloat))
    return FakeTensorMode(shape_env=next((value.node.shape_env for value in symbolic), None))


def assumptions_of(mode: FakeTensorMode) -> list[Any]:
    """The list to which the mode adds each guard on its symbols. A guard's `expr` is its condition."""
    return [] if mode.shape_env is None else mode.shape_env.guards


@contextlib.contextmanager
def fake_execution(mode: FakeTensorMode) -> Iterator[None]:
    """Run on fakes, unseen by the user's hooks on saved tensors, and leave every mode as it was found."""
    autocast = [(kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in _AUTOCAST_DEVICES]
    grad = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    was_tracing = torch._C._autograd._saved_tensors_hooks_set_tracing(True)
    with contextlib.ExitStack() as stack:
        stack.callback(torch._C._autograd._saved_tensors_hooks_set_tracing, was_tracing)
        for kind, enabled, dtype in autocast:
            stack.callback(torch.set_autocast_enabled, kind, enabled)
            stack.callback(torch.set_autocast_dtype, kind, dtype)
        stack.enter_context(without_modes())
        # The default device is a function mode, and the one that ops must still go through.
        has_default = default_device() is not None
        stack.enter_context((torch._C.DisableTorchFunctionSubclass if has_default else torch._C.DisableTorchFunction)())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(grad))
        # Autograd then differentiates a write through a view by the view's own ops, not by as_strided.
        stack.enter_context(torch.autograd._force_original_view_tracking(True))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(mode)
        if mode.shape_env is not None:
            stack.enter_context(_with_python_kernels())
        yield


@contextlib.contextmanager
def without_onednn() -> Iterator[None]:
    """The public flag refuses to change in a process that has imported torch's test tools."""
    enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(enabled)


without_python_kernels = private("torch._C._DisablePythonDispatcher")


def add_node(
    graph: fx.Graph, op: str, target: Any, args: tuple, kwargs: dict[str, Any], name: str | None = None
) -> fx.Node:
    """`create_node` would search the arguments for symbolic sizes, which takes longer than all else, and object."""
    node = graph.create_node(op, target, name=name)
    node._update_args_kwargs(args, kwargs)
    return node


def graph_module(graph: fx.Graph, constants: dict[str, torch.Tensor]) -> fx.GraphModule:
    """A module that generates no Python until somebody reads its code."""
    return LazyGraphModule(constants, graph)
