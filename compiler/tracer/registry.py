"""The table of functions that the tracer does not simply interpret.

A *model* is host code that takes the tracer and the call's arguments. A *stand-in* is Python that is interpreted
in place of a function written in C. The table is filled as the tracer's modules are imported, and is fixed after that.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

Model = TypeVar("Model", bound=Callable[..., Any])

MODELS: dict[int, Callable[..., Any]] = {}  # by id, since a callable need not be hashable
_KEPT_ALIVE: list[Any] = []


def register(function: Any, handler: Callable[..., Any]) -> None:
    MODELS[id(function)] = handler
    _KEPT_ALIVE.append(function)


def model(*functions: Any) -> Callable[[Model], Model]:
    """Decorate `handler(tracer, *args, **kwargs)`."""

    def decorate(handler: Model) -> Model:
        for function in functions:
            register(function, handler)
        return handler

    return decorate


def model_each(*functions: Any) -> Callable[[Model], Model]:
    """Decorate `handler(function, tracer, *args, **kwargs)`, which serves several functions."""

    def decorate(handler: Model) -> Model:
        for function in functions:
            register(function, partial(handler, function))
        return handler

    return decorate


def stands_for(*functions: Any) -> Callable[[Model], Model]:
    def decorate(stand_in: Model) -> Model:
        for function in functions:
            register(function, lambda tracer, /, *args, **kwargs: tracer.interpret(stand_in, args, kwargs))
        return stand_in

    return decorate


def methods(classes: tuple[type, ...], *names: str) -> list[Any]:
    """The methods of these names that the classes define themselves."""
    return [vars(kind)[name] for kind in classes for name in names if vars(kind).get(name) is not None]
