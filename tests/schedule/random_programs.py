"""Seeded random tensor programs, as Python source: odd shapes and strides, mixed dtypes, views and writes.

Values stay small whole numbers, which every dtype holds exactly. So no comparison or tie depends on rounding,
and any difference from eager is a fault. Ops that do round give only final results.
"""

import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F

DTYPES = (*[torch.float32] * 5, torch.float64, torch.bfloat16, torch.int64, torch.int32, torch.int8, torch.bool)
SIZES = (0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 8, 12, 17, 33, 40)
LARGEST_VALUE = 100
MOST_ELEMENTS = 30_000
TRIES_PER_STEP = 30

# {a} and {b} are values, {d} and {e} dimensions of {a}, {n} its size along {d}, {k} a small number.
VIEWS = (
    "{a}.transpose({d}, {e})",
    "{a}.permute({order})",
    "{a}.unsqueeze({d})",
    "{a}.unsqueeze({d}).expand(*{a}.shape[:{d}], {k}, *{a}.shape[{d}:])",
    "{a}.select({d}, -1)",
    "{a}[{skip}{start}::{k}]",
    "{a}[{skip}:{start}]",
    "{a}.reshape({shape})",
    "{a}.flatten({d})",
    "{a}.diagonal({start}, {d}, {e})",
    "{a}.unfold({d}, {k}, 2)",
    "{a}.chunk(2, {d})[-1]",
)
EXACT = (
    "{a} + {b}",
    "{a} * {b}",
    "{a} - {b} * {k}",
    "torch.maximum({a}, {b})",
    "torch.where({a} > {start}, {a}, {b})",
    "{a} <= {b}",
    "({a} + {start}).relu()",
    "{a}.to({dtype})",
    "{a}.contiguous()",
    "{a} % {k}",
    "{a}.long() // {k}",
    "{a}.tril({start})",
    "{a} + torch.arange({a}.shape[-1])",
    "{a}.sum({d})",
    "{a}.sum(({d}, {e}), keepdim=True)",
    "{a}.sum()",
    "{a} - {a}.amax({d}, keepdim=True)",
    "{a}.min({d}).values",
    "{a}.argmax({d})",
    "({a} > 0).any({d})",
    "{a}.cumsum({d})",
    "{a}.flip({d})",
    "{a}.roll({start}, {d})",
    "{a}.repeat_interleave({k}, {d})",
    "torch.cat([{a}, {b}, {a} * 2], {d})",
    "torch.stack([{a}, {b}] * {k} * 2, {d})",
    "F.pad({a}, ({k}, {start}), value=1)",
    "F.pad({a}, (1, {k}), mode='replicate')",
    "F.max_pool2d({a}, {k}, 2, {k} // 2)",
    "{a}.index_select({d}, {b}.flatten()[:5].long() % {n})",
    "{a}.gather({d}, {a}.long() % {n})",
    "{a}[{skip}{b}.flatten()[:3].long() % {n} - {n}]",
    "{a}.scatter_add({d}, {a}.long() % {n}, {a})",
    "{a}.float() @ {b}.float().mT",
)
WRITES = (
    "{a}.neg_()",
    "{a}.fill_({k})",
    "{a}.copy_({b}.clone())",
    "{a}.add_({b}.clone()).clamp_(-9, 9)",
    "{a}.masked_fill_({b} > 0, {k})",
    "{a}[{skip}{start}::{k}] = {start}",
    "{a}.index_fill_({d}, {b}.flatten()[:2].long() % {n}, 1)",
    "{a}.index_copy_({d}, torch.arange(1) + {n} - 1, {a}.amax({d}, keepdim=True))",
)
ROUNDING = (
    "{a}.float().softmax({d}) * {b}.sign().float()",
    "({a}.double() / 9).exp().mean({d})",
    "{a}.double().var({d}, correction=0)",
    "F.layer_norm({a}.double(), {a}.shape[{d}:], eps=1.0)",
    "F.avg_pool2d({a}.double(), {k}, 1, {k} // 2)",
)


@dataclass
class RandomProgram:
    source: str
    seed: int
    with_gradients: bool

    def function(self):
        namespace = {"torch": torch, "F": F}
        exec(self.source, namespace)
        return namespace["program"]

    def inputs(self):
        return _inputs(random.Random(self.seed), self.with_gradients)


