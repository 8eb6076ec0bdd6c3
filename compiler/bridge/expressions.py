"""Symbolic sizes and numbers as hashable keys and as Python code. Nothing here adds a guard."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from compiler.bridge.formulas import formula_in_python

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
Symbolic = torch.SymInt | torch.SymFloat | torch.SymBool


def expression_key(number: Any) -> Any:
    """Equal for numbers that are equal on every call."""
    if not isinstance(number, SYMBOLIC):
        return number
    expression = number.node.expr
    return int(expression) if expression.is_Integer else expression


def symbol_names(number: Any) -> set[str]:
    """The symbols that `number` is, as opposed to contains: its own, and one that a guard has equated it with."""
    if not isinstance(number, SYMBOLIC):
        return set()
    forms: tuple[Any, Any] = (number.node._expr, number.node.expr)
    return {form.name for form in forms if getattr(form, "is_Symbol", False)}


def depends_on_data(number: Any) -> bool:
    """Whether only running the graph can tell the value."""
    return isinstance(number, SYMBOLIC) and number.node.hint is None and bool(number.node.expr.free_symbols)


def example_value(number: Any) -> Any:
    """The value on the call that is being compiled."""
    return number.node.hint if isinstance(number, SYMBOLIC) else number


def evaluator(number: Symbolic) -> Callable[[Mapping[str, Any]], Any]:
    """A function from the symbols' values, by name, to the number's value."""
    code = compile(formula_in_python(number.node.expr), "<size>", "eval")
    kind, modules = number.node.pytype, {"math": math, "torch": torch}
    return lambda symbols: kind(eval(code, modules, symbols))


def guard_count(fake_mode: Any) -> int:
    """How many conditions on sizes have been assumed so far."""
    return len(fake_mode.shape_env.guards) if fake_mode.shape_env else 0
