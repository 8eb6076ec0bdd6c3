"""Runs a function eagerly and compiled, and compares all that a caller can see of the tensors."""

import torch
from torch.utils._pytree import tree_leaves

import compiler
from tests.agreement import assert_agrees


def compiled_whole(function, **options):
    return compiler.compile(function, fullgraph=True, **options)


def assert_compiled(fast):
    report = compiler.report(fast)
    assert report.table("uncompiled") == []
    assert any(row["stage"] == "aten" for row in report.table("nodes"))


def aten_ops(fast, stage="aten"):
    rows = compiler.report(fast).table("nodes")
    return [row["op"] for row in rows if row["stage"] == stage and row["op"] not in ("input", "output")]


def phases(fast):
    return [row["phase"] for row in compiler.report(fast).table("graphs")]


def _layout(tensor):
    """The stride of a dimension of one element, or of an empty tensor, means nothing."""
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1 and tensor.numel()]
    return tuple(tensor.shape), strides, tensor.storage_offset() if tensor.numel() else 0


def _relations(tensors):
    storages = [tensor.untyped_storage().data_ptr() if tensor.numel() else id(tensor) for tensor in tensors]
    identities = [id(tensor) for tensor in tensors]
    return [(storages.index(storage), identities.index(identity)) for storage, identity in zip(storages, identities)]


def observe(function, inputs):
    """Values, and the facts that must be exactly equal."""
    given = [value for value in inputs if isinstance(value, torch.Tensor)]
    versions = [tensor._version for tensor in given]
    outputs = tree_leaves(function(*inputs))
    tensors = given + [value for value in outputs if isinstance(value, torch.Tensor)]
    facts = {
        "layouts": [_layout(tensor) for tensor in tensors],
        "sharing and identity": _relations(tensors),
        "autograd": [(tensor.requires_grad, tensor.is_leaf) for tensor in tensors],
        "versions moved": [tensor._version > version for tensor, version in zip(given, versions)],
    }
    return [*inputs, *outputs], facts


def assert_same_effects(function, make_inputs, fast=None, **options):
    fast = fast or compiled_whole(function, **options)
    seen = []
    for candidate in (fast, function):
        torch.manual_seed(1)
        seen.append(observe(candidate, make_inputs()))
    (got, our_facts), (want, eager_facts) = seen
    assert our_facts == eager_facts
    assert_agrees(got, want)
    return fast
