"""The vector functions are within 4 ulp of float64, and give eager's special values.

`make elementary` runs the same tests on a hundred times as many points, and on every vector width.
"""

import ctypes
import functools
import math
import os
from importlib.resources import files

import pytest
import torch

from compiler.toolchain.cpp import start_build
from compiler.toolchain.isa import runnable_isas

UNARY = [
    "abs", "sqrt", "rsqrt", "floor", "ceil", "trunc", "round", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p",
    "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc",
    "sigmoid", "lgamma",
]  # fmt: skip
BINARY = ["copysign", "atan2", "pow", "fmod", "hypot", "nextafter"]
THOROUGH = bool(os.environ.get("THOROUGH"))
POINTS = 2**21 if THOROUGH else 2**14
ALLOWED_ULP = 4

TARGETS = [
    pytest.param((isa, dtype, size), id=f"{isa.name}-{dtype}-{size}")
    for isa in runnable_isas()
    for dtype, element in (("float", 4), ("double", 8))
    for size in (8, 16, 32, 64)
    if 2 * element <= size <= isa.vector_bytes
    if THOROUGH or (size == isa.vector_bytes and (dtype == "float" or isa == runnable_isas()[0]))
]


@functools.cache
def library(isa, element, size):
    source = (files("compiler.codegen.cpp") / "include" / "elementary.h").read_text()
    source += f"typedef {element} V __attribute__((vector_size({size})));\n"
    for name in UNARY + BINARY + ["exp_of_nonpositive", "one_plus_exp"]:
        call = f"ce::{name}(x[i], y[i])" if name in BINARY else f"ce::{name}(x[i])"
        source += f'extern "C" void run_{name}(V* x, V* y, V* out, long bytes) {{\n'
        source += f"  for (long i = 0; i < bytes / {size}; ++i) out[i] = {call};\n}}\n"
    return start_build(source, isa).load()


def ours(target, name, *inputs):
    count = inputs[0].numel()
    x, y = (torch.cat([each, each.new_ones(-count % 16)]) for each in (inputs[0], inputs[-1]))
    out = torch.empty_like(x)
    pointers = (ctypes.c_void_p(each.data_ptr()) for each in (x, y, out))
    getattr(library(*target), f"run_{name}")(*pointers, ctypes.c_long(x.nbytes))
    return out[:count]


def dtype_of(target):
    return getattr(torch, target[1])


def points(dtype):
    """Every exponent, the ranges where the functions bend, and the neighbours of 1 and of the multiples of pi/2."""
    any_bits = torch.randint(-(2**31), 2**31, (POINTS,)).int().view(torch.float32).to(dtype)
    bends = [(torch.rand(POINTS, dtype=dtype) * 2 - 1) * reach for reach in (1, 4, 20, 110, 32768)]
    near_one = 1 + torch.arange(-512, 512, dtype=dtype) * 2.0**-24
    zeros_of_sine = (torch.arange(20000, dtype=torch.float64) * math.pi / 2).to(dtype)
    return torch.cat([any_bits, *bends, near_one, -near_one, zeros_of_sine])


def special_values(dtype):
    info = torch.finfo(dtype)
    magnitudes = [0, math.inf, 1, 2, 3, 0.5, 1.5, 2.5, info.tiny * info.eps * 4, info.tiny / 2, info.tiny, 1e30, 200]
    return torch.tensor([math.nan, *magnitudes, *(-float(each) for each in magnitudes)], dtype=dtype)


def ulp_errors(got, exact):
    info = torch.finfo(got.dtype)
    ulp = torch.exp2(exact.abs().clamp(info.tiny, info.max).log2().floor()) * info.eps
    errors = (got.double() - exact).abs() / ulp
    errors[(got == exact.to(got.dtype)) & ~got.isfinite()] = 0
    errors[got.isnan() & exact.isnan()] = 0
    return errors.nan_to_num(math.inf, math.inf)


