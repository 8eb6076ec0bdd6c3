"""The instruction sets that C++ kernels are built for, and which of them this machine runs.

`COMPILER_CPU_ISA` names a narrower set than the machine's widest, to test its code or to avoid AVX-512.
"""

import functools
import os
import platform
from dataclasses import dataclass
from pathlib import Path

import torch

from compiler.records.errors import OptionError
from compiler.records.options import suggestion


@dataclass(frozen=True)
class Isa:
    name: str
    vector_bytes: int
    vector_registers: int
    flags: tuple[str, ...]
    features: frozenset[str]  # what a CPU needs to run the code, spelt as in Linux's /proc/cpuinfo
    machine: str | None  # None for any


_AVX2_FEATURES = frozenset({"avx2", "fma", "f16c", "bmi1", "bmi2", "movbe"})
_AVX512_FEATURES = _AVX2_FEATURES | {"avx512f", "avx512vl", "avx512bw", "avx512dq", "avx512cd"}

# Named flags, not -march=native, so that a build runs on every CPU with these features and the cache can say which.
AVX512 = Isa("avx512", 64, 32, ("-march=skylake-avx512", "-mprefer-vector-width=512"), _AVX512_FEATURES, "x86_64")
AVX2 = Isa("avx2", 32, 16, ("-march=haswell",), _AVX2_FEATURES, "x86_64")
NEON = Isa("neon", 16, 32, (), frozenset(), "aarch64")
GENERIC = Isa("generic", 16, 16, (), frozenset(), None)

ISAS = {isa.name: isa for isa in (AVX512, AVX2, NEON, GENERIC)}  # widest first
_OTHER_NAMES = {"x86-64-v4": "avx512", "x86-64-v3": "avx2", "x86-64": "generic", "armv8-a": "neon"}


def isa_named(name: str) -> Isa:
    """The set called `name`, or by the name of its architecture level such as "x86-64-v3"."""
    known = _OTHER_NAMES.get(name, name)
    if known not in ISAS:
        raise OptionError(f"unknown instruction set {name!r}{suggestion(name, [*ISAS, *_OTHER_NAMES])}")
    return ISAS[known]


def native_isa() -> Isa:
    """The widest set that this machine runs, unless `COMPILER_CPU_ISA` chooses another."""
    name = os.environ.get("COMPILER_CPU_ISA")
    if not name:
        return runnable_isas()[0]
    isa = isa_named(name)
    if not runs_here(isa):
        choices = ", ".join(other.name for other in runnable_isas())
        raise OptionError(f"COMPILER_CPU_ISA is {name!r}, which this CPU cannot run; choose from {choices}")
    return isa


def runnable_isas() -> list[Isa]:
    """The sets that this machine runs, widest first."""
    return [isa for isa in ISAS.values() if runs_here(isa)]


def runs_here(isa: Isa) -> bool:
    return isa.machine in (None, machine()) and isa.features <= cpu_features()


def machine() -> str:
    name = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


@functools.cache
def cpu_features() -> frozenset[str]:
    """All of this CPU's features. Without /proc/cpuinfo, those that torch's own choice of kernels implies."""
    listed = _cpu_info().get("flags") or _cpu_info().get("Features")
    if listed:
        return frozenset(listed.split())
    implied = {"AVX512": _AVX512_FEATURES, "AVX2": _AVX2_FEATURES}
    return implied.get(torch.backends.cpu.get_cpu_capability(), frozenset())


def cpu_name() -> str:
    return _cpu_info().get("model name") or platform.processor() or machine()


@functools.cache
def _cpu_info() -> dict[str, str]:
    """The fields of the first CPU in /proc/cpuinfo. Reading on would be slow on a machine with hundreds."""
    fields = {}
    try:
        with Path("/proc/cpuinfo").open() as lines:
            for line in lines:
                if not line.strip():
                    break
                field, _, value = line.partition(":")
                fields[field.strip()] = value.strip()
    except OSError:
        pass
    return fields
