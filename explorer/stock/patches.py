"""Temporary changes to torch's private names, which any release may drop."""

import functools
import pkgutil
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any


class Patches(ExitStack):
    """Undoes its changes, newest first, when it closes. A target is written `package.module:Class.attribute`."""

    def wrap(self, target: str, around: Callable[..., Any]) -> bool:
        """Send the target's calls to `around(original, *args, **kwargs)`. False if this torch has no such name."""
        if not (found := _find(target)):
            return False
        original = getattr(*found)

        @functools.wraps(original)
        def hook(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            return around(original, *args, **kwargs)

        return self.assign(target, hook)

    def assign(self, target: str, value: object) -> bool:
        """Give the target another value. False if this torch has no such name."""
        if not (found := _find(target)):
            return False
        self.callback(setattr, *found, getattr(*found))
        setattr(*found, value)
        return True


def _find(target: str) -> tuple[Any, str] | None:
    module, _, path = target.partition(":")
    holder, _, attribute = path.rpartition(".")
    try:
        owner = pkgutil.resolve_name(f"{module}:{holder}" if holder else module)
    except (ImportError, AttributeError):
        return None
    return (owner, attribute) if hasattr(owner, attribute) else None
