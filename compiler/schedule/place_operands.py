"""Finds memory for all that leaves the kernels: outputs, and the operands of library calls.

An operand that is a strided view of something stored is passed as that view. Any other gets a copy in the layout
that it needs, into which its producers are later inlined. So a library call takes any view of any result.
"""

from collections.abc import Sequence

import torch

from compiler.loops import expr as ops
from compiler.loops.index import (
    Axis,
    Size,
    axes_of,
    dense_strides,
    flatten,
    hint_if_long,
    never_negative,
    stride_along,
    total,
    unflatten,
)
from compiler.loops.program import Array, Check, Computed, Constant, Input, LibraryCall, Map, Operand, Program, Result
from compiler.schedule.draft import Draft, DraftStep, Placement, copy_of, same_elements


def place_operands(program: Program) -> Draft:
    draft = Draft(program, [], [])
    steps = [*program.steps, *_start_writes(program, draft)]
    claimed: set[Array] = set()
    outputs = [output for output in program.outputs if isinstance(output, Operand)]
    # Outputs choose their layouts first: a copy for a library is often needed anyway, and one for the caller never.
    copies = [_place_output(output, draft, claimed) for output in outputs if output.need == "exact"]
    for step in steps:
        if isinstance(step, LibraryCall):
            draft.steps += filter(None, [_place(operand, draft) for operand in step.operands])
        elif isinstance(step, Check):
            draft.pinned.add(step.failed)
        draft.steps.append(step)
    copies += [_place_output(output, draft, claimed) for output in outputs if output.need != "exact"]
    _insert_after_sources(draft, [copy for copy in copies if copy])
    draft.drop_unused()
    return draft


def given_strides(array: Array) -> tuple[Size, ...] | None:
    """The strides of an array whose memory someone else lays out."""
    if isinstance(array.definition, Computed):
        return None
    return dense_strides(array.shape) if array.strides is None else array.strides


def dimension_order(strides: Sequence[Size]) -> tuple[int, ...]:
    """The dimensions from the outermost to the innermost."""
    return tuple(sorted(range(len(strides)), key=lambda dim: -hint_if_long(strides[dim])))


def _start_writes(program: Program, draft: Draft) -> list[LibraryCall]:
    """Leave to kernels the writes that they can do, and return calls for the rest."""
    calls = []
    for target, value in program.writes:
        if target.opaque or value.opaque or target.dtype not in ops.DTYPES or target.device != value.device:
            operands = tuple(Operand(array, _preferred_strides(array), "any") for array in (target, value))
            reason = "kernels cannot write to this kind of tensor"
            calls.append(LibraryCall(torch.ops.aten.copy_.default, operands, {}, reason, value.origin))
        elif same_elements(value) is not target:
            draft.writes.append((target, same_elements(value)))
    return calls


def _place(operand: Operand, draft: Draft) -> Array | None:
    """Place an operand, and return the copy that it needs, if any."""
    if operand in draft.placements:
        return None
    placement = _in_place(operand, draft) or _in_earlier_copy(operand, draft)
    if placement is None:
        return _copy(operand, draft)
    _settle(operand, placement, draft)
    return None


def _place_output(output: Operand, draft: Draft, claimed: set[Array]) -> Array | None:
    """As `_place`, but the caller gets memory that nothing else shares, with nothing else in it."""
    array = same_elements(output.array)
    if isinstance(output.array.definition, Input) or array.opaque:
        draft.placements[output] = Placement(array, None)
        return None
    placement = Placement(array, None) if _keeps_its_layout(output, array) else _in_place(output, draft)
    if placement is None or not _can_be_handed_over(placement, output):
        placement = _in_earlier_copy(output, draft)
    if placement is None or placement.array in claimed:
        copy = _copy(output, draft)
        claimed.add(copy)
        return copy
    claimed.add(placement.array)
    _settle(output, placement, draft)
    return None


def _keeps_its_layout(output: Operand, array: Array) -> bool:
    if output.need != "any" or array.is_view:
        return False
    strides = given_strides(array)
    return strides is None or _same_strides(array.shape, strides, dense_strides(array.shape, dimension_order(strides)))


def _can_be_handed_over(placement: Placement, output: Operand) -> bool:
    definition = placement.array.definition
    if isinstance(definition, Input | Constant) or (isinstance(definition, Result) and definition.call.aliases):
        return False
    if placement.strides is None or placement.array is output.array:
        return True
    gapless = dense_strides(output.array.shape, dimension_order(placement.strides))
    covers = placement.offset == 0 and placement.array.numel == output.array.numel
    return covers and _same_strides(output.array.shape, placement.strides, gapless)


def _in_place(operand: Operand, draft: Draft) -> Placement | None:
    array = same_elements(operand.array)
    if array.opaque:
        return Placement(array, None)
    if not array.is_view:
        return _if_acceptable(operand, Placement(array, _strides_for(array, operand, draft)))
    assert isinstance(array.definition, Map)
    base, coords = array.definition.body.detail
    offset = flatten(coords, _strides_for(base, operand, draft))
    strides = [stride_along(offset, axis) for axis in array.definition.axes]
    known = tuple(stride for stride in strides if stride is not None and never_negative(stride))
    if len(known) < len(strides):
        return None
    start = offset - total(axis * stride for axis, stride in zip(array.definition.axes, known))
    return None if axes_of(start) else _if_acceptable(operand, Placement(base, known, start))


