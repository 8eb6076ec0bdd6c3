"""Finds the metadata of an op's result. A model repeats a few dozen calls many times, so answers are remembered."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from compiler.bridge import tracing_fakes
from compiler.bridge.dispatcher import storage_id
from compiler.bridge.fakes.geometry import Geometry, arguments_key, geometry_key, new_fake
from compiler.bridge.symbolic import expression_key
from compiler.bridge.tracing_fakes import Fakes, FakeTensor
from compiler.bridge.tracing_modes import Modes
from compiler.tracer.record.facts import facts_of


class _Fresh(NamedTuple):
    """The result is one tensor in memory of its own, and nothing is written."""

    geometry: Geometry
    requires_grad: bool


class _View(NamedTuple):
    """The result views the first argument, starting `shift` elements further on."""

    geometry: Geometry
    shift: int


class _Same:
    """The op has nothing to do, and returns its first argument."""


class _InPlace:
    """The op writes the values of its first argument, and returns it."""


_Answer = _Fresh | _View | type[_Same] | type[_InPlace]


class Metadata:
    def __init__(self, fakes: Fakes) -> None:
        self._fakes = fakes
        self._answers: dict[Hashable, _Answer | None] = {}
        self._drawing: set[Hashable] = set()

    def run(
        self,
        function: Callable[..., Any],
        args: tuple,
        kwargs: dict[str, Any],
        tensors: Sequence[FakeTensor],
        modes: Modes,
    ) -> Any:
        if "out" in kwargs or any(tracing_fakes.known_value(tensor) is not None for tensor in tensors):
            return self._fakes.run(function, args, kwargs)
        if not tensors:
            return self._from_nothing(function, args, kwargs, modes)
        key = (function, modes, arguments_key((args, *kwargs.items()), _key))
        answer = self._answers.get(key)
        if answer is not None and not (type(answer) is _View and _has_symbols(tensors[0])):
            self._fakes.mode.draws += key in self._drawing
            return self._repeat(answer, tensors[0])
        versions = [tracing_fakes.version_of(tensor) for tensor in tensors]
        before, draws = _key(tensors[0]), self._fakes.mode.draws
        result = self._fakes.run(function, args, kwargs)
        if self._fakes.mode.draws > draws:
            self._drawing.add(key)
        written = [tracing_fakes.version_of(tensor) != old for tensor, old in zip(tensors, versions)]
        is_dense = type(result) is FakeTensor and result.layout is torch.strided
        addresses_storage = facts_of(getattr(function, "__name__", "")).uses_offsets
        if is_dense and not (result.is_conj() or result.is_neg() or addresses_storage) and _key(tensors[0]) == before:
            self._answers[key] = _describe(result, tensors, written)
        return result

    def _from_nothing(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any], modes: Modes) -> Any:
        """torch knows the values of what is made from small data. An empty tensor, as a cache starts with, has none."""
        if function is not torch.tensor or not args or type(args[0]) not in (list, tuple) or args[0]:
            return self._fakes.run(function, args, kwargs)
        key = (function, modes, arguments_key((args, *kwargs.items()), _key))
        if not isinstance(answer := self._answers.get(key), _Fresh):
            answer = self._answers[key] = _Fresh(Geometry.of(self._fakes.run(function, args, kwargs)), False)
        return new_fake(self._fakes.mode, answer.geometry)

    def _repeat(self, answer: _Answer, first: FakeTensor) -> FakeTensor:
        if answer is _InPlace:
            torch.autograd.graph.increment_version(first)
        if isinstance(answer, type):
            return first
        if isinstance(answer, _View):
            geometry = answer.geometry._replace(offset=int(first.storage_offset()) + answer.shift)
            return new_fake(self._fakes.mode, geometry, first.untyped_storage())
        result = new_fake(self._fakes.mode, answer.geometry)
        if answer.requires_grad:
            self._fakes.require_grad(result, leaf=False)
        return result


def _describe(result: FakeTensor, tensors: Sequence[FakeTensor], written: list[bool]) -> _Answer | None:
    """How to make the result again, or None if that takes more than the key holds."""
    first, memory = tensors[0], storage_id(result)
    shares = [storage_id(tensor) == memory for tensor in tensors]
    if any(shares[1:] + written[1:]):
        return None
    if not shares[0]:
        if written[0] or expression_key(result.storage_offset()) != 0 or (result.requires_grad and result.is_leaf):
            return None
        return _Fresh(Geometry.of(result), result.requires_grad)
    if first.requires_grad:  # autograd's rules for views and writes depend on a tensor's history
        return None
    if result is first:
        return _InPlace if written[0] else _Same
    if written[0] or result.dtype is not first.dtype or _has_symbols(first) or _has_symbols(result):
        return None
    return _View(Geometry.of(result), result.storage_offset() - first.storage_offset())  # type: ignore[arg-type]


def _has_symbols(tensor: FakeTensor) -> bool:
    """Making a view of its storage could then add a guard."""
    if tensor.fake_mode.shape_env is None:
        return False
    numbers = (*tensor.shape, *tensor.stride(), tensor.storage_offset(), tensor.untyped_storage().nbytes())
    return torch.SymInt in map(type, numbers)


def _key(tensor: torch.Tensor) -> Hashable:
    """The offset is left out, so that one answer serves every row of a tensor."""
    shape, strides, dtype, device, _, is_conj, is_neg = geometry_key(tensor)
    return shape, strides, dtype, device, is_conj, is_neg, tensor.requires_grad
