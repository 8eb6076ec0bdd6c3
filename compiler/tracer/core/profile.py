"""What earlier compilations of one place saw. Whatever has changed since is symbolic in the next."""

from collections.abc import Sequence
from typing import Any

from compiler.guards.checks import same_constant
from compiler.guards.sources import Source
from compiler.records.location import Location

# Kernels for fixed weights are better, so weights stay static until this many compilations have been spent.
COMPILATIONS_BEFORE_DYNAMIC_WEIGHTS = 3
COMPILATIONS_FOR_ONE_OP = 3  # that an op may cost by taking a changing number as a constant

OpSite = tuple[str, Location | None]  # an op's name and line, which are the same in the next compilation


class _Changing:
    """Stands in a profile for a number that has had two values."""


class Profile:
    def __init__(self) -> None:
        self.compilations = 0
        self._seen: dict[object, Any] = {}
        self._pending: dict[object, Any] = {}
        self.growing: dict[int, set[int]] = {}  # by family: the dimensions that each call makes longer
        self._histories: dict[int, int] = {}  # by source: a hash of the shapes that it has had
        self._pending_shapes: dict[int, tuple] = {}
        self._fixed: dict[OpSite, set[frozenset]] = {}  # by op: the values that it insisted on in each compilation
        self._pending_fixed: dict[OpSite, set] = {}

    def changed(self, source: Source, value: Any, aspect: object = None) -> bool:
        """Note a value, and tell whether an earlier compilation saw another of its type there."""
        key = (source.key, type(value), aspect)
        changed = not same_constant(self._seen.get(key, value), value)
        self._pending[key] = _Changing if changed else value
        return changed

    def changed_dimensions(self, source: Source, numbers: tuple[int, ...], what: str) -> set[int]:
        key = (source.key, what, len(numbers))
        before = self._seen.get(key, numbers)
        changed = set() if before == numbers else {dim for dim, old in enumerate(before) if old != numbers[dim]}
        self._pending[key] = (
            tuple([_Changing if dim in changed else old for dim, old in enumerate(numbers)]) if changed else numbers
        )
        if what == "size":
            self._pending_shapes[source.key] = numbers
        return changed

    def history(self, source: Source) -> int | None:
        """Equal for tensors that had equal shapes in every earlier compilation."""
        return self._histories.get(source.key)

    def note_fixed(self, op: OpSite, values: Sequence[Any]) -> None:
        """An op at one line took these changing numbers as constants."""
        if values or op in self._fixed:
            self._pending_fixed.setdefault(op, set()).update(values)

    def keeps_fixing(self, op: OpSite) -> bool:
        """Whether it would cost a compilation for each new value, even now that weights are dynamic."""
        has_recurred = len(self._fixed.get(op, ())) >= COMPILATIONS_FOR_ONE_OP
        return has_recurred and self.compilations > COMPILATIONS_BEFORE_DYNAMIC_WEIGHTS

    def commit(self) -> None:
        """End a compilation. Until now the answers have not varied, so a trace can be repeated step for step."""
        self._seen.update(self._pending)
        self._pending.clear()
        self._histories |= {key: hash((self._histories.get(key), shape)) for key, shape in self._pending_shapes.items()}
        self._pending_shapes.clear()
        for op, values in self._pending_fixed.items():
            self._fixed[op] = self._fixed.get(op, set()) | {frozenset(values)} if values else set()
        self._pending_fixed.clear()
        self.compilations += 1