def reference(name, *inputs):
    if name == "nextafter":
        return torch.nextafter(*inputs).double()
    exact = getattr(torch, name)(*(each.double() for each in inputs))
    if name == "sigmoid":  # eager flushes to zero where exp(-x) overflows
        exact[torch.exp(-inputs[0]).isinf()] = 0
    return exact


@pytest.mark.parametrize("name", UNARY + BINARY)
@pytest.mark.parametrize("target", TARGETS)
def test_within_four_ulp(target, name):
    inputs = [points(dtype_of(target))]
    if name in BINARY:
        inputs.append(points(dtype_of(target)))
    if dtype_of(target) == torch.float64 and name in ("sinh", "cosh", "lgamma"):
        inputs = [inputs[0].abs().clamp(3, 700)]  # elsewhere eager's doubles are themselves more than 4 ulp out
    errors = ulp_errors(ours(target, name, *inputs), reference(name, *inputs))
    worst = errors.argmax()
    print(f"{name}: {errors[worst]:.2f} ulp")
    assert errors[worst] <= ALLOWED_ULP, f"at {[each[worst].item() for each in inputs]}"


@pytest.mark.parametrize("name", UNARY + BINARY)
@pytest.mark.parametrize("target", TARGETS)
def test_special_values_are_eagers(target, name):
    values = special_values(dtype_of(target))
    inputs = torch.cartesian_prod(values, values).T.contiguous() if name in BINARY else [values]
    for row in zip(*inputs):  # one at a time, since a lane with a huge angle sends the whole vector to libm
        arguments = [each.reshape(1) for each in row]
        got, want = ours(target, name, *arguments), getattr(torch, name)(*arguments)
        if name == "fmod":  # eager's vector code gives NaN where the quotient overflows; strided rows avoid it
            want = torch.fmod(*(each.repeat(4)[::2] for each in row))[:1]
        assert ulp_errors(got, want.double()) <= ALLOWED_ULP, f"{name}{row} is {got}, not {want}"
        if want in (0, 1, -1) and want.double() == reference(name, *arguments):
            assert (got, got.signbit()) == (want, want.signbit()), f"{name}{row} is {got}, not {want}"


@pytest.mark.parametrize("target", [target for target in TARGETS if target.values[0][1] == "float"])
def test_whole_results_are_exact(target):
    powers = torch.arange(11.0)
    assert torch.equal(ours(target, "log10", 10**powers), powers)
    assert torch.equal(ours(target, "log2", 2**powers), powers)
    assert torch.equal(ours(target, "exp2", powers), 2**powers)
    bases = torch.arange(-200.0, 200.0)
    assert torch.equal(ours(target, "pow", bases, torch.full_like(bases, 3)), bases * bases * bases)


@pytest.mark.parametrize("target", TARGETS)
def test_fmod_is_exact_beside_whole_quotients(target):
    y = torch.randn(POINTS, dtype=dtype_of(target))
    whole = y * torch.randint(1000, (POINTS,))
    x = torch.cat([whole, whole.nextafter(0 * y), -whole.nextafter(2 * whole), torch.randn_like(y)])
    want = torch.tensor(list(map(math.fmod, x.tolist(), y.repeat(4).tolist())), dtype=x.dtype)
    assert torch.equal(ours(target, "fmod", x, y.repeat(4)), want)


@pytest.mark.parametrize("target", TARGETS)
def test_the_short_forms_of_exp_have_its_bits(target):
    x = torch.cat([points(dtype_of(target)), special_values(dtype_of(target))])
    got = ours(target, "one_plus_exp", x), ours(target, "exp_of_nonpositive", -x.abs())
    want = 1 + ours(target, "exp", x), ours(target, "exp", -x.abs())
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["sin", "cos", "tanh", "erf", "sigmoid"])
@pytest.mark.parametrize("target", TARGETS)
def test_bounded_functions_stay_within_one(target, name):
    assert ours(target, name, points(dtype_of(target))).nan_to_num(0).abs().max() <= 1
