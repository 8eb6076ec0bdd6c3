"""A ShapeEnv that also holds integers which only running the graph can tell, such as the length of `x[mask]`.

To torch they are unbacked symbols, so its shape rules take the paths that hold for 0 and 1 too. What a rule still has
to assume becomes a *condition*, which the graph checks as soon as it has read the condition's last integer.
"""

import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import sympy
import torch

from compiler.bridge.symbolic import as_python, example_of, expression_of, symbol_of, traced_values
from compiler.bridge.versions import private

if TYPE_CHECKING:
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
else:
    GuardOnDataDependentSymNode = private("torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode")
    ShapeEnv = private("torch.fx.experimental.symbolic_shapes.ShapeEnv")
int_oo = private("torch.utils._sympy.numbers.int_oo")
try_solve = private("torch.utils._sympy.solve.try_solve")
ValueRanges = private("torch.utils._sympy.value_ranges.ValueRanges")

FAKES_LOG = logging.getLogger("torch._subclasses.fake_tensor")

USUAL_NUMBER = 64  # kernels are tuned for this value of an integer, or for half of a count's limit if that is more


class Undecided(GuardOnDataDependentSymNode):
    """The answer to `cond` depends on the data."""


# FakeTensorMode logs a traceback for each op that fails. This failure is ours alone, and becomes a break.
FAKES_LOG.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], Undecided)))


