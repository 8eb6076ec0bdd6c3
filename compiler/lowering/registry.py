"""Which function lowers which op.

Ops go by their names, so one that this version of torch lacks is simply never met. A lowering is called as
`lowering(op, *args, **kwargs)`, with arrays for tensors, and returns an array for each of the op's results.
"""

from collections.abc import Callable
from typing import Any, TypeVar

Lowering = Callable[..., Any]
AnyLowering = TypeVar("AnyLowering", bound=Lowering)

LOWERINGS: dict[str, Lowering] = {}


class Declined(Exception):
    """Raised by a lowering that cannot take these arguments. The text is the reason for the library call."""


def lowers(*names: str) -> Callable[[AnyLowering], AnyLowering]:
    """Enter a function for ATen overloads such as "relu" and "add.Tensor", or for "namespace::name"."""

    def enter(lowering: AnyLowering) -> AnyLowering:
        for name in names:
            qualified = name if "::" in name else f"aten::{name}"
            assert qualified not in LOWERINGS, f"{name} has two lowerings"
            LOWERINGS[qualified] = lowering
        return lowering

    return enter


def qualified_name(target: Any) -> str | None:
    """A name such as "aten::add.Tensor" for an operator overload, and None for any other callable."""
    return target.name() if hasattr(target, "overloadpacket") else None


def has_lowering(target: Any) -> bool:
    """Whether the op is best kept whole. Its lowering may still decline some dtypes or arguments."""
    return qualified_name(target) in LOWERINGS
