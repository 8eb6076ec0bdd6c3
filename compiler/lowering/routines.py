"""Our own routines, as the targets of library calls.

A routine takes its arguments by name. `codegen.routines` turns a call of one into a launch of its C function.
Called from Python, it computes the same on ATen: that is its specification, and what the reference evaluator runs.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten

# Those of an epilogue besides a clamp, in the order of `Activation` in epilogue.h.
ACTIVATIONS: dict[str | None, Callable[[Tensor, float], Tensor]] = {
    None: lambda x, slope: x,
    "silu": lambda x, slope: F.silu(x),
    "hardswish": lambda x, slope: F.hardswish(x),
    "gelu": lambda x, slope: F.gelu(x),
    "leaky_relu": F.leaky_relu,
}
# In the order of `Element` in elements.h.
ELEMENTS = (torch.float32, torch.bfloat16, torch.float16, torch.int8)


@dataclass(frozen=True)
class Routine:
    """Calling one runs its twin on ATen, which is its specification."""

    function: str  # defined by the header of that name
    replaces: Any  # the ATen op, which is what reports call it
    spared_bytes: tuple[int, ...] = ()  # for each node that a call absorbs, the size of the value before it
    element: torch.dtype | None = None  # if it is built for one type of element at a time, which is quicker

    __call__: ClassVar[Callable[..., Any]]

    def __str__(self) -> str:
        return str(self.replaces)

    @property
    def build(self) -> str:
        """The name of its library, whose C function is `ce_<build>`."""
        return build_name(self.function, self.element)

    @property
    def reason(self) -> str:
        return f"{_DESCRIPTIONS[self.function]} runs in our own tuned routine, {self.function}"


def build_name(function: str, element: torch.dtype | None) -> str:
    return function if element is None else f"{function}_{str(element).removeprefix('torch.')}"


class Matmul(Routine):
    def __call__(self, left: Tensor, right: Tensor, **epilogue: Any) -> Tensor:
        return _finish(left @ right, -1, **epilogue)


class WideningMatmul(Matmul):
    """Sums in float32, and rounds once to the dtype of `left`. Its only epilogue is the bias."""

    def __call__(  # type: ignore[override]
        self, left: Tensor, right: Tensor, transposed: bool, bias: Tensor | None = None
    ) -> Tensor:
        return _finish(left.float() @ (right.mT if transposed else right).float(), -1, bias).to(left.dtype)


class Convolution(Routine):
    """In one or two dimensions. A transposed one is cut to the spatial `size`, or filled up to it."""

    def __call__(
        self,
        image: Tensor,
        filters: Tensor,
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        groups: int,
        transposed: bool = False,
        size: Sequence[int] = (),
        **epilogue: Any,
    ) -> Tensor:
        extra = [0] * len(stride)
        for dim, wanted in enumerate(size):
            window = (filters.shape[2 + dim] - 1) * dilation[dim] + 1
            extra[dim] = wanted - ((image.shape[2 + dim] - 1) * stride[dim] + window - 2 * padding[dim])
        sums = aten.convolution(image, filters, None, stride, padding, dilation, transposed, extra, groups)
        return _finish(sums, 1, **epilogue)


class Depthwise(Convolution):
    """With `before_filters` or `after_filters`, also that 1x1 convolution, whose epilogue has the same prefix."""

    def __call__(self, image: Tensor, filters: Tensor, **arguments: Any) -> Tensor:  # type: ignore[override]
        before, own, after = stages_of(arguments)
        if before:
            image = _finish(F.conv2d(image, before.pop("filters")), 1, **before)
        image = super().__call__(image, filters, **own)
        return _finish(F.conv2d(image, after.pop("filters")), 1, **after) if after else image


def stages_of(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], ...]:
    """The arguments of a `Depthwise` for the convolution before it, for its own, and for the one after it."""
    stages: dict[str, dict[str, Any]] = {"before": {}, "": {}, "after": {}}
    for name, value in arguments.items():
        stage, _, own_name = name.rpartition("_")
        stages[stage][own_name] = value
    return tuple(stages.values())


class FilterGradient(Routine):
    def __call__(
        self,
        image: Tensor,
        gradient: Tensor,
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        groups: int,
        size: Sequence[int],
    ) -> Tensor:
        geometry = stride, padding, dilation, False, [0] * len(stride), groups
        return aten.convolution_backward(gradient, image, image.new_empty(size), None, *geometry, [0, 1, 0])[1]


class Attention(Routine):
    """Attention, or its backward op, with that op's own arguments."""

    def __call__(self, **arguments: Any) -> Any:
        return self.replaces(**arguments)


def _finish(
    sums: Tensor,
    channel_dim: int,
    bias: Tensor | None = None,
    mean: Tensor | None = None,
    variance: Tensor | None = None,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    epsilon: float = 0.0,
    residual: Tensor | None = None,
    low: float = -math.inf,
    high: float = math.inf,
    activation: str | None = None,
    slope: float = 0.0,
) -> Tensor:
    """The epilogue: what a routine does to each sum before it stores it."""
    if bias is not None:
        sums = (sums.movedim(channel_dim, -1) + bias).movedim(-1, channel_dim)
    if mean is not None:
        sums = F.batch_norm(sums, mean, variance, gamma, beta, eps=epsilon)
    return ACTIVATIONS[activation]((sums if residual is None else sums + residual).clamp(low, high), slope)


_DESCRIPTIONS = {
    "matmul": "a float32 matrix product",
    "thin_matmul": "a float32 matrix product with few rows or columns",
    "widening_matmul": "a matrix product that reads half precision or int8",
    "convolution": "a convolution",
    "depthwise": "a depthwise convolution",
    "wide_depthwise": "a depthwise convolution",
    "filter_gradient": "the gradient of a convolution's filters",
    "depthwise_gradient": "the gradient of a depthwise convolution's filters",
    "attention": "attention",
    "thin_attention": "attention of one or two queries",
    "attention_backward": "the gradient of attention",
}