def random_program(seed, with_gradients=False):
    """Each line is tried on real values as it is written, and kept only if eager takes it."""
    rng, lines = random.Random(seed), []
    values = {f"x{number}": tensor for number, tensor in enumerate(_inputs(rng, with_gradients))}
    header, results = f"def program({', '.join(values)}):", []
    for step in range(rng.randint(3, 14)):
        templates = rng.choices((VIEWS, EXACT, WRITES, ROUNDING), (6, 10, 3, 1))[0]
        for _ in range(TRIES_PER_STEP):
            if line := _try_line(rng, rng.choice(templates), values, f"v{step}"):
                lines.append(line)
                if templates is ROUNDING:
                    results.append(f"v{step}")
                    del values[f"v{step}"]
                break
    results += [*rng.sample(list(values), 2), list(values)[-1]]
    source = "\n    ".join([header, *lines, f"return {', '.join(results)}"])
    if with_gradients:  # they are compared in float64
        source = source.replace(".float().softmax", ".double().softmax")
    return RandomProgram(source, seed, with_gradients)


def _inputs(rng, with_gradients):
    """Three tensors that broadcast together, each in a layout of its own."""
    shape = [rng.choice(SIZES[rng.random() < 0.8 :]) for _ in range(rng.randint(1, 4))]
    while torch.Size(shape).numel() > MOST_ELEMENTS // 8:
        shape.pop()
    shapes = [shape, shape, [size if rng.random() < 0.6 else 1 for size in shape[rng.randint(0, len(shape)) :]]]
    return [_tensor(rng, own, with_gradients) for own in shapes]


def _tensor(rng, shape, with_gradients):
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.5 else list(range(len(shape)))
    steps = [rng.choice((1, 1, 1, 2)) for _ in shape]
    margin = rng.choice((0, 0, 1))
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    whole = torch.randint(-4, 5, [shape[dim] * steps[dim] + margin for dim in order], generator=generator)
    whole = whole.to(torch.float64 if with_gradients else rng.choice(DTYPES))
    tensor = whole.permute([order.index(dim) for dim in range(len(shape))])
    return tensor[tuple(slice(margin, None, step) for step in steps)].requires_grad_(with_gradients)


def _try_line(rng, template, values, name):
    """Run one more line on `values`. Return its text, or None if it is not a fair one."""
    first = rng.choice([*values, *list(values)[-2:] * 2])
    text = template.format(a=first, b=rng.choice(list(values)), **_choices(rng, values[first]))
    is_write = template in WRITES
    if is_write and _overlaps_itself(values[first]):
        return None
    namespace = {"torch": torch, "F": F, **values}
    try:
        exec(text if is_write else f"{name} = {text}", namespace)
    except (RuntimeError, IndexError, ValueError):
        return None
    if is_write:
        return text
    result = namespace[name]
    if result.numel() > MOST_ELEMENTS:
        return None
    if template not in ROUNDING and result.numel() and result.double().abs().max() > LARGEST_VALUE:
        text, result = f"({text}).clamp(-9, 9)", result.clamp(-9, 9)
    values[name] = result
    return f"{name} = {text}"


def _choices(rng, tensor):
    rank = max(tensor.dim(), 1)
    dim = rng.randrange(rank)
    factors = [size for size in range(1, 13) if tensor.numel() % size == 0]
    return {
        "d": dim,
        "e": rng.randrange(rank),
        "n": tensor.shape[dim] if tensor.dim() else 1,
        "k": rng.randint(1, 3),
        "start": rng.randint(-2, 2),
        "skip": ":, " * dim,
        "order": rng.sample(range(tensor.dim()), tensor.dim()),
        "shape": rng.sample([-1, rng.choice(factors), rng.choice((1, 1, 2))], 3),
        "dtype": rng.choice(DTYPES),
    }


def _overlaps_itself(tensor):
    offsets = torch.zeros((), dtype=torch.int64)
    for size, stride in zip(tensor.shape, tensor.stride()):
        offsets = offsets[..., None] + torch.arange(size) * stride
    return offsets.unique().numel() < tensor.numel()
