"""Has the C++ compiler build a kernel twice: for any sizes, and for the traced length of its short vector loop.

With symbolic shapes, a short innermost dimension is nearly always a head size or a number of channels, which never
changes. A loop over it is mostly set-up and tail, unless its length is known.
"""

from collections.abc import Mapping
from typing import Any

from compiler.codegen.cpp.template import size_slot
from compiler.codegen.cpp.vectorise import Vectorisation
from compiler.loops.index import Symbol, atoms_of, hint
from compiler.schedule.kernel import Kernel

MOST_VECTORS = 12  # a longer loop loses under a tenth
FEWEST_POINTS = 1 << 18  # a smaller kernel would gain microseconds, and take longer to build


def with_usual_sizes(lines: list[str], kernel: Kernel, plan: Vectorisation, names: Mapping[Any, str]) -> list[str]:
    axis = plan.axis
    if axis is None or hint(axis.extent) > MOST_VECTORS * plan.lanes or kernel.points < FEWEST_POINTS:
        return lines
    tests = [expr.detail for expr in kernel.exprs if expr.op == "holds" and expr.axes == {axis}]
    symbols = dict.fromkeys(
        atom for index in (axis.extent, *tests) for atom in atoms_of(index) if isinstance(atom, Symbol)
    )
    if not symbols:
        return lines
    sizes = {names[symbol]: size_slot(symbol.hint) for symbol in symbols}
    is_usual = " && ".join(f"{name} == {size}" for name, size in sizes.items())
    return [
        f"const auto loops = [&]({', '.join(f'i64 {name}' for name in sizes)}) CE_INLINE {{",
        *(f"  {line}" for line in lines),
        "};",
        f"{is_usual} ? loops({', '.join(sizes.values())}) : loops({', '.join(sizes)});",
    ]
