"""Holding Triton kernels to eager: in the interpreter, and on a GPU where there is one."""

import os

import pytest
import torch
from torch.utils._pytree import tree_map_only

from compiler.toolchain.chips import KNOWN_CHIPS
from compiler.toolchain.gpu_builds import build_for_chip
from compiler.toolchain.triton_source import has_triton
from tests.one_graph import compile_and_compare

needs_triton = pytest.mark.skipif(not has_triton(), reason="needs Triton")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def compare_in_triton(function, *args, device="cpu", **options):
    """Gives the rows of the kernels. With ALL_CHIPS=1, each kernel must also build for every chip."""
    args = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), args)
    return triton_rows(compile_and_compare(function, *args, backend="triton", **options), device)


def triton_rows(report, device="cpu"):
    rows = report.table("kernels")
    assert rows and not report.table("uncompiled")
    assert all("@triton.jit" in row["source"] and (row["target"] == "interpreter") == (device == "cpu") for row in rows)
    if os.environ.get("ALL_CHIPS"):
        for program in report.histories[0].programs.values():
            for kernel in program.built.kernels:
                variant, setting = kernel.written()
                for chip in KNOWN_CHIPS.values():
                    assert build_for_chip(variant.built, chip, setting.num_warps, setting.num_stages).registers > 0
    return rows


def forms(rows):
    return {row["form"] for row in rows}
