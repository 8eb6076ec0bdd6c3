"""The back end for CPUs: generates, builds and loads the C++ for a schedule."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from torch.fx import GraphModule, Node

from compiler.codegen.attribution import Attribution
from compiler.codegen.cpp.library import CppFunction, generate, split_into_files, translation_unit
from compiler.codegen.cpp.vectorise import VARIANTS
from compiler.codegen.flex import cpp as flex
from compiler.codegen.routines.builds import free_conversions, natively_multiplied, routines_are_used, start_routines
from compiler.codegen.routines.launches import routine_launches
from compiler.driver.backends.built import Built, BuiltKernel
from compiler.driver.backends.prebuild import prebuild_routines
from compiler.driver.backends.protocol import KernelBackend, Obstacle, OpObserver
from compiler.driver.backends.registry import register
from compiler.loops.program import Program
from compiler.lowering import lower_graph
from compiler.lowering.choose_routines import choose_routines
from compiler.lowering.widening import HALF_DTYPES
from compiler.records.tables import Row
from compiler.runtime import launcher
from compiler.schedule.kernel import Kernel, Schedule
from compiler.schedule.target import CPU, Target
from compiler.toolchain.cpp import (
    Build,
    find_compiler,
    finish_builds,
    missing_compiler_message,
    start_build,
    usable_cores,
)
from compiler.toolchain.cpu_resources import cpu_resources
from compiler.toolchain.isa import native_isa
from compiler.toolchain.loading import unloaded_when_dropped


@register
class Cpp(KernelBackend):
    name = "cpp"
    device_types = frozenset({"cpu"})
    variants = tuple(variant.name for variant in VARIANTS)
    bounds_sizes = True
    repeats_layers = True

    @property
    def target(self) -> Target:
        return CPU

    @property
    def machine(self) -> object:
        return torch.get_num_threads()

    def obstacle(self) -> Obstacle | None:
        return None if find_compiler() else Obstacle("there is no C++ compiler", missing_compiler_message())

    def prebuilder(self) -> OpObserver | None:
        return prebuild_routines()

    def has_own_matmul(self, operand: torch.Tensor) -> bool:
        is_ours = operand.dtype in (torch.float32, *HALF_DTYPES) and operand.dtype not in natively_multiplied()
        return is_ours and routines_are_used(native_isa())

    def free_nodes(self, graph: GraphModule) -> Collection[Node]:
        return free_conversions(graph.graph, native_isa())

    def lower(self, graph: GraphModule, stored: Collection[str] = ()) -> Program:
        """With our own routines where they serve. They start to build at once, beside what follows."""
        if not routines_are_used(native_isa()):
            return lower_graph(graph)
        routines = choose_routines(graph.graph, stored, natively_multiplied())
        start_routines(routines.functions, native_isa())
        return lower_graph(graph, routines)

    def build(self, schedule: Schedule, variants: Mapping[Kernel, int]) -> Built:
        return _build(schedule, variants)


def _build(schedule: Schedule, variants: Mapping[Kernel, int]) -> Built:
    routine_calls = routine_launches(schedule, native_isa())
    attentions, attention_calls = flex.generate(schedule.steps, native_isa())
    if not schedule.kernels and not routine_calls and not attentions:
        return Built(cached=True)
    routines = start_routines({each.function.removeprefix("ce_") for each in routine_calls.values()}, native_isa())
    trampoline = start_build(launcher.SOURCE)
    chosen = {kernel: VARIANTS[number] for kernel, number in variants.items()}
    functions, launches = generate(schedule.kernels, native_isa().vector_bytes, torch.get_num_threads(), chosen)
    files = split_into_files(functions, usable_cores())
    builds = [Build(translation_unit([function.code for function in file])) for file in files]
    builds += (Build(function.file) for function in attentions)
    for build in builds:
        build.start()
    attribution = Attribution(schedule.program)
    commented = {function.name: function.commented(attribution) for function in functions}
    finish_builds([*builds, trampoline])

    cached = all(build.cached for build in builds) and all(each.cached or each.loaded for each in routines.values())
    built = Built(launches={**launches, **routine_calls, **attention_calls}, cached=cached)  # type: ignore[dict-item]
    bind = functools.partial(launcher.launcher, trampoline.load())
    built.functions["in_turn"] = launcher.in_turn(trampoline.load())
    built.sound = launcher.soundness_check(trampoline.load())
    for file, build in zip(files, builds):
        library = unloaded_when_dropped(build.load())
        built.functions |= {function.entry: bind(library, function.entry) for function in file}
    built.functions |= {f"ce_{name}": bind(build.load(), f"ce_{name}") for name, build in routines.items()}
    sources = {function.name: translation_unit([each.code for each in file]) for file in files for function in file}
    built.kernels = [_described(function, commented[function.name], sources[function.name]) for function in functions]
    for attention, build in zip(attentions, builds[len(files) :]):
        built.functions[attention.name] = bind(unloaded_when_dropped(build.load()), attention.name)
        built.kernels.append(replace(_described(attention, attention.source, attention.file), calls=attention.calls))
    return built


def _described(function: CppFunction | flex.FlexFunction, source: str, file: str) -> BuiltKernel:
    """The assembly is made only when it is asked for, and for a whole file at a time."""
    measured = functools.cache(lambda: cpu_resources(file, function.name))

    def resources() -> Row:
        figures = measured()
        return {"registers": figures.registers, "spill_bytes": figures.spill_bytes, "vector_bits": function.vector_bits}

    kernels = function.kernels if isinstance(function, CppFunction) else []
    return BuiltKernel(function.name, "cpu", source, kernels, resources, lambda: {"asm": measured().assembly})
