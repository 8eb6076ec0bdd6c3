"""Timing contenders by turns, so that none gains from its place in the order or from a quiet moment."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping

import torch

# A turn runs its contender about this long. Its first call, which refills the caches, is not counted.
TURN_SECONDS = 0.03


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def by_turns(calls: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    """The median time of each call, over whole rounds of every order."""
    repeats = {name: max(1, round(TURN_SECONDS / min(map(seconds_of, [call] * 3)))) for name, call in calls.items()}
    times: dict[str, list[float]] = {name: [] for name in calls}
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        for name in itertools.chain.from_iterable(itertools.permutations(calls)):
            seconds_of(calls[name])
            times[name] += [seconds_of(calls[name]) for _ in range(min(repeats[name], 1000))]
    return {name: statistics.median(each) for name, each in times.items()}
