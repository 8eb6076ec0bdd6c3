"""Running a program with and without the compiler, and comparing all that a user could observe."""

import dataclasses
import enum
import math
import types
import warnings

import numpy
import torch

import compiler


def assert_same(got, want, path="result"):
    assert type(got) is type(want), f"{path}: {got!r} is not {want!r}"
    if isinstance(want, torch.Tensor):
        torch.testing.assert_close(got, want, equal_nan=True, msg=lambda text: f"{path}: {text}")
        assert got.requires_grad == want.requires_grad, path
    elif isinstance(want, numpy.ndarray):
        numpy.testing.assert_array_equal(got, want, strict=True)
    elif isinstance(want, dict):
        assert_same(list(got.items()), list(want.items()), path)
    elif isinstance(want, list | tuple) or type(want).__name__ == "deque":
        assert len(got) == len(want), f"{path}: {got!r} is not {want!r}"
        for position, pair in enumerate(zip(got, want)):
            assert_same(*pair, f"{path}[{position}]")
    elif isinstance(want, BaseException):
        assert_same((str(got), got.__cause__, got.__context__), (str(want), want.__cause__, want.__context__), path)
    elif dataclasses.is_dataclass(want) and not isinstance(want, type):
        for field in dataclasses.fields(want):
            assert_same(getattr(got, field.name), getattr(want, field.name), f"{path}.{field.name}")
    elif hasattr(want, "__dict__") and not isinstance(want, type | enum.Enum | types.FunctionType):
        assert_same(vars(got), vars(want), path)
    else:
        assert got == want or (isinstance(want, float) and math.isnan(got) and math.isnan(want)), (
            f"{path}: {got!r} is not {want!r}"
        )


def outcome(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except compiler.CompilerError:
        raise
    except compiler.CompilerWarning:
        raise
    except Exception as error:
        return error


def compare(function, *makers, calls=2, **options):
    """Call `function` and its compiled form on fresh arguments from each maker, and give the report.

    Results, exceptions and the arguments afterwards must be the same. A fault in the compiler fails the test.
    """
    fast = compiler.compile(function, **{"backend": "eager", **options})
    for make in makers or [lambda: (torch.arange(6.0).reshape(2, 3) - 2,)]:
        for _ in range(calls):
            seen = []
            for candidate in (function, fast):
                torch.manual_seed(0)
                args = make()
                with warnings.catch_warnings():
                    warnings.simplefilter("error", compiler.CompilerWarning)
                    seen.append((outcome(candidate, *args), args))
            assert_same(seen[1], seen[0])
    return compiler.report(fast)


def reasons(report, table="breaks"):
    return [row["reason"] for row in report.table(table)]


def compilations(report):
    return report.table("models")[0]["compilations"]


def assert_one_graph(report):
    faults = reasons(report) + reasons(report, "uncompiled")
    assert not faults, faults
    assert [row["phase"] for row in report.table("graphs")].count("forward") == 1


def assert_compiled(report):
    assert not reasons(report, "uncompiled"), reasons(report, "uncompiled")
    assert report.table("graphs")
