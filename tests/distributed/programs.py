"""Small programs with collectives, each run in eager and compiled. `training.py` runs them on each rank.

Each rank writes the numbers that a program gave, and how many collectives it took, to FOLDER/<name>.rank<number>.json.
"""

import contextlib
import json

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import compiler


def rows(step):
    """Rank 1 alone changes its batch size, and so recompiles."""
    count = 6 if step == 1 and dist.get_rank() == 1 else 4
    return torch.randn(count, 8, generator=torch.Generator().manual_seed(10 * step + dist.get_rank()))


def explicit_collectives(compile):
    @compile
    def step(x):
        total = x.exp().sum(0)
        dist.all_reduce(total)
        largest = (total * dist.get_rank()).tanh()
        work = dist.all_reduce(largest, dist.ReduceOp.MAX, async_op=True)
        parts = [torch.empty(8), torch.empty(8)]
        dist.all_gather(parts, x.mean(0))
        work.wait()
        return functional.all_reduce(largest + parts[0] - parts[1], "sum", dist.group.WORLD) * 2

    return [step(rows(number)) for number in range(3)]


def an_error_after_a_collective(compile):
    @compile
    def step(x, index):
        total = x.sum(0)
        dist.all_reduce(total)
        return total[index] + 1

    results = []
    for index in (1, 99 * dist.get_rank(), 2):
        with contextlib.suppress(IndexError):
            results.append(step(rows(0), torch.tensor([index])))
    return results


def collectives_in_another_order(compile):
    """Each rank names the other, so the two orders fit together. The explorer cannot know that."""

    @compile
    def exchange(x):
        mine, theirs, other = x.relu(), torch.empty_like(x), 1 - dist.get_rank()
        if dist.get_rank() == 0:
            dist.send(mine, other)
            dist.recv(theirs, other)
            return mine + theirs
        dist.recv(theirs, other)
        dist.send(mine, other)
        return mine * theirs

    return [exchange(rows(0))]


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.used, self.spare = nn.BatchNorm1d(8), nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        y = self.used(self.norm(x)).tanh()
        return self.spare(y) if dist.get_rank() == 0 else y


def ddp_with_buffers_unused_weights_and_no_sync(compile):
    model = compile(DistributedDataParallel(Branches(), find_unused_parameters=True))
    with model.no_sync():
        model(rows(0)).square().sum().backward()
    model(rows(1)).square().sum().backward()
    model(rows(2)).square().sum().backward()
    return [each.grad for each in model.parameters()] + [model.module.norm.running_var]


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return x + self.linear(x).sin()


def stack(count):
    return nn.Sequential(*(Layer() for _ in range(count)))


def sharded(model, **options):
    for module in (*model.children(), model):
        fully_shard(module, **options)
    return model


def gradients(model, call):
    for step in range(2):
        call(rows(step)).float().square().mean().backward()
    return [each.grad.full_tensor() for each in model.parameters()]


def more_sharded_layers_than_the_recompile_limit(compile):
    model = compile(sharded(stack(12)))
    return gradients(model, model)


def sharded_layers_compiled_one_by_one(compile):
    model = sharded(nn.Sequential(*map(compile, stack(2))))
    return gradients(model, model)


def checkpoints_of_sharded_layers(compile):
    model = sharded(stack(2))
    fast = compile(lambda x: checkpoint(model, x.cos(), use_reentrant=False).exp())
    return gradients(model, fast)


def sharded_in_mixed_precision(compile):
    model = compile(sharded(stack(2).double(), mp_policy=MixedPrecisionPolicy(param_dtype=torch.float32)))
    return gradients(model, model)


def a_whole_sharded_step(compile):
    model = sharded(stack(2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    @compile
    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return [step(rows(number)) for number in range(3)]


PROGRAMS = (
    explicit_collectives,
    an_error_after_a_collective,
    collectives_in_another_order,
    ddp_with_buffers_unused_weights_and_no_sync,
    more_sharded_layers_than_the_recompile_limit,
    sharded_layers_compiled_one_by_one,
    checkpoints_of_sharded_layers,
    sharded_in_mixed_precision,
    a_whole_sharded_step,
)


def observe(program, compile):
    torch.manual_seed(0)
    before = dist.group.WORLD._get_sequence_number_for_group()
    numbers = torch.cat([result.flatten().double() for result in program(compile)]).tolist()
    return {"numbers": numbers, "collectives": dist.group.WORLD._get_sequence_number_for_group() - before}


def run_all(folder):
    for program in PROGRAMS:
        compiled = []

        def compile(model, compiled=compiled):
            compiled.append(compiler.compile(model))
            return compiled[-1]

        seen = {"eager": observe(program, lambda model: model), "ours": observe(program, compile)}
        stem = f"{program.__name__}.rank{dist.get_rank()}"
        (folder / f"{stem}.json").write_text(json.dumps(seen))
        compiler.report(compiled[0]).save(folder / f"{stem}.report.json")
