"""`interpolate` on symbolic sizes, kept as the one op that it is on static sizes.

torch would write it as indexing with computed positions, which costs a check and a gather for each element.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from compiler.bridge.dispatcher import without_python_kernels
from compiler.graph.operators import aten

_OPS = {
    **{("nearest", rank): f"upsample_nearest{rank}d" for rank in (1, 2, 3)},
    **{("nearest-exact", rank): f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)},
    ("linear", 1): "upsample_linear1d",
    ("bilinear", 2): "upsample_bilinear2d",
    ("bicubic", 2): "upsample_bicubic2d",
    ("trilinear", 3): "upsample_trilinear3d",
}


def interpolate_as_one_op(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    options = size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
    result, rank = functional.interpolate(input, *options), input.dim() - 2
    is_static = all(type(length) is int for length in (*input.shape, *result.shape))
    if is_static or antialias or (mode, rank) not in _OPS or result.dtype != input.dtype:
        return result
    scales = [None if recompute_scale_factor else scale_factor] * rank
    if isinstance(scales[0], list | tuple):
        scales = list(scales[0])
    corners = [] if "nearest" in mode else [bool(align_corners)]
    with without_python_kernels(), torch.autocast(input.device.type, enabled=False):
        return getattr(aten, _OPS[mode, rank]).default(input, result.shape[2:], *corners, *scales)
