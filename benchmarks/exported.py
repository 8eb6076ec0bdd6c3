"""Exported libraries beside `freeze=True` and eager."""

import os
import tempfile
import time
from typing import Any

import compiler
from benchmarks import peers
from benchmarks.cases import Case
from benchmarks.turns import by_turns


def against_frozen(case: Case, seconds: float) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        path = compiler.export(case.function, case.args, path=os.path.join(folder, "model.so"))
        written = time.perf_counter()
        library = compiler.load(path)
        costs = {"export s": written - started, "load s": time.perf_counter() - written}
        costs["MB"] = os.path.getsize(path) / 1e6
    case.check(library)
    functions = {"eager": case.function, "frozen": peers.ours(case, freeze=True), "exported": library}
    times = by_turns({name: case.step(function) for name, function in functions.items()}, seconds)
    row = {"model": case.name, **{f"{name} ms": 1e3 * each for name, each in times.items()}}
    return row | {f"vs {name}": times[name] / times["exported"] for name in ("eager", "frozen")} | costs
