"""Trains a GPT-2 in each way of combining compiled code with DDP and FSDP, beside eager. Start it with torchrun.

Each rank writes what it saw to FOLDER/<way>.rank<number>.json, and the report of its compiled code beside that.
"""

import argparse
import copy
import json
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.nn.parallel import DistributedDataParallel
from transformers.models.gpt2.modeling_gpt2 import GPT2Block

import compiler
from benchmarks import workloads
from benchmarks.sharding import shard_by_class, shard_by_size
from tests.distributed import programs

STEPS = 5
# At this step rank 1 alone gets shorter texts, and so recompiles.
ODD_STEP = 3


def ddp(model):
    return DistributedDataParallel(model)


def by_class(model):
    return shard_by_class(model, (GPT2Block,))


def by_size(model):
    return shard_by_size(model, model.config.n_embd**2 * 4)


def compile_then(wrap):
    def prepare(model):
        fast = compiler.compile(model)
        return wrap(fast), fast

    return wrap, prepare


def then_compile(wrap):
    return wrap, lambda model: (compiler.compile(wrap(model)),) * 2


WAYS = {
    "compile-of-ddp": then_compile(ddp),
    "ddp-of-compile": compile_then(ddp),
    "compile-of-fsdp": then_compile(by_class),
    "fsdp-of-compile": compile_then(by_class),
    "compile-of-fsdp-by-size": then_compile(by_size),
}


def build(size):
    """The workload keeps its float32, which our own matmul and attention serve. The tiny model is in float64."""
    torch.manual_seed(0)
    if size == "workload":
        model, ids = workloads._gpt2()
    else:
        config = transformers.GPT2Config(
            vocab_size=100,
            n_positions=32,
            n_embd=32,
            n_layer=2,
            n_head=2,
            use_cache=False,
            bos_token_id=0,
            eos_token_id=0,
        )
        model, ids = transformers.GPT2LMHeadModel(config).double(), torch.empty(2, 16)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model.train(), ids.shape


def train(model, shape):
    """The losses, and the number of collectives that the process group ran in each step."""
    group, generator = dist.group.WORLD, torch.Generator().manual_seed(dist.get_rank())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    batch = torch.randint(100, shape, generator=generator)
    losses, collectives = [], []
    for step in range(STEPS):
        ids = batch[:, :-3].contiguous() if step == ODD_STEP and dist.get_rank() == 1 else batch
        before = group._get_sequence_number_for_group()
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        collectives.append(group._get_sequence_number_for_group() - before)
    weights = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters()]
    return {"losses": losses, "collectives": collectives}, weights


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", choices=("tiny", "workload"), default="tiny")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    original, shape = build(arguments.size)
    for way, (wrap, prepare) in WAYS.items():
        eager, eager_weights = train(wrap(copy.deepcopy(original)), shape)
        model, fast = prepare(copy.deepcopy(original))
        ours, weights = train(model, shape)
        error = max((mine - theirs).abs().max().item() for mine, theirs in zip(weights, eager_weights, strict=True))
        stem = f"{way}.rank{dist.get_rank()}"
        (arguments.folder / f"{stem}.json").write_text(json.dumps({"eager": eager, "ours": ours, "weights": error}))
        compiler.report(fast).save(arguments.folder / f"{stem}.report.json")
    programs.run_all(arguments.folder)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
