import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import compiler
from benchmarks.cases import Case
from benchmarks.workloads import INFERENCE, KERNELS


@pytest.mark.parametrize("name", KERNELS | INFERENCE)
def test_a_workload_agrees_with_eager_in_one_graph(name):
    case = Case.build(name)
    fast = compiler.compile(case.function)
    with torch.no_grad():
        case.check(fast)
    report = compiler.report(fast)
    assert len(report.table("graphs")) == 1 and report.table("graphs")[0]["kernels"]
    assert not report.table("breaks") and not report.table("uncompiled")
    calls = report.table("library_calls")
    assert not calls if name in KERNELS else all(row["expected"] for row in calls)


def run_alone(script, **environment):
    done = subprocess.run(
        [
            "env",
            *(f"{key}={value}" for key, value in environment.items()),
            sys.executable,
            "-c",
            textwrap.dedent(script),
        ],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr


def test_neither_dynamo_nor_inductor_compiles_anything():
    run_alone("""
        import sys, torch, compiler
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.LayerNorm(8))
        fast = compiler.compile(model)
        fast(torch.randn(4, 8)).square().sum().backward()
        graphs = compiler.report(fast).table("graphs")
        assert [row["phase"] for row in graphs if row["kernels"]] == ["forward", "backward"]
        assert "torch._inductor.compile_fx" not in sys.modules
        from torch._dynamo.utils import counters
        assert not any(counters[part] for part in ("frames", "stats", "inductor", "aot_autograd"))
    """)


def test_without_a_cpp_compiler_the_graph_runs_on_aten_with_one_warning():
    script = """
        import warnings, torch, compiler
        x = torch.randn(8)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for function in (lambda x: x.sin() + 1, lambda x: x.cos() * 2):
                fast = compiler.compile(function)
                torch.testing.assert_close(fast(x), function(x))
        (warning,) = caught
        assert "apt install g++" in str(warning.message)
        report = compiler.report(fast)
        assert len(report.table("graphs")) == 1 and not report.table("kernels")
        assert {row["reason"] for row in report.table("library_calls")} == {"there is no C++ compiler"}
    """
    run_alone(script, CXX="/nonexistent/c++")
