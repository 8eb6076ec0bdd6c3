"""The little that the scheduler needs to know about a machine."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    name: str
    few_rows: int  # a reduction with fewer results than this cannot fill the machine ...
    long_reduction: int  # ... so from this length on it is done in two steps ...
    partial_results: int  # ... the first of which has about this many results


# Fixed, not taken from the thread count, so that a sum does not change with `torch.set_num_threads`.
CPU = Target("cpu", few_rows=8, long_reduction=32768, partial_results=64)
# About one block for each multiprocessor of an A100 or H100, and four when it has to be split anyway.
# One block streams a row of 32,768 elements in about the time of a launch, so splitting it would gain nothing.
GPU = Target("gpu", few_rows=128, long_reduction=32769, partial_results=512)
