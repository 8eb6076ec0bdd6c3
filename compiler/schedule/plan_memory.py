"""Packs the buffers that never leave generated code into one block of scratch memory, reusing what is dead."""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from compiler.loops.index import Size, hint, maximum
from compiler.loops.program import Constant, Input
from compiler.schedule.kernel import Buffer, Kernel, Step

# Looking further back than this would make a graph with many live buffers quadratic, for little gain.
SLOTS_CONSIDERED = 64
# A buffer does not take a slot more than this many times its size: a larger one may need it.
MOST_WASTE = 4
# Slots start on a cache line, and one line is skipped so that equal slots do not compete for the same cache sets.
LINE = 64
# Allocating and freeing a tensor takes microseconds, which a smaller slot is not worth.
SMALLEST_TRANSIENT_SLOT = 1 << 17
# An allocator often keeps what a tensor frees, so lending is better even if it raises the peak by this share.
EARLY_ALLOWANCE = 0.05


@dataclass(eq=False)
class Slot:
    """A stretch of scratch memory that buffers use in turn. It is as large as the largest of `sizes`, in bytes."""

    sizes: dict[Size, None] = field(default_factory=dict)
    capacity: int = 0  # at the traced sizes


def last_uses(steps: Sequence[Step]) -> dict[Buffer, int]:
    return {buffer: position for position, step in enumerate(steps) for buffer in step.buffers}


def plan_scratch(steps: Sequence[Step], private: Collection[Buffer]) -> dict[Buffer, Slot]:
    """A slot for each of `private`. A buffer takes the place of one that dies in its kernel, or else the best fit."""
    last = last_uses(steps)
    slots: dict[Buffer, Slot] = {}
    free: list[Slot] = []
    for position, step in enumerate(steps):
        buffers = [buffer for buffer in dict.fromkeys(step.buffers) if buffer in private]
        dying = [buffer for buffer in buffers if last[buffer] == position]
        for buffer in buffers:
            if buffer in slots:
                continue
            size = buffer.span * buffer.dtype.itemsize
            replaced = next(_overwritable(step, buffer, dying, slots), None)
            if replaced is None:
                slots[buffer] = _best_fit(free, hint(size))
            else:
                slots[buffer] = slots[replaced]
                dying.remove(replaced)
            slots[buffer].sizes[size] = None
            slots[buffer].capacity = max(slots[buffer].capacity, hint(size))
        free += (slots[buffer] for buffer in dying)
    return slots


def live_bytes(steps: Sequence[Step], outputs: Collection[Buffer], ignored: Set[Buffer] = frozenset()) -> list[int]:
    """The memory that a graph needs beyond its inputs at each step, at the traced sizes."""
    last, returned, live, total, sizes = last_uses(steps), set(outputs), set[Buffer](), 0, []
    for position, step in enumerate(steps):
        own = {buffer for buffer in step.buffers if not isinstance(buffer.array.definition, Input | Constant)} - ignored
        total += sum(map(_bytes, own - live))
        live |= own
        sizes.append(total)
        total -= sum(_bytes(buffer) for buffer in own - returned if last[buffer] == position)
    return sizes


class Carrier(NamedTuple):
    """A tensor that holds a slot, `start` bytes in."""

    tensor: Buffer
    start: int = 0


