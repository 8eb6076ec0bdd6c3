"""Kernels that differ only in their sizes are built once.

A kernel's text marks each extent and stride. Among kernels whose text is otherwise equal, a number that they all
agree on stays a constant, and the others become arguments.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

_SLOT = re.compile("\x00(\\d+)\x00")


def size_slot(size: int) -> str:
    return f"\x00{size}\x00"


class Template(NamedTuple):
    pieces: tuple[str, ...]  # the text around the sizes
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, text: str) -> "Template":
        parts = _SLOT.split(text)
        return cls(tuple(parts[::2]), tuple(map(int, parts[1::2])))


def generalise(templates: Sequence[Template]) -> tuple[str, list[tuple[int, ...]]]:
    """One text for templates with equal pieces, in terms of n0, n1, ...; and the values of those for each."""
    arguments: dict[tuple[int, ...], str] = {}
    text = [templates[0].pieces[0]]
    for sizes, piece in zip(zip(*(template.sizes for template in templates)), templates[0].pieces[1:]):
        is_shared = len(set(sizes)) == 1
        text += [str(sizes[0]) if is_shared else arguments.setdefault(sizes, f"n{len(arguments)}"), piece]
    return "".join(text), [tuple(sizes[number] for sizes in arguments) for number in range(len(templates))]
