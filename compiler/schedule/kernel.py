"""What the scheduler hands to a code generator: kernels over buffers, in the order that they run."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

import torch

from compiler.flow.constructs import Body
from compiler.loops import expr as ops
from compiler.loops.expr import Expr, Real
from compiler.loops.index import Axis, Indirect, Size, Symbol, atoms_of, hint, minimum, product, total
from compiler.loops.program import Array, Combine, LibraryCall, Operand, Origin, Program
from compiler.loops.rewrite import Rewriter
from compiler.schedule.cost import arithmetic_ops
from compiler.schedule.decisions import Decision


@dataclass(eq=False, repr=False)
class Buffer:
    """Memory for `array`. Its definition says who provides it: the caller, a library, or the host program."""

    array: Array
    strides: tuple[Size, ...]

    @property
    def name(self) -> str:
        return self.array.name

    @property
    def dtype(self) -> torch.dtype:
        return self.array.dtype

    @cached_property
    def span(self) -> Size:
        """The number of elements from the first to the last."""
        if 0 in self.array.shape:
            return 0
        return 1 + total((size - 1) * stride for size, stride in zip(self.array.shape, self.strides))

    @property
    def whole(self) -> Region:
        return Region(self, self.array.shape, self.strides, 0)

    def __repr__(self) -> str:
        return f"{self.array} strides {list(self.strides)}"


@dataclass(frozen=True)
class Region:
    """A strided view of a buffer. `offset` counts elements from the buffer's first."""

    buffer: Buffer
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size


@dataclass(eq=False, repr=False)
class Accumulator:
    """Combines `value` over a sweep. `Expr("accumulated")` is the total, in later sweeps and in final stores.

    If `running`, it is a scan: the expression is the total so far, this point included, in the same sweep.
    """

    name: str
    combine: Combine
    value: Expr
    axes: frozenset[Axis]  # those that its result depends on
    running: bool = False
    origin: Origin | None = None

    @property
    def result(self) -> Expr:
        return ops.node("accumulated", self.value.dtype, (), self)


@dataclass(frozen=True, eq=False)
class Store:
    """`buffer[offset] = value` where `mask` holds, or `combine(buffer[offset], value)`."""

    buffer: Buffer
    offset: Size
    value: Expr
    mask: Expr = ops.TRUE
    combine: Combine | None = None

    @property
    def values(self) -> list[Expr]:
        indirect = (atom.value for atom in atoms_of(self.offset) if isinstance(atom, Indirect))
        return [*indirect, self.mask, self.value]

    def rewritten(self, by: Rewriter) -> Store:
        return replace(self, offset=by.index(self.offset), value=by.value(self.value), mask=by.value(self.mask))


@dataclass(eq=False)
class Sweep:
    """One pass over a kernel's inner axes."""

    accumulators: list[Accumulator] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)

    @property
    def values(self) -> list[Expr]:
        accumulated = [accumulator.value for accumulator in self.accumulators]
        return accumulated + [value for store in self.stores for value in store.values]


@dataclass(eq=False, repr=False)
class Kernel:
    """For each point of `outer`, independently: each sweep over `inner` in turn, then the final `stores`.

    Both lists of axes run from the largest stride to the smallest. A pointwise kernel has no inner axes and no
    sweeps. Reads have one coordinate, the offset into a `Buffer`. A kernel may read a buffer that it writes,
    but only at the element being written: so at each point, all values are computed before any is stored.
    A value that several sweeps need appears in each, and the generator keeps it or computes it again.
    In a scatter, the stores of different inner points may meet; those of different outer points never do.
    """

    outer: tuple[Axis, ...]
    inner: tuple[Axis, ...]
    sweeps: list[Sweep]
    stores: list[Store]
    origins: list[Origin]
    device: torch.device
    scatters: bool = False

    @property
    def pattern(self) -> Kernel:
        """The kernel that was scheduled, which in like layers is another layer's."""
        return self

    def own(self, buffer: Buffer) -> Buffer:
        """What it has in the place of one of its pattern's buffers."""
        return buffer

    @cached_property
    def all_stores(self) -> list[Store]:
        return [store for sweep in self.sweeps for store in sweep.stores] + self.stores

    @cached_property
    def exprs(self) -> list[Expr]:
        """Every value in the kernel, each after those that it is made of."""
        swept = [value for sweep in self.sweeps for value in sweep.values]
        return list(ops.walk(swept + [value for store in self.stores for value in store.values]))

    @cached_property
    def loads(self) -> list[Expr]:
        return [expr for expr in self.exprs if expr.op == "read"]

    @cached_property
    def written(self) -> list[Buffer]:
        return list(dict.fromkeys(store.buffer for store in self.all_stores))

    @cached_property
    def buffers(self) -> list[Buffer]:
        """Those that are only read, then those that are written."""
        read = dict.fromkeys(load.detail.source for load in self.loads)
        return [buffer for buffer in read if buffer not in self.written] + self.written

    @cached_property
    def numbers(self) -> list[Symbol | Real]:
        """The sizes and floats that must be passed to it."""
        symbols = (atom for index in self._indices() for atom in atoms_of(index) if isinstance(atom, Symbol))
        reals = (expr.detail for expr in self.exprs if expr.op == "real")
        return list(dict.fromkeys((*symbols, *reals)))

    def is_passed(self, buffer: Buffer) -> bool:
        """Whether a buffer is one element on the CPU, which this kernel of a GPU is given as a number."""
        return buffer.array.device != self.device

    @property
    def points(self) -> int:
        return hint(product(axis.extent for axis in self.outer + self.inner))

    @property
    def bytes(self) -> int:
        """The least traffic to memory that one launch needs, at the traced sizes."""
        return hint(self.traffic())

    @property
    def flops(self) -> int:
        return hint(self.work(arithmetic_ops))

    def traffic(self) -> Size:
        read: dict[Buffer, Size] = {}
        for load in self.loads:
            read[load.detail.source] = read.get(load.detail.source, 0) + _count(load.axes)
        loaded = total(minimum(count, buffer.span) * buffer.dtype.itemsize for buffer, count in read.items())
        points = _count(self.outer + self.inner)
        stored = ((store, points if self.scatters else store.buffer.array.numel) for store in self.all_stores)
        return loaded + total(count * store.buffer.dtype.itemsize for store, count in stored)

    def work(self, cost: Callable[[Expr], int]) -> Size:
        """The sum of `cost` over every value that one launch computes."""
        combines = sum(len(sweep.accumulators) for sweep in self.sweeps) * _count(self.outer + self.inner)
        return combines + total(cost(expr) * _count(expr.axes) for expr in self.exprs)

    def _indices(self) -> Iterator[Size]:
        yield from (axis.extent for axis in self.outer + self.inner)
        yield from (store.offset for store in self.all_stores)
        yield from (index for expr in self.exprs for index in expr.indices)

    def __repr__(self) -> str:
        lines = [f"for {_loops(self.outer)}:"]
        for sweep in self.sweeps:
            lines.append(f"    for {_loops(self.inner)}:")
            lines += [f"        {each.name} = {each.combine}({each.name}, {each.value})" for each in sweep.accumulators]
            lines += [f"        {store.buffer.name}[{store.offset}] = {store.value}" for store in sweep.stores]
        lines += [f"    {store.buffer.name}[{store.offset}] = {store.value}" for store in self.stores]
        return "\n".join(lines)


