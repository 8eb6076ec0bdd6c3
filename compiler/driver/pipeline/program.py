"""From a functional ATen graph to something that runs: lower, schedule, build, launch."""

import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial

import torch
from torch.fx import GraphModule

from compiler.codegen.host.program import HostProgram, plan_host
from compiler.codegen.host.python import PythonHost, write_python
from compiler.driver.backends.aten import Aten, on_aten
from compiler.driver.backends.built import Built, BuiltKernel
from compiler.driver.backends.protocol import KernelBackend
from compiler.driver.backends.registry import backend_for
from compiler.driver.backends.triton import Triton
from compiler.driver.backends.user_kernels import add_user_kernels, user_kernels_for_chip
from compiler.driver.instruments.clock import CLOCKS
from compiler.driver.instruments.collector import collector_paused
from compiler.driver.instruments.meter import Meter
from compiler.driver.pipeline.bodies import build_with_bodies
from compiler.driver.pipeline.host_steps import HostSteps
from compiler.driver.pipeline.padding import pad_where_faster
from compiler.driver.pipeline.planned import Rehearsal, build_for_plan
from compiler.driver.pipeline.rows import record_backend, record_interpreted
from compiler.flow.constructs import Body, Construct
from compiler.graph.bodies import bodies_in
from compiler.graph.interpreter import Interpreter
from compiler.loops.program import Operand
from compiler.records.errors import CompilerWarning, ToolchainError
from compiler.records.history import GraphLog, History
from compiler.records.options import Options
from compiler.runtime.host import HostFunction, Observer, Value, load_host, load_marking_host
from compiler.schedule.bodies import flattened, with_bodies
from compiler.schedule.decisions import Overrides
from compiler.schedule.kernel import Region
from compiler.schedule.place_operands import dimension_order
from compiler.toolchain.triton_source import require_triton_for

ON_CHIP = "on_chip"  # in the `meta` of a graph of CPU tensors: the graph that the chip of `gpu=` would run


@dataclass(eq=False)
class AtenProgram:
    """A graph, compiled. `call(*inputs)` runs it; so does `run(inputs)`, which empties the list as it goes.

    Its history knows it for as long as somebody holds it, so whoever keeps one of its functions must keep it too.
    """

    graph: GraphModule
    backend: KernelBackend
    built: Built
    host: HostProgram
    observers: list[Observer] = field(default_factory=list)
    log: GraphLog | None = None  # without one it is an experiment, which no profile shows

    @property
    def options(self) -> Options:
        return self.backend.options

    @cached_property
    def python(self) -> PythonHost:
        return write_python(self.host)

    @cached_property
    def call(self) -> Callable[..., list[Value]]:
        if (launched := self._launched) is None:
            return self._load(from_list=False)
        return lambda *inputs: launched([*inputs])

    @cached_property
    def run(self) -> HostFunction:
        return self._launched or self._load(from_list=True)

    @cached_property
    def output_orders(self) -> dict[int, tuple[int, ...]]:
        """For each output that could have any layout, its dimensions from the outermost to the innermost."""
        schedule = self.host.schedule
        return {
            position: dimension_order(region.strides)
            for position, (output, region) in enumerate(zip(schedule.program.outputs, schedule.outputs))
            if isinstance(output, Operand) and isinstance(region, Region) and _is_ours_to_lay_out(output, region)
        }

    @cached_property
    def _launched(self) -> HostFunction | None:
        if self.log is not None and (chip := _planned_for(self.backend.devices, self.options)):
            return Rehearsal(self.graph, self.built, self.host, chip, self.log)
        load, observers = cache(partial(self._load, from_list=True)), self.observers
        if self.log is None or (launched := self.backend.launch(load, self.host, self.built, self.log)) is None:
            return None
        plain = load()  # which shows its inputs to the observers
        return lambda inputs: plain(inputs) if observers else launched(inputs)

    def _constructs(self, python: PythonHost) -> dict[str, Construct]:
        """The host program's branches and loops, by the names that it calls them, with their bodies compiled."""
        return {
            name: replace(value, bodies=tuple(self._bodies[body].call for body in value.bodies))
            for name, value in python.constants.items()
            if isinstance(value, Construct)
        }

    @cached_property
    def _bodies(self) -> dict[Body, "AtenProgram"]:
        return {
            body: AtenProgram(body.module, self.backend, self.built, self.host.bodies[body])
            for body in bodies_in(self.graph.graph)
        }

    def _load(self, from_list: bool) -> Callable[..., list[Value]]:
        reason = "a tensor is one of autograd's zero tensors, or is misaligned in a GPU's memory"
        functions = self.built.functions | {"sound": self.built.sound, "on_aten": on_aten(self.graph, self.log, reason)}
        python = self.python if from_list else write_python(self.host, frees_inputs=False)
        loaded = python, functions | self._constructs(python), self.observers
        metered = None
        if self.log is not None:
            steps = HostSteps(self.log, self.graph, self.host, self.built, python.sizes)
            metered = CLOCKS, Meter(steps, partial(load_marking_host, *loaded)).run
        return load_host(*loaded, from_list, metered)


