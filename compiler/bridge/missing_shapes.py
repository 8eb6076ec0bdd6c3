"""Fake results for the ATen ops that torch has no fake kernel for, although their shapes do not depend on data."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode, UnsupportedOperatorException


def _like_input(grad: Tensor, x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


def _householder(matrix: Tensor) -> tuple[Tensor, Tensor]:
    *batch, rows, columns = matrix.shape
    return matrix.new_empty([*batch, columns, rows]).mT, matrix.new_empty([*batch, torch.sym_min(rows, columns)])


def _bin_count(bins: Tensor | int) -> int:
    return bins.numel() - 1 if isinstance(bins, Tensor) else bins


def _histogram(x: Tensor, bins: Tensor | int = 100, **options: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty([_bin_count(bins)]), x.new_empty([_bin_count(bins) + 1])


def _joint_histogram(x: Tensor, bins: Sequence[Tensor | int], **options: Any) -> Tensor:
    return x.new_empty([_bin_count(each) for each in bins])


def _bin_edges(x: Tensor, bins: Sequence[int], **options: Any) -> list[Tensor]:
    return [x.new_empty([count + 1]) for count in bins]


_RULES: dict[str, Callable[..., Any]] = {
    "aten::multi_margin_loss_backward": _like_input,
    "aten::multilabel_margin_loss_backward": _like_input,
    "aten::fractional_max_pool3d_backward": _like_input,
    "aten::geqrf": _householder,
    "aten::histogram.bin_ct": _histogram,
    "aten::histogram.bins_tensor": _histogram,
    "aten::_histogramdd_from_bin_cts": _joint_histogram,
    "aten::_histogramdd_from_bin_tensors": _joint_histogram,
    "aten::_histogramdd_bin_edges": _bin_edges,
}


class CompleteFakeMode(FakeTensorMode):
    """These ops become library calls, so the real kernel still checks the arguments when the graph runs."""

    def dispatch(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        try:
            return super().dispatch(func, types, args, kwargs)
        except UnsupportedOperatorException:
            if (rule := _RULES.get(func.name())) is None:
                raise
        with self:
            return rule(*args, **(kwargs or {}))
