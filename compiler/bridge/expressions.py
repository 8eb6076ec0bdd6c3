"""Symbolic sizes and numbers as hashable keys and as Python code. Only `assume`, `may_be` and `must_be` add guards."""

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


def integers_of(shape_env: Any) -> Mapping[Any, torch.SymInt]:
    """Those that the graph reads out of tensors, by their symbols. A ShapeEnv of Dynamo's has none."""
    return getattr(shape_env, "integers", {})


def is_from_data(number: Any) -> bool:
    """Whether it follows from an integer that the graph reads out of a tensor."""
    if not isinstance(number, SYMBOLIC) or not (integers := integers_of(number.node.shape_env)):
        return False
    return not integers.keys().isdisjoint(number.node.expr.free_symbols)


def is_unknown(number: Any) -> bool:
    """Whether it depends on data in a way that the graph does not follow."""
    if not isinstance(number, SYMBOLIC) or integers_of(number.node.shape_env):
        return False
    return number.node.hint is None and bool(number.node.expr.free_symbols)


def is_certain(condition: Any) -> bool:
    """Whether it holds on every call that the graph serves."""
    if not isinstance(condition, torch.SymBool):
        return bool(condition)
    node: Any = condition.node
    return bool(node.shape_env._maybe_evaluate_static(node.expr))


def may_be(condition: Any) -> bool:
    """The truth of a condition on sizes, or True if the data decides."""
    return not is_certain(torch.sym_not(condition)) if is_from_data(condition) else bool(condition)


def must_be(condition: Any) -> bool:
    """The truth of a condition on sizes, or False if the data decides."""
    return is_certain(condition) if is_from_data(condition) else bool(condition)


def when_filled(stride: Any) -> Any:
    """A stride as it is if the tensor has elements: torch writes `Max(1, size)` for a size that may be 0."""
    if not is_from_data(stride):
        return stride
    from compiler.bridge.symbolic_terms import without_floor_of_one

    return stride.node.shape_env.create_symintnode(without_floor_of_one(stride.node.expr), hint=None)


def assume(condition: Any) -> None:
    """Raise if it is false. If the data decides, the graph checks it."""
    torch._check(condition)


def example_value(number: Any) -> Any:
    """The value on the call that is being compiled, or a likely one where the data decides."""
    if not isinstance(number, SYMBOLIC):
        return number
    node: Any = number.node
    if node.hint is None and integers_of(node.shape_env):
        return node.pytype(node.shape_env.example_of(node.expr))
    return node.hint


def evaluator(number: Symbolic) -> Callable[[Mapping[str, Any]], Any]:
    """A function from the symbols' values, by name, to the number's value."""
    code = compile(formula_in_python(number.node.expr, divides_by_zero=True), "<size>", "eval")
    kind, modules = number.node.pytype, {"math": math, "torch": torch}
    return lambda symbols: kind(eval(code, modules, symbols))


def guard_count(fake_mode: Any) -> int:
    """How many conditions on sizes have been assumed so far."""
    shape_env = fake_mode.shape_env
    return len(shape_env.guards) + shape_env.num_deferred_runtime_asserts if shape_env else 0
