"""Joins a compiled forward graph to autograd, and compiles its backward graphs when they are first asked for."""

import functools
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import fx

from compiler.bridge.dispatcher import without_modes
from compiler.bridge.generators import RandomState
from compiler.bridge.symbolic import guard_count
from compiler.bridge.tracing_fakes import forward_of
from compiler.driver.backends.aten import on_aten
from compiler.driver.instruments import logs
from compiler.driver.instruments.calls import compiling
from compiler.driver.instruments.collector import collector_paused
from compiler.driver.pipeline.chip_graphs import ChipGraphs
from compiler.driver.pipeline.program import Runnable, compile_aten
from compiler.graph.extract import ancestors
from compiler.graph.functional import Functional
from compiler.graph.interpreter import Interpreter
from compiler.graph.joint import Joint, Request
from compiler.graph.rows import node_rows
from compiler.graph.symbols import template
from compiler.graph.unsupported import Unsupported
from compiler.records.errors import CompilerWarning
from compiler.records.history import GraphLog
from compiler.records.options import Options
from compiler.records.reasons import CATALOGUE
from compiler.records.tables import Row
from compiler.runtime.admission import Layout
from compiler.runtime.autograd_nodes import DifferentiableGraph
from compiler.runtime.backward import CompiledBackward, CompiledBackwards
from compiler.runtime.boundary import Run
from compiler.runtime.rerun import EagerBackward


@dataclass(frozen=True)
class Training:
    captured: fx.GraphModule
    functional: Functional
    joint: Joint
    orders: dict[int, tuple[int, ...]]  # the layouts that the back end chose for what the forward graph saves
    random_state: Callable[[], RandomState] | None  # if the graph draws
    options: Options
    log: GraphLog
    for_chip: ChipGraphs | None
    _changes: dict[str, Row] = field(default_factory=dict)  # rows of `uncompiled`

    def around(self, forward: Run) -> Run:
        joint, boundary = self.joint, self.functional.boundary
        compiled, result_count = CompiledBackwards(self._compile_backward), len(self.functional.planner.results)
        return DifferentiableGraph(
            forward,
            result_count,
            joint.roots,
            joint.saved,
            joint.input_positions,
            boundary.symbols,
            compiled,
            self._eager(),
            self._note_change,
        )

    def _note_change(self, label: str) -> None:
        if label not in self._changes:
            reason = f"a custom Function's backward reads {label}, which changed after the forward pass"
            cells = {"function": self.log.row["function"], "reason": reason, "hint": CATALOGUE["late"].hint}
            self._changes[label] = self.log.add("uncompiled", **cells, calls=0, kind="late")
        self._changes[label]["calls"] += 1

    def _eager(self) -> EagerBackward:
        boundary, trace, joint = self.functional.boundary, self.functional.trace, self.joint
        changed = sorted({*boundary.written, *(position for position, _ in boundary.reshapes)})
        needed = ancestors(result.node for result in self.functional.planner.results if result.tensor is not None)
        steady = [given.position for given in trace.inputs if given.node in needed and given.position not in changed]
        forward, state = forward_of(self.captured), self.random_state or tuple
        saved = {item.index for item in joint.saved if item.source != "result"}
        return EagerBackward(forward, joint.roots, joint.input_positions, steady, changed, saved, state)

    def _compile_backward(self, request: Request) -> CompiledBackward | None:
        with compiling(self.log, "backward"), collector_paused():
            return self._backward_for(request)

    def _backward_for(self, request: Request) -> CompiledBackward | None:
        started = time.perf_counter()
        try:
            backward = self.joint.backward(request, self.orders)
        except Unsupported as reason:
            self._note_uncompiled(str(reason))
            return None
        log = self.log.backward()
        log.provide("nodes", lambda: node_rows(backward.module, "backward"))
        if self.for_chip is not None:
            self.for_chip.attach_backward(backward.module, request, log)
        program = self._build(backward.module, log)
        log.row["seconds"] = time.perf_counter() - started
        layouts = template(backward.layouts)
        return CompiledBackward(
            program,
            on_aten(backward.module, log, "a saved tensor has another shape, dtype or device than when it was saved"),
            backward.needs,
            functools.lru_cache(1)(lambda *values: [each and Layout(*each) for each in layouts(dict(values))]),
            [*map(self.joint.is_private, backward.needs), *[True] * len(request.defined)],
        )

    def _build(self, module: fx.GraphModule, log: GraphLog) -> Runnable:
        """The forward pass has run and its guards are fixed, so whatever goes wrong here, the graph must run."""
        fake_mode = self.functional.trace.fake_mode
        guards = guard_count(fake_mode)
        try:
            with without_modes():
                program = compile_aten(module, self.options, log)
        except Exception as error:
            reason = str(Unsupported.because("a fault in the compiler", error))
            logs.logger("faults").info("in the backward graph of %s", log.row["function"], exc_info=error)
            advice = "Please report it in the project's issue tracker, with the output of COMPILER_LOGS=faults"
            message = f"the backward graph of {log.row['function']} runs on ATen because of {reason}. {advice}."
            warnings.warn(message, CompilerWarning, stacklevel=1)
        else:
            if guard_count(fake_mode) == guards:
                return program
            reason = "kernels for this backward pass would assume more about the sizes than the forward pass checks"
        self._note_uncompiled(reason)
        return Interpreter(module)

    def _note_uncompiled(self, reason: str) -> None:
        self.log.add("uncompiled", function=self.log.row["function"], reason=reason, calls=None, kind="backward")
