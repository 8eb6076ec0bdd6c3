"""Chooses the loop whose iterations become vector lanes, by estimating the cost of one element for each choice."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from compiler.codegen.cpp.rounding import vector_ops
from compiler.loops.expr import COMPARISONS, ELEMENTARY, TRUE, Expr, reads
from compiler.loops.index import (
    Apply,
    Axis,
    Indirect,
    Size,
    atoms_of,
    axes_of,
    fits_int32,
    from_terms,
    hint,
    never_negative,
    product,
    stride_along,
    terms_of,
)
from compiler.loops.program import Input
from compiler.schedule.kernel import Kernel, Store

# Costs in vector adds, as in `schedule.cost`.
GATHER_COST_PER_LANE = 2
SCATTERED_COST_PER_LANE = 6  # its index is clamped, and leaves a vector too
NEARBY_COST = 4  # testing whether the lanes of a gather lie close together
SHUFFLE_COST = 3  # for each vector of memory that a short stride covers
TRANSPOSE_COST = 6  # for each column of a tile: two shuffles, and its share of the loads and stores
TAIL_COST = 2  # a masked load or store, beyond a plain one
FOLD_COST = 12  # combining the lanes of an accumulator, a chain that little overlaps
BRANCH_COST = 12  # a choice between two scalars, which is often predicted wrongly
RUNNING_COST = 6  # each step of a scan widens its vector, and narrows the total
SCALAR_MATH_FACTOR = 2  # an elementary function of one value is a chain that nothing overlaps
# Up to here, loading all that lies between and picking from it beats a masked load for each lane.
SHORT_STRIDES = range(2, 9)
# Addresses a multiple of this apart share one or two sets of L1, of eight lines each.
SAME_SET_BYTES = 2048
CROWDED_FACTOR = 3
TILE_GROUP = 4  # the columns that a tile moves at once
TILE_STEPS = 16  # a cache line of floats
LONGEST_WHOLE_TILE = 32
COLUMN_GAPS = range(1, 5)  # a tile also serves a read of every second, third or fourth column


@dataclass(frozen=True)
class Vectorisation:
    axis: Axis | None  # None for scalar code
    lanes: int = 1
    bits: int = 0
    tile_axis: Axis | None = None  # the loop along which `tiled` are adjacent in memory
    tiled: tuple[Expr | Store, ...] = ()
    pair_axis: Axis | None = None  # a loop of two turns, whose results are interleaved in registers

    @property
    def tile_steps(self) -> int:
        """How many turns of the tile axis one tile serves."""
        assert self.tile_axis is not None
        return _tile_steps(self.tile_axis)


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
    ranked = sorted(choices(kernel, vector_bytes), key=lambda choice: _cost(choice, kernel))
    return ranked[variant.second_axis and len(ranked) > 2]


def choices(kernel: Kernel, vector_bytes: int) -> list[Vectorisation]:
    accesses: list[Expr | Store] = [*kernel.loads, *kernel.all_stores]
    adjacent = [axis for axis in kernel.outer[:-2] if 1 in (stride_along(offset_of(each), axis) for each in accesses)]
    has_short_rows = not kernel.scatters and any(hint(axis.extent) in SHORT_STRIDES for axis in kernel.inner[-1:])
    inner = () if _is_scan(kernel) else kernel.inner[::-1][: 1 + has_short_rows]
    candidates = [*inner, *kernel.outer[::-1][:2], *adjacent]
    if kernel.scatters:  # lanes must not land on one element
        candidates = [axis for axis in candidates if stride_along(kernel.all_stores[0].offset, axis) == 1]
    return [*(choice for axis in candidates for choice in _along(axis, kernel, vector_bytes)), Vectorisation(None)]


def _along(axis: Axis, kernel: Kernel, vector_bytes: int) -> Iterator[Vectorisation]:
    """The ways to vectorise `axis`: as it is, and through tiles across each loop that has a use for them."""
    vectors = [operand for expr in kernel.exprs for operand in expr.children if axis in operand.axes]
    stores = [store for store in kernel.all_stores if not _only_widens(store, axis, kernel)]
    vectors += [value for store in stores for value in store.values if axis in value.axes]
    vectors += [store.value for store in stores if axis in axes_of(store.offset)]
    vectors += [accumulator.value for sweep in kernel.sweeps for accumulator in sweep.accumulators]
    lane_bytes = max([4, *(vector.dtype.itemsize for vector in vectors)])
    while vector_bytes > NARROWEST_VECTOR_BYTES and never_negative(vector_bytes // 2 - axis.extent * lane_bytes):
        vector_bytes //= 2
    lanes = vector_bytes // lane_bytes
    yield Vectorisation(axis, lanes, 8 * vector_bytes, pair_axis=_pair_axis(kernel, axis))
    if axis in kernel.inner or kernel.scatters:
        return
    accesses: list[Expr | Store] = [*kernel.loads, *kernel.all_stores]
    for across in kernel.inner[-1:] if _is_scan(kernel) else kernel.inner or kernel.outer:
        if tiled := tuple(each for each in accesses if across is not axis and _suits_a_tile(each, axis, across, lanes)):
            yield Vectorisation(axis, lanes, 8 * vector_bytes, across, tiled)


def _only_widens(store: Store, axis: Axis, kernel: Kernel) -> bool:
    """A position or a count leaves its sweeps as an int64. That may take two registers, and not halve their lanes."""
    value = store.value
    is_widening = value.op == "cast" and value.dtype == torch.int64 and value.args[0].op == "accumulated"
    return is_widening and store in kernel.stores and stride_along(store.offset, axis) == 1


def _pair_axis(kernel: Kernel, axis: Axis) -> Axis | None:
    last = kernel.outer[-1] if kernel.outer and not kernel.inner and not kernel.scatters else None
    if last is None or last.extent != 2:
        return None
    steps = {(stride_along(each.offset, axis), stride_along(each.offset, last), each.combine) for each in kernel.stores}
    return last if steps == {(2, 1, None)} and all(each.mask is TRUE for each in kernel.stores) else None


def _is_scan(kernel: Kernel) -> bool:
    return any(accumulator.running for sweep in kernel.sweeps for accumulator in sweep.accumulators)


def offset_of(access: Expr | Store) -> Size:
    return access.offset if isinstance(access, Store) else access.detail.coords[0]


def split_by(index: Size, axis: Axis) -> tuple[Size, Size]:
    """The terms of an index that all lanes share, and the rest."""
    own = from_terms({key: weight for key, weight in terms_of(index).items() if any(axis in atom.axes for atom in key)})
    return index - own, own


def suits_int32_lanes(index: Size) -> bool:
    """Whether vector instructions on int32 can compute it: nothing overflows, and it divides only by constants."""
    for atom in atoms_of(index):
        if isinstance(atom, Apply):
            is_plain = atom.op in ("min", "max") or (isinstance(atom.right, int) and never_negative(atom.left))
            if not (is_plain and fits_int32(atom.left) and fits_int32(atom.right)):
                return False
    return fits_int32(index)


def is_scattered(index: Size) -> bool:
    """Whether it comes from the caller's data. One that the graph computes tends to move little between lanes."""
    values = [atom.value for atom in atoms_of(index) if isinstance(atom, Indirect)]
    given = (read for read in reads(values) if isinstance(read.detail.source.array.definition, Input))
    return any(not read.dtype.is_floating_point for read in given)


