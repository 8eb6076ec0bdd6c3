"""A condition on a position, such as which piece of a `cat` it is in, survives the splitting and joining of loops."""

import os
import random

import pytest
import torch
import torch.nn.functional as F

from tests.one_graph import compile_and_compare

SEEDS = range(int(os.environ.get("CASES", 60)) // 3)
# Each gives a tensor of the shape of `x`, whose elements depend on which side of `cut` they lie along `dim`.
CONDITIONS = (
    lambda x, dim, cut: torch.cat([part * 2 + at for at, part in enumerate(x.tensor_split([cut], dim))], dim),
    lambda x, dim, cut: F.pad(x.narrow(dim, 0, cut), [0, 0] * (x.ndim - 1 - dim) + [x.size(dim) - cut, 0], value=3),
    lambda x, dim, cut: x.slice_scatter(-x.narrow(dim, 0, cut), dim, 0, cut),
    lambda x, dim, cut: x.roll(cut, dim),
    lambda x, dim, cut: x.index_select(dim, torch.arange(x.size(dim)).clamp(max=cut)),
)
USES = (
    lambda y: y * 3,
    lambda y: y.contiguous(),
    lambda y: y.flatten() + 1,
    lambda y: y.sum(-1),
    lambda y: y.amax(0),
    lambda y: y.cumsum(1),
    lambda y: F.pad(y.relu(), (1, 1)),
)


def test_the_second_piece_of_a_cat_is_read_after_a_reshape():
    def function(x):
        frames = x.transpose(1, 2).flatten(0, 1)
        y = torch.cat([part.sin() for part in frames.split(8)]).unflatten(0, (4, -1)).transpose(1, 2)
        return y, F.pad(F.silu(y), (1, 1, 1, 1, 2, 0), mode="replicate")

    compile_and_compare(function, torch.rand(4, 32, 4, 4, 4))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_condition_holds_through_any_reshape(seed):
    rng = random.Random(seed)
    digits = [rng.choice((2, 2, 3, 4, 4, 8)) for _ in range(5)]
    dim = rng.randrange(4)
    shape = [*digits[:dim], digits[dim] * digits[dim + 1], *digits[dim + 2 :]]
    cut = rng.choice((digits[dim + 1], digits[dim + 1], 1)) * rng.randrange(1, digits[dim])
    condition, order, uses = rng.choice(CONDITIONS), rng.sample(range(5), 5), rng.sample(USES, 2)
    stored = rng.sample(range(4), 4) if rng.random() < 0.5 else [0, 1, 2, 3]

    def function(x):
        y = condition(x, dim, cut).reshape(digits).permute(order)
        return [use(y) for use in uses] + [y] * (seed % 2)

    x = torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(seed))
    compile_and_compare(function, torch.empty_permuted(shape, stored).copy_(x))
