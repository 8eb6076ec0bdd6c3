import re
from pathlib import Path

import pytest
import torch

import compiler
from compiler.runtime.huge_pages import LARGE


def is_advised(tensor):
    middle = tensor.data_ptr() + tensor.nbytes // 2
    mappings = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    return any(int(start, 16) <= middle < int(end, 16) and "hg" in flags.split() for start, end, flags in mappings)


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="the system has no huge pages")
def test_a_large_result_asks_for_huge_pages():
    fast = compiler.compile(lambda x, y: x + y, fullgraph=True)
    x, y = torch.randn(LARGE // 4096 + 1, 1), torch.randn(1024)
    result = fast(x, y)
    assert is_advised(result) and torch.equal(result, x + y)
    assert compiler.report(fast).table("kernels")
