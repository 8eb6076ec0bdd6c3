"""Numbers and strings that change between calls.

A symbolic size is a SymInt, and integer arithmetic on it stays in the ShapeEnv, where later stages can reason about
it. Anything else that changes is a `Variable`: Python computes it again before each run of the graph, exactly.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy
import sympy
import torch

from compiler.bridge.symbolic import as_python, example_value, expression_of, is_from_data, symbol_of
from compiler.bridge.tracing_fakes import FakeTensor
from compiler.bytecode.machine import Raised
from compiler.guards.checks import Check
from compiler.guards.sources import TEXTS, Source
from compiler.tracer.core.values import NUMPY_SCALARS, Function, Variable, is_constant

if TYPE_CHECKING:
    from compiler.tracer.core.context import Context


# What learning-rate schedulers write to. These are inputs from the first compilation on.
SCHEDULED = ("['lr']", "['momentum']", "['betas'][0]")
INT64_RANGE = "-9223372036854775808 <= {0} <= 9223372036854775807"

INFIX = {
    operator.add: "+", operator.sub: "-", operator.mul: "*", operator.truediv: "/", operator.floordiv: "//",
    operator.mod: "%", operator.pow: "**", operator.lt: "<", operator.le: "<=", operator.eq: "==", operator.ne: "!=",
    operator.gt: ">", operator.ge: ">=",
}  # fmt: skip
_ON_SYMBOLS = {*INFIX, operator.neg, operator.pos} - {operator.truediv, operator.pow}
_TESTS = {operator.eq: True, operator.ne: False}  # with what each gives for equal operands
_WHOLES = (str, bytes, tuple)  # numbers may be computed from these, but they are no inputs themselves
_SYMBOLIC = (Variable, torch.SymInt)


def fixed_by(conditions: Sequence[sympy.Basic]) -> list[int]:
    """The values that these conditions hold sizes to."""
    return [int(condition.rhs) for condition in conditions if condition.is_Equality and condition.rhs.is_Integer]


class Numbers:
    def __init__(self, trace: Context) -> None:
        self._trace = trace
        self._heap = trace.heap
        self._sources: dict[sympy.Basic, Source] = {}
        self._formulas: dict[sympy.Basic, Source] = {}
        self._floats: dict[sympy.Basic, Variable] = {}
        self._unboxed: dict[Source, Variable] = {}
        self._conditions_guarded = 0
        self.any_dynamic = False
        self.loose_texts: set[Source] = set()  # the strings among the arguments whose values no guard fixes
        self.fixed: list[Any] = []  # the values that changing numbers have been held to, in order

    @staticmethod
    def is_symbolic(value: Any) -> bool:
        return type(value) in _SYMBOLIC

    @staticmethod
    def is_free(value: Any) -> bool:
        """Whether it is a number that may become an input of the graph."""
        return type(value) is torch.SymInt or (
            type(value) is Variable and value.free and not isinstance(value.value, _WHOLES)
        )

    def is_integer(self, value: Any) -> bool:
        """Whether it is one of Python's or NumPy's integers, changing or not. A bool is none."""
        kind = self._trace.type_of(value)
        return kind is int or issubclass(kind, numpy.integer)

    def load(self, source: Source, value: Any) -> Any:
        settings = self._trace.settings
        changed = source.drawn or settings.profile.changed(source, value)
        scheduled = type(value) is float and source.label.endswith(SCHEDULED) and "param_groups" in source.label
        crossed = source.passed and settings.resumed
        declared = source.passed and settings.dynamic is True
        if not (changed or scheduled or crossed or declared):
            self._heap.guard_value(source, value)
            return value
        self._heap.guard(Check.TYPE, source, type(value))
        self.any_dynamic = True
        # An int that crossed a break is often a size or an axis, and kernels are better for knowing it.
        free = changed or declared or (crossed and type(value) is float)
        return Variable(value, source, scheduled or source.drawn or (free and settings.dynamic is not False))

    def load_text(self, source: Source, value: Any) -> Any:
        """A string may be a prompt or a token, so only what the code asks of it is guarded. One that is an option of
        the model's, such as "mean", is a constant until it changes, which is quicker to trace and to check."""
        settings = self._trace.settings
        changed = source.drawn or settings.profile.changed(source, hash(value), type(value))
        is_stored = not (source.passed or (source.template or "").startswith("{0}("))
        is_option = is_stored and type(value) is str and (value.isidentifier() or self._trace.in_library())
        if not settings.guards_values or (is_option and not changed):
            self._heap.guard_value(source, value)
            return value
        self._heap.guard(Check.TYPE, source, type(value))
        self.any_dynamic |= changed
        if source.passed:
            self.loose_texts.add(source)
        return Variable(value, source, source.drawn or (changed and settings.dynamic is not False))

    def fix(self, value: Any) -> Any:
        """The present value of a changing number, which the guards then insist on."""
        if type(value) is Variable:
            self._heap.guard_value(value.source, value.value)
            self.loose_texts.discard(value.source)
            self.fixed.append(hash(value.value) if type(value.value) in TEXTS else value.value)
            return value.value
        if type(value) is torch.SymInt:
            self._insist_on_no_data(value)
            value = int(value)
            self.guard_conditions()
        return value

    def simplify(self, value: Any) -> Any:
        """An int for a SymInt whose value is settled, and a guarded bool for a SymBool."""
        if type(value) is torch.SymInt:
            expression = expression_of(value)
            return int(expression) if expression.is_number else value
        if type(value) is torch.SymBool or type(value) is torch.SymFloat:
            truth = self._trace.decide if is_from_data(value) else bool
            convert: Function = truth if type(value) is torch.SymBool else float
            value = convert(value)
            self.guard_conditions()
        return value

    def _insist_on_no_data(self, number: torch.SymInt) -> None:
        """Python computes its numbers before the graph runs."""
        if is_from_data(number):
            self._trace.need_values([number])

    def size(self, items: Sequence[Any]) -> torch.Size:
        return torch.Size([self.for_size(item) for item in items])

    def for_size(self, value: Any) -> Any:
        """An int or a SymInt."""
        if type(value) is not Variable:
            return self.simplify(value)
        value = self.unboxed(value)
        if not value.free or type(value.value) is not int or value.value.bit_length() > 63:
            return self.fix(value)
        if value.symbol is None:
            in_range = self._heap.sources.derive(INT64_RANGE, (value.source,), f"{value.source.label} fits in int64")
            self._heap.guard(Check.TRUE, in_range)
            value.symbol = self.new_symbol(value.source, value.value, is_size=False)
            self._trace.recorder.number_input(value.symbol, value.source, value.value)
        return self.simplify(value.symbol)

    def unboxed(self, variable: Variable) -> Variable:
        """A NumPy scalar as the Python number that an op would take it for."""
        if type(variable.value) not in NUMPY_SCALARS:
            return variable
        if variable.source not in self._unboxed:
            source = self._heap.sources.derive("{0}.item()", (variable.source,), variable.source.label)
            self._unboxed[variable.source] = Variable(variable.value.item(), source, variable.free)
        return self._unboxed[variable.source]

    def float_symbol(self, variable: Variable) -> Any:
        for known in self._floats.values():
            if known.source is variable.source:
                return known.symbol
        variable.symbol = self.new_symbol(variable.source, variable.value, is_size=False)
        self._floats[symbol_of(variable.symbol)] = variable
        self._trace.recorder.number_input(variable.symbol, variable.source, variable.value)
        return variable.symbol

    def new_symbol(self, source: Source, value: int | float, is_size: bool) -> Any:
        symbol = self._trace.fakes.symbol(value, f"number{len(self._sources)}", is_size)
        self._sources[symbol_of(symbol)] = source
        self.any_dynamic = True
        return symbol

    def variable(self, value: Any) -> Variable:
        """A SymInt, as something that Python can compute."""
        if type(value) is Variable:
            return value
        self._insist_on_no_data(value)
        return Variable(example_value(value), self._expression(expression_of(value)), free=True)

    def _expression(self, expression: sympy.Basic) -> Source:
        if expression.is_Symbol:
            return self._sources[expression]
        if expression.is_Integer:
            return self._heap.sources.constant(int(expression))
        if expression not in self._formulas:
            symbols = sorted(expression.free_symbols, key=str)
            template = as_python(expression, lambda symbol: f"{{{symbols.index(symbol)}}}")
            operands = tuple(self._sources[symbol] for symbol in symbols)
            label = template.format(*[item.label for item in operands])
            self._formulas[expression] = self._heap.sources.derive(template, operands, label)
        return self._formulas[expression]

    def guard_conditions(self) -> None:
        """Guard all that the ShapeEnv has assumed since the last time."""
        for condition in self._trace.fakes.conditions(self._conditions_guarded):
            self._conditions_guarded += 1
            floats = [self._floats[symbol] for symbol in condition.free_symbols if symbol in self._floats]
            if floats and _is_bound(condition):  # such as the `base != 1` of a decomposition of pow
                source, bound = floats[0].source, self._heap.sources.constant(float(condition.rhs))
                label = f"{source.label} {condition.rel_op} {bound.label}"
                test = self._heap.sources.derive(f"{{0}} {condition.rel_op} {{1}}", (source, bound), label)
                self._heap.guard(Check.TRUE, test)
                continue
            for variable in floats:
                self.fix(variable)  # sympy's floats are not Python's, so the value itself is the only safe guard
            if floats or not condition.free_symbols:
                continue
            self.fixed += fixed_by([condition])
            if condition.is_Equality and condition.lhs.is_Symbol and condition.rhs.is_Integer:
                self._heap.guard(Check.EQUAL, self._sources[condition.lhs], int(condition.rhs), "size")
            else:
                self._heap.guard(Check.TRUE, self._expression(condition), topic="size")

    def compute(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Apply a pure function to constants and changing numbers, perhaps in tuples."""
        if function in _ON_SYMBOLS and self._are_sizes(function, args):
            return self.simplify(function(*[self.for_size(arg) for arg in args]))
        operands = [self.operand(arg) for arg in args]
        try:
            result = function(*[operand.value for operand in operands])
        except Exception as error:
            for operand in operands:
                self.fix(operand)
            raise Raised(error.with_traceback(None)) from None
        if function in _TESTS and result is _TESTS[function] and _are_text_and_constant(operands):
            self.fix(next(operand for operand in operands if operand.source.template))  # which explains a miss better
            return result
        sources = self._heap.sources
        if function in INFIX:
            left, right = (operand.source for operand in operands)
            label = f"{_bracketed(left)} {INFIX[function]} {_bracketed(right)}"
            source = sources.derive(f"{{0}} {INFIX[function]} {{1}}", (left, right), label)
        else:
            source = sources.apply(function, *[operand.source for operand in operands])
        if type(result) in (int, float, str, bytes, *NUMPY_SCALARS):
            self._heap.guard(Check.TYPE, source, type(result))
            free = [operand.free for operand, arg in zip(operands, args) if not is_constant(arg)]
            return Variable(result, source, any(free))
        if type(result) is bool or type(result) is numpy.bool_:
            self._heap.guard(Check.TRUE if result else Check.FALSE, source)
        else:
            for operand in operands:
                self.fix(operand)
        return result

    def can_compute(self, value: Any) -> bool:
        if type(value) is tuple or type(value) is torch.Size:
            return all(map(self.can_compute, value))
        return type(value) in _SYMBOLIC or is_constant(value)

    def _are_sizes(self, function: Callable[..., Any], args: Sequence[Any]) -> bool:
        if not any(type(arg) is torch.SymInt for arg in args):
            return False
        if not all(type(arg.value if type(arg) is Variable else arg) in (int, torch.SymInt) for arg in args):
            return False
        # Dividing by what may be zero or negative is left to Python.
        divisor = self.for_size(args[-1])
        return function not in (operator.floordiv, operator.mod) or self.simplify(divisor > 0)

    def operand(self, value: Any) -> Variable:
        if type(value) in _SYMBOLIC:
            return self.variable(value)
        sources = self._heap.sources
        if is_constant(value):
            return Variable(value, sources.constant(value), free=False)
        items = [self.operand(item) for item in value]
        source = sources.gather([item.source for item in items])
        if type(value) is torch.Size:
            source = sources.apply(torch.Size, source)
        return Variable(type(value)([item.value for item in items]), source, any(item.free for item in items))


def _are_text_and_constant(operands: Sequence[Variable]) -> bool:
    are_texts = all(type(operand.value) is str for operand in operands)
    return are_texts and sum(operand.source.template is None for operand in operands) == 1


def _is_bound(condition: sympy.Basic) -> bool:
    """Whether a condition compares one symbol with a number, and leaves it more than one value."""
    return condition.is_Relational and not condition.is_Equality and condition.lhs.is_Symbol and condition.rhs.is_Number


def _bracketed(source: Source) -> str:
    return (
        f"({source.label})"
        if source.template and " {1}" in source.template and "(" not in source.template
        else source.label
    )


def numbers_in(value: Any) -> list[Any]:
    """The integers from data among an op's arguments and in the geometry of its tensors."""
    if type(value) is FakeTensor:
        return numbers_in((*value.shape, *value.stride(), value.storage_offset()))
    if isinstance(value, tuple | list):
        return [number for item in value for number in numbers_in(item)]
    if type(value) is slice:
        return numbers_in((value.start, value.stop, value.step))
    return [value] if is_from_data(value) else []
