"""Builds every kernel of every workload for each chip, and holds NVIDIA's figures to a separate run of ptxas.

python -m tests.sweeps.gpu_builds [--chips sm_90 gfx942] [WORKLOAD ...]
"""

import argparse
import sys
import tempfile
from pathlib import Path

import compiler
from benchmarks.cases import WORKLOADS, Case
from compiler.driver.triton_backend import describe_for_chip
from compiler.lowering import lower_graph
from compiler.records.options import CHIPS
from compiler.schedule import schedule_program
from compiler.schedule.target import GPU
from compiler.toolchain.chips import KNOWN_CHIPS
from tests.triton_kernels import ptxas_figures


def schedules_of(name):
    """Those of its forward and backward graphs. One trace serves all the chips."""
    case = Case.build(name)
    fast = compiler.compile(case.function, fullgraph=True)
    with case.mode():
        case.step(fast)()
    programs = list(compiler.report(fast).histories[0].programs.values())
    assert len(programs) == 1 + case.trains
    return [schedule_program(lower_graph(program.graph), GPU) for program in programs]


def fault_of(row, folder):
    if row.get("error"):
        return row["error"]
    if row["spill_bytes"]:
        return f"it spills {row['spill_bytes']} bytes with its default setting"
    if "ptx" in row and (figures := ptxas_figures(row, folder)) != (row["registers"], row["spill_bytes"]):
        return f"the row has {row['registers']} registers and no spill, but ptxas prints {figures}"
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--chips", nargs="+", choices=CHIPS, default=CHIPS)
    arguments, faults = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.workloads:
            schedules = schedules_of(name)
            for chip in arguments.chips:
                kernels = (
                    each for schedule in schedules for each in describe_for_chip(schedule, KNOWN_CHIPS[chip], None)
                )
                rows = [kernel.row() for kernel in kernels]
                for row in rows:
                    if fault := fault_of(row, Path(folder)):
                        faults += 1
                        print(f"FAULT {name} {chip} {row['name']}: {fault}")
                most, moved = max(row["registers"] or 0 for row in rows), sum(bool(row.get("sweep")) for row in rows)
                print(
                    f"{name:22}{chip:8}{len(rows):4} kernels, at most {most:3} registers, {moved} moved off a spill",
                    flush=True,
                )
    sys.exit(f"{faults} faults" if faults else 0)


if __name__ == "__main__":
    main()
