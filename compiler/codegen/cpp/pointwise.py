"""A nest with no sweeps: the outer loops, the last in vectors, through tiles where a read runs the other way."""

from collections.abc import Iterator
from contextlib import contextmanager

from compiler.codegen.cpp.nest import Nest
from compiler.codegen.cpp.segments import segments
from compiler.codegen.cpp.vectorise import offset_of
from compiler.loops.expr import ELEMENTARY, Expr
from compiler.loops.index import Axis, hint, stride_along
from compiler.loops.rewrite import Rewriter
from compiler.schedule.kernel import Store

# Elements in one task when a single loop has to be cut up: short enough to balance, long enough to hide the set-up.
CHUNK = 2048
# Prefetching two tiles ahead took a quarter off a 1500 x 1500 transposed add; one tile ahead, a sixth.
TILES_AHEAD = 2
# Data that outgrows L2 is fetched this many elements ahead, which took a quarter off a gated SiLU.
STREAMED_POINTS = 1 << 19
STREAM_AHEAD = 1024


class Pointwise(Nest):
    def write(self) -> None:
        axis, across, lanes = self._vector_axis, self._plan.tile_axis, self._plan.lanes
        if across is not None:
            with (
                self._tasks(self._others, across, lanes),
                self._vectors(axis),
                self._tiles(self._plan.tiled, "start", "stop"),
            ):
                self._store(self._kernel.stores)
                self._prefetch_tiles(across)
        elif (pair := self._plan.pair_axis) is not None:
            self._others.remove(pair)
            halves = [[store.rewritten(Rewriter({pair: k})) for store in self._kernel.stores] for k in (0, 1)]
            with self._pieces() as limits, self._vectors(axis, *limits):
                self._compute([*halves[0], *halves[1]])
                for even, odd in zip(*halves):
                    self._values.store_pair(even, odd)
        elif not self._is_cut and (pieces := segments(self._kernel, axis, lanes)):
            with self._tasks(self._others):
                for start, stop, stores in pieces:
                    limits = self._values.index(start), self._values.index(stop)
                    with self._vectors(axis, *limits, length=stop - start):
                        self._store(stores)
        else:
            values = [value for store in self._kernel.stores for value in store.values]
            with self._pieces() as limits:
                self._each_vector(values, self._stream, *limits)

    @property
    def _is_cut(self) -> bool:
        """Whether the other loops of a pointwise kernel give too few tasks."""
        return self._task_count(self._others) < self._enough_tasks and hint(self._vector_axis.extent) > CHUNK

    @contextmanager
    def _pieces(self) -> Iterator[tuple[str, str]]:
        """The tasks of a pointwise kernel, and where its vector loop starts and stops in each."""
        with self._tasks(self._others, self._vector_axis if self._is_cut else None, CHUNK):
            yield ("start", "stop") if self._is_cut else ("0", self._values.index(self._vector_axis.extent))

    def _stream(self, rewriter: Rewriter | None) -> None:
        """An elementary function fills the reorder window, so the loads behind it start too late to hide a miss."""
        kernel = self._kernel
        self._store([store.rewritten(rewriter) for store in kernel.stores] if rewriter else kernel.stores)
        if kernel.points >= STREAMED_POINTS and any(expr.op in ELEMENTARY for expr in kernel.exprs if expr.axes):
            for load in kernel.loads:
                (offset,) = load.detail.coords
                if (
                    not load.children
                    and load.axes == set(kernel.outer)
                    and stride_along(offset, self._vector_axis) == 1
                ):
                    self._prefetch(load.detail.source, offset + STREAM_AHEAD)

    def _prefetch_tiles(self, across: Axis) -> None:
        """A tile touches more rows at once than the hardware follows, so each row fetches a line of a later tile."""
        axis, ahead = self._vector_axis, TILES_AHEAD * self._plan.lanes
        start = Axis(across.extent, "start")
        accesses: list[Expr | Store] = [load for load in self._kernel.loads if not load.children]
        for access in accesses + self._kernel.stores:
            buffer, offset = access.buffer if isinstance(access, Store) else access.detail.source, offset_of(access)
            if access in self._plan.tiled:
                later = {axis: axis + ahead + across - start, across: start + self._plan.lanes - 1}
            elif stride_along(offset, axis) == 1 and stride_along(offset, across) not in (0, None):
                later = {axis: axis + ahead}
            else:
                continue
            self._prefetch(buffer, Rewriter(later).index(offset))
