"""Tensors that are given data by hand: new leaves of autograd, and results whose `.data` is assigned."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from compiler.bridge.tracing_fakes import FakeTensor, is_view, storage_id
from compiler.tracer import dicts, known_values
from compiler.tracer.breaks import Break
from compiler.tracer.plain import natively
from compiler.tracer.registry import model

if TYPE_CHECKING:
    from compiler.tracer.tracer import Tracer


def new_leaf(tracer: Tracer, data: Any, kind: type = torch.Tensor, requires_grad: bool = True) -> Any:
    """A leaf cannot start inside a graph. It is made before the graph, as an input, and the graph fills it."""
    refusal = Break("autograd", "making a Parameter or a tensor that requires grad")
    if type(data) is not FakeTensor or tracer.recorder.in_region or tracer.modes.inference():
        raise refusal
    value = known_values.constant_value(tracer, data, from_buffers=False)
    if value is not None and value.clone().stride() == value.stride():
        contents: Any = value.clone
    elif all(type(size) is int for size in data.shape) and torch.empty_like(data).stride() == data.stride():
        contents = partial(torch.empty_strided, data.shape, data.stride(), dtype=data.dtype, device=data.device)
        value = None
    else:
        raise refusal
    make = partial(_make_leaf, contents, kind, requires_grad)
    leaf = tracer.outside.load(tracer.outside.sources.apply(make, label="a new leaf"), natively(make))
    if value is None:
        tracer.call(_fill, leaf, data)
    tracer.copies.add(storage_id(data), leaf, refusal)
    return leaf


def _make_leaf(contents: Any, kind: type, requires_grad: bool) -> torch.Tensor:
    return contents().requires_grad_(requires_grad) if kind is torch.Tensor else kind(contents(), requires_grad)


def _fill(target: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    target.data.copy_(data.detach())
    return target


def give_data(tracer: Tracer, fake: FakeTensor, data: FakeTensor) -> bool:
    """`y.data = data`, for a result `y` that no op has kept. It goes on as a copy with its history and new values."""
    recorder = tracer.recorder
    if id(fake) in tracer.outside.known or recorder.in_region or tracer.fakes.shape_env is not None:
        return False
    is_alike = (fake.shape, fake.stride(), fake.dtype, fake.device) == (
        data.shape,
        data.stride(),
        data.dtype,
        data.device,
    )
    node = recorder.node_of(fake)
    is_kept = any(getattr(user.meta["val"], "requires_grad", True) for user in node.users)
    if not (is_alike and fake.requires_grad and recorder.modes.grad) or is_kept or is_view(fake):
        return False
    copy = tracer.call(_fill, tracer.call(torch.Tensor.clone, fake), data)
    tracer.copies.add(storage_id(data), copy, Break("storage", "setting Tensor.data"))
    node.meta["val"] = fake.detach()  # the memory that it had
    fake.data = copy.data
    recorder.bind(fake, recorder.node_of(copy))
    return True


@model(torch.autograd.Variable)
def _variable(tracer: Tracer, data: Any, requires_grad: Any = False, volatile: Any = False) -> Any:
    return new_leaf(tracer, data) if tracer.truth(requires_grad) else tracer.call(torch.Tensor.detach, data)


@model(torch.nn.Parameter)
def _parameter(tracer: Tracer, data: Any = None, requires_grad: Any = True) -> Any:
    return new_leaf(tracer, data, torch.nn.Parameter, tracer.truth(requires_grad))


@model(torch.Tensor.__deepcopy__, torch.nn.Parameter.__deepcopy__)
def _deepcopy(tracer: Tracer, fake: Any, memo: Any) -> Any:
    kind = tracer.type_of(fake)
    if type(fake) is FakeTensor and kind is torch.nn.Parameter:
        copy = tracer.call(torch.Tensor.clone, tracer.call(torch.Tensor.detach, fake))
        return new_leaf(tracer, copy, kind, fake.requires_grad)
    is_plain = kind is torch.Tensor and type(fake) is FakeTensor and not fake.requires_grad
    if not is_plain or dicts.length(tracer, tracer.tensors.namespace(fake)):
        raise Break("autograd", "deepcopy of a tensor with a history or attributes")
    return tracer.call(torch.Tensor.clone, fake)