def transient_carriers(
    steps: Sequence[Step], slots: Mapping[Buffer, Slot], outputs: Collection[Buffer]
) -> dict[Buffer, Carrier]:
    """For the slots that are done with before the graph's peak, a tensor to hold each one's buffers.

    Scratch memory outlives the call, and would add to that peak. An output that is first written there lends its
    memory. Any other slot gets a tensor of its own, if the outputs are large enough to use what that frees.
    """
    returned = sum(map(_bytes, outputs))
    chosen = {slot: None for slot in slots.values() if SMALLEST_TRANSIENT_SLOT <= slot.capacity <= returned}
    if not chosen:
        return {}
    sizes, last = live_bytes(steps, outputs), last_uses(steps)
    peak = sizes.index(max(sizes))
    for buffer, slot in slots.items():
        if last[buffer] >= peak:
            chosen.pop(slot, None)
    carriers = _lent(steps, peak, chosen, outputs)
    if carriers:  # the lender is allocated early, which must not make a higher peak
        others = live_bytes(steps, outputs, {buffer for buffer, slot in slots.items() if slot in carriers})
        if max(others[:peak]) + _bytes(next(iter(carriers.values())).tensor) > (1 + EARLY_ALLOWANCE) * sizes[peak]:
            carriers = {}
    for buffer, slot in slots.items():
        if slot in chosen and slot not in carriers:
            shape = (functools.reduce(maximum, slot.sizes),)
            carriers[slot] = Carrier(Buffer(replace(buffer.array, name="slot", dtype=torch.uint8, shape=shape), (1,)))
    return {buffer: carriers[slot] for buffer, slot in slots.items() if slot in chosen}


def _lent(
    steps: Sequence[Step], peak: int, slots: Collection[Slot], outputs: Collection[Buffer]
) -> dict[Slot, Carrier]:
    earlier = {buffer for step in steps[:peak] for buffer in step.buffers}
    unwritten = [each for each in steps[peak].buffers if each in outputs and each not in earlier]
    lender = max((each for each in unwritten if isinstance(each.span, int)), key=_bytes, default=None)
    if lender is None:
        return {}
    carriers, used = {}, 0
    for slot in slots:
        if all(isinstance(size, int) for size in slot.sizes) and used + slot.capacity <= _bytes(lender):
            carriers[slot] = Carrier(lender, used)
            used += slot.capacity // LINE * LINE + 2 * LINE
    return carriers


def _bytes(buffer: Buffer) -> int:
    return hint(buffer.span) * buffer.dtype.itemsize


def may_overwrite(kernel: Kernel) -> bool:
    """Whether it may store where it reads: in a buffer that it updates, or in one whose slot its result can take."""
    pattern = kernel.pattern
    places = {((store.offset,), store.buffer.dtype.itemsize) for store in pattern.all_stores}
    for load in pattern.loads:
        source = kernel.own(load.detail.source)
        is_given = isinstance(source.array.definition, Input | Constant)
        if source in kernel.written or (not is_given and (load.detail.coords, source.dtype.itemsize) in places):
            return True
    return False


def _overwritable(step: Step, new: Buffer, dying: list[Buffer], slots: Mapping[Buffer, Slot]) -> Iterator[Buffer]:
    """The dying buffers whose every read is of the element that `new` then gets, in the sweep that is last."""
    if not isinstance(step, Kernel) or step.scatters:
        return
    pattern = step.pattern
    for store in pattern.sweeps[-1].stores if pattern.sweeps else pattern.stores:
        if step.own(store.buffer) is not new or (pattern.sweeps and pattern.stores):
            continue
        for old in dying:
            if old in slots and old not in step.written and old.dtype.itemsize == new.dtype.itemsize:
                reads = [load.detail.coords for load in pattern.loads if step.own(load.detail.source) is old]
                if old.span == new.span == new.array.numel and all(coords == (store.offset,) for coords in reads):
                    yield old


def _best_fit(free: list[Slot], size: int) -> Slot:
    recent = free[: -SLOTS_CONSIDERED - 1 : -1]  # the latest first: its memory is the likeliest to be in cache
    fitting = [slot for slot in recent if size <= slot.capacity <= MOST_WASTE * size]
    smaller = [slot for slot in recent if slot.capacity < size]
    if not fitting and not smaller:
        return Slot()
    slot = min(fitting, key=lambda each: each.capacity) if fitting else max(smaller, key=lambda each: each.capacity)
    del free[len(free) - 1 - recent.index(slot)]
    return slot