def _strides_for(stored: Array, operand: Operand, draft: Draft) -> tuple[Size, ...]:
    """The strides that `stored` has, or else those that it would best be given for this operand's sake."""
    strides = draft.layouts.get(stored, given_strides(stored))
    if strides is not None:
        return strides
    return _wanted_strides(operand) if stored is same_elements(operand.array) else _preferred_strides(stored)


def _if_acceptable(operand: Operand, placement: Placement) -> Placement | None:
    shape, strides = operand.array.shape, placement.strides
    assert strides is not None
    # A dimension of size one may claim any stride, and libraries look at it: give it the one that they expect.
    strides = tuple(wanted if size == 1 else stride for size, stride, wanted in zip(shape, strides, operand.strides))
    match operand.need:
        case "exact":
            acceptable = _same_strides(shape, strides, operand.strides)
            strides = operand.strides
        case "rows":
            acceptable = not shape or shape[-1] == 1 or strides[-1] == 1
        case "matrix":
            acceptable = _is_row_major(shape[-2:], strides[-2:]) or _is_row_major(shape[:-3:-1], strides[:-3:-1])
        case "any":
            acceptable = True
    return Placement(placement.array, strides, placement.offset) if acceptable else None


def _is_row_major(shape: Sequence[Size], strides: Sequence[Size]) -> bool:
    (rows, columns), (row_stride, column_stride) = shape, strides
    return (columns == 1 or column_stride == 1) and (rows == 1 or never_negative(row_stride - columns))


def _same_strides(shape: Sequence[Size], left: Sequence[Size], right: Sequence[Size]) -> bool:
    return 0 in shape or all(size == 1 or a == b for size, a, b in zip(shape, left, right))


def _settle(operand: Operand, placement: Placement, draft: Draft) -> None:
    if placement.strides is not None:
        draft.layouts[placement.array] = _strides_for(placement.array, operand, draft)
    draft.placements[operand] = placement
    draft.pinned.add(placement.array)


def _copy(operand: Operand, draft: Draft) -> Array:
    copy = copy_of(operand.array)
    draft.layouts[copy] = _wanted_strides(operand)
    draft.placements[operand] = Placement(copy, draft.layouts[copy])
    draft.pinned.add(copy)
    if contents := _contents(operand, draft):
        draft.copies.setdefault(contents, copy)
    return copy


def _in_earlier_copy(operand: Operand, draft: Draft) -> Placement | None:
    """A copy in another shape will do if its memory is the same, as when a matmul's operand is also saved."""
    copy = draft.copies.get(_contents(operand, draft)) if draft.copies else None
    return None if copy is None else Placement(copy, _wanted_strides(operand))


def _contents(operand: Operand, draft: Draft) -> tuple:
    """What a copy would hold: an array, and which of its elements lies at each place. Empty if it would have gaps."""
    array, strides = operand.array, _wanted_strides(operand)
    order = dimension_order(strides)
    if 0 in array.shape or not _same_strides(array.shape, strides, dense_strides(array.shape, order)):
        return ()
    digits = unflatten(draft.places.setdefault(array.numel, Axis(array.numel)), [array.shape[dim] for dim in order])
    element = array[[digits[order.index(dim)] for dim in range(len(order))]]
    if element.op != "read":
        return ()
    source, coords = element.detail
    return source, array.numel, flatten(coords, dense_strides(source.shape))


def _wanted_strides(operand: Operand) -> tuple[Size, ...]:
    if operand.need == "exact":
        return operand.strides
    shape = operand.array.shape
    gapless = dense_strides(shape, dimension_order(operand.strides))
    usable = _if_acceptable(operand, Placement(operand.array, gapless)) is not None
    return gapless if usable else dense_strides(shape)


def _preferred_strides(array: Array) -> tuple[Size, ...]:
    return dense_strides(array.shape, None if array.strides is None else dimension_order(array.strides))


def _insert_after_sources(draft: Draft, copies: list[Array]) -> None:
    """Make each output's copy as early as it can be, so that what it is copied from can be freed."""
    after: dict[DraftStep | None, list[Array]] = {}
    positions: dict[DraftStep | None, int] = {step: position for position, step in enumerate(draft.steps)}
    reads = [step for step in draft.steps if isinstance(step, LibraryCall) and step.gives]
    for copy in copies:
        assert isinstance(copy.definition, Map)
        source: DraftStep | None = None
        for load in ops.reads([copy.definition.body]):
            definition = load.detail.source.definition
            if not isinstance(definition, Input):
                source = definition.call if isinstance(definition, Result) else load.detail.source
        if reads and positions.get(source, -1) < positions[reads[-1]]:  # its sizes may not be known before
            source = reads[-1]
        after.setdefault(source, []).append(copy)
    steps: list[DraftStep] = [*after.get(None, ())]
    for step in draft.steps:
        steps += [step, *after.get(step, ())]
    draft.steps = steps
