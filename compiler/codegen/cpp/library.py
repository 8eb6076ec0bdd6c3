"""The C++ for all the kernels of a schedule: one function for each set of like kernels, and files to build."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources

from compiler.codegen.attribution import Attribution
from compiler.codegen.cpp.loops import KernelText, write_kernel
from compiler.codegen.cpp.template import generalise
from compiler.codegen.cpp.vectorise import Variant
from compiler.codegen.host.program import Launch, Pointer, Word
from compiler.codegen.naming import Names, comment_text, kernel_stem, place_of, provenance
from compiler.loops.expr import Expr
from compiler.schedule.kernel import Buffer, Kernel
from compiler.schedule.plan_memory import may_overwrite

# Each file costs about as much to build as this much kernel text, so a small graph stays in one.
SMALLEST_FILE = 3000
# Headers beyond threads.h and vector.h, and what in a kernel's text calls for each.
_OPTIONAL_HEADERS = {
    "elementary.h": re.compile(r"ce::"),
    "reduce.h": re.compile(r"Totals?<|RowSum<|Extreme<|Row<|Team "),
    "strided.h": re.compile(r"Tile<|gather<|load_at<|_strided|_apart|_alternate|_backwards"),
    "transpose.h": re.compile(r"Tile<"),
}
_SUBJECT_OF_LINE = re.compile(r"\s*(?:const \w+ (t\d+) =|(\w+)(?:\[.*?\])?\.add\()")


@dataclass(frozen=True)
class CppFunction:
    """`name` does a range of tasks; `int run_<name>(const i64* args)` shares them among threads. 0 is success."""

    name: str
    code: str
    kernels: list[Kernel]
    vector_bits: int
    named: dict[str, Expr]  # the value of each of its variables, in the pattern of the first of `kernels`

    @property
    def entry(self) -> str:
        return f"run_{self.name}"

    def commented(self, attribution: Attribution) -> str:
        """The code with the user's ops and lines beside it. They stay out of what is built, and so of its cache key."""
        origins, lines = (
            attribution.origins(self.kernels[0].pattern),
            [f"// {line}" for line in provenance(self.kernels)],
        )
        for line in self.code.split("\n"):
            subject = _SUBJECT_OF_LINE.match(line)
            origin = subject and origins.get(self.named.get(subject[1] or subject[2]))  # type: ignore[arg-type]
            lines.append(f"{line}  // {comment_text(f'{origin.op} {place_of(origin)}').strip()}" if origin else line)
        return "\n".join(lines)


def generate(
    kernels: Sequence[Kernel], vector_bytes: int, threads: int, variants: Mapping[Kernel, Variant] | None = None
) -> tuple[list[CppFunction], dict[Kernel, Launch]]:
    alike: dict[tuple, dict[Kernel, KernelText]] = {}
    written = functools.cache(write_kernel)
    for kernel in kernels:
        variant = (variants or {}).get(kernel, Variant())
        text = written(kernel.pattern, vector_bytes, threads, variant, may_overwrite(kernel))
        alike.setdefault((text.body.pieces, text.declarations), {})[kernel] = text
    names, functions, launches = Names(), [], {}
    for texts in alike.values():
        first, example = next(iter(texts.items()))
        body, numbers, values = generalise([text.body for text in texts.values()])
        name = names.new(kernel_stem(first))
        declarations = [*example.declarations, *numbers]
        code = _code(name, declarations, body)
        functions.append(CppFunction(name, code, list(texts), example.vector_bits, example.named))
        for (kernel, text), own in zip(texts.items(), values):
            arguments: list[Word] = [
                Pointer(kernel.own(each)) if isinstance(each, Buffer) else each for each in text.arguments
            ]
            launches[kernel] = Launch(functions[-1].entry, (text.tasks, text.work, *arguments, *own), kernel)
    return functions, launches


def translation_unit(codes: Sequence[str]) -> str:
    """A self-contained source file with these functions."""
    code = "\n".join(codes)
    headers = ["threads.h", "vector.h", *(name for name, need in _OPTIONAL_HEADERS.items() if need.search(code))]
    return "\n".join([*map(header, headers), "using namespace ce;\n", code])


def split_into_files(functions: Sequence[CppFunction], cores: int) -> list[list[CppFunction]]:
    """Files of about equal size, to build side by side."""
    size = sum(len(function.code) for function in functions)
    files: list[list[CppFunction]] = [[] for _ in range(min(cores, len(functions), 1 + size // SMALLEST_FILE))]
    sizes = [0] * len(files)
    for function in sorted(functions, key=lambda function: -len(function.code)):
        smallest = sizes.index(min(sizes))
        files[smallest].append(function)
        sizes[smallest] += len(function.code)
    return files


@functools.cache
def header(name: str) -> str:
    return resources.files(__package__).joinpath("include", name).read_text(encoding="utf-8")


def _code(name: str, declarations: list[str], body: str) -> str:
    lines = [declaration.format(f"args[{word}]") for word, declaration in enumerate(declarations, start=2)]
    indented = "".join(f"  {line}\n" for line in [*lines, *body.split("\n")])
    return (
        f'extern "C" int {name}(const i64* args, i64 first, i64 last) {{\n{indented}  return 0;\n}}\n\n'
        f'extern "C" int run_{name}(const i64* args) {{ return share({name}, args); }}\n'
    )
