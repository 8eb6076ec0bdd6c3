"""A shape, split into the dimensions that a reduction keeps and those that it runs over."""

from collections.abc import Callable, Iterable, Sequence

import torch

from compiler.loops import expr as ops
from compiler.loops.build import Builder, Coords
from compiler.loops.expr import Expr
from compiler.loops.index import Size, product
from compiler.loops.program import Array, Combine
from compiler.lowering.dtypes import is_nan, scalar
from compiler.lowering.views import flat_position

Element = Callable[[Coords], Expr]
# So few values often lie close together, and normalising them then magnifies the last bit of their mean. A plain sum
# and a division round it once more than eager's running mean does. The mean of two or four is as good as eager's.
CORRECTED_LENGTHS = (3, 5)


class Rows:
    """A row is all the elements that differ only in `dims`.

    Results keep those dimensions with size one, so the coordinates of any element also read its row's result.
    """

    def __init__(self, builder: Builder, shape: Sequence[Size], dims: Iterable[int]) -> None:
        self._builder = builder
        self.dims = sorted({dim % len(shape) for dim in dims}) if shape else []
        self.shape = tuple([1 if dim in self.dims else size for dim, size in enumerate(shape)])
        self.over = [shape[dim] for dim in self.dims]
        self.length = product(self.over)

    @classmethod
    def along(cls, builder: Builder, x: Array, dims: int | Sequence[int] | None) -> "Rows":
        """Rows as ATen's reductions name them, where no dimension at all means every dimension."""
        return cls(builder, x.shape, [dims] if isinstance(dims, int) else dims or range(len(x.shape)))

    def map(self, element: Element) -> Array:
        """One value for each row."""
        return self._builder.map(self.shape, element)

    def reduce(self, combine: Combine, element: Element) -> Array:
        def of_row(row: Coords, inner: Coords) -> Expr:
            at = list(row)
            for dim, coord in zip(self.dims, inner):
                at[dim] = coord
            return element(tuple(at))

        return self._builder.reduce(combine, self.shape, self.over, of_row)

    def sum(self, element: Element) -> Array:
        return self.reduce("sum", element)

    def mean(self, element: Element) -> Array:
        total = self.sum(element)
        return self.map(lambda at: total[at] / self.count(total.dtype))

    def moments(self, element: Element) -> tuple[Array, Array]:
        """The mean, and the sum of squared deviations. Two passes keep a small spread on a large offset."""
        mean = self.mean(element)
        if self.length in CORRECTED_LENGTHS:
            mean = self._corrected(mean, element)

        def squared_deviation(at: Coords) -> Expr:
            deviation = element(at) - mean[at]
            return deviation * deviation

        return mean, self.sum(squared_deviation)

    def _corrected(self, mean: Array, element: Element) -> Array:
        error = self.mean(lambda at: element(at) - mean[at])
        return self.map(lambda at: ops.where(is_nan(error[at]), mean[at], mean[at] + error[at]))

    def count(self, dtype: torch.dtype) -> Expr:
        return scalar(self.length, dtype)

    def position(self, at: Coords, dtype: torch.dtype) -> Expr:
        """How far into its row an element is."""
        return ops.index_value(flat_position([at[dim] for dim in self.dims], self.over), dtype)