def crowds_a_set(access: Expr | Store, axis: Axis) -> bool:
    """Whether its elements along `axis` compete for the same few lines of L1."""
    dtype = access.buffer.dtype if isinstance(access, Store) else access.dtype
    step = hint(stride_along(offset_of(access), axis) or 0) * dtype.itemsize
    return step != 0 and step % SAME_SET_BYTES == 0


def column_gap(access: Expr | Store, across: Axis) -> int:
    """How many columns of its tile an access moves on in one turn."""
    gap = stride_along(offset_of(access), across)
    assert isinstance(gap, int)
    return gap


def tile_length(access: Expr | Store, across: Axis, steps: int) -> int:
    return (steps - 1) * column_gap(access, across) + 1


def is_worth_shuffling(stride: Size, lanes: int) -> bool:
    return stride in SHORT_STRIDES and SHUFFLE_COST * hint(stride) < GATHER_COST_PER_LANE * lanes


def _tile_steps(across: Axis) -> int:
    return across.extent if isinstance(across.extent, int) and across.extent <= LONGEST_WHOLE_TILE else TILE_STEPS


def _suits_a_tile(access: Expr | Store, axis: Axis, across: Axis, lanes: int) -> bool:
    masks, gaps = ((), (1,)) if isinstance(access, Store) else (access.args, COLUMN_GAPS)
    if any({axis, across} & mask.axes for mask in masks):
        return False
    if stride_along(offset_of(access), axis) in (0, 1, None) or stride_along(offset_of(access), across) not in gaps:
        return False
    return _tile_cost(access, across) < _direct_cost(access, axis, lanes)


