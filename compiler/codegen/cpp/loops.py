"""The loop nest of one kernel, as the body of a C++ function that does the tasks `first` to `last`.

There are three shapes of nest:

- pointwise: the outer loops, the last in vectors, through transposed tiles where a read runs the other way;
- rows: scalar outer loops around sweeps whose last loop is in vectors, with the lanes folded at the end;
- columns: sweeps over a strip of the vectorised outer loop, with one accumulator for each vector of the strip.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch

from compiler.codegen.cpp.blocks import Blocks
from compiler.codegen.cpp.interiors import interiors
from compiler.codegen.cpp.keep import busiest_later_sweep, column_values, row_values
from compiler.codegen.cpp.segments import segments
from compiler.codegen.cpp.template import Template
from compiler.codegen.cpp.types import STORED, scalar_type
from compiler.codegen.cpp.usual_sizes import with_usual_sizes
from compiler.codegen.cpp.values import Values
from compiler.codegen.cpp.vectorise import Variant, Vectorisation, offset_of, vectorise
from compiler.loops.build import identity
from compiler.loops.expr import ELEMENTARY, Expr, Real, reads, walk
from compiler.loops.index import Axis, Size, Symbol, exact_quotient, hint, product, stride_along
from compiler.loops.rewrite import Rewriter
from compiler.schedule.cost import own_cost
from compiler.schedule.kernel import Accumulator, Buffer, Kernel, Store, Sweep

# With this many tasks for each thread, an uneven share costs at most a few percent.
TASKS_PER_THREAD = 16
# Elements in one task when a single loop has to be cut up: short enough to balance, long enough to hide the set-up.
CHUNK = 2048
# Vectors in a strip. Its accumulators then take 4 KB of L1, and each row of it is a 2 KB stream.
WIDEST_STRIP = 32
LINE_ELEMENTS = 16
LONGEST_PLAIN_SUM = 16  # steps; the same as a block of RowSum
ONLY_SLOT = "[0]"  # in a strip of one vector, whose accumulators are plain variables and stay in registers
# Prefetching two tiles ahead took a quarter off a 1500 x 1500 transposed add; one tile ahead, a sixth.
TILES_AHEAD = 2
# Data that outgrows L2 is fetched this many elements ahead, which took a quarter off a gated SiLU.
STREAMED_POINTS = 1 << 19
STREAM_AHEAD = 1024


@dataclass(frozen=True)
class KernelText:
    body: Template
    declarations: tuple[str, ...]  # one for each of `arguments`, with {} for the word that holds it
    arguments: tuple[Buffer | Symbol | Real, ...]
    tasks: Size
    work: Size
    vector_bits: int
    named: dict[str, Expr]


def write_kernel(kernel: Kernel, vector_bytes: int, threads: int, variant: Variant) -> KernelText:
    plan = vectorise(kernel, vector_bytes, variant)
    parameters: dict[Buffer | Symbol | Real, str] = {}
    declarations = []
    for buffer in kernel.buffers:
        is_written = buffer in kernel.written
        name = f"out{kernel.written.index(buffer)}" if is_written else f"in{len(parameters)}"
        kind = f"{'' if is_written else 'const '}{STORED[buffer.dtype]}*"
        parameters[buffer] = name
        declarations.append(f"{kind} const {name} = ({kind}){{}};")
    for position, number in enumerate(kernel.numbers):
        is_size = isinstance(number, Symbol)
        name = parameters[number] = f"{'s' if is_size else 'x'}{position}"
        declarations.append(f"const i64 {name} = {{}};" if is_size else f"const double {name} = bitcast<double>({{}});")
    nest = _Nest(kernel, plan, parameters, threads)
    body = Template.of("\n".join(with_usual_sizes(nest.write(variant.keep_rows), kernel, plan, parameters)))
    each = sum(map(own_cost, kernel.exprs)) + len(kernel.all_stores)
    work = product(axis.extent for axis in kernel.outer + kernel.inner) * each * (1 if plan.axis else 8)
    return KernelText(
        body, tuple(declarations), tuple(parameters), nest.tasks, work * variant.threads, plan.bits, nest.named
    )


class _Nest:
    def __init__(
        self, kernel: Kernel, plan: Vectorisation, parameters: dict[Buffer | Symbol | Real, str], threads: int
    ) -> None:
        self.tasks: Size = 1
        self._kernel, self._plan, self._parameters, self._threads = kernel, plan, parameters, threads
        self._blocks = Blocks()
        self._values = Values(kernel, plan, self._blocks, parameters)
        self.named = self._values.named
        self._others = [axis for axis in kernel.outer if axis is not plan.axis and axis is not plan.tile_axis]

    def write(self, keep_rows: bool) -> list[str]:
        if self._plan.axis not in self._kernel.outer:
            self._rows(row_values(self._kernel, self._plan.axis) if keep_rows else {})
        elif self._kernel.inner:
            self._columns(keep_rows)
        else:
            self._pointwise()
        return self._blocks.current.lines

    def _pointwise(self) -> None:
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

    def _each_vector(
        self, values: Sequence[Expr], body: Callable[[Rewriter | None], None], start: str, stop: str
    ) -> None:
        """A vector loop. `body` is written once for each stretch in which `values` are simpler, and once as it is."""
        axis, lanes, blocks, index = self._vector_axis, self._plan.lanes, self._blocks, self._values.index
        stretches = interiors(values, axis, lanes, self._kernel.points)
        if not stretches:
            with self._vectors(axis, start, stop):
                body(None)
            return
        names, everywhere = [], set(self._kernel.exprs)
        for each in stretches:
            names.append(name := self._values.new_name("inside"))
            holds = " && ".join(f"{index(other)} >= 0" for other in each.others) or "true"
            blocks.line(f"const Stretch<{lanes}> {name}({holds}, {index(each.low)}, min({index(each.high)}, {stop}));")
        with blocks.nested(f"for (i64 {axis} = {start};; {axis} += {lanes}) {{"):
            for name, each in zip(names, stretches):
                with blocks.nested(f"for (; {name}.has({axis}); {axis} += {lanes}) {{", [axis]) as block:
                    block.pinned = set(walk([each.rewriter.value(value) for value in values])) - everywhere
                    body(each.rewriter)
            blocks.line(f"if ({axis} >= {stop}) break;")
            with blocks.nested("{", [axis]):
                blocks.line(f"const int lanes = min({stop} - {axis}, {lanes});")
                self._values.lanes = "lanes"
                body(None)
                self._values.lanes = ""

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

    def _prefetch(self, buffer: Buffer, offset: Size, into_l2: bool = False) -> None:
        address = f"{self._parameters[buffer]} + {self._values.index(offset)}"
        self._blocks.line(f"__builtin_prefetch({address}{', 0, 2' if into_l2 else ''});")

    @contextmanager
    def _tiles(self, accesses: Sequence[Expr | Store], low: str, high: str) -> Iterator[None]:
        """Inside a vector loop: the loop across a tile, with tiles read before it and written after it."""
        across, values = self._plan.tile_axis, self._values
        assert across is not None
        tiles = {access: values.new_name("tile") for access in self._plan.tiled if access in accesses}

        def transfer(access: Expr | Store) -> str:
            buffer = access.buffer if isinstance(access, Store) else access.detail.source
            corner = Rewriter({across: Axis(across.extent, low)}).index(offset_of(access))
            stride = stride_along(offset_of(access), self._vector_axis)
            assert stride is not None
            rows = values.lanes or str(self._plan.lanes)
            if isinstance(access, Expr) and access.args:
                rows = f"{values.value(access.args[0])} ? {rows} : 0"
            return (
                f"{self._parameters[buffer]} + {values.index(corner)}, {values.index(stride)}, {rows}, {high} - {low}"
            )

        for access, name in tiles.items():
            dtype = access.buffer.dtype if isinstance(access, Store) else access.dtype
            self._blocks.line(f"Tile<{values.vector_type(dtype)}> {name};")
            if isinstance(access, Expr):
                self._blocks.line(f"{name}.read({transfer(access)});")
        columns = {access: f"{name}[{across} - {low}]" for access, name in tiles.items()}
        with self._blocks.nested(f"for (i64 {across} = {low}; {across} < {high}; ++{across}) {{", [across]) as block:
            block.known |= {access: column for access, column in columns.items() if isinstance(access, Expr)}
            values.tile_columns = {access: column for access, column in columns.items() if isinstance(access, Store)}
            yield
        for store in values.tile_columns:
            self._blocks.line(f"{tiles[store]}.write({transfer(store)});")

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

    def _rows(self, keep: dict[Expr, Sweep]) -> None:
        kernel, axis, values = self._kernel, self._plan.axis, self._values
        steps = product(self._steps(each, self._plan.lanes if each is axis else 1) for each in kernel.inner)
        kept = self._declare_rows(keep, steps)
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

    def _declare_rows(self, keep: dict[Expr, Sweep], slots: Size) -> dict[Expr, tuple[str, Sweep]]:
        kept = {expr: (self._values.new_name("row"), sweep) for expr, sweep in keep.items()}
        for expr, (name, _) in kept.items():
            self._blocks.line(f"Row<{self._values.vector_type(expr.dtype)}> {name}({self._values.index(slots)});")
        if kept:
            self._blocks.line("i64 slot;")
        return kept

    @contextmanager
    def _keeping(self, kept: dict[Expr, tuple[str, Sweep]], sweep: Sweep) -> Iterator[None]:
        """Around one step of a sweep: read the values that earlier sweeps have kept, and keep its own."""
        earlier = self._kernel.sweeps[: self._kernel.sweeps.index(sweep)]
        self._blocks.current.known |= {expr: f"{name}[slot]" for expr, (name, by) in kept.items() if by in earlier}
        for expr, (name, by) in kept.items():
            if by is sweep:
                self._blocks.line(f"{name}[slot] = {self._values.value(expr)};")
        yield
        if kept:
            self._blocks.line("++slot;")

    def _prefetch_next_row(self) -> None:
        """Only the first sweep reads new memory, so without this the bus would idle through the others."""
        for load in self._kernel.loads:
            (offset,) = load.detail.coords
            step = stride_along(offset, self._kernel.outer[-1])
            if not load.children and step not in (0, None) and stride_along(offset, self._vector_axis) == 1:
                self._prefetch(load.detail.source, offset + step, into_l2=True)

    def _columns(self, keep_rows: bool) -> None:
        kernel, axis, values, lanes = self._kernel, self._vector_axis, self._values, self._plan.lanes
        vectors = max(1, -(-hint(axis.extent) // lanes))
        strips = -(-vectors // WIDEST_STRIP)
        if self._task_count(self._others) < self._enough_tasks:
            strips += -strips % self._threads
        width = -(-vectors // strips)
        if strips > 1:  # two threads that write to one cache line take turns at it
            width += -width % max(1, LINE_ELEMENTS // lanes)
        if self._plan.tile_axis is not None:
            width = 1  # each lane is a stream of its own, and the prefetchers follow only so many
        slot = ONLY_SLOT if width == 1 else f"[(u64)({axis} - start) / {lanes}]"
        keep = row_values(kernel, axis, width * lanes) if keep_rows and self._plan.tile_axis is None else {}
        kept = self._declare_rows(keep, product(each.extent for each in kernel.inner) * width)
        with self._tasks(self._others, axis, width * lanes):
            task = self._blocks.current
            for sweep in kernel.sweeps:
                waiting = [expr for expr in column_values(kernel, sweep, axis) if expr not in task.known]
                if columns := {expr: values.new_name("column") for expr in waiting}:
                    for expr, name in columns.items():
                        self._blocks.line(f"{values.vector_type(expr.dtype)} {name}[{WIDEST_STRIP}];")
                    with self._vectors(axis, "start", "stop"):
                        for expr, name in columns.items():
                            self._blocks.line(f"{name}{slot} = {values.value(expr)};")
                    task.known |= {expr: name + slot for expr, name in columns.items()}
                names = self._start(sweep, slot)
                if kept:
                    self._blocks.line("slot = 0;")
                with self._down_the_strip(sweep), self._keeping(kept, sweep):
                    self._step(sweep, names)
                task.known |= {each.result: f"{name}.value()" for each, name in names.items() if not each.running}
            if kernel.stores:
                with self._vectors(axis, "start", "stop"):
                    self._store(kernel.stores)

    @contextmanager
    def _down_the_strip(self, sweep: Sweep) -> Iterator[None]:
        across, lanes = self._plan.tile_axis, self._plan.lanes
        with ExitStack() as blocks:
            blocks.enter_context(self._loops([each for each in self._kernel.inner if each is not across]))
            if across is not None:
                extent = self._values.index(across.extent)
                blocks.enter_context(self._blocks.nested(f"for (i64 low = 0; low < {extent}; low += {lanes}) {{"))
                self._blocks.line(f"const i64 high = min(low + {lanes}, {extent});")
            blocks.enter_context(self._vectors(self._vector_axis, "start", "stop"))
            if across is not None:
                blocks.enter_context(self._tiles([*reads(sweep.values), *sweep.stores], "low", "high"))
            yield

    def _start(self, sweep: Sweep, slot: str) -> dict[Accumulator, str]:
        """Declare a sweep's accumulators: an array of each, if they have a `slot`."""
        names = {}
        for accumulator in sweep.accumulators:
            dtype, name = accumulator.value.dtype, self._values.new_name(accumulator.combine)
            held = self._values.vector_type(dtype) if self._plan.axis else scalar_type(dtype)
            kind, empty = (
                _accumulator_type(accumulator, held, self._plan.axis in self._kernel.inner, self._is_short),
                self._values.vector(identity(accumulator.combine, dtype)),
            )
            if slot not in ("", ONLY_SLOT):
                self._blocks.line(f"{kind} {name}[{WIDEST_STRIP}];")
                each = f"for (i64 k = 0; k * {self._plan.lanes} < stop - start; ++k)"
                self._blocks.line(f"{each} {name}[k].start({empty});")
            else:
                self._blocks.line(f"{kind} {name}; {name}.start({empty});")
            names[accumulator] = name + slot.replace(ONLY_SLOT, "")
            self.named[name] = accumulator.result
        return names

    def _step(self, sweep: Sweep, names: dict[Accumulator, str], rewriter: Rewriter | None = None) -> None:
        values = self._values
        for accumulator, name in names.items():
            value = values.vector(rewriter.value(accumulator.value) if rewriter else accumulator.value)
            if values.lanes and self._plan.axis in self._kernel.inner:
                empty = values.vector(identity(accumulator.combine, accumulator.value.dtype))
                value = f"padded({value}, {values.lanes}, {empty})"
            self._blocks.line(f"{name}.add({value});")
            if accumulator.running:
                self._blocks.current.known[accumulator.result] = f"{name}.value()"
        self._store([store.rewritten(rewriter) for store in sweep.stores] if rewriter else sweep.stores)

    def _compute(self, stores: Sequence[Store]) -> None:
        for store in stores:
            for value in store.values:
                self._values.value(value)

    def _store(self, stores: Sequence[Store]) -> None:
        self._compute(stores)
        for store in stores:
            self._values.store(store)

    @property
    def _vector_axis(self) -> Axis:
        assert self._plan.axis is not None
        return self._plan.axis

    @property
    def _is_short(self) -> bool:
        """Whether a sweep is sure to have so few steps that its sums need no wider type."""
        lanes, axis = self._plan.lanes, self._plan.axis
        steps = product(self._steps(each, lanes if each is axis else 1) for each in self._kernel.inner)
        return isinstance(steps, int) and steps <= LONGEST_PLAIN_SUM

    @property
    def _enough_tasks(self) -> int:
        return TASKS_PER_THREAD * self._threads

    @staticmethod
    def _task_count(axes: Sequence[Axis]) -> int:
        return hint(product(axis.extent for axis in axes))

    @staticmethod
    def _steps(axis: Axis, length: int) -> Size:
        return (axis.extent + length - 1) // length

    @contextmanager
    def _tasks(self, axes: Sequence[Axis], cut: Axis | None = None, length: int = 1) -> Iterator[None]:
        """Loop over this thread's tasks. A task is a point of the first few `axes`; or of all, and a piece of `cut`."""
        shared = len(axes)
        if cut is None:
            shared = next((n for n in range(len(axes)) if self._task_count(axes[:n]) >= self._enough_tasks), shared)
        digits: list[tuple[str, Size]] = [(axis.name, axis.extent) for axis in axes[:shared]]
        if cut is not None:
            digits.append(("piece", self._steps(cut, length)))
        self.tasks = product(extent for _, extent in digits)
        with ExitStack() as blocks:
            if digits:
                counter = digits[0][0] if len(digits) == 1 else "task"
                opening = f"for (i64 {counter} = first; {counter} < last; ++{counter}) {{"
                blocks.enter_context(self._blocks.nested(opening, axes[:shared]))
            for position, (name, extent) in enumerate(digits if len(digits) > 1 else ()):
                text = "task"
                if position < len(digits) - 1:
                    text += f" / ({self._values.index(product(each for _, each in digits[position + 1 :]))})"
                self._blocks.line(
                    f"const i64 {name} = {text}{f' % ({self._values.index(extent)})' if position else ''};"
                )
            if cut is not None:
                piece, end = self._values.index(length), self._values.index(cut.extent)
                self._blocks.line(f"const i64 start = piece * {piece}, stop = min(start + {piece}, {end});")
            blocks.enter_context(self._loops(axes[shared:]))
            yield

    @contextmanager
    def _loops(self, axes: Sequence[Axis]) -> Iterator[None]:
        with ExitStack() as blocks:
            for axis in axes:
                opening = f"for (i64 {axis} = 0; {axis} < {self._values.index(axis.extent)}; ++{axis}) {{"
                blocks.enter_context(self._blocks.nested(opening, [axis]))
            yield

    @contextmanager
    def _vectors(
        self, axis: Axis | None, start: str = "0", stop: str | None = None, length: int | None = None
    ) -> Iterator[None]:
        if axis is None:
            yield
            return
        lanes, stop = self._plan.lanes, stop or self._values.index(axis.extent)
        if exact_quotient(length or axis.extent, lanes) is not None:
            opening, closing = f"for (i64 {axis} = {start}; {axis} < {stop}; {axis} += {lanes}) {{", "}"
        else:
            opening, closing = f"for_lanes<{lanes}>({start}, {stop}, [&](i64 {axis}, int lanes) CE_INLINE {{", "});"
            self._values.lanes = "lanes"
        with self._blocks.nested(opening, [axis], closing):
            yield
        self._values.lanes = ""


def _accumulator_type(accumulator: Accumulator, held: str, along_rows: bool, is_short: bool) -> str:
    dtype, combine = accumulator.value.dtype, accumulator.combine
    if dtype == torch.bool:
        return f"Total<{held}, {'Or' if combine in ('sum', 'max') else 'And'}>"
    if is_short and combine == "sum" and not accumulator.running:
        return f"Total<{held}, Add>"
    if along_rows and (dtype, combine) == (torch.float32, "sum"):
        return f"RowSum<{held}>"
    op = {"sum": "Add", "prod": "Multiply", "max": "Larger", "min": "Smaller"}[combine]
    if combine in ("max", "min"):
        return f"{'Extreme' if dtype.is_floating_point else 'Total'}<{held}, {op}>"
    return f"{'WideTotal' if dtype == torch.float32 else 'Total'}<{held}, {op}>"
