"""Compile time and memory against the size of the graph, as a chain and as independent branches."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import torch

import compiler
from benchmarks.fresh_process import peak_bytes
from benchmarks.turns import seconds_of

SIZES = (300, 3_000, 30_000)


def chain(x: torch.Tensor, ops: int) -> torch.Tensor:
    for _ in range(ops // 3):
        x = (x * 0.9 + 0.1).tanh()
    return x


def branches(x: torch.Tensor, ops: int) -> list[torch.Tensor]:
    return [(x * (1 + branch) + 0.1).tanh() for branch in range(ops // 3)]


def rows() -> Iterator[dict[str, Any]]:
    for shape in ("chain", "branches"):
        previous = None
        for ops in SIZES:
            with tempfile.TemporaryDirectory() as cache:
                command = [sys.executable, "-m", __name__, shape, str(ops)]
                done = subprocess.run(
                    command, check=True, stdout=subprocess.PIPE, env=os.environ | {"COMPILER_CACHE_DIR": cache}
                )
            seconds, peak = json.loads(done.stdout)
            row = {"model": f"{shape} of {ops:,}", "seconds": seconds, "MB": peak / 1e6}
            if previous:
                row |= {"time growth": seconds / previous[0], "memory growth": peak / previous[1]}
            previous = seconds, peak
            yield row


def _child(shape: str, ops: int) -> None:
    function, x = globals()[shape], torch.randn(64)
    compiler.compile(lambda x: x.cos() + 1)(x)
    fast, times = compiler.compile(function, fullgraph=True), []
    peak = peak_bytes(lambda: times.append(seconds_of(lambda: fast(x, ops))))
    torch.testing.assert_close(fast(x, ops), function(x, ops))
    assert compiler.report(fast).table("graphs")[0]["kernels"]
    print(json.dumps([times[0], peak]))


if __name__ == "__main__":
    _child(sys.argv[1], int(sys.argv[2]))
