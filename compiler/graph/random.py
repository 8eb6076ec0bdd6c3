"""Draws from torch's default generator, restated on a counter-based one.

`uniform(seed, stream, size, dtype)` is a pure function, so a kernel can compute any element by itself and a
backward pass can compute it again. Each call of a graph takes one seed from torch's generator, and each draw
in the graph has a stream number of its own.

Element `i` is Threefry-2x32 with 13 rounds (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3").
The key is the seed's two halves. The counter is `i`'s low half, and `stream + (i's high half << 20)`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from compiler.bridge.dispatcher import DispatchMode, OpOverload, is_composite, name_of, run_composite
from compiler.graph.operators import aten, is_random, named_arguments

ROUNDS = 13
ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
KEY_PARITY = 0x1BD11BDA
_WORD = 0xFFFFFFFF

# A float64 draw has 53 bits, so up to here no integer is likelier than another by more than 1 in 2**21.
WIDEST_INTEGER_RANGE = 1 << 32

_library = torch.library.Library("compile_explorer", "FRAGMENT")
_library.define("uniform(Tensor seed, int stream, SymInt[] size, ScalarType dtype) -> Tensor")
uniform = torch.ops.compile_explorer.uniform.default


def threefry(key: tuple[Any, Any], counter: tuple[Any, Any]) -> tuple[Any, Any]:
    """On 32-bit words held in Python ints or int64 tensors."""
    keys = (*key, key[0] ^ key[1] ^ KEY_PARITY)
    first, second = (counter[0] + keys[0]) & _WORD, (counter[1] + keys[1]) & _WORD
    for done in range(1, ROUNDS + 1):
        rotation = ROTATIONS[(done - 1) % len(ROTATIONS)]
        first = (first + second) & _WORD
        second = (((second << rotation) & _WORD) | (second >> (32 - rotation))) ^ first
        if done % 4 == 0:
            injection = done // 4
            first = (first + keys[injection % 3]) & _WORD
            second = (second + keys[(injection + 1) % 3] + injection) & _WORD
    return first, second


@torch.library.impl(_library, "uniform", "CompositeExplicitAutograd")
def _uniform(seed: torch.Tensor, stream: int, size: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    index = torch.arange(math.prod(size), device=seed.device).view(size)
    first, second = threefry((seed & _WORD, (seed >> 32) & _WORD), (index & _WORD, stream + (index >> 32 << 20)))
    if dtype == torch.float64:
        return ((first << 21) ^ (second >> 11)).to(dtype) * 2.0**-53
    return (first >> 8).to(dtype) * 2.0**-24


@torch.library.register_fake("compile_explorer::uniform", lib=_library)
def _describe_uniform(seed: torch.Tensor, stream: int, size: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return seed.new_empty(size, dtype=dtype)


def draw_seed(device: torch.device) -> torch.Tensor:
    return torch.empty((), dtype=torch.int64, device=device).random_()


class Streams:
    """Numbers the draws of one call of a graph."""

    def __init__(self, seed_on: Callable[[torch.device], torch.Tensor]) -> None:
        self._seed_on = seed_on
        self._count = 0

    def draw(self, like: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Uniform in [0, 1), in the shape of `like`."""
        self._count += 1
        dtype = dtype or torch.promote_types(like.dtype, torch.float32)
        return uniform(self._seed_on(like.device), self._count - 1, list(like.shape), dtype)

    def restate(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], like: Any) -> Any:
        """Values for the result `like` of a random op, not yet in its dtype; None if the op is left to ATen."""
        named = named_arguments(op, args, kwargs)
        rule = _RULES.get(name_of(op).removesuffix("_").removesuffix("_functional").removesuffix("_like"))
        first = like[0] if isinstance(like, tuple) else like
        if rule is None or named.get("generator") is not None or first.is_complex() or first.is_meta:
            return None
        return rule(self, first, named)


