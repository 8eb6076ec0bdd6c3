"""Turns each call of one of our routines into a launch: the words of the argument struct in its C++ header."""

import math
from collections.abc import Callable
from typing import Any

from compiler.codegen.host.program import Launch, Pointer, Word
from compiler.codegen.routines.prepack import Prepacker
from compiler.loops.expr import Real
from compiler.loops.index import Size
from compiler.loops.program import Operand
from compiler.lowering.routines import (
    ACTIVATIONS,
    ELEMENTS,
    Attention,
    Convolution,
    Depthwise,
    FilterGradient,
    Matmul,
    Routine,
    WideningMatmul,
    stages_of,
)
from compiler.schedule.kernel import Call, Region, Schedule, Step
from compiler.toolchain.isa import Isa

NULL = 0


def routine_launches(schedule: Schedule, isa: Isa) -> dict[Step, Launch]:
    """A constant weight is packed once, here; its call in the schedule is changed to read the packed one."""
    prepacker = Prepacker(isa)
    launches: dict[Step, Launch] = {}
    for step in schedule.steps:
        if isinstance(step, Call) and isinstance(routine := step.call.target, Routine):
            given = {
                name: step.operands[each] if isinstance(each, Operand) else each
                for name, each in step.call.kwargs.items()
            }
            results = [result.whole for result in step.results]
            words = _WORDS[type(routine)](given | {"panels": prepacker.pack_weight_of(step)}, *results)
            launches[step] = Launch(f"ce_{routine.build}", tuple(words), step)
    return launches


def _matmul(given: dict[str, Any], output: Region) -> list[Word]:
    left, right, panels = given["left"], given["right"], given["panels"]
    batches = output.shape[0] if len(output.shape) == 3 else 1
    sizes = [batches, *left.shape[-2:], output.shape[-1]]
    operands = [*_typed(output, 3), *_typed(left, 3), *_typed(panels or right, 3)]
    return [*sizes, *operands, int(panels is not None), *_epilogue(given)]


def _widening_matmul(given: dict[str, Any], output: Region) -> list[Word]:
    left, right = given["left"], _typed(given["right"], 3)
    if given["transposed"]:
        right[2], right[3] = right[3], right[2]
    sizes = [output.shape[0] if len(output.shape) == 3 else 1, *left.shape[-2:], output.shape[-1]]
    return [*sizes, *_typed(output, 3), *_typed(left, 3), *right, _pointer(given.get("bias"))]


def _convolution(given: dict[str, Any], output: Region) -> list[Word]:
    panels = given["panels"]
    words = _convolution_shape(given, given["image"], output, given["filters"])
    words += [
        *_images(output),
        *_images(given["image"]),
        *(_strided(panels, 4) if panels else _images(given["filters"])),
    ]
    return [*words, int(given.get("transposed", False)), int(panels is not None), *_epilogue(given)]


def _depthwise(given: dict[str, Any], output: Region) -> list[Word]:
    before, own, after = stages_of(given)
    words = _convolution(own, output)
    for stage, outer in ((before, own["image"]), (after, output)):
        filters = stage.get("filters")
        words += [
            _pointer(filters),
            *(filters.strides[1::-1] if filters else (0, 0)),
            outer.shape[1],
            *_epilogue(stage),
        ]
    return words


def _filter_gradient(given: dict[str, Any], filters: Region) -> list[Word]:
    words = _convolution_shape(given, given["image"], given["gradient"], filters)
    return [*words, *_images(given["gradient"]), *_images(given["image"]), *_images(filters), 0, 0, *_epilogue({})]


def _convolution_shape(given: dict[str, Any], image: Region, output: Region, filters: Region) -> list[Word]:
    """A convolution in one dimension is one in two, on images of a single row."""
    groups = given["groups"]
    per_group = [filters.shape[1], filters.shape[0] // groups]
    words: list[Word] = [image.shape[0], groups, *(reversed(per_group) if given.get("transposed") else per_group)]
    if len(image.shape) == 3:
        words += [1, 1, 1, 1, 0, 1]
    lengths = (region.shape[2:] for region in (image, output, filters))
    for axis in zip(*lengths, given["stride"], given["padding"], given["dilation"]):
        words += axis
    return words


def _attention(given: dict[str, Any], *results: Region) -> list[Word]:
    query, key, value, mask = (given[name] for name in ("query", "key", "value", "attn_mask"))
    is_backward = "grad_out" in given
    output, logsumexp = (given["out"], given["logsumexp"]) if is_backward else results
    words: list[Word] = [*query.shape[:2], key.shape[1], query.shape[2], *key.shape[2:], *value.shape[:1:-1]]
    for heads in (query, key, value, output):
        words += _typed(heads, 4)
    words += [*_strided(logsumexp, 3), *_broadcast(mask), int(given["is_causal"]), _scale(given)]
    for heads in (given["grad_out"], *results) if is_backward else ():
        words += _typed(heads, 4)
    return words


def _scale(given: dict[str, Any]) -> Real | float:
    """NaN asks for the default, since the size that it depends on may be symbolic."""
    scale = given["scale"]
    return math.nan if scale is None else scale if isinstance(scale, Real) else float(scale)


def _epilogue(given: dict[str, Any]) -> list[Word]:
    vectors = [_pointer(given.get(name)) for name in ("bias", "mean", "variance", "gamma", "beta")]
    limits = [given.get("low", -math.inf), given.get("high", math.inf)]
    activation = [list(ACTIVATIONS).index(given.get("activation")), given.get("slope", 0.0)]
    return [*vectors, given.get("epsilon", 0.0), _pointer(given.get("residual")), *limits, *activation]


def _pointer(region: Region | None) -> Word:
    return NULL if region is None else Pointer(region.buffer, region.offset)


def _strided(region: Region, rank: int) -> list[Word]:
    missing: list[Size] = [0] * (rank - len(region.shape))
    return [_pointer(region), *missing, *region.strides]


def _typed(region: Region, rank: int) -> list[Word]:
    return [*_strided(region, rank), ELEMENTS.index(region.buffer.dtype)]


def _images(region: Region) -> list[Word]:
    """A single channel may claim any stride. The routines expect 1."""
    batch, channel, *rest = region.strides
    return [_pointer(region), batch, 1 if region.shape[1] == 1 else channel, *([0] * (2 - len(rest))), *rest]


def _broadcast(mask: Region | None) -> list[Word]:
    if mask is None:
        return [NULL, 0, 0, 0, 0, 0]
    strides = tuple(0 if size == 1 else stride for size, stride in zip(mask.shape, mask.strides))
    return _typed(Region(mask.buffer, mask.shape, strides, mask.offset), 4)


_WORDS: dict[type, Callable[..., list[Word]]] = {
    Matmul: _matmul,
    WideningMatmul: _widening_matmul,
    Convolution: _convolution,
    Depthwise: _depthwise,
    FilterGradient: _filter_gradient,
    Attention: _attention,
}
