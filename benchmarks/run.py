"""`python -m benchmarks.run [SECTION ...] [--only NAME ...]`: the tables of docs/performance.md."""

import argparse
import platform
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks import (
    breaks,
    decoding,
    exported,
    fresh_process,
    multiprocess,
    overhead,
    peers,
    random_kernels,
    scaling,
    speed,
)
from benchmarks.cases import WORKLOADS, Case
from benchmarks.pretrained import PRETRAINED
from benchmarks.tables import Table
from benchmarks.workloads import AUTOCAST, INFERENCE, KERNELS, TRAINING

FAMILIES = {"kernels": KERNELS, "inference": INFERENCE, "pretrained": PRETRAINED}
FAMILIES |= {"training": TRAINING, "autocast": AUTOCAST}
# The sections that measure a family's workloads in another way.
FURTHER = {
    "kernels": ("dynamic",),
    "inference": ("frozen", "exported", "dynamic", "overhead"),
    "pretrained": ("frozen",),
}
WEIGHTS = ("float32", "bfloat16", "float16", "int8")
SECTIONS = (
    *FAMILIES,
    "warm",
    "frozen",
    "exported",
    "dynamic",
    "overhead",
    "breaks",
    "scaling",
    "layers",
    "generate",
    "random",
)


def main(argv: list[str] | None = None) -> None:
    arguments = _parse(argv)
    tables: dict[str, list[dict[str, Any]]] = defaultdict(list)
    with tempfile.TemporaryDirectory(prefix="compile-explorer-bench-") as scratch:
        measure = _measure_ranks if arguments.multiprocess else _measure
        for table, row in measure(arguments, arguments.caches or Path(scratch)):
            print(f"{table}: {Table(table, [row]).markdown().splitlines()[-1]}", file=sys.stderr, flush=True)
            tables[table].append(row)
    print(f"torch {torch.__version__}, {_processor(arguments.device)}, {torch.get_num_threads()} threads\n")
    for name, rows in tables.items():
        print(Table(name, rows).markdown())
        if arguments.csv:
            Table(name, rows).write_csv(arguments.csv)


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)}; default all")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), metavar="NAME")
    parser.add_argument("--weights", nargs="+", choices=WEIGHTS, default=WEIGHTS, help="for the generate section")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=2.0, help="the least time for each comparison")
    parser.add_argument("--caches", type=Path, help="keep the disk caches here; first calls are then cold only once")
    parser.add_argument("--csv", type=Path, metavar="FOLDER", help="also write each table there")
    ranks = parser.add_argument_group("training on several ranks, in place of the sections")
    ranks.add_argument("--multiprocess", action="store_true", help="needs --ddp or --fsdp")
    ranks.add_argument("--ddp", action="store_true")
    ranks.add_argument("--fsdp", action="store_true", help="sharded by layer class, and by size")
    ranks.add_argument("--ranks", type=int, default=2)
    arguments = parser.parse_args(argv)
    if arguments.multiprocess != (arguments.ddp or arguments.fsdp):
        parser.error("--multiprocess needs --ddp or --fsdp, and they need it")
    if arguments.multiprocess and (arguments.ranks < 1 or not set(arguments.only) & set(TRAINING)):
        parser.error(f"--multiprocess needs at least one rank, and one of {', '.join(TRAINING)}")
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"unknown section {unknown.pop()!r}; choose from {', '.join(SECTIONS)}")
    if arguments.device.startswith("cuda") and not torch.cuda.is_available():
        parser.exit(0, "skipped: there is no CUDA device\n")
    arguments.sections = arguments.sections or SECTIONS
    return arguments


def _measure(arguments: argparse.Namespace, caches: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    sections, device, seconds = arguments.sections, arguments.device, arguments.seconds
    peers.use_caches(caches / "warm-up")
    peers.warm_up(device)
    for family, workloads in FAMILIES.items():
        if wanted := {family, *FURTHER.get(family, ())} & set(sections):
            for name in (name for name in workloads if name in arguments.only):
                yield from _measure_workload(name, family, wanted, arguments, caches)
    if "overhead" in sections:
        yield "a tiny call", overhead.tiny_call(device, seconds)
    if "breaks" in sections:
        yield from (("breaks", row) for row in breaks.rows(device, seconds))
    if "scaling" in sections:
        yield from (("scaling", row) for row in scaling.rows())
    if "layers" in sections:
        yield from (("like layers", row) for row in scaling.layer_rows())
    if "random" in sections:
        peers.use_caches(caches / "random")
        yield from random_kernels.measure(device)
    if "generate" in sections and device == "cpu":
        for weights in arguments.weights:
            peers.use_caches(caches / f"generate-{weights}")
            yield from decoding.measure(weights, seconds, against_inductor=weights == "bfloat16")


def _measure_workload(
    name: str, family: str, sections: set[str], arguments: argparse.Namespace, caches: Path
) -> Iterator[tuple[str, dict[str, Any]]]:
    device, seconds = arguments.device, arguments.seconds
    case = Case.build(name, device)
    peers.use_caches(caches / name)
    with case.mode():
        if family in sections:
            yield from zip((family, f"{family} first call"), speed.against_inductor(case, seconds))
        if family in sections and "warm" in arguments.sections:
            # Inductor's probes of the machine belong to warm caches too.
            shutil.copytree(caches / "warm-up" / "inductor", caches / name / "inductor", dirs_exist_ok=True)
            yield from zip(("first call with warm caches", "peak memory"), fresh_process.measure(name, device))
        if "frozen" in sections:
            peers.use_caches(caches / name)
            yield f"frozen {family}", speed.frozen(case, seconds)
        if "exported" in sections and device == "cpu":
            yield "exported libraries", exported.against_frozen(case, seconds)
        if "dynamic" in sections:
            yield "dynamic shapes", speed.dynamic(case, seconds)
        if "overhead" in sections:
            yield "guards", overhead.guards(case, seconds)


def _measure_ranks(arguments: argparse.Namespace, caches: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    strategies = [each for each in multiprocess.STRATEGIES if (arguments.ddp if each == "ddp" else arguments.fsdp)]
    for name in (name for name in TRAINING if name in arguments.only):
        peers.use_caches(caches / name)
        for strategy in strategies:
            row = multiprocess.measure(name, strategy, arguments.ranks, arguments.device, arguments.seconds)
            yield "several ranks", row


def _processor(device: str) -> str:
    if device.startswith("cuda"):
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}"


if __name__ == "__main__":
    main()
