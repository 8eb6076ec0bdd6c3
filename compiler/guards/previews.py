"""Random draws that guards can read. They are made on a copy of the generator, since a guard may have no effect.

An entry whose guards pass makes the same draws for real, just before its graph runs.
"""

import random
import threading
from collections.abc import Callable
from typing import Any

import numpy
import torch

from compiler.guards.checks import same_constant


class Preview:
    def __init__(self, generator: Any) -> None:
        self._generator = generator
        self._state = _state_of(generator)
        self._copy = _blank_like(generator)
        _set_state(self._copy, self._state)
        self._draws: list[tuple[Callable[..., Any], tuple, Any]] = []

    def draw(self, previous: Any, function: Callable[..., Any], *args: Any) -> Any:
        """`function(generator, *args)`. The draw before is an argument only so that sources are read in order."""
        value = function(self._copy, *args)
        self._draws.append((function, args, value))
        return value

    def commit(self) -> bool:
        """Advance the real generator. False if another thread has taken these draws meanwhile."""
        return all(_is_same(function(self._generator, *args), value) for function, args, value in self._draws)

    def undo(self) -> None:
        _set_state(self._generator, self._state)

    def reseeded(self, seed: int) -> "Preview":
        """The preview that another call might get."""
        other = Preview(self._generator)
        (other._copy.manual_seed if type(other._copy) is torch.Generator else other._copy.seed)(seed)
        return other


class _Spare(threading.local):
    """A new RandomState takes about 100 µs, so each thread keeps one. It serves NumPy's one global generator."""

    def __init__(self) -> None:
        self.generator: Any = None


_SPARE = _Spare()


def _blank_like(generator: Any) -> Any:
    if type(generator) is random.Random:
        return random.Random.__new__(random.Random)  # without the time that seeding takes
    if type(generator) is torch.Generator:
        return torch.Generator()
    if _SPARE.generator is None:
        _SPARE.generator = numpy.random.RandomState()
    return _SPARE.generator


def _state_of(generator: Any) -> Any:
    return generator.getstate() if type(generator) is random.Random else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    (generator.setstate if type(generator) is random.Random else generator.set_state)(state)


def _is_same(real: Any, previewed: Any) -> bool:
    return torch.equal(real, previewed) if type(real) is torch.Tensor else same_constant(real, previewed)