def _tile_cost(access: Expr | Store, across: Axis) -> float:
    """For one vector."""
    steps = max(1, min(hint(across.extent), _tile_steps(across)))
    return TRANSPOSE_COST * -(-tile_length(access, across, steps) // TILE_GROUP) * TILE_GROUP / steps


def _direct_cost(access: Expr | Store, axis: Axis, lanes: int) -> float:
    """For one vector."""
    stride, is_read = stride_along(offset_of(access), axis), isinstance(access, Expr)
    if stride in (0, 1):
        return 1
    if is_read and stride in (-1, 2):
        return SHUFFLE_COST + 1
    if is_read and stride is not None and is_worth_shuffling(stride, lanes):
        return SHUFFLE_COST * hint(stride)
    if stride is None and is_scattered(own := split_by(offset_of(access), axis)[1]):
        return SCATTERED_COST_PER_LANE * lanes
    if is_read and stride is None and suits_int32_lanes(own):
        return lanes + NEARBY_COST
    return GATHER_COST_PER_LANE * lanes * (CROWDED_FACTOR if crowds_a_set(access, axis) else 1)


def _may_branch_on_data(expr: Expr) -> bool:
    is_test_of_data = expr.op == "where" and expr.args[0].op in (*COMPARISONS, "read")
    return expr.dtype.is_floating_point and (is_test_of_data or expr.op in ("minimum", "maximum"))


def _loops(choice: Vectorisation, kernel: Kernel) -> list[Axis]:
    """From the outermost."""
    depths = {choice.axis: 1, choice.tile_axis: 2, choice.pair_axis: 2}
    return sorted(kernel.outer + kernel.inner, key=lambda axis: (axis in kernel.inner, depths.get(axis, 0)))


def _cost(choice: Vectorisation, kernel: Kernel) -> float:
    """Vector adds for the whole kernel."""
    axis, lanes = choice.axis, choice.lanes
    extent = 1 if axis is None else max(1, hint(axis.extent))
    vectors, loops = -(-extent // lanes), _loops(choice, kernel)
    has_masked_tail = extent % lanes and (extent < lanes or (kernel.inner and not choice.tile_axis))

    def iterations(axes: frozenset[Axis]) -> float:
        count = hint(product(each.extent for each in axes))
        return count / extent * vectors if axis in axes else count

    def evaluations(axes: frozenset[Axis]) -> float:
        """A value is computed in the innermost loop that it depends on."""
        depth = max((loops.index(each) + 1 for each in axes), default=0)
        return iterations(frozenset(loops[:depth]))

    def moving(access: Expr | Store) -> float:
        if choice.tile_axis and access in choice.tiled:
            return _tile_cost(access, choice.tile_axis)
        if axis is None or axis not in axes_of(offset_of(access)):
            return 1 + is_scattered(offset_of(access))
        if choice.pair_axis and isinstance(access, Store):
            return SHUFFLE_COST
        return _direct_cost(access, axis, lanes) + (TAIL_COST / vectors if has_masked_tail else 0)

    everywhere = frozenset(kernel.outer + kernel.inner)
    total = sum(moving(store) * evaluations(axes_of(store.offset)) for store in kernel.all_stores)
    for expr in kernel.exprs:
        each: float = vector_ops(expr)
        if expr.op == "read":
            each = moving(expr)
        elif expr.op in ELEMENTARY and axis not in expr.axes:
            each *= SCALAR_MATH_FACTOR
        elif axis not in expr.axes and _may_branch_on_data(expr):
            each = BRANCH_COST
        elif expr.indices and axis is not None and stride_along(expr.indices[0], axis) is None:
            each = lanes / 2 if suits_int32_lanes(expr.indices[0]) else GATHER_COST_PER_LANE * lanes
        total += each * evaluations(expr.axes)
    accumulators = sum(len(sweep.accumulators) for sweep in kernel.sweeps)
    total += (accumulators + max(1, len(kernel.sweeps))) * iterations(everywhere)
    total += RUNNING_COST * (axis is not None and _is_scan(kernel)) * iterations(everywhere)
    total += accumulators * FOLD_COST * (axis in kernel.inner) * iterations(frozenset(kernel.outer))
    return total
