"""Which values a reduction kernel keeps in a small array rather than compute again."""

from collections.abc import Callable, Collection, Iterable, Iterator

from compiler.codegen.cpp.rounding import vector_ops
from compiler.loops import expr as ops
from compiler.loops.expr import Expr
from compiler.loops.index import Axis, hint, product, stride_along
from compiler.schedule.cost import own_cost
from compiler.schedule.kernel import Kernel, Sweep

# A kept row should stay in L2 beside the rows that it was computed from.
LONGEST_KEPT_ROW = 1 << 16
# Keeping costs a store and a load. A load counts double, as the row that it reads competes for L1.
WORTH_KEEPING = 5
# A value that takes an elementary function is worth a trip to L3.
LONGEST_DEAR_ROW = 1 << 19
WORTH_KEEPING_IN_L3 = 18


def row_values(kernel: Kernel, axis: Axis | None, columns: int = 1) -> dict[Expr, Sweep]:
    """The dear values that a later sweep needs again, with the sweep that first computes each."""
    length = hint(product(each.extent for each in kernel.inner)) * columns
    if axis is None or len(kernel.sweeps) < 2 or length > LONGEST_DEAR_ROW:
        return {}
    worth = WORTH_KEEPING if length <= LONGEST_KEPT_ROW else WORTH_KEEPING_IN_L3

    def varies(expr: Expr) -> bool:
        return axis in expr.axes and not expr.axes.isdisjoint(kernel.inner)

    computed: dict[Expr, Sweep] = {}
    kept: dict[Expr, Sweep] = {}

    def cost_again(expr: Expr) -> int:
        parts = [part for part in _down_to([expr], kept.__contains__) if varies(part)]
        return sum(1 if part in kept else _vector_cost(part, axis) for part in parts)

    def keep(expr: Expr) -> bool:
        if expr not in kept and expr in computed and varies(expr) and cost_again(expr) >= worth:
            kept[expr] = computed[expr]
        return expr in kept

    for sweep in kernel.sweeps:
        for expr in list(_down_to(sweep.values, keep)):
            computed.setdefault(expr, sweep)
    return kept


def fresh_reads(sweep: Sweep, kept: Collection[Expr]) -> list[Expr]:
    """The reads that a sweep makes itself, when earlier ones have `kept` these values."""
    return [expr for expr in _down_to(sweep.values, kept.__contains__) if expr.op == "read" and expr not in kept]


def busiest_sweep(kernel: Kernel) -> Sweep | None:
    """The sweep that has most time to fetch the next row, if rows are short enough to stay cached.

    The first has its own row to read, so it counts only if an elementary function or a division holds it up.
    """
    if hint(product(each.extent for each in kernel.inner)) > LONGEST_KEPT_ROW:
        return None
    seen, costs = set[Expr](), {}
    for sweep in kernel.sweeps:
        fresh = [expr for expr in ops.walk(sweep.values) if expr not in seen and not expr.axes.isdisjoint(kernel.inner)]
        if seen or any(own_cost(expr) > WORTH_KEEPING for expr in fresh):
            costs[sweep] = sum(map(own_cost, fresh))
        seen.update(fresh)
    return max(costs, key=costs.__getitem__, default=None)


def column_values(kernel: Kernel, sweep: Sweep, axis: Axis) -> list[Expr]:
    """The values of a sweep that differ from column to column, but not from row to row."""

    def is_per_column(expr: Expr) -> bool:
        return axis in expr.axes and expr.axes.isdisjoint(kernel.inner)

    found = [expr for expr in _down_to(sweep.values, is_per_column) if is_per_column(expr)]
    return [expr for expr in found if sum(map(own_cost, ops.walk([expr]))) > 1 or _follows_a_sweep(expr)]


def _follows_a_sweep(expr: Expr) -> bool:
    return any(part.op == "accumulated" for part in ops.walk([expr]))


def _vector_cost(expr: Expr, axis: Axis) -> int:
    if expr.op != "read":
        return vector_ops(expr)
    return 2 if stride_along(expr.detail.coords[0], axis) in (0, 1) else WORTH_KEEPING


def _down_to(roots: Iterable[Expr], stops: Callable[[Expr], bool]) -> Iterator[Expr]:
    """The nodes under `roots`, but none under a node at which it `stops`."""
    stack = list(dict.fromkeys(roots))
    seen = set(stack)
    while stack:
        expr = stack.pop()
        yield expr
        if not stops(expr):
            children = expr.children
            stack += (child for child in dict.fromkeys(children) if child not in seen)
            seen.update(children)