class RepeatedKernel(Kernel):
    """A kernel of one layer, on the buffers of a like layer. Its own values are built only if somebody looks."""

    def __init__(self, like: Kernel, buffers: Mapping[Buffer, Buffer], origins: list[Origin]) -> None:
        pattern = self._pattern = like.pattern
        self._own = {buffer: buffers[like.own(buffer)] for buffer in pattern.buffers}
        shared = (each.name for each in fields(Kernel) if each.name not in ("sweeps", "stores"))
        vars(self).update({name: getattr(pattern, name) for name in shared}, origins=origins, numbers=pattern.numbers)
        vars(self).update(buffers=list(self._own.values()), written=[self._own[each] for each in pattern.written])

    @property
    def pattern(self) -> Kernel:
        return self._pattern

    def own(self, buffer: Buffer) -> Buffer:
        return self._own[buffer]

    def traffic(self) -> Size:
        return self._pattern.traffic()

    def work(self, cost: Callable[[Expr], int]) -> Size:
        return self._pattern.work(cost)

    @cached_property
    def sweeps(self) -> list[Sweep]:  # type: ignore[override]
        origins, sweeps = dict(zip(self._pattern.origins, self.origins)), []
        for sweep in self._pattern.sweeps:
            totals = []
            for old in sweep.accumulators:
                origin = old.origin and origins.get(old.origin)
                totals.append(replace(old, value=self._rewriter.value(old.value), origin=origin))
                self._rewriter.assuming({old.result: totals[-1].result})
            sweeps.append(Sweep(totals, self._rewritten(sweep.stores)))
        return sweeps

    @cached_property
    def stores(self) -> list[Store]:  # type: ignore[override]
        _ = self.sweeps  # which tells the rewriter of the totals
        return self._rewritten(self._pattern.stores)

    @cached_property
    def _rewriter(self) -> Rewriter:
        own = self._own
        return Rewriter({}, lambda source, coords, mask: ops.read(own[source], coords, mask))

    def _rewritten(self, stores: list[Store]) -> list[Store]:
        return [replace(store.rewritten(self._rewriter), buffer=self._own[store.buffer]) for store in stores]


@dataclass(eq=False)
class Call:
    """A library call, with the memory of each operand and result."""

    call: LibraryCall
    operands: dict[Operand, Region]
    results: list[Buffer]

    @property
    def buffers(self) -> list[Buffer]:
        return [region.buffer for region in self.operands.values()] + self.results


@dataclass(eq=False)
class Verify:
    """Raise `CheckFailed(message)` if the one bool in `failed` is true."""

    failed: Buffer
    message: str
    speculation: str | None = None

    @property
    def buffers(self) -> list[Buffer]:
        return [self.failed]


Step = Kernel | Call | Verify


@dataclass
class Schedule:
    program: Program
    inputs: list[Buffer | None]
    steps: list[Step]
    outputs: list[Region | Size | Real | None]
    decisions: Collection[Decision]
    bodies: dict[Body, Schedule] = field(default_factory=dict)  # of its branches and loops

    @property
    def kernels(self) -> list[Kernel]:
        return [step for step in self.steps if isinstance(step, Kernel)]


def _count(axes: Iterable[Axis]) -> Size:
    return product(axis.extent for axis in axes)


def _loops(axes: tuple[Axis, ...]) -> str:
    return f"{', '.join(axis.name for axis in axes) or '_'} in grid({', '.join(repr(axis.extent) for axis in axes)})"
