"""Launches that follow each other go to C in one call."""

import signal

import pytest
import torch

import compiler
from compiler.driver.dispatch.compiled import compiled_of
from compiler.runtime import launcher
from compiler.toolchain.cpp import start_build
from tests.agreement import assert_agrees

SOURCE = """
extern "C" {
int raise(int);
int append(const long* words) { return *(long*)words[0] = *(long*)words[0] * 10 + words[1], 0; }
int fail(const long*) { return 1; }
int interrupt(const long* words) { return raise(words[0]); }
}
"""


@pytest.fixture(scope="module")
def bound():
    trampoline, library = (start_build(source).load() for source in (launcher.SOURCE, SOURCE))
    functions = {name: launcher.launcher(trampoline, library, name) for name in ("append", "fail", "interrupt")}
    return launcher.in_turn(trampoline), functions


@pytest.mark.parametrize(("function", "error"), [("fail", MemoryError), ("interrupt", KeyboardInterrupt)])
def test_they_run_in_order_until_one_fails_or_the_user_interrupts(bound, function, error):
    (in_turn, functions), digits = bound, torch.zeros((), dtype=torch.int64)
    first, second, third = ((functions["append"], digits.data_ptr(), digit) for digit in (1, 2, 3))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(error):
            in_turn(first, second, (functions[function], signal.SIGINT), third)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert digits == 12


def test_each_launch_of_a_run_is_still_profiled():
    def sweeps(x):
        for _ in range(4):
            x = x.softmax(0).cumsum(1)
        return x

    fast, x = compiler.compile(sweeps), torch.randn(64, 64)
    assert_agrees(fast(x), sweeps(x))
    (program,) = compiled_of(fast).history.programs.values()
    assert "in_turn" in program.call.__code__.co_names
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert_agrees(fast(x), sweeps(x))
    launches = sum(row["launches"] for row in compiler.report(fast).table("kernels"))
    assert sum("fused_" in event.name for event in profile.events()) == launches >= 8
