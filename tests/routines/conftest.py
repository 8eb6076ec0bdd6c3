import os
import random

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from compiler.codegen.routines import builds
from compiler.codegen.routines.builds import routines_are_used
from compiler.driver.pipeline.program import compile_aten
from compiler.records.history import History
from compiler.records.options import Options
from compiler.toolchain.isa import runnable_isas
from tests.agreement import assert_agrees

ISAS = [isa.name for isa in runnable_isas() if routines_are_used(isa)]
CASES = int(os.environ.get("CASES", 8))  # of each property, for each instruction set; `make routines` runs more


def pytest_generate_tests(metafunc):
    if "rng" in metafunc.fixturenames:
        cases = [(isa, seed) for isa in ISAS for seed in range(CASES)]
        metafunc.parametrize("rng", cases, indirect=True, ids=lambda case: f"{case[0]}-{case[1]}")


@pytest.fixture
def rng(request, monkeypatch):
    """A seeded generator for one random case, which also gets an instruction set and a number of threads."""
    isa, seed = request.param
    monkeypatch.setenv("COMPILER_CPU_ISA", isa)
    generator, threads = random.Random(f"{request.function.__name__} {isa} {seed}"), torch.get_num_threads()
    torch.set_num_threads(generator.choice([1, 2, 3, 5]))
    yield generator
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def needs_routines():
    if not ISAS:
        pytest.skip("this machine leaves matmul, convolution and attention to ATen")


@pytest.fixture(autouse=True)
def cpu_features(monkeypatch):
    """Those that decide which products ATen keeps: none, whatever CPU runs the tests."""
    features = set()
    monkeypatch.setattr(builds, "cpu_features", lambda: features)
    return features


class Checked:
    """Compiles a function of ATen ops, and checks it against eager."""

    def __init__(self, function, *inputs):
        self.function, self.history = function, History("test")
        graph = make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(*inputs)
        log = self.history.new_graph(compilation=0, segment=0, function="test")
        self.program = compile_aten(graph, Options(), log)
        assert_agrees(self.program.call(*inputs), function(*inputs), lambda: self._exact(inputs))

    def _exact(self, inputs):
        return self.function(*(each.double() if each is not None else None for each in inputs))

    @property
    def routines(self):
        """For each library call, the routine that served it, or "aten"."""
        reasons = (row["reason"] for row in self.history.rows("library_calls"))
        return [reason.rpartition(" ")[2] if "our own" in reason else "aten" for reason in reasons]

    @property
    def epilogue(self):
        return [row["consumer"] for row in self.history.rows("fusions") if row["rule"] == "epilogue"]


@pytest.fixture
def checked():
    return Checked