class DataShapes(ShapeEnv):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.integers: dict[sympy.Symbol, torch.SymInt] = {}  # in the order in which the graph reads them
        self.conditions: dict[sympy.Symbol, list[Any]] = {}
        self._limits: dict[sympy.Symbol, Any] = {}
        self._usual: dict[sympy.Symbol, int] = {}
        self._examples: dict[sympy.Symbol, Any] | None = None

    def new_integer(self, most: Any = None) -> torch.SymInt:
        """Any integer, or a count from 0 to `most`."""
        with self.ignore_fresh_unbacked_symbols():
            number = super().create_unbacked_symint()
        symbol = symbol_of(number)
        self._usual[symbol] = USUAL_NUMBER
        if most is not None:
            limit = sympy.sympify(most) if type(most) is int else expression_of(most)
            self.var_to_range[symbol] = ValueRanges(0, self.bound_sympy(limit).upper)
            self._limits[symbol] = sympy.Le(symbol, limit, evaluate=False)
            self.axioms.update(dict(self.get_implications(self._limits[symbol])))
            largest = int(example_of(limit, self))
            self._usual[symbol] = max(largest // 2, min(largest, USUAL_NUMBER))
        self.integers[symbol], self.conditions[symbol], self._examples = number, [], None
        return number

    def named(self, name: str) -> torch.SymInt:
        return next(number for symbol, number in self.integers.items() if symbol.name == name)

    def integers_in(self, expression: Any) -> list[sympy.Symbol]:
        return [symbol for symbol in self.integers if symbol in expression.free_symbols]

    def facts_of(self, symbol: sympy.Symbol) -> list[Any]:
        """All that is known of an integer, besides its range, without knowing a later one."""
        return [self._limits.get(symbol, sympy.true), *self.conditions[symbol]]

    def check_of(self, symbol: sympy.Symbol) -> tuple[str, list[sympy.Symbol]]:
        """The conditions on an integer, as the text of a function of it and of the other symbols, and those."""
        conditions = self.conditions[symbol]
        others = sorted({free for condition in conditions for free in condition.free_symbols} - {symbol}, key=str)
        test = " and ".join(f"({as_python(condition)})" for condition in conditions) or "True"
        return f"lambda {', '.join(map(str, (symbol, *others)))}: {test}", others

    def number_of(self, symbol: sympy.Symbol) -> Any:
        if symbol in self.integers:
            return self.integers[symbol]
        return self.create_symintnode(symbol, hint=int(traced_values(self)[symbol]))

    def examples(self, expression: Any) -> dict[sympy.Symbol, Any]:
        """Values for its symbols: those of the traced call, and ones that meet the conditions where data decides."""
        if self._examples is None or not expression.free_symbols <= self._examples.keys():
            self._examples = dict(traced_values(self))
            for symbol in self.integers:
                self._examples[symbol] = self._example_that_fits(symbol, self._examples)
        return self._examples

    def _example_that_fits(self, symbol: sympy.Symbol, earlier: dict[sympy.Symbol, Any]) -> Any:
        conditions = [condition.xreplace(earlier) for condition in self.conditions[symbol]]
        limits = self.var_to_range[symbol]
        near = {int(abs(number)) for condition in conditions for number in condition.atoms(sympy.Integer)}
        candidates = map(sympy.Integer, (self._usual[symbol], *_around(near | {1})))
        fitting = (each for each in candidates if all(test.xreplace({symbol: each}) for test in conditions))
        return next((each for each in fitting if each in limits), sympy.Integer(self._usual[symbol]))

    def evaluate_expr(self, orig_expr: Any, *args: Any, **kwargs: Any) -> Any:
        """A question that only sizes of 0 and 1 would answer otherwise gets the usual answer, as a condition."""
        try:
            return super().evaluate_expr(orig_expr, *args, **kwargs)
        except Undecided:
            answer = self._beyond_one(orig_expr)
            if answer is not sympy.true and answer is not sympy.false:
                raise
        self.guard_or_defer_runtime_assert(orig_expr if answer else sympy.Not(orig_expr), "")
        return answer

    def _beyond_one(self, expression: Any) -> Any:
        ranges = {symbol: self.var_to_range[symbol] for symbol in expression.free_symbols}
        for symbol in self.integers_in(expression):
            if ranges[symbol].lower < 0 or ranges[symbol].upper < 2:
                return None
            ranges[symbol] &= ValueRanges(2, int_oo)
        return self._maybe_evaluate_static(expression, var_to_range=tuple(ranges.items()))

    def guard_or_defer_runtime_assert(self, orig_expr: Any, msg: str, fx_node: Any = None) -> bool:  # type: ignore[override]
        """torch's own would narrow the ranges of other symbols, on which code before the check would then rely."""
        condition = self.replace(orig_expr)
        if not self.integers_in(condition):
            return super().guard_or_defer_runtime_assert(condition, msg, fx_node=fx_node)
        if (known := self._maybe_evaluate_static(condition)) is not None:
            return bool(known)
        if isinstance(condition, sympy.And):
            return all(self.guard_or_defer_runtime_assert(part, msg) for part in condition.args)
        last = self.integers_in(condition)[-1]
        self.conditions[last].append(condition)
        self.axioms.update(dict(self.get_implications(self.simplify(condition))))
        if condition.is_Equality and (solved := try_solve(condition, last)) and solved[1].is_integer:
            self._set_replacement(last, solved[1], "condition")
        elif condition.is_Relational and len(condition.free_symbols) == 1:
            self._refine_ranges(condition)
        self._examples = None
        self.num_deferred_runtime_asserts += 1  # a part of the key of torch's caches
        self._update_version_counter()
        return True

    def _set_replacement(self, a: Any, tgt: Any, msg: str) -> None:
        if a in self.integers and a not in tgt.free_symbols:
            self.var_to_range[a] = self.bound_sympy(tgt)  # or torch would narrow the range of `tgt` to that of `a`
        super()._set_replacement(a, tgt, msg)

    def _get_user_frame(self) -> None:
        """torch wants it for logs of its own, and first imports a third of a second's worth of modules to skip."""

    def _make_data_dependent_error(self, expr: Any, unhinted_expr: Any, **details: Any) -> Undecided:
        return Undecided(unhinted_expr, f"whether {unhinted_expr} holds depends on the data")

    def create_unbacked_symint(self, *args: Any, **kwargs: Any) -> torch.SymInt:
        raise Undecided(sympy.true, "a shape rule needs a further integer that depends on the data")


def _around(numbers: Iterable[int]) -> list[int]:
    """The largest first, and then the negative ones."""
    near = sorted({number + step for number in numbers for step in (-1, 0, 1)}, reverse=True)
    return [*near, *(-number for number in reversed(near))]
