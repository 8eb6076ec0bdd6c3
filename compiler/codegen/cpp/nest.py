"""What the shapes of loop nest share: tasks for threads, vector loops, tiles, accumulators and stores."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch

from compiler.codegen.cpp.blocks import Block, Blocks
from compiler.codegen.cpp.interiors import interiors
from compiler.codegen.cpp.operations import Form, bare, operation
from compiler.codegen.cpp.rounding import before_rounding, vector_ops
from compiler.codegen.cpp.types import scalar_type
from compiler.codegen.cpp.values import Values
from compiler.codegen.cpp.vectorise import Vectorisation, column_gap, offset_of, tile_length
from compiler.loops.build import identity
from compiler.loops.expr import Expr, Real, walk
from compiler.loops.index import (
    Axis,
    Size,
    Symbol,
    axes_of,
    exact_quotient,
    hint,
    never_negative,
    product,
    stride_along,
)
from compiler.loops.rewrite import Rewriter
from compiler.schedule.kernel import Accumulator, Buffer, Kernel, Store, Sweep

# With this many tasks for each thread, an uneven share costs at most a few percent.
TASKS_PER_THREAD = 16
# Vectors in a strip. Its accumulators then take 4 KB of L1, and each row of it is a 2 KB stream.
WIDEST_STRIP = 32
LONGEST_PLAIN_SUM = 16  # steps; the same as each chain in a block of RowSum
# Elements in one task when a single loop has to be cut up: short enough to balance, long enough to hide the set-up.
CHUNK = 2048
# Unrolling takes longer to build, which only a large kernel repays.
FEWEST_UNROLLED_POINTS = 1 << 17
MOST_UNROLLED_COLUMNS = 4  # so few stay in registers, which took a fifth off a softmax over four
FEWEST_UNROLLED_TURNS = 8
MOST_UNROLLED_COST = 10  # so short a body spends a third of its time on the loop around it
LONGEST_UNSHARED_BYTES = 128  # two cache lines
STREAMED_POINTS = 1 << 17  # the data of a kernel this large is seldom in L2, and is prefetched


class Nest(ABC):
    HAS_INDEPENDENT_VECTORS = False  # no turn of the vector loop leaves anything to a later one

    def __init__(
        self,
        kernel: Kernel,
        plan: Vectorisation,
        parameters: dict[Buffer | Symbol | Real, str],
        threads: int,
        keeps_rows: bool,
        is_in_place: bool,
        numbering: Iterator[int],
    ) -> None:
        self.tasks: Size = 1
        self._kernel, self._plan, self._parameters, self._threads = kernel, plan, parameters, threads
        self._keeps_rows, self._is_in_place = keeps_rows, is_in_place
        self._blocks = Blocks()
        self._values = Values(kernel, plan, self._blocks, parameters, numbering)
        self.named = self._values.named
        others = [axis for axis in kernel.outer if axis not in (plan.axis, plan.tile_axis, plan.pair_axis)]
        self._unshared = [axis for axis in others if self._interleaves_stores(axis)]
        self._others = [axis for axis in others if axis not in self._unshared]

    @abstractmethod
    def write(self) -> None: ...

    @property
    def lines(self) -> list[str]:
        return self._blocks.current.lines

    def lines_in_place_if(self, condition: str) -> list[str]:
        """To go before another form of the kernel. The range of that form's tasks becomes the same share of ours."""
        return [
            f"if ({condition}) {{",
            f"  const i64 tasks = {self._values.index(self.tasks)};",
            "  first = share_of(tasks, first, args[0]), last = share_of(tasks, last, args[0]);",
            *(["  if (first == last) return 0;"] if self.tasks == 1 else []),  # one task has no loop
            *(f"  {line}" for line in self.lines),
            "  return 0;",
            "}",
        ]

    def _each_vector(
        self, values: Sequence[Expr], body: Callable[[Rewriter | None], None], start: str, stop: str
    ) -> None:
        """A vector loop. `body` is written once for each stretch in which `values` are simpler, and once as it is."""
        axis, lanes, blocks, index = self._vector_axis, self._plan.lanes, self._blocks, self._values.index
        stretches = interiors(values, axis, lanes, self._kernel.points)
        if not stretches:
            with self._vectors(axis, start, stop, values=values):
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

    def _prefetch(self, buffer: Buffer, offset: Size, into_l2: bool = False) -> None:
        address = f"{self._parameters[buffer]} + {self._values.index(offset)}"
        self._blocks.line(f"__builtin_prefetch({address}{', 0, 2' if into_l2 else ''});")

    @contextmanager
    def _tiles(self, accesses: Sequence[Expr | Store]) -> Iterator[None]:
        """Inside a vector loop: the loop across a tile, with tiles read before it and written after it.

        Unless one tile spans its axis, this one runs from `low` to `high`.
        """
        across, values, steps = self._plan.tile_axis, self._values, self._plan.tile_steps
        assert across is not None
        tiles = {access: values.new_name("tile") for access in self._plan.tiled if access in accesses}
        is_whole = across.extent == steps
        low, high, step = ("0", str(steps), str(across)) if is_whole else ("low", "high", f"({across} - low)")

        def transfer(access: Expr | Store) -> str:
            buffer = access.buffer if isinstance(access, Store) else access.detail.source
            corner = Rewriter({across: 0 if is_whole else Axis(across.extent, low)}).index(offset_of(access))
            stride, gap = stride_along(offset_of(access), self._vector_axis), column_gap(access, across)
            assert stride is not None
            rows = values.lanes or str(self._plan.lanes)
            if isinstance(access, Expr) and access.args:
                rows = f"{values.value(access.args[0])} ? {rows} : 0"
            length = tile_length(access, across, steps) if is_whole else _times(f"({high} - {low})", gap, 1 - gap)
            return f"{self._parameters[buffer]} + {values.index(corner)}, {values.index(stride)}, {rows}, {length}"

        for access, name in tiles.items():
            dtype = access.buffer.dtype if isinstance(access, Store) else access.dtype
            self._blocks.line(f"Tile<{values.vector_type(dtype)}, {tile_length(access, across, steps)}> {name};")
            if isinstance(access, Expr):
                self._blocks.line(f"{name}.read({transfer(access)});")
        columns = {access: f"{name}[{_times(step, column_gap(access, across))}]" for access, name in tiles.items()}
        with self._loop(across, low, high, self._is_worth_writing_out(across)) as block:
            block.known |= {access: column for access, column in columns.items() if isinstance(access, Expr)}
            values.tile_columns = {access: column for access, column in columns.items() if isinstance(access, Store)}
            yield
        for store in values.tile_columns:
            self._blocks.line(f"{tiles[store]}.write({transfer(store)});")

    def _declare_rows(self, keep: dict[Expr, Sweep], slots: Size) -> dict[Expr, tuple[str, Sweep]]:
        kept = {expr: (self._values.new_name("row"), sweep) for expr, sweep in keep.items()}
        for expr, (name, _) in kept.items():
            self._blocks.line(f"Row<{self._values.vector_type(expr.dtype)}> {name}({self._values.index(slots)});")
            self._blocks.line(f"if (!{name}.vectors) return OUT_OF_MEMORY;")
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

    def _start(self, sweep: Sweep, slot: str) -> dict[Accumulator, str]:
        """Declare a sweep's accumulators: an array of each, if they have a `slot`."""
        names = {}
        for accumulator in sweep.accumulators:
            name, kind = self._values.new_name(accumulator.combine), self._type_of(accumulator)
            empty = self._values.vector(identity(accumulator.combine, accumulator.value.dtype))
            if slot:
                self._blocks.line(f"{kind} {name}[{WIDEST_STRIP}];")
                each = f"for (i64 k = 0; k * {self._plan.lanes} < stop - start; ++k)"
                self._blocks.line(f"{each} {name}[k].start({empty});")
            else:
                self._blocks.line(f"{kind} {name}; {name}.start({empty});")
            names[accumulator] = name + slot
            self.named[name] = accumulator.result
        return names

    def _type_of(self, accumulator: Accumulator) -> str:
        dtype, combine = accumulator.value.dtype, accumulator.combine
        held = self._values.vector_type(dtype) if self._plan.axis else scalar_type(dtype)
        if dtype == torch.bool:
            return f"Total<{held}, {'Or' if combine in ('sum', 'max') else 'And'}>"
        if self._has_at_most(LONGEST_PLAIN_SUM) and combine == "sum" and not accumulator.running:
            return f"Total<{held}, Add>"
        if self._plan.axis in self._kernel.inner and (dtype, combine) == (torch.float32, "sum"):
            return f"TwoTotals<{held}, Add>" if self._has_at_most(2 * LONGEST_PLAIN_SUM) else f"RowSum<{held}>"
        op = {"sum": "Add", "prod": "Multiply", "max": "Larger", "min": "Smaller"}[combine]
        if combine in ("max", "min") and dtype.is_floating_point:
            is_long_row = self._plan.axis in self._kernel.inner and not self._has_at_most(LONGEST_PLAIN_SUM)
            return f"Extreme<{held}, {op}{', TwoTotals' if is_long_row else ''}>"
        return f"{'WideTotal' if dtype == torch.float32 else 'Total'}<{held}, {op}>"

    def _step(self, sweep: Sweep, names: dict[Accumulator, str], rewriter: Rewriter | None = None) -> None:
        values = self._values
        for accumulator, name in names.items():
            step = before_rounding(accumulator)
            value = values.vector(rewriter.value(step) if rewriter else step)
            if values.lanes and self._plan.axis in self._kernel.inner:
                empty = values.vector(identity(accumulator.combine, accumulator.value.dtype))
                value = f"padded({value}, {values.lanes}, {empty})"
            self._blocks.line(f"{name}.add({value});")
            if accumulator.running:
                self._blocks.current.known[accumulator.result] = f"{name}.value()"
        self._store([store.rewritten(rewriter) for store in sweep.stores] if rewriter else sweep.stores)

    def _know_totals(self, names: dict[Accumulator, str], method: str) -> None:
        for accumulator, name in names.items():
            if not accumulator.running:
                dtype, varies = accumulator.value.dtype, self._values.varies(accumulator.result)
                self._blocks.current.known[accumulator.result] = total = self._values.new_name("t")
                kind = self._values.vector_type(dtype) if varies else scalar_type(dtype)
                self._blocks.line(f"const {kind} {total} = {self._total(accumulator, f'{name}.{method}()')};")

    def _total(self, accumulator: Accumulator, text: str) -> str:
        """The result of an accumulator that holds `text`."""
        if before_rounding(accumulator) is accumulator.value:
            return text
        form = Form(self._plan.lanes if self._values.varies(accumulator.result) else None)
        return operation(accumulator.value.args[0], [text], form)

    def _compute(self, stores: Sequence[Store]) -> None:
        for store in stores:
            self._values.prepare(store)

    def _store(self, stores: Sequence[Store]) -> None:
        self._compute(stores)
        for store in stores:
            self._values.store(store)

    @property
    def _vector_axis(self) -> Axis:
        assert self._plan.axis is not None
        return self._plan.axis

    def _has_at_most(self, count: int) -> bool:
        """Whether a sweep is sure to have no more steps."""
        lanes, axis = self._plan.lanes, self._plan.axis
        steps = product(self._steps(each, lanes if each is axis else 1) for each in self._kernel.inner)
        return isinstance(steps, int) and steps <= count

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
    def _tasks(self, axes: Sequence[Axis], cuts: Mapping[Axis, int] | None = None) -> Iterator[None]:
        """Loop over this thread's tasks. A task is a point of the first few `axes`; or of all, and a piece of each cut.

        A piece of the vector axis runs from `start` to `stop`, and one of the tile axis from `low` to `high`.
        """
        cuts, index, shared = cuts or {}, self._values.index, len(axes)
        if not cuts:
            shared = next((n for n in range(len(axes)) if self._task_count(axes[:n]) >= self._enough_tasks), shared)
        counts = {axis: axis.extent for axis in axes[:shared]}
        counts |= {axis: count for axis, length in cuts.items() if (count := self._steps(axis, length)) != 1}
        digits = [(f"{axis}_piece" if axis in cuts else axis.name, counts[axis]) for axis in self._in_order(counts)]
        self.tasks = product(counts.values())
        with ExitStack() as blocks:
            if digits:
                counter = digits[0][0] if len(digits) == 1 else "task"
                opening = f"for (i64 {counter} = first; {counter} < last; ++{counter}) {{"
                blocks.enter_context(self._blocks.nested(opening, axes[:shared]))
            for position, (name, extent) in enumerate(digits if len(digits) > 1 else ()):
                text = "task"
                if position < len(digits) - 1:
                    text += f" / ({index(product(each for _, each in digits[position + 1 :]))})"
                self._blocks.line(f"const i64 {name} = {text}{f' % ({index(extent)})' if position else ''};")
            for axis, length in cuts.items():
                start, stop = ("start", "stop") if axis is self._plan.axis else ("low", "high")
                piece, end = index(length), index(axis.extent)
                limits = (f"{axis}_piece * {piece}", f"min({start} + {piece}, {end})") if axis in counts else (0, end)
                self._blocks.line(f"const i64 {start} = {limits[0]}, {stop} = {limits[1]};")
            blocks.enter_context(self._loops([*axes[shared:], *self._unshared]))
            yield

    def _interleaves_stores(self, axis: Axis) -> bool:
        """Whether threads that shared this loop would take turns at the same cache lines, all through a task."""
        within = {self._plan.axis, self._plan.tile_axis, *self._kernel.inner}
        for store in self._kernel.all_stores:
            span = abs(hint((stride_along(store.offset, axis) or 0) * axis.extent)) * store.buffer.dtype.itemsize
            if 0 < span <= LONGEST_UNSHARED_BYTES and not within.isdisjoint(axes_of(store.offset)):
                return True
        return False

    def _in_order(self, axes: Collection[Axis]) -> list[Axis]:
        return [axis for axis in self._kernel.outer if axis in axes]

    def _cut_of(self, length: int, tasks: int = 1) -> dict[Axis, int]:
        """The vector axis in pieces of `length`, if the other loops give too few tasks, or lie between its elements."""
        axis = self._vector_axis
        has_few_tasks = tasks * self._task_count(self._others) < self._enough_tasks
        is_interleaved = self._unshared or self._in_order([*self._others, axis])[-1] is not axis
        return {axis: length} if (has_few_tasks or is_interleaved) and hint(axis.extent) > length else {}

    def _limits(self, cuts: Mapping[Axis, int]) -> tuple[str, str]:
        """Where the vector loop starts and stops in a task."""
        return ("start", "stop") if self._vector_axis in cuts else ("0", self._values.index(self._vector_axis.extent))

    @contextmanager
    def _loops(self, axes: Sequence[Axis]) -> Iterator[None]:
        with ExitStack() as blocks:
            for axis in axes:
                is_unrolled = self._plan.axis is None and axis is axes[-1] and self._is_worth_writing_out(axis)
                blocks.enter_context(self._loop(axis, "0", self._values.index(axis.extent), is_unrolled))
            yield

    def _loop(self, axis: Axis, start: str, stop: str, is_unrolled: bool = False) -> AbstractContextManager[Block]:
        opening = f"for (i64 {axis} = {start}; {axis} < {stop}; ++{axis}) {{"
        return self._blocks.nested("CE_UNROLLED " * is_unrolled + opening, [axis])

    def _is_worth_writing_out(self, axis: Axis) -> bool:
        is_innermost = axis in self._kernel.inner or not self._kernel.inner
        is_short = never_negative(MOST_UNROLLED_COLUMNS - axis.extent)
        return is_innermost and is_short and self._kernel.points >= FEWEST_UNROLLED_POINTS

    def _is_worth_unrolling(self, values: Sequence[Expr], axis: Axis | None) -> bool:
        """Whether a loop over `axis` that computes these values has a very short body."""
        if self._kernel.points < FEWEST_UNROLLED_POINTS:
            return False
        body = [expr for expr in walk(values) if axis in expr.axes]
        is_plain = all(stride_along(offset_of(each), self._vector_axis) in (0, 1) for each in body if each.op == "read")
        return is_plain and sum(map(vector_ops, body)) <= MOST_UNROLLED_COST

    @contextmanager
    def _stretches(self, axis: Axis, length: int, part: tuple[str, str] | None = None) -> Iterator[None]:
        """A loop whose turns each cover `low` to `high` of an axis, or of a `part` of it."""
        start, stop = part or ("0", self._values.index(axis.extent))
        is_large = self._kernel.points >= FEWEST_UNROLLED_POINTS  # or else one text for all sizes is worth more
        is_even = is_large and part is None and exact_quotient(axis.extent, length) is not None
        with self._blocks.nested(f"for (i64 low = {start}; low < {stop}; low += {length}) {{"):
            self._blocks.line(f"const i64 high = {f'low + {length}' if is_even else f'min(low + {length}, {stop})'};")
            yield

    @contextmanager
    def _vectors(
        self,
        axis: Axis | None,
        start: str = "0",
        stop: str | None = None,
        length: int | None = None,
        values: Sequence[Expr] = (),
    ) -> Iterator[None]:
        """If this is the innermost loop, `values` are those that it computes."""
        if axis is None:
            yield
            return
        lanes, stop, extent = self._plan.lanes, stop or self._values.index(axis.extent), length or axis.extent
        is_unrolled = (
            bool(values) and hint(extent) >= FEWEST_UNROLLED_TURNS * lanes and self._is_worth_unrolling(values, axis)
        )
        call = f"<{lanes}{', true' * is_unrolled}>({start}, {stop}, [&](i64 {axis}"
        if exact_quotient(extent, lanes) is not None:
            opening, closing = f"for (i64 {axis} = {start}; {axis} < {stop}; {axis} += {lanes}) {{", "}"
            opening = "CE_UNROLLED " * is_unrolled + opening
        elif self._may_repeat(extent):
            opening, closing = f"for_whole_vectors{call}) CE_INLINE {{", "});"
        else:
            opening, closing = f"for_lanes{call}, int lanes) CE_INLINE {{", "});"
            self._values.lanes = "lanes"
        with self._blocks.nested(opening, [axis], closing):
            yield
        self._values.lanes = ""

    def _may_repeat(self, length: Size) -> bool:
        """Whether the last vector of a loop may overlap the one before, and store some of its results again."""
        is_long = never_negative(length - self._plan.lanes)
        return self.HAS_INDEPENDENT_VECTORS and is_long and not (self._is_in_place or self._kernel.scatters)


def _times(text: str, factor: int, addend: int = 0) -> str:
    return bare(text) if factor == 1 else f"{text} * {factor}{f' - {-addend}' if addend else ''}"
