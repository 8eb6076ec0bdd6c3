"""The loops of a nest: tasks for threads, plain loops and vector loops."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

from compiler.codegen.cpp.blocks import Block, Blocks
from compiler.codegen.cpp.interiors import interiors
from compiler.codegen.cpp.rounding import vector_ops
from compiler.codegen.cpp.values import Values
from compiler.codegen.cpp.vectorise import Vectorisation, offset_of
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
from compiler.schedule.kernel import Buffer, Kernel

# With this many tasks for each thread, an uneven share costs at most a few percent.
TASKS_PER_THREAD = 16
# Unrolling takes longer to build, which only a large kernel repays.
FEWEST_UNROLLED_POINTS = 1 << 17
MOST_UNROLLED_COLUMNS = 4  # so few stay in registers, which took a fifth off a softmax over four
FEWEST_UNROLLED_TURNS = 8
MOST_UNROLLED_COST = 10  # so short a body spends a third of its time on the loop around it
LONGEST_UNSHARED_BYTES = 128  # two cache lines


class Looping:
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
    def _is_large(self) -> bool:
        """If not, one text for all sizes is worth more than the quickest form for this one."""
        return self._kernel.points >= FEWEST_UNROLLED_POINTS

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
        return is_innermost and is_short and self._is_large

    def _is_worth_unrolling(self, values: Sequence[Expr], axis: Axis | None) -> bool:
        """Whether a loop over `axis` that computes these values has a very short body."""
        if not self._is_large:
            return False
        body = [expr for expr in walk(values) if axis in expr.axes]
        is_plain = all(stride_along(offset_of(each), self._vector_axis) in (0, 1) for each in body if each.op == "read")
        return is_plain and sum(map(vector_ops, body)) <= MOST_UNROLLED_COST

    @contextmanager
    def _stretches(self, axis: Axis, length: int, part: tuple[str, str] | None = None) -> Iterator[None]:
        """A loop whose turns each cover `low` to `high` of an axis, or of a `part` of it."""
        start, stop = part or ("0", self._values.index(axis.extent))
        is_even = self._is_large and part is None and exact_quotient(axis.extent, length) is not None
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
