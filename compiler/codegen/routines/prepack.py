"""Packs constant weights at compile time into the panels that the routines would otherwise make at every call.

The layout is that of `pack_panels` in pack.h, for one group after another.
"""

import torch

from compiler.loops.program import Array, Constant, Operand
from compiler.schedule.kernel import Buffer, Call, Region
from compiler.toolchain.isa import Isa

_WEIGHTS = {"matmul": "right", "convolution": "filters"}


class Prepacker:
    def __init__(self, isa: Isa) -> None:
        self._lanes = isa.vector_bytes // 4
        self._panel_columns = self._lanes * (4 if isa.vector_registers == 32 else 2)
        self._packed: dict[tuple[Region, int], Region] = {}

    def pack_weight_of(self, step: Call) -> Region | None:
        """The panels of the call's weight, which then replace it among the operands; None if it is no constant."""
        arguments = step.call.kwargs
        operand = arguments.get(_WEIGHTS.get(step.call.target.function, ""))  # type: ignore[attr-defined]
        if not isinstance(operand, Operand) or arguments.get("transposed"):
            return None
        region, groups = step.operands[operand], arguments.get("groups", 0)
        weight = _constant_in(region)
        if weight is None:
            return None
        if (region, groups) not in self._packed:
            matrices = (
                weight.flatten(1).unflatten(0, (groups, -1)).mT if groups else weight.reshape(-1, *weight.shape[-2:])
            )
            self._packed[region, groups] = _region_of(self._panels(matrices), region.buffer.array)
        step.operands[operand] = self._packed[region, groups]
        return step.operands[operand]

    def _panels(self, matrices: torch.Tensor) -> torch.Tensor:
        batches, depth, columns = matrices.shape
        padded = -(-columns // self._lanes) * self._lanes
        packed = torch.empty(batches, depth * padded, dtype=torch.float32, device="cpu")
        whole = columns // self._panel_columns * self._panel_columns
        panels = matrices[..., :whole].unflatten(2, (whole // self._panel_columns, self._panel_columns)).transpose(1, 2)
        packed[:, : depth * whole].view(panels.shape).copy_(panels)
        last = packed[:, depth * whole :].view(batches, depth, padded - whole).zero_()
        last[..., : columns - whole] = matrices[..., whole:]
        return packed


def _constant_in(region: Region) -> torch.Tensor | None:
    definition = region.buffer.array.definition
    shape, strides = ([each for each in sizes if isinstance(each, int)] for sizes in (region.shape, region.strides))
    is_static = len(shape) == len(strides) == len(region.shape)
    if not isinstance(definition, Constant) or not is_static or not isinstance(region.offset, int):
        return None
    return definition.tensor.detach().as_strided(shape, strides, definition.tensor.storage_offset() + region.offset)


def _region_of(panels: torch.Tensor, weight: Array) -> Region:
    shape, strides = tuple(panels.shape), tuple(panels.stride())
    array = Array(f"{weight.name}_panels", weight.dtype, shape, weight.device, Constant(panels), weight.origin, strides)
    return Buffer(array, strides).whole
