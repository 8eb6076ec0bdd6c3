"""Makes a graph that runs op by op all or nothing, as a compiled one is: if it raises, its inputs are put back."""

from collections.abc import Sequence
from typing import Any

import torch

from compiler.graph.geometry import may_overlap_itself, span
from compiler.runtime.boundary import Run


class _Backup:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        self._alias = tensor.data
        self._memory = self._alias.as_strided((span(tensor),), (1,)) if may_overlap_itself(tensor) else self._alias
        self._values = self._memory.clone()

    def restore(self) -> None:
        self._memory.copy_(self._values)
        self._tensor.data = self._alias


def with_rollback(run: Run, changed: Sequence[int]) -> Run:
    def run_or_restore(*inputs: Any) -> Sequence[Any]:
        backups = [_Backup(inputs[position]) for position in changed]
        try:
            return run(*inputs)
        except Exception:
            for backup in backups:
                backup.restore()
            raise

    return run_or_restore
