"""What earlier compilations of one place saw. Whatever has changed since is symbolic in the next."""

from collections.abc import Sequence
from typing import Any

from compiler.guards.checks import same_constant
from compiler.guards.sources import Source

# Kernels for fixed weights are better, so weights stay static until this many compilations have been spent.
COMPILATIONS_BEFORE_DYNAMIC_WEIGHTS = 3


class _Changing:
    """Stands in a profile for a number that has had two values."""


class Profile:
    def __init__(self) -> None:
        self.compilations = 0
        self._seen: dict[Any, Any] = {}
        self._pending: dict[Any, Any] = {}

    def changed(self, source: Source, value: Any, aspect: Any = None) -> bool:
        """Note a value, and tell whether an earlier compilation saw another of its type there."""
        key = (source.key, type(value), aspect)
        changed = not same_constant(self._seen.get(key, value), value)
        self._pending[key] = _Changing if changed else value
        return changed

    def changed_dimensions(self, source: Source, numbers: Sequence[int], what: str) -> set[int]:
        rank = len(numbers)
        return {dim for dim, number in enumerate(numbers) if self.changed(source, number, (what, rank, dim))}

    def commit(self) -> None:
        """End a compilation. Until now the answers have not varied, so a trace can be repeated step for step."""
        self._seen.update(self._pending)
        self._pending.clear()
        self.compilations += 1