Runnable = AtenProgram | Interpreter


@collector_paused()
def compile_aten(graph: GraphModule, options: Options, log: GraphLog) -> Runnable:
    if _planned_for(devices := devices_of(graph), options):
        return _recorded(build_program(graph, options, Overrides()), log)
    require_triton_for(options)
    backend = backend_for(devices, options)
    if isinstance(backend, Aten):
        kernels = _described_for_chip(graph, options, Overrides()) if options.gpu else []
        log.provide("kernels", lambda: (kernel.row() for kernel in kernels))
        return _interpreted(graph, backend, log)
    pad_where_faster(graph, backend, log)
    try:
        program = _build_with(backend, graph, Overrides())
    except ToolchainError as error:
        _warn_of_toolchain(error, log.history)
        return _interpreted(graph, Aten(options, backend.devices, "the toolchain failed"), log)
    return _recorded(program, log)


def _recorded(program: AtenProgram, log: GraphLog) -> AtenProgram:
    record_backend(program.graph, program.host, program.built, log)
    log.history.programs[log.graph] = program
    program.log = log
    return program


def build_program(graph: GraphModule, options: Options, overrides: Overrides) -> AtenProgram:
    """For experiments: the graph is on no record, and nothing takes the place of kernels that cannot be built."""
    if _planned_for(devices := devices_of(graph), options):
        triton = Triton(options, devices)
        return AtenProgram(graph, triton, *build_for_plan(graph, triton, overrides))
    backend = backend_for(devices, options)
    if isinstance(backend, Aten):
        raise ToolchainError(backend.reason)
    return _build_with(backend, graph, overrides)


def devices_of(graph: GraphModule) -> list[torch.device]:
    values = (node.meta.get("val") for node in graph.graph.nodes)
    return list(dict.fromkeys(value.device for value in values if isinstance(value, torch.Tensor)))


def _planned_for(devices: Sequence[torch.device], options: Options) -> str | None:
    return options.gpu if any(device.type == "meta" for device in devices) else None


def _build_with(backend: KernelBackend, graph: GraphModule, overrides: Overrides) -> AtenProgram:
    options, (schedule, built) = backend.options, build_with_bodies(backend, graph, overrides)
    add_user_kernels(built, flattened(schedule), options)
    if options.gpu and options.gpu not in {kernel.target for kernel in built.kernels}:
        built.for_chip = _described_for_chip(graph, options, overrides)
    return AtenProgram(graph, backend, built, plan_host(schedule, built.launches))


def _described_for_chip(graph: GraphModule, options: Options, overrides: Overrides) -> list[BuiltKernel]:
    if ON_CHIP in graph.meta:
        return build_program(graph.meta[ON_CHIP], options, overrides).built.described
    triton = Triton(options, devices_of(graph))
    schedule = flattened(with_bodies(graph, lambda each: triton.schedule(triton.lower(each), overrides)))
    generated = triton.describe(schedule)
    return generated + user_kernels_for_chip(schedule, options, generated)


def _interpreted(graph: GraphModule, backend: Aten, log: GraphLog) -> Interpreter:
    record_interpreted(graph, backend.reason, log)
    return backend.launch(graph)


_warned_of_toolchain: "weakref.WeakSet[History]" = weakref.WeakSet()


def _warn_of_toolchain(error: ToolchainError, history: History) -> None:
    if history not in _warned_of_toolchain:
        _warned_of_toolchain.add(history)
        message = f"{history.model} runs on ATen, without generated kernels: {error}"
        warnings.warn(message, CompilerWarning, stacklevel=2)


def _is_ours_to_lay_out(output: Operand, region: Region) -> bool:
    return output.need == "any" and not region.buffer.array.opaque and region.strides != output.strides
