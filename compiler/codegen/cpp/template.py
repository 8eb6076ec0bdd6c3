"""Kernels that differ only in their sizes and float constants are built once.

A kernel's text marks each such number. Among kernels whose text is otherwise equal, a number that they all agree on
stays a constant, and the others become arguments.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch

from compiler.codegen.cpp.types import literal

_SLOT = re.compile("\x00(.*?)\x00")
# What a slot's one-letter kind stands for. The kind stays in the text around it, so like kernels agree on it.
_FLOAT_KINDS = {"f": torch.float32, "d": torch.float64}
_DECLARATIONS = {
    "n": "const i64 {name} = {{}};",
    "f": "const float {name} = bitcast<double>({{}});",
    "d": "const double {name} = bitcast<double>({{}});",
}


def size_slot(size: int) -> str:
    return f"n\x00{size}\x00"


def float_slot(value: float, dtype: torch.dtype) -> str:
    return f"{'d' if dtype == torch.float64 else 'f'}\x00{value!r}\x00"


class Template(NamedTuple):
    pieces: tuple[str, ...]  # the text around the numbers
    numbers: tuple[str, ...]

    @classmethod
    def of(cls, text: str) -> "Template":
        parts = _SLOT.split(text)
        return cls(tuple(parts[::2]), tuple(parts[1::2]))


class Generalised(NamedTuple):
    text: str
    declarations: list[str]  # of the numbers that became arguments, with {} for the word that holds each
    arguments: list[list[int | float]]  # their values, for each template


def generalise(templates: Sequence[Template]) -> Generalised:
    """One text for templates with equal pieces."""
    names: dict[tuple[str, tuple[str, ...]], str] = {}
    pieces, text = templates[0].pieces, []
    for piece, numbers in zip(pieces, zip(*(template.numbers for template in templates))):
        kind = piece[-1]
        if len(set(numbers)) > 1:
            spelling = names.setdefault((kind, numbers), f"{kind}{len(names)}")
        else:
            spelling = numbers[0] if kind == "n" else literal(float(numbers[0]), _FLOAT_KINDS[kind])
        text += [piece[:-1], spelling]
    return Generalised(
        "".join([*text, pieces[-1]]),
        [_DECLARATIONS[kind].format(name=name) for (kind, _), name in names.items()],
        [[int(each[n]) if kind == "n" else float(each[n]) for kind, each in names] for n in range(len(templates))],
    )
