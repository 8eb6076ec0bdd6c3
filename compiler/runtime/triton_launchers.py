"""Launching Triton kernels: on a GPU's current stream, or in Triton's interpreter for CPU tensors.

A kernel with symbolic sizes starts with 32-bit indices. Its 64-bit variant is written when a call first needs it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from compiler.codegen.triton.library import Variant
from compiler.toolchain.chips import Chip
from compiler.toolchain.triton_source import TRITON_LOCK, TritonSource

# Runs this many programs on these arguments.
Start = Callable[[int, tuple[Any, ...]], None]


def launcher(
    variant: Variant, widened: Callable[[], Variant], starter: Callable[[TritonSource], Start]
) -> Callable[..., None]:
    """A function of the kernel's arguments: a tensor for each buffer, then the numbers."""
    names = ", ".join(parameter.name for parameter in variant.built.parameters)
    plan = eval(f"lambda {names}: ({variant.programs}, {variant.fits})", {})
    own = functools.cache(lambda: starter(variant.built))
    wide = functools.cache(lambda: starter(widened().built))

    def launch(*arguments: Any) -> None:
        programs, fits = plan(*arguments)
        if programs > 0:
            with TRITON_LOCK:
                (own() if fits else wide())(programs, arguments)

    return launch


def in_interpreter(source: TritonSource) -> Start:
    from compiler.bridge.triton_interpreter import HostLibdevice, interpret

    kernel, types = source.load({"libdevice": HostLibdevice()}), [parameter.type for parameter in source.parameters]
    return lambda programs, arguments: interpret(kernel, programs, types, arguments)


def on_gpu(device: torch.device, chip: Chip, num_warps: int, num_stages: int, source: TritonSource) -> Start:
    """Triton builds a kernel for each alignment of its arguments, and launches it on the current device's stream."""
    kernel, options = source.load(), launch_options(chip, num_warps, num_stages)

    def start(programs: int, arguments: tuple[Any, ...]) -> None:
        if device.index in (None, torch.cuda.current_device()):
            kernel[(programs,)](*arguments, **options)
        else:
            with torch.cuda.device(device):
                kernel[(programs,)](*arguments, **options)

    return start


def launch_options(chip: Chip, num_warps: int, num_stages: int) -> dict[str, Any]:
    from compiler.bridge.triton_compiler import exact_arithmetic, target_of

    return {"num_warps": num_warps, "num_stages": num_stages, **exact_arithmetic(target_of(chip.name, chip.warp_size))}
