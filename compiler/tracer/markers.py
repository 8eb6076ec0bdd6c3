"""Functions that do next to nothing when they run, and that mean something to the tracer."""

import functools
from collections.abc import Callable
from typing import Any


def is_tracing() -> bool:
    """False when run, and True when traced."""
    return False


def graph_break() -> None:
    """End the graph here, and start another. Outside compiled code it does nothing."""


def call_uncompiled(function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def disable(function: Any = None) -> Any:
    """Keep a function, and all that it calls, out of compiled graphs: a call to it is a break.

    Use it as `@disable` or `@disable()`. Given a module, it marks that module's `forward` and returns the module.
    """
    if function is None:
        return disable
    if not callable(function):
        raise TypeError(f"disable takes a function or a module, not {type(function).__name__}")
    if hasattr(function, "forward"):
        function.forward = disable(function.forward)
        return function

    @functools.wraps(function)
    def disabled(*args: Any, **kwargs: Any) -> Any:
        return call_uncompiled(function, args, kwargs)

    return disabled
