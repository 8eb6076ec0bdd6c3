"""The scratch memory that host programs share.

One block serves every graph, and stays between calls so that its pages are not faulted in again. A second one appears
only while two graphs run at once, on two threads or one inside the other's library call. A large block stays only
while calls keep needing it. `Frame::scratch` does the same for an export.
"""

from collections import deque

import torch

from compiler.runtime.huge_pages import LARGE, in_huge_pages

MOST_SPARE_CALLS = 100  # in a row, that need less than half of a large block. A step may have many small graphs


class Scratch:
    __slots__ = ("_memory", "address", "size", "spare_calls")

    def __init__(self, size: int) -> None:
        self._memory = in_huge_pages(torch.empty(size, dtype=torch.uint8, device="cpu"))
        self.address, self.size = self._memory.data_ptr(), size
        self.spare_calls = 0


class Pool:
    def __init__(self) -> None:
        self._idle: deque[Scratch] = deque()  # taken in turn, so that none lies unnoticed at the bottom
        self._last_large = 0  # the size of the last large block that was made

    def take(self, size: int) -> Scratch:
        try:
            if size <= (scratch := self._idle.popleft()).size:
                if scratch.size > LARGE:
                    scratch.spare_calls = 0 if 2 * size > scratch.size else scratch.spare_calls + 1
                return scratch
            del scratch  # before the larger one is made
        except IndexError:
            pass
        scratch = Scratch(size)
        if size > LARGE:
            if size > 2 * self._last_large:  # it may be the only call of its size
                scratch.spare_calls = MOST_SPARE_CALLS
            self._last_large = size
        return scratch

    def give_back(self, scratch: Scratch) -> None:
        if scratch.spare_calls < MOST_SPARE_CALLS:
            self._idle.append(scratch)

    def release(self) -> None:
        self._idle.clear()


POOL = Pool()
