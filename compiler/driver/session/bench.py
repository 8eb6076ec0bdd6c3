"""Times graph calls: op by op in eager, compiled, and each launch inside the compiled run."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from compiler.codegen.host.program import Launch
from compiler.driver.backend import AtenProgram
from compiler.driver.session.calls import GraphCall, clones
from compiler.records.history import History
from compiler.runtime.host import load_host
from compiler.schedule.kernel import Call, Step
from compiler.toolchain.timing import measure

# For each side of a comparison. Two rounds by turns, so that a noisy moment falls on both.
BUDGET_SECONDS = 0.1
ROUNDS = 2
RUNS_FOR_STEP_TIMES = 5


def time_call(call: GraphCall, history: History) -> tuple[float, float]:
    """Seconds in eager and compiled, backward included if one has been compiled. Fills in the time of each step."""
    trains = any(row.get("forward") == call.entry.graph for row in history.rows("graphs"))
    with call.replaying():
        eager, compiled = (_repeatable(function, call, trains) for function in (call.captured.forward, call.run))
        with watching(history) as seen:
            compiled()
        times = [[measure(each, BUDGET_SECONDS / ROUNDS) for each in (eager, compiled)] for _ in range(ROUNDS)]
        with torch.no_grad():
            for program, inputs in seen.items():
                _time_steps(program, inputs)
    eager_seconds, compiled_seconds = map(min, zip(*times))
    return eager_seconds, compiled_seconds


@contextmanager
def watching(history: History) -> Iterator[dict[AtenProgram, list[Any]]]:
    """Collects clones of what each compiled ATen graph is given."""
    seen: dict[AtenProgram, list[Any]] = {}
    programs = list(history.programs.values())
    for program in programs:
        program.observers.append(lambda inputs, program=program: seen.setdefault(program, clones(_detached(inputs))))
    try:
        yield seen
    finally:
        for program in programs:
            program.observers.pop()


def _detached(values: Sequence[Any]) -> list[Any]:
    return [value.detach() if isinstance(value, torch.Tensor) else value for value in values]


def _repeatable(function: Callable[..., Sequence[Any]], call: GraphCall, trains: bool) -> Callable[[], None]:
    def step(inputs: list[Any]) -> None:
        outputs = [each for each in function(*inputs) if isinstance(each, torch.Tensor) and each.requires_grad]
        if trains and outputs:
            roots = [output for output in outputs if output.dim() == 0] or outputs  # a loss, if there is one
            wanted = [each for each in inputs if isinstance(each, torch.Tensor) and each.requires_grad]
            torch.autograd.grad(roots, wanted, [torch.ones_like(root) for root in roots], allow_unused=True)

    inputs = clones(call.inputs)
    before = _identities(inputs)
    step(inputs)
    if _identities(inputs) == before:
        return lambda: step(inputs)
    return lambda: step(clones(call.inputs))  # it reshapes an input or extends its history, so cannot run on it twice


def _identities(inputs: list[Any]) -> list[Any]:
    return [(each.shape, each.stride(), each.grad_fn) for each in inputs if isinstance(each, torch.Tensor)]


def _time_steps(program: AtenProgram, inputs: list[Any]) -> None:
    """Run the host program with a clock around each launch and call, which then meet the caches as they really do."""
    steps = [
        each.step if isinstance(each, Launch) else each
        for each in program.host.instructions
        if isinstance(each, Launch | Call)
    ]
    elapsed: list[float] = []

    def clocked(function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            elapsed.append(time.perf_counter() - start)
            return result

        return run

    targets = {id(step.call.target) for step in steps if isinstance(step, Call)}
    constants = {
        name: clocked(each) if id(each) in targets else each for name, each in program.python.constants.items()
    }
    functions = {name: clocked(function) for name, function in program.built.functions.items()}
    run = load_host(replace(program.python, constants=constants), functions, [], from_list=False)
    samples: dict[Step, list[float]] = defaultdict(list)
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        for _ in range(RUNS_FOR_STEP_TIMES):
            elapsed.clear()
            run(*inputs)
            for step, seconds in zip(steps, elapsed, strict=True):
                samples[step].append(seconds)
    medians = {step: statistics.median(each) for step, each in samples.items()}
    program.built.call_seconds.update({step: seconds for step, seconds in medians.items() if isinstance(step, Call)})
    for function in program.built.kernels:
        ran = [medians[kernel] for kernel in function.kernels if kernel in medians]
        if ran and function.target != "interpreter":  # the interpreter's time says nothing about the kernel
            function.seconds = statistics.mean(ran)
