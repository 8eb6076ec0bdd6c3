"""What a C++ kernel uses, read from its assembly: vector width, vector registers and spills to the stack.

A kernel is its function together with all that it refers to in the same source, such as the body of a parallel
region. A spill is a store of a vector register to a fixed place in the stack frame.
"""

import functools
import re
from dataclasses import dataclass

from compiler.records.errors import ToolchainError
from compiler.toolchain.cpp import assembly
from compiler.toolchain.isa import Isa, native_isa

_FUNCTION = re.compile(r"^([A-Za-z_][\w.$]*):")
_SYMBOL = re.compile(r"[A-Za-z_][\w.$]*")
_X86_REGISTER = re.compile(r"%([xyz])mm(\d+)")
_X86_STACK_STORE = re.compile(r"^\s*v?mov([a-z0-9]+)\s+%([xyz])mm\d+, (-?\d*\(%r[sb]p\))(?:\s*#.*)?$")
_ARM_REGISTER = re.compile(r"\b([vqds])(\d+)\b")
_ARM_STACK_STORE = re.compile(r"^\s*st(r|p|ur)\s+([qs])\d+,.*(\[(?:sp|x29)(?:, #?-?\d+)?\])")
_BYTES = {"x": 16, "y": 32, "z": 64, "v": 16, "q": 16, "d": 8, "s": 4}
_X86_SCALAR_MOVES = {"ss": 4, "d": 4, "sd": 8, "q": 8}


@dataclass(frozen=True)
class CpuResources:
    assembly: str
    vector_bits: int  # of the widest register used; 0 if there is none
    registers: int  # distinct vector registers
    spill_bytes: int  # of the stack slots that vector registers are stored to


def cpu_resources(source: str, function: str, isa: Isa | None = None) -> CpuResources:
    """The resources of the `extern "C"` function of that name. Builds `source` if the cache lacks it."""
    functions = _functions(source, isa or native_isa())
    entry = next((name for name in (function, "_" + function) if name in functions), None)
    if entry is None:
        raise ToolchainError(f"the source defines no function {function!r}")
    lines = [line for name in _reachable(entry, functions) for line in functions[name]]
    text = "\n".join(lines)
    is_x86 = "%" in text
    used = (_X86_REGISTER if is_x86 else _ARM_REGISTER).findall(text)
    slots = _x86_spills if is_x86 else _arm_spills
    return CpuResources(
        assembly=text + "\n",
        vector_bits=8 * max((_BYTES[kind] for kind, _ in used), default=0),
        registers=len({number for _, number in used}),
        spill_bytes=sum(sum(slots(functions[name]).values()) for name in _reachable(entry, functions)),
    )


@functools.lru_cache(maxsize=8)
def _functions(source: str, isa: Isa) -> dict[str, list[str]]:
    """The labels and instructions of each function, without the assembler's directives."""
    functions: dict[str, list[str]] = {}
    body: list[str] = []
    for line in assembly(source, isa).splitlines():
        label = _FUNCTION.match(line)
        if label and not label[1].startswith(("LBB", "Ltmp", "Lloh")):  # Mach-O's local labels have no dot
            body = functions[label[1]] = [label[0]]
        elif re.match(r"\.L(\d+|BB\w+):", line) or not re.match(r"\s*([.#;]|//|$)", line):
            body.append(line.expandtabs(8))
    return functions


def _reachable(entry: str, functions: dict[str, list[str]]) -> list[str]:
    names = [entry]
    for name in names:
        mentioned = dict.fromkeys(_SYMBOL.findall("\n".join(functions[name])))
        names += [other for other in mentioned if other not in names and len(functions.get(other, ())) > 1]
    return names


def _x86_spills(lines: list[str]) -> dict[str, int]:
    has_frame_pointer = any(re.match(r"\s*movq\s+%rsp, %rbp", line) for line in lines)
    slots: dict[str, int] = {}
    for store in filter(None, map(_X86_STACK_STORE.match, lines)):
        move, kind, slot = store.groups()
        if has_frame_pointer or "%rsp" in slot:
            slots[slot] = max(slots.get(slot, 0), _X86_SCALAR_MOVES.get(move, _BYTES[kind]))
    return slots


def _arm_spills(lines: list[str]) -> dict[str, int]:
    """Stores of `d` registers are left out: those are the callee's saves."""
    stores = filter(None, map(_ARM_STACK_STORE.match, lines))
    return {store[3]: _BYTES[store[2]] * (2 if store[1] == "p" else 1) for store in stores}
