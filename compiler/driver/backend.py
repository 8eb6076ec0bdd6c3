"""From a functional ATen graph to something that runs: lower, schedule, generate, build."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch.fx import GraphModule

from compiler.codegen.cpp.vectorise import VARIANTS
from compiler.codegen.host.program import HostProgram, plan_host
from compiler.codegen.host.python import PythonHost, write_python
from compiler.driver.autotune import autotune
from compiler.driver.backend_rows import record_backend, record_interpreted
from compiler.driver.built import Built
from compiler.driver.cpp_backend import build_cpp, lower_for_cpp
from compiler.graph.interpreter import Interpreter
from compiler.loops.program import Operand, Program
from compiler.records.errors import CompilerWarning
from compiler.records.history import GraphLog
from compiler.records.options import Options
from compiler.runtime.host import load_host
from compiler.schedule import schedule_program
from compiler.schedule.decisions import Overrides
from compiler.schedule.kernel import Region
from compiler.schedule.place_operands import dimension_order
from compiler.schedule.target import CPU
from compiler.toolchain.cpp import find_compiler, missing_compiler_message


@dataclass(eq=False)
class AtenProgram:
    """A graph, compiled. `call(*inputs)` runs it; so does `run(inputs)`, which empties the list as it goes."""

    graph: GraphModule
    options: Options
    built: Built
    host: HostProgram
    observers: list[Callable[[list[Any]], None]] = field(default_factory=list)

    @cached_property
    def python(self) -> PythonHost:
        return write_python(self.host)

    @cached_property
    def call(self) -> Callable[..., list[Any]]:
        return self._load(from_list=False)

    @cached_property
    def run(self) -> Callable[[list[Any]], list[Any]]:
        return self._load(from_list=True)

    @cached_property
    def output_orders(self) -> dict[int, tuple[int, ...]]:
        """For each output that could have any layout, its dimensions from the outermost to the innermost."""
        schedule = self.host.schedule
        return {
            position: dimension_order(region.strides)
            for position, (output, region) in enumerate(zip(schedule.program.outputs, schedule.outputs))
            if isinstance(output, Operand) and isinstance(region, Region) and _is_ours_to_lay_out(output, region)
        }

    def _load(self, from_list: bool) -> Callable[..., list[Any]]:
        function = load_host(self.python, self.built.functions, self.observers, from_list)
        function.program = self  # type: ignore[attr-defined]  # sessions find it for as long as it can run
        return function


def compile_aten(graph: GraphModule, options: Options, log: GraphLog) -> AtenProgram | Interpreter:
    if reason := _reason_to_interpret(graph, options):
        record_interpreted(graph, reason, log)
        return Interpreter(graph)
    program = build_program(graph, lower_for_cpp(graph), options, Overrides())
    record_backend(graph, program.host, program.built, log)
    log.history.programs[log.graph] = program
    return program


def build_program(graph: GraphModule, lowered: Program, options: Options, overrides: Overrides) -> AtenProgram:
    if options.autotune:
        scheduler, variants = partial(schedule_program, lowered, CPU), [variant.name for variant in VARIANTS]
        schedule, built = autotune(scheduler, build_cpp, variants, overrides, machine=torch.get_num_threads())
    else:
        schedule = schedule_program(lowered, CPU, overrides)
        built = build_cpp(schedule)
    return AtenProgram(graph, options, built, plan_host(schedule, built.launches))


def _reason_to_interpret(graph: GraphModule, options: Options) -> str | None:
    values = (node.meta.get("val") for node in graph.graph.nodes)
    devices = {value.device.type for value in values if isinstance(value, torch.Tensor)}
    if others := devices - {"cpu"}:
        return f"no kernels are generated for {', '.join(sorted(others))} tensors"
    if find_compiler() is None:
        _warn_once(f"{missing_compiler_message()}. Until then graphs run on ATen, without generated kernels")
        return "there is no C++ compiler"
    return None


_warned: set[str] = set()


def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, CompilerWarning, stacklevel=2)


def _is_ours_to_lay_out(output: Operand, region: Region) -> bool:
    return output.need == "any" and not region.buffer.array.opaque and region.strides != output.strides
