"""`python -m benchmarks.random_kernels [--seeds FIRST STOP]`: seeded random kernels, beside Inductor."""

import argparse
import functools
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import compiler
from benchmarks import peers
from benchmarks.cases import Case
from benchmarks.kernel_recipes import Recipe, draw
from benchmarks.tables import Table
from benchmarks.turns import by_turns
from tests.agreement import assert_agrees

SEEDS = range(200)
SECONDS = 0.2  # for each kernel
WEAK = 0.9  # times Inductor's speed
WORST_SHOWN = 10


def checked(recipe: Recipe, device: str = "cpu") -> tuple[Case, Callable]:
    """The kernel, and our compilation of it, which agrees with eager."""
    case = Case(f"kernel_{recipe.seed}", recipe.function(), recipe.arguments(device))
    function = peers.ours(case, dynamic=False)
    wide = (each.double() if each.is_floating_point() else each for each in case.args)
    assert_agrees(function(*case.args), case.function(*case.args), lambda: recipe.function(in_float64=True)(*wide))
    report = compiler.report(function)
    assert report.table("graphs") and not report.table("uncompiled"), f"not compiled: {recipe}"
    return case, function


def rows(device: str = "cpu", seconds: float = SECONDS, seeds: Iterable[int] = SEEDS) -> Iterator[dict[str, Any]]:
    for recipe in map(draw, seeds):
        case, ours = checked(recipe, device)
        calls = {"inductor": peers.inductor(case), "ours": ours}
        times = by_turns({name: functools.partial(call, *case.args) for name, call in calls.items()}, seconds)
        yield {
            "seed": recipe.seed,
            **{f"{name} µs": 1e6 * time for name, time in times.items()},
            "vs Inductor": times["inductor"] / times["ours"],
            "kernel": f"`{recipe}`",
        }


def summary(measured: Sequence[dict[str, Any]]) -> dict[str, Any]:
    ratios = [row["vs Inductor"] for row in measured]
    quartiles = statistics.quantiles(ratios, method="inclusive") if len(ratios) > 1 else ratios * 3
    return {
        "kernels": len(ratios),
        "vs Inductor": statistics.geometric_mean(ratios),
        **dict(zip(("lower quartile", "median", "upper quartile"), quartiles)),
        f"under {WEAK}": sum(ratio < WEAK for ratio in ratios),
    }


def measure(
    device: str = "cpu", seconds: float = SECONDS, seeds: Iterable[int] = SEEDS
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Rows of two tables: the summary, and the worst kernels."""
    measured = []
    for row in rows(device, seconds, seeds):
        print(f"seed {row['seed']}: {row['vs Inductor']:.2f}", file=sys.stderr, flush=True)
        measured.append(row)
    yield "random kernels", summary(measured)
    for row in sorted(measured, key=lambda row: row["vs Inductor"])[:WORST_SHOWN]:
        yield "the worst random kernels", row


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.random_kernels", description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=(SEEDS.start, SEEDS.stop), metavar=("FIRST", "STOP"))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the least time for each kernel")
    parser.add_argument("--caches", type=Path, help="keep the disk caches here")
    arguments = parser.parse_args(argv)
    if not (seeds := range(*arguments.seeds)):
        parser.error("--seeds names no seed: STOP must be above FIRST")
    tables: dict[str, Table] = {}
    with tempfile.TemporaryDirectory(prefix="compile-explorer-bench-") as scratch:
        peers.use_caches(arguments.caches or Path(scratch))
        for name, row in measure(arguments.device, arguments.seconds, seeds):
            tables.setdefault(name, Table(name)).rows.append(row)
    print(*(table.markdown() for table in tables.values()), sep="\n")


if __name__ == "__main__":
    main()
