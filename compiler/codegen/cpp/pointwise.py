"""A nest with no sweeps: the outer loops, the last in vectors, through tiles where a read runs the other way."""

from collections.abc import Iterator
from contextlib import contextmanager

from compiler.codegen.cpp.nest import CHUNK, STREAMED_POINTS, Nest
from compiler.codegen.cpp.segments import segments
from compiler.codegen.cpp.vectorise import offset_of
from compiler.loops.expr import ELEMENTARY, Expr
from compiler.loops.index import Axis, Size, hint, stride_along
from compiler.loops.rewrite import Rewriter
from compiler.schedule.kernel import Store

# Prefetching two tiles ahead took a quarter off a 1500 x 1500 transposed add; one tile ahead, a sixth.
TILES_AHEAD = 2
FOLLOWED_STREAMS = 4
FEWEST_PREFETCHED_TILE_POINTS = 1 << 17
# Streamed data is fetched this many elements ahead, which took a quarter off a gated SiLU.
STREAM_AHEAD = 1024
TILED_CHUNK = 256  # as CHUNK, for a loop whose turns are whole tiles


class Pointwise(Nest):
    HAS_INDEPENDENT_VECTORS = True

    def write(self) -> None:
        axis, across, lanes = self._vector_axis, self._plan.tile_axis, self._plan.lanes
        if across is not None:
            steps = self._plan.tile_steps
            cuts = {} if across.extent == steps else {across: steps}
            cuts |= self._cut_of(TILED_CHUNK, hint(self._steps(across, steps)))
            with (
                self._tasks(self._others, cuts),
                self._vectors(axis, *self._limits(cuts)),
                self._tiles(self._plan.tiled),
            ):
                self._store(self._kernel.stores)
                if self._kernel.points >= FEWEST_PREFETCHED_TILE_POINTS and hint(across.extent) > FOLLOWED_STREAMS:
                    self._prefetch_tiles(across, Axis(across.extent, "low") if across in cuts else 0)
        elif (pair := self._plan.pair_axis) is not None:
            halves = [[store.rewritten(Rewriter({pair: k})) for store in self._kernel.stores] for k in (0, 1)]
            with self._pieces() as limits, self._vectors(axis, *limits):
                self._compute([*halves[0], *halves[1]])
                for even, odd in zip(*halves):
                    self._values.store_pair(even, odd)
        elif not self._cut_of(CHUNK) and (pieces := segments(self._kernel, axis, lanes)):
            with self._tasks(self._others):
                for start, stop, stores in pieces:
                    limits = self._values.index(start), self._values.index(stop)
                    with self._vectors(axis, *limits, length=stop - start, values=[each.value for each in stores]):
                        self._store(stores)
        else:
            values = [value for store in self._kernel.stores for value in store.values]
            with self._pieces() as limits:
                self._each_vector(values, self._stream, *limits)

    @contextmanager
    def _pieces(self) -> Iterator[tuple[str, str]]:
        """The tasks of a pointwise kernel, and where its vector loop starts and stops in each."""
        cuts = self._cut_of(CHUNK)
        with self._tasks(self._others, cuts):
            yield self._limits(cuts)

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

    def _prefetch_tiles(self, across: Axis, start: Size) -> None:
        """A tile touches more rows at once than the hardware follows, so each row fetches a line of a later tile."""
        axis, ahead = self._vector_axis, TILES_AHEAD * self._plan.lanes
        accesses: list[Expr | Store] = [load for load in self._kernel.loads if not load.children]
        for access in accesses + self._kernel.stores:
            buffer, offset = access.buffer if isinstance(access, Store) else access.detail.source, offset_of(access)
            if access in self._plan.tiled:
                later = {axis: axis + ahead + across - start, across: start + self._plan.tile_steps - 1}
            elif stride_along(offset, axis) == 1 and stride_along(offset, across) not in (0, None):
                later = {axis: axis + ahead}
            else:
                continue
            self._prefetch(buffer, Rewriter(later).index(offset))
