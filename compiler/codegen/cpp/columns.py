"""Sweeps down a strip of the vectorised outer loop, with one accumulator for each vector of the strip."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from compiler.codegen.cpp.keep import column_values, row_values
from compiler.codegen.cpp.nest import STREAMED_POINTS, WIDEST_STRIP, Nest
from compiler.codegen.cpp.vectorise import crowds_a_set, offset_of
from compiler.loops.expr import Expr, reads
from compiler.loops.index import Size, hint, product, stride_along
from compiler.schedule.cost import own_cost
from compiler.schedule.kernel import Accumulator, Sweep

LINE_ELEMENTS = 16
# Threads that share a narrow matrix by columns pass its cache lines back and forth, and two were slower than one.
# They share the rows instead, in a number of parts that does not depend on them, so that no sum does.
FEWEST_ROWS_IN_A_PART = 64
PART_COUNTS = (64, 32, 16, 8, 4)
FEWEST_SHARED_POINTS = 1 << 15
# The rows of a band are read side by side while the next band is fetched, and must all stay in L1.
SHORTEST_BAND, LONGEST_BAND = 4, 8
# In a band, what depends on the row alone is computed again for each vector.
MOST_REPEATED_COST = 8


class Columns(Nest):
    def write(self) -> None:
        kernel, axis, lanes = self._kernel, self._vector_axis, self._plan.lanes
        vectors = max(1, -(-hint(axis.extent) // lanes))
        if vectors <= WIDEST_STRIP and (parts := self._parts()):
            self._share_rows(vectors, parts)
            return
        width = self._strip_width(vectors)
        slot = self._slot(width)
        keep = row_values(kernel, axis, width * lanes) if self._keeps_rows else {}
        kept = self._declare_rows(keep, product(each.extent for each in kernel.inner) * width)
        with self._tasks(self._others, {axis: width * lanes}):
            for sweep in kernel.sweeps:
                self._compute_columns(sweep, slot)
                names = self._start(sweep, slot)
                if kept:
                    self._blocks.line("slot = 0;")
                self._sweep(sweep, names, kept)
                self._know_strips(names)
            self._final_stores()

    def _strip_width(self, vectors: int) -> int:
        strips = -(-vectors // WIDEST_STRIP)
        if self._task_count(self._others) < self._enough_tasks:
            strips += -strips % self._threads
        width = -(-vectors // strips)
        # Two threads that write to one cache line take turns at it.
        return width if strips == 1 else width + -width % max(1, LINE_ELEMENTS // self._plan.lanes)

    def _slot(self, width: int) -> str:
        """In a strip of one vector there is none: its accumulators are plain variables, and stay in registers."""
        return "" if width == 1 else f"[(u64)({self._vector_axis} - start) / {self._plan.lanes}]"

    def _parts(self) -> int | None:
        kernel = self._kernel
        is_scan = any(each.running for sweep in kernel.sweeps for each in sweep.accumulators)
        if self._others or self._unshared or kernel.scatters or is_scan or kernel.points < FEWEST_SHARED_POINTS:
            return None
        most = min(self._task_count(kernel.inner) // FEWEST_ROWS_IN_A_PART, hint(kernel.inner[0].extent))
        return next((count for count in PART_COUNTS if count <= most), None)

    def _share_rows(self, width: int, parts: int) -> None:
        """A task is a part of the rows. Every thread goes through all strips and sweeps, and they meet after each."""
        blocks, index, slot = self._blocks, self._values.index, self._slot(width)
        cut, self.tasks = self._kernel.inner[0], parts
        blocks.line(f"const Team team{{first, last, {index(parts)}}};")
        shared = {each: self._values.new_name("parts") for sweep in self._kernel.sweeps for each in sweep.accumulators}
        for accumulator, name in shared.items():
            self._declare_parts(name, self._type_of(accumulator), width)
        keep = row_values(self._kernel, self._vector_axis, width * self._plan.lanes) if self._keeps_rows else {}
        kept = {expr: (self._values.new_name("row"), sweep) for expr, sweep in keep.items()}
        slots = self._steps(cut, parts) * product(each.extent for each in self._kernel.inner[1:]) * width
        for expr, (name, _) in kept.items():
            self._declare_parts(name, self._values.vector_type(expr.dtype), slots)
        step, end, rows = index(width * self._plan.lanes), index(self._vector_axis.extent), index(cut.extent)
        with blocks.nested(f"for (i64 start = 0; start < {end}; start += {step}) {{"):
            blocks.line(f"const i64 stop = min(start + {step}, {end});")
            blocks.line(f"const i64 vectors = (stop - start + {self._plan.lanes - 1}) / {self._plan.lanes};")
            for sweep in self._kernel.sweeps:
                self._compute_columns(sweep, slot)
                with blocks.nested("for (i64 part = first; part < last; ++part) {"):
                    names = self._start(sweep, slot)
                    blocks.line(f"const i64 top = team.start_of(part, {rows}), end = team.start_of(part + 1, {rows});")
                    if kept:
                        blocks.line(f"i64 slot = part * ({index(slots)});")
                    self._sweep(sweep, names, kept, ("top", "end"))
                    for accumulator, name in names.items():
                        blocks.line(f"{shared[accumulator]}.put(part, &{name.removesuffix(slot)}, vectors);")
                blocks.line("team.meet();")
                for accumulator, name in names.items():
                    total = name.removesuffix(slot)
                    blocks.line(f"{self._type_of(accumulator)} {total}{f'[{WIDEST_STRIP}]' if slot else ''};")
                    blocks.line(f"{shared[accumulator]}.merge(&{total}, vectors);")
                self._know_strips(names)
            with blocks.nested("if (first == 0 && last > 0) {"):
                self._final_stores()
            blocks.line("team.meet();")

    def _declare_parts(self, name: str, kind: str, count: Size) -> None:
        self._blocks.line(f"Parts<{kind}> {name}(team, {self._values.index(count)});")
        self._blocks.line(f"if (!{name}.all) return OUT_OF_MEMORY;")  # all threads return, or none

    def _compute_columns(self, sweep: Sweep, slot: str) -> None:
        """Before a sweep, the values that are the same for all of its rows."""
        axis, values, strip = self._vector_axis, self._values, self._blocks.current
        waiting = [expr for expr in column_values(self._kernel, sweep, axis) if expr not in strip.known]
        if columns := {expr: values.new_name("column") for expr in waiting}:
            for expr, name in columns.items():
                self._blocks.line(f"{values.vector_type(expr.dtype)} {name}{f'[{WIDEST_STRIP}]' if slot else ''};")
            with self._vectors(axis, "start", "stop"):
                for expr, name in columns.items():
                    self._blocks.line(f"{name}{slot} = {values.value(expr)};")
            strip.known |= {expr: name + slot for expr, name in columns.items()}

    def _know_strips(self, names: dict[Accumulator, str]) -> None:
        self._blocks.current.known |= {
            each.result: self._total(each, f"{name}.value()") for each, name in names.items() if not each.running
        }

    def _final_stores(self) -> None:
        if self._kernel.stores:
            with self._vectors(self._vector_axis, "start", "stop"):
                self._store(self._kernel.stores)

    def _sweep(
        self,
        sweep: Sweep,
        names: dict[Accumulator, str],
        kept: dict[Expr, tuple[str, Sweep]],
        part: tuple[str, str] | None = None,
    ) -> None:
        """Down the strip; or down this `part` of the first inner loop. Kept values need one order in all sweeps."""
        inner = self._kernel.inner
        limits = {axis: ("0", self._values.index(axis.extent)) for axis in inner} | ({inner[0]: part} if part else {})
        band = self._band if names or kept else 1
        with ExitStack() as loops:
            for axis in inner if band == 1 else inner[:-1]:
                loops.enter_context(self._loop(axis, *limits[axis]))
            if band > 1:
                loops.enter_context(self._stretches(inner[-1], band, part if len(inner) == 1 else None))
            loops.enter_context(self._vectors(self._vector_axis, "start", "stop"))
            if band > 1:
                names = loops.enter_context(self._in_registers(names))
                is_unrolled = self._is_worth_unrolling(sweep.values, inner[-1])
                loops.enter_context(self._loop(inner[-1], "low", "high", is_unrolled))
            with self._keeping(kept, sweep):
                self._step(sweep, names)
            if self._kernel.points >= STREAMED_POINTS:
                self._prefetch_rows(sweep, max(band, SHORTEST_BAND))

    @property
    def _band(self) -> int:
        """How many rows each vector of the strip takes before the next one has its turn."""
        kernel, axis = self._kernel, self._vector_axis
        per_row = [expr for expr in kernel.exprs if axis not in expr.axes and kernel.inner[-1] in expr.axes]
        if kernel.scatters or sum(map(own_cost, per_row)) > MOST_REPEATED_COST:
            return 1
        streams = [load for load in kernel.loads if {axis, kernel.inner[-1]} <= load.axes]
        is_crowded = len(streams) > 1 or any(crowds_a_set(load, kernel.inner[-1]) for load in streams)
        return SHORTEST_BAND if is_crowded else LONGEST_BAND

    @contextmanager
    def _in_registers(self, names: dict[Accumulator, str]) -> Iterator[dict[Accumulator, str]]:
        """Accumulators for one band. Its sums are short enough to make as floats."""
        held, afterwards = {each: self._values.new_name(each.combine) for each in names}, []
        for each, name in held.items():
            self.named[name] = each.result
            if (each.combine, each.value.dtype, each.running) == ("sum", torch.float32, False):
                self._blocks.line(f"Total<{self._values.vector_type(torch.float32)}, Add> {name}{{}};")
                afterwards.append(f"{names[each]}.add({name}.value());")
            else:
                self._blocks.line(f"auto {name} = {names[each]};")
                afterwards.append(f"{names[each]} = {name};")
        yield held
        self._blocks.current.lines += afterwards

    def _prefetch_rows(self, sweep: Sweep, ahead: int) -> None:
        """The hardware follows a stream too late for the short piece of each row that lies in the strip."""
        loads = reads(sweep.values) if sweep is self._kernel.sweeps[0] else []
        streams = [(load.detail.source, offset_of(load)) for load in loads if not load.children]
        for buffer, offset in streams + [(store.buffer, store.offset) for store in sweep.stores]:
            step = stride_along(offset, self._kernel.inner[-1])
            if step not in (0, None) and stride_along(offset, self._vector_axis) == 1:
                self._prefetch(buffer, offset + step * ahead)
