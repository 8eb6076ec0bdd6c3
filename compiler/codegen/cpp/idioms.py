"""Small groups of ops that one C++ function computes with the same bits, in fewer instructions."""

from collections.abc import Callable

from compiler.loops import expr as ops
from compiler.loops.expr import Expr


def as_idiom(expr: Expr, is_unshared: Callable[[Expr], bool]) -> Expr:
    """A node whose op names such a function, or else `expr`. A part that `is_unshared` need not be computed."""
    rule = _RULES.get(expr.op)
    return (rule and expr.dtype.is_floating_point and rule(expr, is_unshared)) or expr


def _gate(expr: Expr, is_unshared: Callable[[Expr], bool]) -> Expr | None:
    """The denominator of a SiLU, or of a tanh GELU."""
    for one, power in (expr.args, expr.args[::-1]):
        if one is ops.const(1, expr.dtype) and power.op == "exp" and is_unshared(power):
            return ops.node("one_plus_exp", expr.dtype, power.args)
    return None


def _softmax_power(expr: Expr, is_unshared: Callable[[Expr], bool]) -> Expr | None:
    """The exponential of an element less the largest of its row."""
    if expr.args[0].op != "sub":
        return None
    element, largest = expr.args[0].args
    is_largest = largest.op == "accumulated" and largest.detail.combine == "max" and largest.detail.value is element
    is_in_sweep = not element.axes <= largest.axes
    return ops.node("exp_of_nonpositive", expr.dtype, expr.args) if is_largest and is_in_sweep else None


def _clamp(expr: Expr, is_unshared: Callable[[Expr], bool]) -> Expr | None:
    """A choice between the two sides of its own comparison, as in a relu."""
    test, chosen, other = expr.args
    names: dict[tuple[Expr, ...], str] = {(other, chosen): "if_larger", (chosen, other): "if_smaller"}
    return ops.node(names[test.args], expr.dtype, (chosen, other)) if test.op == "lt" and test.args in names else None


_RULES = {"add": _gate, "exp": _softmax_power, "where": _clamp}
