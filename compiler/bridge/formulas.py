"""The sympy expressions of symbolic sizes, as source code."""

from typing import Any


def formula_in_python(formula: Any) -> str:
    """Code that needs the names of the formula's symbols, `math` and `torch`."""
    from torch.utils._sympy.printers import PythonPrinter

    return PythonPrinter().doprint(formula)
