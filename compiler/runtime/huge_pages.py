"""Huge pages for large new tensors.

malloc maps each of them afresh, so the kernel that fills one stops at every page. Writing 32 MB took eight times as
long as writing 25 MB that malloc had kept. A huge page takes one such stop in place of 512.
"""

import ctypes
import mmap

import torch

LARGE = 32 << 20  # from here on, malloc always hands freed memory back to the system

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def in_huge_pages(tensor: torch.Tensor) -> torch.Tensor:
    """The same tensor, which nothing has written yet. It is only advice, which the system may be set to ignore."""
    start, size = tensor.data_ptr(), tensor.untyped_storage().nbytes()
    if size >= LARGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -start % mmap.PAGESIZE
        _madvise(start + skipped, (size - skipped) // mmap.PAGESIZE * mmap.PAGESIZE, mmap.MADV_HUGEPAGE)
    return tensor
