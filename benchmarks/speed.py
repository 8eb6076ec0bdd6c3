"""Run time and first-call time of the workloads, beside eager and Inductor."""

import functools
from collections.abc import Callable
from typing import Any

from torch.utils.flop_counter import FlopCounterMode

import compiler
from benchmarks import peers
from benchmarks.cases import Case
from benchmarks.turns import by_turns, seconds_of
from benchmarks.workloads import KERNELS
from compiler.toolchain.timing import memory_bandwidth, peak_flops

# Once for a run, and for long enough to outlast a neighbour on a shared core: in 0.1 s the peak has come out at half.
_bandwidth = functools.cache(lambda: memory_bandwidth(budget_seconds=3))
_peak = functools.cache(lambda: peak_flops(budget_seconds=3))


def against_inductor(case: Case, seconds: float) -> tuple[dict[str, Any], dict[str, Any]]:
    """A row of run times and a row of first-call times."""
    functions = {"eager": case.function, "inductor": peers.inductor(case), "ours": peers.ours(case)}
    steps = {name: case.step(function) for name, function in functions.items()}
    steps["eager"]()
    first = {name: seconds_of(steps[name]) for name in ("ours", "inductor")}
    _check(case, functions["ours"])
    times = by_turns(steps, seconds)
    row = {"model": case.name, **{f"{name} ms": 1e3 * time for name, time in times.items()}}
    row |= {"vs eager": times["eager"] / times["ours"], "vs Inductor": times["inductor"] / times["ours"]}
    if case.args[0].is_cpu:
        row |= _share_of_the_machine(case, functions["ours"], times["ours"])
    return row, {
        "model": case.name,
        "inductor s": first["inductor"],
        "ours s": first["ours"],
        "vs Inductor": first["inductor"] / first["ours"],
    }


def frozen(case: Case, seconds: float) -> dict[str, Any]:
    functions = {"inductor": peers.inductor(case, freeze=True), "ours": peers.ours(case, freeze=True)}
    if case.args[0].is_cpu:
        functions |= peers.onnx_runtimes(case)
    _check(case, functions["ours"])
    times = by_turns({name: case.step(function) for name, function in functions.items()}, seconds)
    best = min(time for name, time in times.items() if name != "ours")
    return {
        "model": case.name,
        **{f"{name} ms": 1e3 * t for name, t in times.items()},
        "vs the best": best / times["ours"],
    }


def dynamic(case: Case, seconds: float) -> dict[str, Any]:
    functions = {"static": peers.ours(case, dynamic=False), "dynamic": peers.ours(case, dynamic=True)}
    _check(case, functions["dynamic"])
    times = by_turns({name: case.step(function) for name, function in functions.items()}, seconds)
    return {
        "model": case.name,
        **{f"{name} ms": 1e3 * t for name, t in times.items()},
        "vs static": times["static"] / times["dynamic"],
    }


def _check(case: Case, function: Callable) -> None:
    case.check(function)
    report = compiler.report(function)
    assert report.table("kernels") and not report.table("uncompiled"), f"{case.name} was not compiled"


def _share_of_the_machine(case: Case, function: Callable, seconds: float) -> dict[str, float]:
    if case.name in KERNELS:
        moved = sum(
            row["bytes"] * row["launches"] for row in compiler.report(function).table("kernels") if not row["graph"]
        )
        return {"% of bandwidth": 100 * moved / seconds / _bandwidth()}
    with FlopCounterMode(display=False) as counter:
        case.step(case.function)()
    return {"% of peak FLOP/s": 100 * counter.get_total_flops() / seconds / _peak()}
