"""Inductor's built kernels: how long they take, and what a Triton kernel asks of the GPU."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from compiler.records.tables import Row


@dataclass(frozen=True)
class BuiltKernel:
    row: Row
    namespace: dict[str, Any]  # of the generated module, whose `call` looks the kernel up by name at each launch

    @property
    def launcher(self) -> Any:
        return self.namespace.get(self.row["name"])

    def read_resources(self) -> None:
        """Inductor settles on one variant of a Triton kernel at its first launch; before that this does nothing."""
        launchers: list[Any] = getattr(self.launcher, "launchers", [])
        if self.row.get("registers") is not None or len(launchers) != 1:
            return
        (chosen,) = launchers
        self.row["registers"] = getattr(chosen, "n_regs", None)
        self.row["shared_bytes"] = getattr(chosen, "shared", None)
        self.row["launch"] = {"num_warps": chosen.config.num_warps, **chosen.config.kwargs}
        # Triton's "spills" are words of local memory, which a stack uses too. Only zero is a true count of spills.
        local_words = getattr(chosen, "n_spills", None)
        self.row["local_bytes"] = None if local_words is None else 4 * local_words
        self.row["spill_bytes"] = 0 if local_words == 0 else None
        device = self.launcher.device_props
        self.row["target"] = f"sm_{device.cc}" if isinstance(device.cc, int) else str(device.cc).partition(":")[0]


def seconds_of(run: Callable[[], object]) -> float:
    _wait_for_gpu()
    start = time.perf_counter()
    run()
    _wait_for_gpu()
    return time.perf_counter() - start


@contextmanager
def timing_launches(kernels: list[BuiltKernel]) -> Iterator[None]:
    """Fill in `seconds`, the median of one launch, for the kernels that run inside the block."""
    samples: defaultdict[int, list[float]] = defaultdict(list)
    with ExitStack() as restore:
        for position, kernel in enumerate(kernels):
            if kernel.launcher is not None:
                restore.callback(kernel.namespace.__setitem__, kernel.row["name"], kernel.launcher)
                kernel.namespace[kernel.row["name"]] = _Timed(kernel.launcher, samples[position])
        yield
    for position, seconds in samples.items():
        if seconds:
            kernels[position].row["seconds"] = statistics.median(seconds)


class _Timed:
    """A C++ kernel is called, and a Triton kernel is `run`."""

    def __init__(self, launcher: Any, samples: list[float]) -> None:
        self._launcher, self._samples = launcher, samples

    def __call__(self, *args: Any) -> None:
        self._samples.append(seconds_of(lambda: self._launcher(*args)))

    def run(self, *args: Any, **kwargs: Any) -> None:
        self._samples.append(seconds_of(lambda: self._launcher.run(*args, **kwargs)))


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
