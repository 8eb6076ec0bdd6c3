"""What the shapes of loop nest share besides their loops: tiles, kept rows, accumulators and stores."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from compiler.codegen.cpp.looping import Looping
from compiler.codegen.cpp.operations import Form, bare, operation
from compiler.codegen.cpp.rounding import before_rounding
from compiler.codegen.cpp.types import scalar_type
from compiler.codegen.cpp.vectorise import column_gap, offset_of, tile_length
from compiler.loops.build import identity
from compiler.loops.expr import Expr
from compiler.loops.index import (
    Axis,
    Size,
    stride_along,
)
from compiler.loops.rewrite import Rewriter
from compiler.schedule.kernel import Accumulator, Buffer, Store, Sweep

# Vectors in a strip. Its accumulators then take 4 KB of L1, and each row of it is a 2 KB stream.
WIDEST_STRIP = 32
LONGEST_PLAIN_SUM = 16  # steps; the same as each chain in a block of RowSum
# Elements in one task when a single loop has to be cut up: short enough to balance, long enough to hide the set-up.
CHUNK = 2048
STREAMED_POINTS = 1 << 17  # the data of a kernel this large is seldom in L2, and is prefetched


class Nest(Looping, ABC):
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
            is_plain = self._is_large and self._has_at_most(2 * LONGEST_PLAIN_SUM)
            return f"TwoTotals<{held}, Add>" if is_plain else f"RowSum<{held}>"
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


def _times(text: str, factor: int, addend: int = 0) -> str:
    return bare(text) if factor == 1 else f"{text} * {factor}{f' - {-addend}' if addend else ''}"
