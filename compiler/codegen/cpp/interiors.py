"""Finds the stretches of a vector loop in which its tests of position all come out one way.

Padding, windows, concatenation and the last part of a split sum test every element, though the answer changes only
at a few places. Inside a stretch the body needs no mask, and a reflected or clamped index is a plain one. The limits
are computed when the kernel runs, so they may depend on sizes and on outer loops. A vector that lies in no stretch
takes the general body.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from compiler.loops import expr as ops
from compiler.loops.expr import Expr
from compiler.loops.index import (
    APPLY,
    Apply,
    Atom,
    Axis,
    Index,
    Indirect,
    Size,
    Symbol,
    atoms_of,
    hint,
    maximum,
    minimum,
    product,
    stride_along,
    substitute,
    total,
)
from compiler.loops.rewrite import Rewriter

# The loop is sampled at this many places, and a stretch that holds a quarter of them is worth its build time.
SAMPLES = 8
FEWEST_SAMPLES = 2
# A smaller kernel would gain a few microseconds, and take longer to build.
FEWEST_POINTS = 1 << 14
FEWEST_VECTORS = 2


@dataclass(frozen=True)
class Interior:
    """Where `low <= axis < high` and none of `others` is negative, values may be as `rewriter` gives them."""

    low: Size
    high: Size
    others: tuple[Size, ...]
    rewriter: Rewriter


def interiors(values: Sequence[Expr], axis: Axis, lanes: int, points: int) -> list[Interior]:
    length = hint(axis.extent)
    is_large = points >= FEWEST_POINTS and length >= FEWEST_VECTORS * lanes
    if not is_large or not any(_tests(expr, axis) for expr in ops.walk(values)):
        return []
    probes = [_Assuming(axis, (2 * k + 1) * length // (2 * SAMPLES)) for k in range(SAMPLES)]
    for probe in probes:
        for value in values:
            probe.value(value)
    counts = Counter(tuple(probe.conditions) for probe in probes)
    common = {tuple(probe.conditions): probe for probe in probes if counts[tuple(probe.conditions)] >= FEWEST_SAMPLES}
    return [probe.interior() for conditions, probe in common.items() if conditions]


def _tests(expr: Expr, axis: Axis) -> bool:
    if expr.op == "holds":
        return axis in expr.axes
    atoms = (atom for index in expr.indices for atom in atoms_of(index))
    return any(isinstance(atom, Apply) and atom.op in ("min", "max") and axis in atom.axes for atom in atoms)


class _Assuming(Rewriter):
    """Decides each test as it comes out at one position of the axis, and notes what that assumes."""

    def __init__(self, axis: Axis, position: int) -> None:
        super().__init__({})
        self._axis, self._position = axis, position
        self.conditions: dict[Size, None] = {}  # none is negative
        self._is_settled = False

    def interior(self) -> Interior:
        self._is_settled = True
        lows: list[Size] = [0]
        highs: list[Size] = [self._axis.extent]
        others = []
        for condition in self.conditions:
            step = stride_along(condition, self._axis)
            assert isinstance(step, int)
            rest = condition - self._axis * step
            if step > 0:
                lows.append(-(rest // step))
            elif step < 0:
                highs.append(rest // -step + 1)
            else:
                others.append(condition)
        return Interior(reduce(maximum, lows), reduce(minimum, highs), tuple(others), self)

    def index(self, index: Size) -> Size:
        if isinstance(index, Apply):
            left, right = self.index(index.left), self.index(index.right)
            if index.op in ("min", "max") and self._axis in index.axes:
                left_is_larger = self._decide(left - right)
                if left_is_larger is not None:
                    return left if left_is_larger == (index.op == "max") else right
            return APPLY[index.op](left, right)
        if isinstance(index, Atom) or not isinstance(index, Index):
            return super().index(index)
        return total(product(map(self.index, key)) * weight for key, weight in index.terms.items())

    def coords(self, coords: tuple[Size, ...]) -> tuple[Size, ...]:
        return tuple(map(self.index, coords))

    def _rebuild(self, expr: Expr) -> Expr:
        if expr.op == "holds" and (outcome := self._decide(self.index(expr.detail))) is not None:
            return ops.TRUE if outcome else ops.FALSE
        return super()._rebuild(expr)

    def _decide(self, index: Size) -> bool | None:
        """Whether it is taken as not negative. A test of outer loops alone must nearly always hold."""
        step = stride_along(index, self._axis)
        if not isinstance(step, int) or any(isinstance(atom, Indirect) for atom in atoms_of(index)):
            return None
        if step == 0 and not all(self._sample(index, eighths) >= 0 for eighths in (1, 7)):
            return None
        outcome = self._sample(index, 4) >= 0
        condition = index if outcome else -1 - index
        if not self._is_settled:
            self.conditions[condition] = None
        return outcome if condition in self.conditions else None

    def _sample(self, index: Size, eighths: int) -> int:
        def at(atom: Atom) -> Size:
            if isinstance(atom, Symbol):
                return atom.hint
            assert isinstance(atom, Axis)
            return self._position if atom is self._axis else hint(atom.extent) * eighths // 8

        return hint(substitute(index, at))
