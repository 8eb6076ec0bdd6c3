"""Which locals a routine may still read. A dead tensor need not be an output of the graph at a break."""

from compiler.bytecode.instructions import Op, Routine, falls_through, jump_target

# Code that names one of these can read any of its locals.
_INTROSPECTION = frozenset({"locals", "vars", "eval", "exec", "dir", "breakpoint", "set_trace"})
_READS = (Op.LOAD, Op.TAKE, Op.MAKE_CELL, Op.LOAD_CELL, Op.STORE_CELL)


def is_live(routine: Routine, index: int, slot: int) -> bool:
    """Whether the local in `slot` may be read from instruction `index` on."""
    if routine.live is None:
        routine.live = _live_masks(routine)
    return bool(routine.live[index] >> slot & 1)


def _live_masks(routine: Routine) -> list[int]:
    instructions = routine.instructions
    if not _INTROSPECTION.isdisjoint(routine.code.co_names):
        return [-1] * (len(instructions) + 1)
    always = int("super" in routine.code.co_names)  # `super()` reads the first argument
    masks = [always] * (len(instructions) + 1)
    changed = True
    while changed:
        changed = False
        for index in reversed(range(len(instructions))):
            instruction = instructions[index]
            mask = masks[index + 1] if falls_through(instruction) else 0
            if (target := jump_target(instruction)) is not None:
                mask |= masks[target]
            if instruction.op is Op.STORE:
                mask &= ~(1 << instruction.arg)
            elif instruction.op in _READS:
                mask |= 1 << instruction.arg
            if instruction.handler:
                mask |= masks[instruction.handler.target]
            if mask | always != masks[index]:
                masks[index], changed = mask | always, True
    return masks
