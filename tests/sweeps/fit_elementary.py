"""Print the float32 polynomial coefficients of compiler/codegen/cpp/include/elementary.h, lowest power first."""

import math

import numpy as np

erf, erfc = np.vectorize(math.erf), np.vectorize(math.erfc)
HALF_LN2 = math.log(2) / 2 * 1.001


def minimax(x, target, weight, degree):
    """Minimise the largest weighted error, by Lawson's reweighting. Each coefficient is rounded before the next."""
    coefficients = []
    for power in range(degree + 1):
        basis = np.stack([x**p * weight for p in range(power, degree + 1)], axis=1)
        scale, emphasis = np.abs(basis).max(0), np.ones_like(x)
        for _ in range(200):
            root = np.sqrt(emphasis)
            solution = np.linalg.lstsq(basis / scale * root[:, None], target * weight * root, rcond=None)[0] / scale
            emphasis *= np.abs(basis @ solution - target * weight) + 1e-30
            emphasis /= emphasis.sum()
        coefficients.append(np.float32(solution[0]))
        target = target - float(coefficients[-1]) * x**power
    return coefficients, np.abs(target * weight).max()


def literals(values):
    return ", ".join(f"{value!s}f" for value in values)


def show(name, x, target, weight, degree):
    coefficients, error = minimax(x, target, weight, degree)
    print(f"{name}: {literals(coefficients)}  // relative error {error:.1e}")


def show_odd(name, function, end, degree):
    """function(x) = x + x^3 P(x^2)"""
    x = np.linspace(1e-2, end, 1000)
    show(name, x * x, (function(x) - x) / x**3, x**3 / function(x), degree)


def show_erf_table():
    """Sixteen polynomials in x - k/4. The first has no constant term, so that small results keep their precision."""
    t = np.linspace(1e-4, 0.125, 400)
    columns = [[np.float32(0), *minimax(t, erf(t) / t, t / erf(t), 4)[0]]]
    t = np.linspace(-0.125, 0.125, 400)
    for k in range(1, 16):
        target = erf(k / 4 + t)
        if k == 15:  # must reach exactly 1
            target = target + (t + 0.125) * 4 * erfc(3.875)
        columns.append(minimax(t, target, 1 / target, 5)[0])
    for row in zip(*columns):
        print(f"erf table: {literals(row)}")


def main():
    r = np.linspace(-HALF_LN2, HALF_LN2, 1000)
    show("exp", r, np.expm1(r) / r, r / np.exp(r), 4)
    show("expm1", r, (np.expm1(r) - r) / r**2, r**2 / np.expm1(r), 4)
    f = np.linspace(-0.5, 0.5, 1000)
    show("exp2", f, (np.exp2(f) - 1) / f, f / np.exp2(f), 5)
    f = np.linspace(-0.25, 0.5, 1001)
    show("log", f, (np.log1p(f) - f) / f**2, f**2 / np.log1p(f), 7)
    show_odd("sin", np.sin, math.pi / 2 * 1.02, 3)
    show_odd("tan", np.tan, math.pi / 4 * 1.02, 5)
    show_odd("asin", np.arcsin, 0.5, 4)
    show_odd("atan", np.arctan, 1, 7)
    x = np.linspace(1e-3, 4, 1000)
    show("erf", x, np.log(erfc(x)) / x, x * erfc(x) / erf(x), 8)
    show_erf_table()


if __name__ == "__main__":
    main()
