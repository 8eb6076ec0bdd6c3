"""Exports every INFERENCE workload, and compares it with eager in a new process that has an empty PATH.

`python -m tests.sweeps.export_workloads [--dynamic] [NAME ...]`. With `--dynamic`, the batch is marked, and so is
the length of a text.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import compiler
from benchmarks.workloads import INFERENCE
from tests.agreement import assert_agrees

ELSEWHERE = """
import sys, torch, compiler
model = compiler.load("model.so")
torch.save([model(x) for x in torch.load("inputs.pt")], "outputs.pt")
assert not {"transformers", "torchvision", "benchmarks"} & set(sys.modules)
"""


def in_float64(name, x):
    torch.manual_seed(0)
    function, _ = INFERENCE[name]()
    modules = [function] if isinstance(function, torch.nn.Module) else [c.cell_contents for c in function.__closure__]
    for module in modules:
        module.double()
    return function(x.double() if x.is_floating_point() else x)


@torch.no_grad()
def check(name, dynamic, folder):
    torch.manual_seed(0)
    function, (x,) = INFERENCE[name]()
    inputs = [x.flip(0)]
    if dynamic:
        is_text = x.ndim == 2
        compiler.mark_dynamic(x, (0, 1) if is_text else 0)
        inputs += [x[:1], x[:1, :1], torch.cat([x, x])[:3, :37]] if is_text else [x[:1], x[:3]]
    started = time.perf_counter()
    path = compiler.export(function, (x,), path=folder / "model.so")
    seconds = time.perf_counter() - started
    torch.save(inputs, folder / "inputs.pt")
    environment = os.environ | {"PATH": "", "PYTHONPATH": str(Path(compiler.__file__).parent.parent)}
    subprocess.run([sys.executable, "-c", ELSEWHERE], cwd=folder, env=environment, check=True)
    for given, result in zip(inputs, torch.load(folder / "outputs.pt"), strict=True):
        assert_agrees(result, function(given), lambda given=given: in_float64(name, given))
    operators = ", ".join(compiler.load(path).metadata["operators"]) or "none"
    print(f"{name} agrees: exported in {seconds:.1f} s, {os.path.getsize(path) / 1e6:.1f} MB, ATen ops: {operators}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--dynamic", action="store_true")
    arguments = parser.parse_args()
    for name in arguments.names or INFERENCE:
        with tempfile.TemporaryDirectory() as folder:
            check(name, arguments.dynamic, Path(folder))


if __name__ == "__main__":
    main()
