"""Chooses the loop whose iterations become vector lanes, by estimating the cost of one element for each choice."""

from dataclasses import dataclass

from compiler.loops.expr import Expr
from compiler.loops.index import Axis, Indirect, Size, atoms_of, axes_of, hint, product, stride_along
from compiler.schedule.cost import own_cost
from compiler.schedule.kernel import Kernel

# Costs in vector adds, as in `schedule.cost`.
GATHER_COST_PER_LANE = 2
TRANSPOSE_COST = 6  # four shuffles, and a store and a load of the tile
FOLD_COST = 12  # combining the lanes of an accumulator
STRIP_COST = 2  # an accumulator that lives in L1, not in a register


@dataclass(frozen=True)
class Vectorisation:
    axis: Axis | None  # None for scalar code
    lanes: int = 1
    bits: int = 0
    tile_axis: Axis | None = None  # the loop along which `tiled` are adjacent in memory
    tiled: tuple[Expr, ...] = ()


@dataclass(frozen=True)
class Variant:
    """A way to write a kernel other than the one that the estimates favour. The autotuner tries these."""

    name: str = "default"
    second_axis: bool = False  # vectorise the runner-up
    half_width: bool = False  # some CPUs slow down for their widest vectors, and short loops waste them
    keep_rows: bool = True
    threads: bool = True


VARIANTS = (
    Variant(),
    Variant("other vector loop", second_axis=True),
    Variant("half-width vectors", half_width=True),
    Variant("recompute rows", keep_rows=False),
    Variant("one thread", threads=False),
)
NARROWEST_VECTOR_BYTES = 16


def vectorise(kernel: Kernel, vector_bytes: int, variant: Variant) -> Vectorisation:
    if variant.half_width:
        vector_bytes = max(vector_bytes // 2, NARROWEST_VECTOR_BYTES)
    is_scan = any(accumulator.running for sweep in kernel.sweeps for accumulator in sweep.accumulators)
    candidates = [*(() if is_scan else kernel.inner[-1:]), *kernel.outer[::-1][:2]]
    if kernel.scatters:  # lanes must not land on one element
        candidates = [axis for axis in candidates if stride_along(kernel.all_stores[0].offset, axis) == 1]
    choices = [_along(axis, kernel, vector_bytes) for axis in candidates]
    ranked = sorted([*choices, Vectorisation(None)], key=lambda choice: _cost(choice, kernel))
    return ranked[variant.second_axis and len(choices) > 1]


def operands_of(expr: Expr) -> tuple[Expr, ...]:
    """The values that must be in registers for `expr`. The position of a random draw is an index, not one of them."""
    return expr.args[:1] + expr.args[1].children if expr.op == "random" else expr.children


def _along(axis: Axis, kernel: Kernel, vector_bytes: int) -> Vectorisation:
    vectors = [operand for expr in kernel.exprs for operand in operands_of(expr) if axis in operand.axes]
    vectors += [value for store in kernel.all_stores for value in store.values if axis in value.axes]
    vectors += [store.value for store in kernel.all_stores if axis in axes_of(store.offset)]
    vectors += [accumulator.value for sweep in kernel.sweeps for accumulator in sweep.accumulators]
    lanes = vector_bytes // max([4, *(vector.dtype.itemsize for vector in vectors)])
    if not kernel.inner:
        strided = [load for load in kernel.loads if not load.children and _is_strided(load.detail.coords[0], axis)]
        for other in kernel.outer[::-1]:
            tiled = tuple(load for load in strided if stride_along(load.detail.coords[0], other) == 1)
            if tiled and 2 * hint(other.extent) >= lanes:
                return Vectorisation(axis, lanes, 8 * vector_bytes, other, tiled)
    return Vectorisation(axis, lanes, 8 * vector_bytes)


def _is_strided(offset: Size, axis: Axis) -> bool:
    is_direct = not any(isinstance(atom, Indirect) for atom in atoms_of(offset))
    return is_direct and stride_along(offset, axis) not in (0, 1, None)


def _cost(choice: Vectorisation, kernel: Kernel) -> float:
    """Vector adds for the whole kernel."""
    axis, lanes = choice.axis, choice.lanes

    def iterations(axes: frozenset[Axis]) -> float:
        count = hint(product(each.extent for each in axes))
        if axis is None or axis not in axes:
            return count
        extent = max(1, hint(axis.extent))
        return count / extent * -(-extent // lanes)

    def access(offset: Size) -> int:
        return 1 if axis is None or stride_along(offset, axis) in (0, 1) else GATHER_COST_PER_LANE * lanes

    everywhere = frozenset(kernel.outer + kernel.inner)
    total = sum(access(store.offset) * iterations(axes_of(store.offset)) for store in kernel.all_stores)
    for expr in kernel.exprs:
        each = own_cost(expr)
        if expr in choice.tiled:
            each = TRANSPOSE_COST
        elif expr.indices and expr.op == "read":
            each = access(expr.indices[0])
        elif expr.indices and axis is not None and stride_along(expr.indices[0], axis) is None:
            each = GATHER_COST_PER_LANE * lanes
        total += each * iterations(everywhere if axis in expr.axes or axis is None else expr.axes)
    accumulators = sum(len(sweep.accumulators) for sweep in kernel.sweeps)
    total += accumulators * iterations(everywhere) * (1 + STRIP_COST * (axis in kernel.outer))
    return total + accumulators * FOLD_COST * (axis in kernel.inner) * iterations(frozenset(kernel.outer))
