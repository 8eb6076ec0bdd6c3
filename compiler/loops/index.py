"""Index algebra: integer polynomials over loop axes and sizes, kept in one normal form.

A constant is a plain `int`, so static shapes cost no more than integer arithmetic. Equal polynomials compare
equal. An axis knows its extent, which lets `//`, `%`, `minimum` and `maximum` simplify with no context.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from compiler.loops.expr import Expr

Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "dict[Monomial, int]"

NO_AXES: frozenset[Axis] = frozenset()


class Index:
    """A sum of `coefficient * atom * atom ...` that is not a constant."""

    __slots__ = ("axes", "terms")
    terms: Terms
    axes: frozenset[Axis]

    def __add__(self, other: Size) -> Size:
        if isinstance(other, int) and other == 0:
            return self
        return total((self, other))

    __radd__ = __add__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, int):
            return self if other == 1 else from_terms({key: weight * other for key, weight in self.terms.items()})
        product: Terms = {}
        for left, left_weight in self.terms.items():
            for right, right_weight in other.terms.items():
                key = tuple(sorted(left + right, key=hash))
                product[key] = product.get(key, 0) + left_weight * right_weight
        return from_terms(product)

    __rmul__ = __mul__

    def __floordiv__(self, other: Size) -> Size:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return _modulo(self, other)

    def __rmod__(self, other: Size) -> Size:
        return _modulo(other, self)

    def __repr__(self) -> str:
        return show(self, repr)


Size: TypeAlias = int | Index


class Polynomial(Index):
    __slots__ = ()

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.axes = NO_AXES.union(*[atom.axes for key in terms for atom in key])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))


class Atom(Index):
    """What polynomials are made of. `low` and `high` bound it, inclusively."""

    __slots__ = ("high", "low")

    def __init__(self, axes: frozenset[Axis], low: float, high: float) -> None:
        self.axes, self.low, self.high = axes, low, high
        self.terms = {(self,): 1}


class Symbol(Atom):
    """An integer that is known only when the graph runs. `hint` is its value in the call that was traced.

    One that is `from_data` has only a likely value as its hint, and as a size it may be 0 or 1.
    """

    __slots__ = ("from_data", "hint", "name")

    def __init__(self, name: str, hint: int, low: float = 0, high: float = math.inf, from_data: bool = False) -> None:
        self.name, self.hint, self.from_data = name, hint, from_data
        super().__init__(NO_AXES, low, high)

    def __repr__(self) -> str:
        return self.name


class Axis(Atom):
    """A loop variable that runs over `range(extent)`."""

    __slots__ = ("extent", "name")

    def __init__(self, extent: Size, name: str = "i") -> None:
        self.extent, self.name = extent, name
        super().__init__(frozenset((self,)), 0, max(0, bounds(extent)[1] - 1))

    def __repr__(self) -> str:
        return self.name


class Apply(Atom):
    """`//`, `%`, `min` or `max` of two indices, where no rule removed it. Divisors are positive."""

    __slots__ = ("_hash", "left", "op", "right")

    def __init__(self, op: str, left: Size, right: Size) -> None:
        self.op, self.left, self.right = op, left, right
        self._hash = hash((op, left, right))
        super().__init__(axes_of(left) | axes_of(right), *_apply_bounds(op, bounds(left), bounds(right)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Apply) and (self.op, self.left, self.right) == (other.op, other.left, other.right)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        if self.op in ("min", "max"):
            return f"{self.op}({self.left}, {self.right})"
        return f"(({self.left}) {self.op} ({self.right}))"


class Indirect(Atom):
    """An int32 or int64 value used as an index. It is clamped into `range(extent)`, so it is always safe."""

    __slots__ = ("extent", "value")

    def __init__(self, value: Expr, extent: Size) -> None:
        self.value, self.extent = value, extent
        super().__init__(value.axes, 0, max(0, bounds(extent)[1] - 1))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Indirect) and self.value is other.value and self.extent == other.extent

    def __hash__(self) -> int:
        return hash((self.value, self.extent))

    def __repr__(self) -> str:
        return f"clamp({self.value}, {self.extent})"


def from_terms(terms: Terms) -> Size:
    if 0 in terms.values():
        terms = {key: weight for key, weight in terms.items() if weight}
    if not terms:
        return 0
    if len(terms) == 1:
        ((key, weight),) = terms.items()
        if not key:
            return weight
        if weight == 1 and len(key) == 1:
            return key[0]
    return Polynomial(terms)


def terms_of(index: Size) -> Terms:
    if isinstance(index, Index):
        return index.terms
    return {(): index} if index else {}


def axes_of(index: Size) -> frozenset[Axis]:
    return index.axes if isinstance(index, Index) else NO_AXES


def atoms_of(index: Size) -> Iterator[Atom]:
    """Every atom, those inside `//`, `%`, `min` and `max` and the extents of indirect indices included."""
    if isinstance(index, Index):
        for key in index.terms:
            for atom in key:
                yield atom
                if isinstance(atom, Apply):
                    yield from atoms_of(atom.left)
                    yield from atoms_of(atom.right)
                elif isinstance(atom, Indirect):
                    yield from atoms_of(atom.extent)


def total(indices: Iterable[Size]) -> Size:
    terms: Terms = {}
    for index in indices:
        for key, weight in terms_of(index).items():
            terms[key] = terms.get(key, 0) + weight
    return from_terms(terms)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def minimum(left: Size, right: Size) -> Size:
    if never_negative(right - left):
        return left
    return right if never_negative(left - right) else Apply("min", left, right)


def maximum(left: Size, right: Size) -> Size:
    if never_negative(right - left):
        return right
    return left if never_negative(left - right) else Apply("max", left, right)


APPLY: dict[str, Callable[[Size, Size], Size]] = {
    "//": lambda left, right: left // right,
    "%": lambda left, right: left % right,
    "min": minimum,
    "max": maximum,
}


def substitute(index: Size, replace: Callable[[Atom], Size]) -> Size:
    """Rebuild `index` with `replace(atom)` for each axis, symbol and indirect index."""
    if not isinstance(index, Index):
        return index
    if isinstance(index, Apply):
        return APPLY[index.op](substitute(index.left, replace), substitute(index.right, replace))
    if isinstance(index, Atom):
        return replace(index)
    return total(product([substitute(atom, replace) for atom in key]) * weight for key, weight in index.terms.items())


def hint(size: Size) -> int:
    """The value of a size in the traced call. It steers heuristics and never decides a result."""
    value = substitute(size, lambda atom: atom.hint if isinstance(atom, Symbol) else atom)
    assert isinstance(value, int), f"{size} is not a size"
    return value


def hint_if_long(stride: Size) -> int:
    """As `hint`, but with no size from data at 0 or 1, where the strides of a layout would not tell its order."""
    return hint(substitute(stride, lambda atom: max(atom.hint, 2) if _is_from_data(atom) else atom))  # type: ignore[attr-defined]


def _is_from_data(atom: Atom) -> bool:
    return isinstance(atom, Symbol) and atom.from_data


def depends_on_data(size: Size) -> bool:
    return any(map(_is_from_data, atoms_of(size)))


def may_be_zero(size: Size) -> bool:
    """Whether the data can make it so. Any other size that is 0 is written as 0."""
    return depends_on_data(size) and bounds(size)[0] <= 0


def stride_along(index: Size, axis: Axis) -> Size | None:
    """How far `index` moves for one step of `axis`, or None if that is not the same for every step."""
    if axis not in axes_of(index):
        return 0
    stride: Terms = {}
    for key, weight in terms_of(index).items():
        if any(axis in atom.axes for atom in key):
            rest = tuple(atom for atom in key if atom is not axis)
            if len(rest) != len(key) - 1 or any(atom.axes or isinstance(atom, Indirect) for atom in rest):
                return None
            stride[rest] = weight
    return from_terms(stride)


def exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    """`dividend / divisor` if that is provably whole."""
    if dividend == divisor:
        return 1
    quotient, remainder = _divide_terms(dividend, divisor)
    return quotient if remainder == 0 else None


def dense_strides(shape: Sequence[Size], order: Sequence[int] | None = None) -> tuple[Size, ...]:
    """The strides of a gapless layout. `order` lists the dimensions from outermost to innermost."""
    strides: list[Size] = [1] * len(shape)
    step: Size = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim], step = step, step * (shape[dim] if shape[dim] != 0 else 1)
    return tuple(strides)


def flatten(coords: Sequence[Size], strides: Sequence[Size]) -> Size:
    """The offset of `coords`. Digits that `unflatten` took apart are put together again."""
    offset = total(coord * stride for coord, stride in zip(coords, strides, strict=True))
    if not any(isinstance(atom, Apply) and atom.op == "%" for key in terms_of(offset) for atom in key):
        return offset
    joined = total(product(map(_without_modulo, key)) * weight for key, weight in terms_of(offset).items())
    return joined if _divisions(joined) < _divisions(offset) else offset


def unflatten(position: Size, shape: Sequence[Size]) -> tuple[Size, ...]:
    """The coordinates of the element that is `position`-th in row-major order."""
    digits: list[Size] = []
    leading = True
    for size, stride in zip(shape, dense_strides(shape)):
        if size in (0, 1):
            digits.append(0)
        else:
            digits.append(position // stride if leading else position // stride % size)
            leading = False
    return tuple(digits)


def bounds(index: Size) -> tuple[float, float]:
    """Inclusive limits on the value, infinite where none is known."""
    if not isinstance(index, Index):
        return index, index
    low = high = 0.0
    for key, weight in index.terms.items():
        term: tuple[float, float] = (weight, weight)
        for atom in key:
            corners = [a * b if a and b else 0 for a in term for b in (atom.low, atom.high)]
            term = min(corners), max(corners)
        low, high = low + term[0], high + term[1]
    return low, high


def fits_int32(index: Size) -> bool:
    """Whether the value is known to fit, with room to add or subtract one."""
    low, high = bounds(index)
    return low > -(2**31) and high < 2**31 - 1


def never_negative(index: Size) -> bool:
    """Whether `index >= 0` can be proved."""
    low = bounds(index)[0]
    if low >= 0 or not any(map(_is_symbolic, atoms_of(index))):
        return low >= 0
    # Intervals cannot see that `n - 1 - i` is safe for i in range(n): put each subtracted atom at its limit.
    worst = total(
        product(map(_largest, key)) * weight
        if weight < 0 and all(atom.low >= 0 for atom in key)
        else from_terms({key: weight})
        for key, weight in terms_of(index).items()
    )
    return bounds(worst)[0] >= 0


def deciding_digits(index: Size) -> Size:
    """An index with the same sign and fewer axes: `64 * i + j - 128` is negative just when `i - 2` is, for j < 64."""
    for base in sorted({abs(weight) for key, weight in terms_of(index).items() if key} - {1}, reverse=True):
        high, low = _divide_terms(index, base)
        least, most = bounds(low)
        if isinstance(low, Index) and math.isfinite(most - least) and least // base == most // base:
            return high + int(least // base)
    return index


def show(index: Size, name: Callable[[Atom], str], number: Callable[[int], str] = str) -> str:
    """`index` as infix text. The order of terms depends on their text alone, so equal kernels print equally."""
    parts = []
    for key, weight in terms_of(index).items():
        factors = sorted(map(name, key))
        order = (not key, weight < 0, factors)
        if abs(weight) != 1 or not key:
            factors = [*factors, number(abs(weight))]
        parts.append((order, "- " if weight < 0 else "+ ", " * ".join(factors)))
    text = " ".join(sign + term for _, sign, term in sorted(parts))
    return text.removeprefix("+ ").replace("- ", "-", text.startswith("- ")) or "0"


def _is_symbolic(atom: Atom) -> bool:
    return isinstance(atom, Symbol) or (isinstance(atom, Axis) and not isinstance(atom.extent, int))


def _largest(atom: Atom) -> Size:
    if isinstance(atom, Axis | Indirect):
        return atom.extent - 1
    return atom.right - 1 if isinstance(atom, Apply) and atom.op == "%" else atom


def _apply_bounds(op: str, left: tuple[float, float], right: tuple[float, float]) -> tuple[float, float]:
    if op == "%":
        return 0, right[1] - 1
    if op == "//":
        corners = [
            limit if math.isinf(limit) else limit // divisor
            for limit in left
            for divisor in (max(right[0], 1), right[1])
        ]
        return min(corners), max(corners)
    pick = min if op == "min" else max
    return pick(left[0], right[0]), pick(left[1], right[1])


def _divide_terms(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    """Quotient and remainder, where the quotient takes just the terms that a one-term divisor goes into."""
    if len(terms_of(divisor)) != 1:
        return 0, dividend
    ((factors, scale),) = terms_of(divisor).items()
    quotient: Terms = {}
    remainder: Terms = {}
    for key, weight in terms_of(dividend).items():
        rest = list(key)
        for factor in factors:
            if factor in rest:
                rest.remove(factor)
        if weight % scale == 0 and len(rest) == len(key) - len(factors):
            quotient[tuple(rest)] = weight // scale
        else:
            remainder[key] = weight
    return from_terms(quotient), from_terms(remainder)


def _is_digit(index: Size, base: Size) -> bool:
    return never_negative(index) and never_negative(base - 1 - index)


def _peel_low_digit(dividend: Size, divisor: Size) -> tuple[Size, Size, Size, Size] | None:
    """Write `dividend` as `high * base + low` for some base that divides `divisor`: (high, base, low, the rest)."""
    for key, weight in terms_of(dividend).items():
        base = from_terms({tuple(atom for atom in key if isinstance(atom, Symbol)): weight})
        if base != 1 and weight > 0 and (rest := exact_quotient(divisor, base)) is not None:
            high, low = _divide_terms(dividend, base)
            if _is_digit(low, base):
                return high, base, low, rest
    return None


def _floor_divide(dividend: Size, divisor: Size) -> Size:
    if dividend == divisor:
        return 1
    quotient, rest = _divide_terms(dividend, divisor)
    if isinstance(rest, int) and isinstance(divisor, int):
        return quotient + rest // divisor
    if rest == 0 or _is_digit(rest, divisor):
        return quotient
    if isinstance(rest, Apply) and rest.op == "//":
        return quotient + rest.left // (rest.right * divisor)
    if isinstance(rest, Apply) and rest.op == "%" and (span := exact_quotient(rest.right, divisor)) is not None:
        return quotient + rest.left // divisor % span
    if peeled := _peel_low_digit(rest, divisor):
        return quotient + peeled[0] // peeled[3]
    return quotient + Apply("//", rest, divisor)


def _modulo(dividend: Size, divisor: Size) -> Size:
    if dividend == divisor:
        return 0
    _, rest = _divide_terms(dividend, divisor)
    if isinstance(rest, int) and isinstance(divisor, int):
        return rest % divisor
    if rest == 0 or _is_digit(rest, divisor):
        return rest
    if isinstance(rest, Apply) and rest.op == "%" and exact_quotient(rest.right, divisor) is not None:
        return rest.left % divisor
    if peeled := _peel_low_digit(rest, divisor):
        high, base, low, span = peeled
        return high % span * base + low
    return Apply("%", rest, divisor)


def _without_modulo(atom: Atom) -> Size:
    if isinstance(atom, Apply) and atom.op == "%":
        return atom.left - atom.left // atom.right * atom.right
    return atom


def _divisions(index: Size) -> int:
    return sum(isinstance(atom, Apply) for atom in atoms_of(index))
