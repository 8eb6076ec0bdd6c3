"""Finds the metadata of an op's result. A model repeats a few dozen calls many times, so answers are remembered.

A call on fakes costs 0.1 to 5 ms, and making a fake from remembered metadata about 20 µs.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from compiler.bridge import tracing_fakes
from compiler.bridge.tracing_fakes import Fakes, FakeTensor
from compiler.bridge.tracing_modes import Modes


class _Fresh(NamedTuple):
    """The result is one tensor in memory of its own, and nothing is written."""

    shape: tuple
    strides: tuple
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool


class _InPlace:
    """The op writes the values of its first argument, and returns it."""


class Metadata:
    def __init__(self, fakes: Fakes) -> None:
        self._fakes = fakes
        self._answers: dict[Any, Any] = {}

    def run(
        self,
        function: Callable[..., Any],
        args: tuple,
        kwargs: dict[str, Any],
        tensors: Sequence[FakeTensor],
        modes: Modes,
    ) -> Any:
        if not tensors or any(tracing_fakes.known_value(tensor) is not None for tensor in tensors):
            return self._fakes.run(function, args, kwargs)
        key = (function, modes, _key(args), _key(tuple(kwargs.items())))
        answer = self._answers.get(key)
        if answer is _InPlace:
            torch.autograd.graph.increment_version(tensors[0])
            return tensors[0]
        if answer is not None:
            result = self._fakes.tensor(*answer[:4])
            if answer.requires_grad:
                self._fakes.require_grad(result, leaf=False)
            return result
        versions = [tracing_fakes.version_of(tensor) for tensor in tensors]
        before = _key(tensors[0])
        result = self._fakes.run(function, args, kwargs)
        if type(result) is not FakeTensor or result.layout is not torch.strided or result.is_conj():
            return result
        written = [tracing_fakes.version_of(tensor) != old for tensor, old in zip(tensors, versions)]
        memory = tracing_fakes.storage_id(result)
        shares = [tracing_fakes.storage_id(tensor) == memory for tensor in tensors]
        if result is tensors[0]:
            # Whether autograd allows a write depends on more than the key holds.
            is_plain = not (result.requires_grad and modes.grad) and not any(shares[1:] + written[1:])
            if written[0] and is_plain and _key(result) == before and _keeps_geometry(function):
                self._answers[key] = _InPlace
        elif (
            not any(written + shares)
            and _key(result.storage_offset()) == _key(0)
            and (not result.requires_grad or not result.is_leaf)
        ):
            self._answers[key] = _Fresh(
                result.shape, result.stride(), result.dtype, result.device, result.requires_grad
            )
        return result


def _keeps_geometry(function: Callable[..., Any]) -> bool:
    return "as_strided" not in getattr(function, "__name__", "")


def _key(value: Any) -> Any:
    kind = type(value)
    if kind is FakeTensor:
        geometry = (*value.shape, *value.stride())
        if value.fake_mode.shape_env is not None:
            geometry = _key(geometry)
        return geometry, value.dtype, value.fake_device, value.requires_grad, value.is_conj()
    if kind is tuple or kind is list or kind is torch.Size:
        return kind, *map(_key, value)
    if kind is slice:
        return kind, *map(_key, (value.start, value.stop, value.step))
    return (kind, tracing_fakes.expression_of(value)) if kind is torch.SymInt else (kind, value)
