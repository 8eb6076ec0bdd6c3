"""The sympy expressions of symbolic sizes, as source code."""

from typing import Any


def formula_in_python(formula: Any, divides_by_zero: bool = False) -> str:
    """Code that needs the names of the formula's symbols, `math` and `torch`.

    With `divides_by_zero`, a float quotient is infinite or NaN there, as it is in the ATen code that it comes from.
    """
    from torch.utils._sympy.printers import PythonPrinter

    class Printer(PythonPrinter):
        def _print_FloatTrueDiv(self, quotient: Any) -> str:
            if quotient.args[1].is_number or not divides_by_zero:
                return super()._print_FloatTrueDiv(quotient)
            dividend, divisor = (f"({self._print(each)})" for each in quotient.args)
            return f"({dividend} / {divisor} if {divisor} else {dividend} * math.copysign(math.inf, {divisor}))"

    return Printer().doprint(formula)
