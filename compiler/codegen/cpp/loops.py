"""One kernel, as the body of a C++ function that does the tasks `first` to `last`, in one of four shapes of nest."""

import itertools
from dataclasses import dataclass

from compiler.codegen.cpp.columns import Columns
from compiler.codegen.cpp.multiversioning import sizes_to_specialise, with_sizes_fixed
from compiler.codegen.cpp.nest import Nest
from compiler.codegen.cpp.pointwise import Pointwise
from compiler.codegen.cpp.rounding import vector_ops
from compiler.codegen.cpp.rows import Rows
from compiler.codegen.cpp.template import Template, size_slot
from compiler.codegen.cpp.tiled_rows import TiledRows
from compiler.codegen.cpp.types import STORED
from compiler.codegen.cpp.vectorise import Variant, Vectorisation, vectorise
from compiler.loops.expr import Expr, Real
from compiler.loops.index import Size, Symbol, product
from compiler.schedule.kernel import Buffer, Kernel


@dataclass(frozen=True)
class KernelText:
    body: Template
    declarations: tuple[str, ...]  # one for each of `arguments`, with {} for the word that holds it
    arguments: tuple[Buffer | Symbol | Real, ...]
    tasks: Size
    work: Size
    vector_bits: int
    named: dict[str, Expr]


def write_kernel(kernel: Kernel, vector_bytes: int, threads: int, variant: Variant, is_in_place: bool) -> KernelText:
    plan = vectorise(kernel, vector_bytes, variant)
    parameters: dict[Buffer | Symbol | Real, str] = {}
    declarations, numbering = [], itertools.count()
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

    def written(kernel: Kernel, plan: Vectorisation) -> Nest:
        nest = _shape_of(kernel, plan)(kernel, plan, parameters, threads, variant.keep_rows, is_in_place, numbering)
        nest.write()
        return nest

    nest = written(kernel, plan)
    lines = nest.lines
    if symbols := sizes_to_specialise(kernel, plan):
        usual = with_sizes_fixed(kernel, symbols)
        is_usual = " && ".join(f"{parameters[symbol]} == {size_slot(symbol.hint)}" for symbol in symbols)
        lines = [*written(usual, vectorise(usual, vector_bytes, variant)).lines_in_place_if(is_usual), *lines]
    body = Template.of("\n".join(lines))
    each = sum(map(vector_ops, kernel.exprs)) + len(kernel.all_stores)
    work = product(axis.extent for axis in kernel.outer + kernel.inner) * each * (1 if plan.axis else 8)
    return KernelText(
        body, tuple(declarations), tuple(parameters), nest.tasks, work * variant.threads, plan.bits, nest.named
    )


def _shape_of(kernel: Kernel, plan: Vectorisation) -> type[Nest]:
    if plan.axis not in kernel.outer:
        return Rows
    if not kernel.inner:
        return Pointwise
    return Columns if plan.tile_axis is None else TiledRows
