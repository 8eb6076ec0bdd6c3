"""`generate` of a pretrained language model, beside its peers: decoding, a long prompt, and the first call.

The model is downloaded on first use.
"""

import copy
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, DynamicCache

import compiler
from benchmarks import llama_cpp
from benchmarks.turns import by_turns, seconds_of
from compiler.toolchain.timing import memory_bandwidth
from tests.agreement import assert_agrees

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, NEW_TOKENS, PREFILL_TOKENS = 32, 32, 512


class Clock:
    """A streamer, which `generate` hands the prompt and then each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


@torch.no_grad()
def measure(weights: str, seconds: float, against_inductor: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """Rows for the first call, decoding and prefill. `weights` is a float dtype's name, or "int8"."""
    model = _load(weights)
    models = {"eager": model, "ours": compiler.compile(model)}
    if against_inductor:  # which takes minutes to compile
        models["inductor"] = copy.copy(model)
        models["inductor"].forward = torch.compile(model.forward)
    _token_seconds(model, new_tokens=2)  # which pages the weights in
    first = {name: seconds_of(partial(_token_seconds, each)) for name, each in models.items() if name != "eager"}
    yield "first generate", _row(weights, first, "s", lambda time: time)
    yield "decoding", _decoding(weights, models, seconds)
    prefills = {name: partial(_token_seconds, each, PREFILL_TOKENS, 1) for name, each in models.items()}
    times = by_turns(prefills, seconds)
    _check(models["ours"], model)
    yield "prefill", _row(weights, times, "ms", lambda time: 1e3 * time)


def _decoding(weights: str, models: dict[str, Any], seconds: float) -> dict[str, Any]:
    runs = {name: lambda each=each: _token_seconds(each)[1:] for name, each in models.items()}
    with tempfile.TemporaryDirectory() as folder:
        if weights == "int8" and llama_cpp.is_installed():
            llama_cpp.write_q8_0(_load("float32"), path := Path(folder, "model.gguf"))
            runs["llama.cpp"] = partial(llama_cpp.token_seconds, path, PROMPT_TOKENS, NEW_TOKENS)
        gaps: dict[str, list[float]] = {name: [] for name in runs}
        deadline = time.perf_counter() + seconds
        while not gaps["ours"] or time.perf_counter() < deadline:
            for name in (turn for peer in runs if peer != "ours" for turn in ("ours", peer, "ours")):
                gaps[name] += runs[name]()
    times = {name: statistics.median(each) for name, each in gaps.items()}
    read = sum(_stored(layer).nbytes for layer in models["eager"].modules() if isinstance(layer, nn.Linear))
    bandwidth = memory_bandwidth(budget_seconds=3)
    row = _row(weights, times, "tokens/s", lambda time: 1 / time)
    row |= {"MB a token": read / 1e6, "GB/s to read": bandwidth / 1e9}
    return row | {"% of bandwidth": 100 * read / times["ours"] / bandwidth}


def _row(weights: str, times: dict[str, float], unit: str, in_unit: Callable[[float], float]) -> dict[str, Any]:
    row = {"weights": weights, **{f"{name} {unit}": in_unit(time) for name, time in times.items()}}
    return row | {f"vs {name}": time / times["ours"] for name, time in times.items() if name != "ours"}


def _load(weights: str) -> nn.Module:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, weights.replace("int8", "bfloat16")))
    if weights == "int8":
        sys.path.append(f"{sys.prefix}/torchao")  # where `make setup` puts it
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        quantize_(model, Int8WeightOnlyConfig())
    return model


def _stored(layer: nn.Linear) -> torch.Tensor:
    return getattr(layer.weight, "qdata", layer.weight)


def _prompt(tokens: int) -> torch.Tensor:
    return torch.arange(1000, 1000 + tokens)[None]


def _token_seconds(model: Any, prompt_tokens: int = PROMPT_TOKENS, new_tokens: int = NEW_TOKENS) -> list[float]:
    """How long each new token took, with all of `generate`'s own Python."""
    clock, prompt = Clock(), _prompt(prompt_tokens)
    lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
    model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, streamer=clock, **lengths)
    return [after - before for before, after in itertools.pairwise(clock.times)]


def _check(fast: nn.Module, model: nn.Module) -> None:
    def logits(each: nn.Module) -> list[torch.Tensor]:
        cache = DynamicCache()
        return [each(_prompt(tokens), past_key_values=cache).logits for tokens in (PROMPT_TOKENS, 1)]

    def exact() -> list[torch.Tensor]:
        wide = AutoModelForCausalLM.from_pretrained(MODEL, dtype=model.dtype).double()
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Linear):
                weight = _stored(layer).double() * getattr(layer.weight, "scale", 1)
                wide.get_submodule(name).weight = nn.Parameter(weight)
        return logits(wide)

    assert_agrees(logits(fast), logits(model), exact)
    report = compiler.report(fast)
    assert report.table("kernels") and not report.table("uncompiled"), "the model was not compiled"
