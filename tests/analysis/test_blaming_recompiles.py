import pytest
import torch

import compiler
import explorer
from compiler.records.errors import CompilerWarning


def test_a_size_that_changes_on_both_sides_of_a_break_is_one_finding():
    def step(x):
        hidden = x.sin()
        compiler.graph_break()
        return hidden.cos()

    fast = compiler.compile(step, dynamic=False, backend="eager")
    for batch in (4, 5, 6):
        fast(torch.randn(batch))
    recompile, graph_break = explorer.findings(fast)
    assert (recompile.title, recompile.cost) == ("x.shape[0] changed: 4 → 5 → 6", "4 recompiles")
    assert graph_break.cost == "splits the graph 3 times"


def test_what_used_up_the_limit_comes_before_the_calls_that_then_ran_uncompiled():
    fast = compiler.compile(lambda x: x.sin(), dynamic=False, recompile_limit=2, backend="eager")
    with pytest.warns(CompilerWarning):
        for batch in range(4, 40):
            fast(torch.randn(batch))
    assert [finding.kind for finding in explorer.findings(fast)] == ["recompile", "uncompiled"]
