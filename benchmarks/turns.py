"""Timing contenders by turns, so that none gains from its place in the order or from a quiet moment."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping

import torch

# A turn runs its contender about this long. Its first call, which refills the caches, is not counted.
TURN_SECONDS = 0.03
LONG_SECONDS = 0.15  # in a longer call the caches count for little, so it is made once


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def by_turns(calls: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    """The median time of each call, over whole rounds in which each has had every place in the order."""
    usual = {name: _usual_seconds(call) for name, call in calls.items()}
    times: dict[str, list[float]] = {name: [] for name in calls}
    first, *others = calls
    deadline = time.perf_counter() + seconds
    for rest in itertools.cycle(itertools.permutations(others)):
        order = [first, *rest]
        for name in (each for start in range(len(order)) for each in order[start:] + order[:start]):
            if usual[name] < LONG_SECONDS:
                seconds_of(calls[name])
            repeats = min(max(1, round(TURN_SECONDS / usual[name])), 1000)
            times[name] += [seconds_of(calls[name]) for _ in range(repeats)]
        if time.perf_counter() >= deadline:
            break
    return {name: statistics.median(each) for name, each in times.items()}


def _usual_seconds(call: Callable[[], object]) -> float:
    times = [seconds_of(call), seconds_of(call)]  # the first may compile
    return min(times) if min(times) >= LONG_SECONDS else min(*times, seconds_of(call))
