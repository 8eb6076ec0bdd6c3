"""Compile time against the size of a graph, as a chain and as independent branches, and against a model's depth."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

import compiler
from benchmarks.fresh_process import peak_bytes
from benchmarks.turns import seconds_of

SIZES = (300, 3_000, 30_000)
FEW_LAYERS, MANY_LAYERS = 4, 32
WIDTH, TOKENS = 256, 32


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
            seconds, peak = _with_empty_caches(shape, str(ops))
            row = {"model": f"{shape} of {ops:,}", "seconds": seconds, "MB": peak / 1e6}
            if previous:
                row |= {"time growth": seconds / previous[0], "memory growth": peak / previous[1]}
            previous = seconds, peak
            yield row


def layer_rows() -> Iterator[dict[str, Any]]:
    """The first call of a model with few like layers and with many, each in a new process with empty caches."""
    for mode in ("inference", "training"):
        for model in ("llama", "bert", "stack"):
            few, many = (_with_empty_caches(model, str(layers), mode) for layers in (FEW_LAYERS, MANY_LAYERS))
            name = model if mode == "inference" else f"{model}_train"
            yield {"model": name, f"{FEW_LAYERS} layers s": few, f"{MANY_LAYERS} layers s": many, "growth": many / few}


def _with_empty_caches(*arguments: str) -> Any:
    with tempfile.TemporaryDirectory() as cache:
        command, environment = [sys.executable, "-m", __name__, *arguments], os.environ | {"COMPILER_CACHE_DIR": cache}
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, env=environment).stdout)


def _layered(name: str, layers: int) -> tuple[nn.Module, torch.Tensor]:
    if name == "stack":
        blocks = (
            nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))
            for _ in range(layers)
        )
        return nn.Sequential(*blocks), torch.randn(TOKENS, WIDTH)
    import transformers

    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_attention_heads": 4, "vocab_size": 1000}
    config = transformers.AutoConfig.for_model(name, num_hidden_layers=layers, **sizes)
    return transformers.AutoModel.from_config(config), torch.arange(TOKENS)[None]


def _first_call(name: str, layers: int, trains: bool) -> None:
    """Prints what the first call takes beyond a later one."""
    model, x = _layered(name, layers)

    def step(function: nn.Module) -> None:
        result = function(x)
        if trains:
            (result if isinstance(result, torch.Tensor) else result[0]).sum().backward()

    with torch.set_grad_enabled(trains):
        step(model.train(trains))
        compiler.compile(lambda x: x.cos() + 1)(torch.randn(64))
        fast = compiler.compile(model, fullgraph=True)
        first, later = (seconds_of(lambda: step(fast)) for _ in range(2))
    report = compiler.report(fast)
    assert report.table("graphs")[0]["kernels"] and not report.table("uncompiled")
    print(first - later)


def _child(shape: str, ops: int) -> None:
    function, x = globals()[shape], torch.randn(64)
    compiler.compile(lambda x: x.cos() + 1)(x)
    fast, times = compiler.compile(function, fullgraph=True), []
    peak = peak_bytes(lambda: times.append(seconds_of(lambda: fast(x, ops))))
    torch.testing.assert_close(fast(x, ops), function(x, ops))
    assert compiler.report(fast).table("graphs")[0]["kernels"]
    print(json.dumps([times[0], peak]))


if __name__ == "__main__":
    if sys.argv[3:]:
        _first_call(sys.argv[1], int(sys.argv[2]), trains=sys.argv[3] == "training")
    else:
        _child(sys.argv[1], int(sys.argv[2]))
