"""Scalar outer loops around sweeps whose last loop is in vectors, with the lanes folded at the end."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from compiler.codegen.cpp.keep import busiest_sweep, row_values
from compiler.codegen.cpp.nest import LONGEST_PLAIN_SUM, Nest
from compiler.loops.index import never_negative, product, stride_along
from compiler.schedule.kernel import Accumulator


class Rows(Nest):
    def write(self) -> None:
        kernel, axis = self._kernel, self._plan.axis
        steps = product(self._steps(each, self._plan.lanes if each is axis else 1) for each in kernel.inner)
        kept = self._declare_rows(row_values(kernel, axis) if self._keeps_rows else {}, steps)
        busiest = busiest_sweep(kernel) if axis and kernel.outer else None
        with self._tasks(self._others):
            for sweep in kernel.sweeps:
                names = self._start(sweep, "")
                if kept:
                    self._blocks.line("slot = 0;")
                with (
                    self._loops([each for each in kernel.inner if each is not axis]),
                    self._carrying(names) as limits,
                ):
                    if axis is not None and len(kernel.sweeps) == 1:
                        body = partial(self._step, sweep, names)
                        self._each_vector(sweep.values, body, *limits)
                    else:
                        with self._vectors(axis, *limits, values=sweep.values), self._keeping(kept, sweep):
                            self._step(sweep, names)
                            if sweep is busiest:
                                self._prefetch_next_row()
                self._know_totals(names, "fold" if axis else "value")
            self._store(kernel.stores)

    @contextmanager
    def _carrying(self, names: dict[Accumulator, str]) -> Iterator[tuple[str, str]]:
        """Where the vector loop starts and stops. It pauses whenever its float sums are due to be widened."""
        axis, length = self._plan.axis, 2 * LONGEST_PLAIN_SUM * self._plan.lanes
        end = "" if axis is None else self._values.index(axis.extent)
        sums = [name for each, name in names.items() if self._type_of(each).startswith("RowSum")]
        longest_whole = length if self._is_large else length // 2
        is_cut = bool(sums) and not never_negative(longest_whole - self._vector_axis.extent)
        with self._stretches(self._vector_axis, length) if is_cut else nullcontext():
            yield ("low", "high") if is_cut else ("0", end)
            for name in sums:
                self._blocks.line(f"{name}.carry({'high - low' if is_cut else end});")

    def _prefetch_next_row(self) -> None:
        """Only the first sweep reads new memory, so without this the bus would idle through the others."""
        for load in self._kernel.loads:
            (offset,) = load.detail.coords
            step = stride_along(offset, self._kernel.outer[-1])
            if not load.children and step not in (0, None) and stride_along(offset, self._vector_axis) == 1:
                self._prefetch(load.detail.source, offset + step, into_l2=True)
