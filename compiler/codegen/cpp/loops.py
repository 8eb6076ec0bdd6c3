"""One kernel, as the body of a C++ function that does the tasks `first` to `last`, in one of three shapes of nest."""

from dataclasses import dataclass

from compiler.codegen.cpp.columns import Columns
from compiler.codegen.cpp.pointwise import Pointwise
from compiler.codegen.cpp.rows import Rows
from compiler.codegen.cpp.template import Template
from compiler.codegen.cpp.types import STORED
from compiler.codegen.cpp.usual_sizes import with_usual_sizes
from compiler.codegen.cpp.vectorise import Variant, vectorise
from compiler.loops.expr import Expr, Real
from compiler.loops.index import Size, Symbol, product
from compiler.schedule.cost import own_cost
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


def write_kernel(kernel: Kernel, vector_bytes: int, threads: int, variant: Variant) -> KernelText:
    plan = vectorise(kernel, vector_bytes, variant)
    parameters: dict[Buffer | Symbol | Real, str] = {}
    declarations = []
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
    shape = Rows if plan.axis not in kernel.outer else Columns if kernel.inner else Pointwise
    nest = shape(kernel, plan, parameters, threads, variant.keep_rows)
    nest.write()
    body = Template.of("\n".join(with_usual_sizes(nest.lines, kernel, plan, parameters)))
    each = sum(map(own_cost, kernel.exprs)) + len(kernel.all_stores)
    work = product(axis.extent for axis in kernel.outer + kernel.inner) * each * (1 if plan.axis else 8)
    return KernelText(
        body, tuple(declarations), tuple(parameters), nest.tasks, work * variant.threads, plan.bits, nest.named
    )
