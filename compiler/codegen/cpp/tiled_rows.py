"""Sweeps along a vector of rows at once, one in each lane, which tiles turn into columns."""

from contextlib import ExitStack

from compiler.codegen.cpp.keep import fresh_reads, row_values
from compiler.codegen.cpp.nest import CHUNK, Nest
from compiler.loops.index import hint, product


class TiledRows(Nest):
    HAS_INDEPENDENT_VECTORS = True

    def write(self) -> None:
        kernel, axis, lanes = self._kernel, self._vector_axis, self._plan.lanes
        length = product(each.extent for each in kernel.inner)
        kept = self._declare_rows(row_values(kernel, axis, lanes) if self._keeps_rows else {}, length)
        cuts = self._cut_of(max(1, CHUNK // lanes // max(1, hint(length))) * lanes)
        with self._tasks(self._others, cuts), self._vectors(axis, *self._limits(cuts)):
            for number, sweep in enumerate(kernel.sweeps):
                names = self._start(sweep, "")
                if kept:
                    self._blocks.line("slot = 0;")
                earlier = {expr for expr, (_, by) in kept.items() if by in kernel.sweeps[:number]}
                with (
                    self._each_tile(),
                    self._tiles([*fresh_reads(sweep, earlier), *sweep.stores]),
                    self._keeping(kept, sweep),
                ):
                    self._step(sweep, names)
                self._know_totals(names, "value")
            self._store(kernel.stores)

    def _each_tile(self) -> ExitStack:
        across, steps, blocks = self._plan.tile_axis, self._plan.tile_steps, ExitStack()
        assert across is not None
        blocks.enter_context(self._loops([each for each in self._kernel.inner if each is not across]))
        if across.extent != steps:
            blocks.enter_context(self._stretches(across, steps))
        return blocks
