"""Generates, builds and loads the C++ for a schedule."""

import functools

import torch

from compiler.codegen.cpp.library import CppFunction, generate, split_into_files, translation_unit
from compiler.driver.built import Built, BuiltKernel
from compiler.records.tables import Row
from compiler.runtime import launcher
from compiler.schedule.kernel import Schedule
from compiler.toolchain.cpp import Build, finish_builds, start_build, usable_cores
from compiler.toolchain.cpu_resources import cpu_resources
from compiler.toolchain.isa import native_isa


def build_cpp(schedule: Schedule) -> Built:
    if not schedule.kernels:
        return Built(cached=True)
    trampoline = start_build(launcher.SOURCE)
    functions, launches = generate(schedule.kernels, native_isa().vector_bytes, torch.get_num_threads())
    files = split_into_files(functions, usable_cores())
    builds = [Build(translation_unit([function.code for function in file])) for file in files]
    finish_builds([*builds, trampoline])

    built = Built(launches={**launches}, cached=all(build.cached for build in builds))  # type: ignore[dict-item]
    bind = functools.partial(launcher.launcher, trampoline.load())
    for file, build in zip(files, builds):
        library = build.load()
        built.functions |= {function.entry: bind(library, function.entry) for function in file}
    sources = {function.name: translation_unit([each.code for each in file]) for file in files for function in file}
    built.kernels = [_described(function, sources[function.name]) for function in functions]
    return built


def _described(function: CppFunction, file: str) -> BuiltKernel:
    """The assembly is made only when it is asked for, and for a whole file at a time."""
    measured = functools.cache(lambda: cpu_resources(file, function.name))

    def resources() -> Row:
        figures = measured()
        return {"registers": figures.registers, "spill_bytes": figures.spill_bytes, "vector_bits": function.vector_bits}

    return BuiltKernel(
        function.name, "cpu", function.source, function.kernels, resources, lambda: {"asm": measured().assembly}
    )
