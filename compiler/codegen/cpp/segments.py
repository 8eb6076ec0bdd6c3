"""Cuts the vector loop of a concatenation where its pieces meet, so that each part runs with no mask."""

import itertools
from typing import NamedTuple

from compiler.loops import expr as ops
from compiler.loops.expr import Expr
from compiler.loops.index import Axis, stride_along
from compiler.loops.rewrite import Rewriter
from compiler.schedule.kernel import Kernel, Store

# Each segment repeats the text of what follows the concatenation, and so its build time.
MOST_SEGMENTS = 8


class Segment(NamedTuple):
    start: int
    stop: int
    stores: list[Store]


def segments(kernel: Kernel, axis: Axis, lanes: int) -> list[Segment]:
    """None if there is nothing to cut, or if a segment would be shorter than a vector, as at the edge of a window."""
    tests: dict[Expr, tuple[int, int]] = {}  # each is `step * axis + constant >= 0`
    for expr in kernel.exprs:
        if expr.op == "holds" and isinstance(step := stride_along(expr.detail, axis), int) and step:
            constant = expr.detail - axis * step
            if isinstance(constant, int):
                tests[expr] = step, constant
    if not tests or not isinstance(axis.extent, int):
        return []
    cuts = {-(constant // step) if step > 0 else constant // -step + 1 for step, constant in tests.values()}
    limits = list(itertools.pairwise(sorted({0, axis.extent, *cuts})))
    if len(limits) > MOST_SEGMENTS or any(stop - start < lanes for start, stop in limits):
        return []
    found = []
    for start, stop in limits:
        known = {
            test: ops.TRUE if step * start + constant >= 0 else ops.FALSE for test, (step, constant) in tests.items()
        }
        rewriter = Rewriter({}).assuming(known)
        found.append(Segment(start, stop, [store.rewritten(rewriter) for store in kernel.stores]))
    return found
