"""A training step on several ranks of this machine, under DDP or FSDP, beside eager.

`measure` starts the workers with torchrun. Only they run `main`, and only they start a process group.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import compiler
from benchmarks.cases import Case
from benchmarks.sharding import shard_by_class, shard_by_size
from benchmarks.turns import seconds_of

STRATEGIES = ("ddp", "fsdp-by-class", "fsdp-by-size")
SMALLEST_SHARDED_UNIT = 1_000_000  # parameters
FEWEST_ROUNDS = 2


def measure(name: str, strategy: str, ranks: int, device: str, seconds: float) -> dict[str, Any]:
    """The row that rank 0 measures. The ranks share this machine's cores, and the disk cache."""
    environment = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // ranks)), "GLOO_SOCKET_IFNAME": "lo"}
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    with tempfile.TemporaryDirectory() as folder:
        row = Path(folder, "row.json")
        worker = ["-m", __name__, name, strategy, device, str(seconds), str(row)]
        command = [*launcher, f"--nproc-per-node={ranks}", *worker]
        subprocess.run(command, env=os.environ | environment, stdout=sys.stderr, check=True)
        return json.loads(row.read_text())


class _Whole(nn.Module):
    """A workload's function as a module, which is what DDP and FSDP wrap."""

    def __init__(self, case: Case) -> None:
        super().__init__()
        self.parts, self.function = nn.ModuleList(case.modules), case.function

    def forward(self, *args: torch.Tensor) -> torch.Tensor:
        return self.function(*args)


def _wrapped(case: Case, strategy: str) -> nn.Module:
    model = _Whole(case)
    if strategy == "ddp":
        return DistributedDataParallel(model)
    if strategy == "fsdp-by-size":
        return shard_by_size(model, SMALLEST_SHARDED_UNIT)
    stacks = (module for module in model.modules() if isinstance(module, nn.ModuleList | nn.Sequential))
    layers = Counter(type(layer) for stack in stacks for layer in stack if any(True for _ in layer.children()))
    return shard_by_class(model, (layers.most_common(1)[0][0],))


def _step(model: nn.Module, case: Case) -> Callable[[], torch.Tensor]:
    def step() -> torch.Tensor:
        model.zero_grad()
        loss = model(*case.args)
        loss.backward()
        return loss.detach()

    return step


def _by_turns_in_step(steps: dict[str, Callable[[], object]], seconds: float, device: str) -> dict[str, float]:
    """Every rank must take the same number of steps, so they agree on when to stop."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for done in itertools.count(1):
        for name in itertools.chain.from_iterable(itertools.permutations(steps)):
            dist.barrier()
            times[name].append(seconds_of(steps[name]))
        spent = torch.tensor(sum(map(sum, times.values())), device=device)
        dist.broadcast(spent, 0)
        if done >= FEWEST_ROUNDS and spent >= seconds:
            break
    return {name: statistics.median(each) for name, each in times.items()}


def _row(name: str, strategy: str, device: str, seconds: float) -> dict[str, Any]:
    plain, compiled = Case.build(name, device), Case.build(name, device)
    fast = compiler.compile(_wrapped(compiled, strategy), name=name)
    steps = {"eager": _step(_wrapped(plain, strategy), plain), "ours": _step(fast, compiled)}
    first = seconds_of(steps["ours"])
    torch.testing.assert_close(steps["ours"](), steps["eager"](), rtol=0.02, atol=0)  # dropout draws differently
    report = compiler.report(fast)
    assert report.table("kernels") and not report.table("uncompiled"), f"{name} was not compiled"
    times = _by_turns_in_step(steps, seconds, device)
    row = {"model": name, "strategy": strategy, "ranks": dist.get_world_size()}
    row |= {f"{contender} ms": 1e3 * time for contender, time in times.items()}
    return row | {"vs eager": times["eager"] / times["ours"], "first step s": first}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("strategy", choices=STRATEGIES)
    parser.add_argument("device")
    parser.add_argument("seconds", type=float)
    parser.add_argument("row", type=Path)
    arguments = parser.parse_args()
    device = "cpu"
    if arguments.device.startswith("cuda"):
        device = f"cuda:{os.environ['LOCAL_RANK']}"
        torch.cuda.set_device(device)
    dist.init_process_group("gloo" if device == "cpu" else "nccl")
    try:
        row = _row(arguments.name, arguments.strategy, device, arguments.seconds)
        if dist.get_rank() == 0:
            arguments.row.write_text(json.dumps(row))
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
