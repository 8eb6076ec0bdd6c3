"""Scalar outer loops around sweeps whose last loop is in vectors, with the lanes folded at the end."""

from functools import partial

from compiler.codegen.cpp.keep import busiest_later_sweep, row_values
from compiler.codegen.cpp.nest import Nest
from compiler.codegen.cpp.types import scalar_type
from compiler.loops.index import product, stride_along


class Rows(Nest):
    def write(self) -> None:
        kernel, axis, values = self._kernel, self._plan.axis, self._values
        steps = product(self._steps(each, self._plan.lanes if each is axis else 1) for each in kernel.inner)
        kept = self._declare_rows(row_values(kernel, axis) if self._keeps_rows else {}, steps)
        busiest = busiest_later_sweep(kernel) if axis and kernel.outer else None
        with self._tasks(self._others):
            for sweep in kernel.sweeps:
                names = self._start(sweep, "")
                if kept:
                    self._blocks.line("slot = 0;")
                with self._loops([each for each in kernel.inner if each is not axis]):
                    if axis is not None and len(kernel.sweeps) == 1:
                        body = partial(self._step, sweep, names)
                        self._each_vector(sweep.values, body, "0", values.index(axis.extent))
                    else:
                        with self._vectors(axis), self._keeping(kept, sweep):
                            self._step(sweep, names)
                            if sweep is busiest:
                                self._prefetch_next_row()
                for accumulator, name in names.items():
                    if not accumulator.running:
                        self._blocks.current.known[accumulator.result] = total = values.new_name("t")
                        kind = scalar_type(accumulator.value.dtype)
                        self._blocks.line(f"const {kind} {total} = {name}.{'fold' if axis else 'value'}();")
            self._store(kernel.stores)

    def _prefetch_next_row(self) -> None:
        """Only the first sweep reads new memory, so without this the bus would idle through the others."""
        for load in self._kernel.loads:
            (offset,) = load.detail.coords
            step = stride_along(offset, self._kernel.outer[-1])
            if not load.children and step not in (0, None) and stride_along(offset, self._vector_axis) == 1:
                self._prefetch(load.detail.source, offset + step, into_l2=True)
