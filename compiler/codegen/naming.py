"""Names and comments in generated code. Text from the user's program reaches it only through here."""

import os
import re
from collections.abc import Iterable, Sequence

from compiler.loops.program import Origin
from compiler.schedule.kernel import Kernel

OPS_IN_A_NAME = 4
PLACES_IN_A_COMMENT = 12


class Names:
    """Hands out identifiers that are valid in C++ and Python, each once."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._next: dict[str, int] = {}

    def new(self, wish: str) -> str:
        stem = re.sub(r"[^0-9A-Za-z]+", "_", wish).strip("_") or "value"
        name = stem = f"_{stem}" if stem[0].isdigit() else stem
        while name in self._taken:
            self._next[stem] = self._next.get(stem, 1) + 1
            name = f"{stem}_{self._next[stem]}"
        self._taken.add(name)
        return name


def kernel_stem(kernel: Kernel) -> str:
    """Such as "fused_add_relu_sum". The prefix also keeps it clear of keywords and of the C library's names."""
    ops = list(dict.fromkeys(origin.op for origin in kernel.origins))
    return "_".join(["fused", *(ops if len(ops) <= OPS_IN_A_NAME else ops[: OPS_IN_A_NAME - 1] + ops[-1:])])


def origins_of(kernels: Sequence[Kernel]) -> list[Origin]:
    return list(dict.fromkeys(origin for kernel in kernels for origin in kernel.origins))


def provenance(kernels: Sequence[Kernel]) -> list[str]:
    """Comment lines that say which ops, from which of the user's lines, these like kernels compute."""
    places: dict[str, dict[str, None]] = {}
    for origin in origins_of(kernels):
        places.setdefault(place_of(origin), {})[origin.op] = None
    lines = [comment_text(f"{place}: {', '.join(ops)}" if place else ", ".join(ops)) for place, ops in places.items()]
    extra = len(lines) - PLACES_IN_A_COMMENT
    return [*lines[:PLACES_IN_A_COMMENT], f"and {extra} more lines"] if extra > 0 else lines


def place_of(origin: Origin) -> str:
    return f"{os.path.basename(origin.location.file)}:{origin.location.line}" if origin.location else ""


def comment_text(text: str) -> str:
    """`text` with nothing that could end or continue a one-line comment."""
    return "".join(character if character.isprintable() and character != "\\" else "?" for character in text)