class SameDraws(DispatchMode):
    """Makes an eager run of a captured graph draw what its compiled form drew from `seed`."""

    def __init__(self, seed: torch.Tensor) -> None:
        super().__init__()
        self._streams = Streams(seed.to)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_random(op):
            return op(*args, **kwargs)
        if is_composite(op):
            with self:
                return run_composite(op, args, kwargs, symbolic=False)
        state = torch.get_rng_state()
        result = op(*args, **kwargs)
        values = self._streams.restate(op, args, kwargs, result)
        if values is not None:
            torch.set_rng_state(state)
            for target, source in zip(result, values) if isinstance(result, tuple) else [(result, values)]:
                target.copy_(source)
        return result


def _is_number(*values: Any) -> bool:
    """Eager checks the range of a parameter. One that is a tensor or a symbol is left to it."""
    return all(type(value) in (int, float, bool) for value in values)


def _unit(streams: Streams, like: torch.Tensor) -> torch.Tensor:
    """Only as many bits as the dtype holds: rounding more of them could give 1."""
    values = streams.draw(like)
    if values.dtype == like.dtype:
        return values
    steps = 2 / torch.finfo(like.dtype).eps
    return (values * steps).floor() / steps


def _rand(streams: Streams, like: torch.Tensor, named: dict[str, Any]) -> Any:
    low, high = named.get("from", 0), named.get("to", 1)
    if not like.is_floating_point() or not _is_number(low, high) or not 0 <= high - low <= torch.finfo(like.dtype).max:
        return None
    if (low, high) == (0, 1):
        return _unit(streams, like)
    values = (_unit(streams, like) * (high - low) + low).to(like.dtype)
    return torch.where(values == high, low, values)


def _normal(streams: Streams, like: torch.Tensor, named: dict[str, Any]) -> Any:
    """Box and Muller's transform."""
    mean, deviation = named.get("mean", 0), named.get("std", 1)
    if not like.is_floating_point() or not _is_number(deviation) or not deviation >= 0:
        return None
    radius = ((1 - streams.draw(like)).log() * -2).sqrt()
    values = radius * (streams.draw(like) * math.tau).cos() * deviation
    return values if _is_number(mean) and mean == 0 else values + mean


def _exponential(streams: Streams, like: torch.Tensor, named: dict[str, Any]) -> Any:
    """Never zero, since callers divide by it and take its logarithm."""
    rate = named["lambd"]
    if not like.is_floating_point() or not _is_number(rate) or not rate > 0:
        return None
    values = streams.draw(like)
    return values.clamp(min=torch.finfo(values.dtype).eps / 4).log() / -rate


def _bernoulli(streams: Streams, like: torch.Tensor, named: dict[str, Any]) -> Any:
    chance = named.get("p", named["self"])
    if isinstance(chance, torch.Tensor) and chance.is_floating_point():
        aten._assert_async.msg(((chance >= 0) & (chance <= 1)).all(), "bernoulli expects probabilities in [0, 1]")
    elif not _is_number(chance) or not 0 <= chance <= 1:
        return None
    return streams.draw(like) < chance


def _randint(streams: Streams, like: torch.Tensor, named: dict[str, Any]) -> Any:
    low: Any = named.get("low", named.get("from", 0))
    high: Any = named.get("high", named.get("to"))
    if not _is_number(low, high) or not 0 < high - low <= WIDEST_INTEGER_RANGE or like.dtype == torch.bool:
        return None
    if like.is_floating_point():
        fits = max(-low, high) <= 2 / torch.finfo(like.dtype).eps
    else:
        fits = torch.iinfo(like.dtype).min <= low and high - 1 <= torch.iinfo(like.dtype).max
    return (streams.draw(like, torch.float64) * (high - low)).to(torch.int64) + low if fits else None


def _dropout(streams: Streams, like: torch.Tensor, named: dict[str, Any]) -> Any:
    chance = named["p"]
    if named["train"] is False or not _is_number(chance) or not 0 <= chance < 1:
        return None
    kept = streams.draw(like) < 1 - chance
    return named["input"] * kept * (1 / (1 - chance)), kept


_RULES: dict[str, Callable[[Streams, torch.Tensor, dict[str, Any]], Any]] = {
    "rand": _rand,
    "uniform": _rand,
    "randn": _normal,
    "normal": _normal,
    "exponential": _exponential,
    "bernoulli": _bernoulli,
    "randint": _randint,
    "random": _randint,
    "native_dropout": _dropout,
}
