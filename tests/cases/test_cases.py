"""Programs of the kinds that people report against compilers. Each returns all that a user could observe."""

import importlib
import random

import pytest
import torch

import compiler
from tests.programs import assert_same

FILES = ("aliasing", "autograd", "guards", "known_faults", "numerics", "shapes", "side_effects")
CASES = {
    f"{file}-{name.removeprefix('case_')}": case
    for file in FILES
    for name, case in vars(importlib.import_module(f"tests.cases.{file}")).items()
    if name.startswith("case_")
}
# Some calls of these write to memory that overlaps. Otherwise only calls in which eager raises may run in eager.
PARTLY_EAGER = ("aliasing-windows_disjoint_then_overlapping", "aliasing-expanded_view_follows_its_base")


def seeded(case, compile):
    torch.manual_seed(0)
    random.seed(0)
    return case(compile)


@pytest.mark.filterwarnings("error::compiler.CompilerWarning")
@pytest.mark.parametrize("name", CASES)
def test_case_agrees_with_eager_and_is_compiled(name):
    made = []

    def compile(function):
        made.append(compiler.compile(function))
        return made[-1]

    want = seeded(CASES[name], lambda function: function)
    assert_same(seeded(CASES[name], compile), want)
    report = compiler.Report(history for fast in made for history in compiler.report(fast).histories)
    assert report.table("kernels") or report.table("library_calls")
    if name not in PARTLY_EAGER:
        assert [row["reason"] for row in report.table("uncompiled") if row.get("kind") != "graph-raised"] == []
