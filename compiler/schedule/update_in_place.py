"""Lets scatters and writes to inputs change memory in place, where nothing can tell.

No input may change until every step that can fail has passed, so that a failed run can be repeated in eager.
A scatter into an input, such as a KV-cache update, therefore waits for the checks, which move ahead of it.
"""

from dataclasses import replace

from compiler.loops import expr as ops
from compiler.loops.build import new_axes
from compiler.loops.index import Size
from compiler.loops.program import Array, Check, LibraryCall, Map, Operand, Scatter
from compiler.schedule.draft import Draft, copy_of
from compiler.schedule.place_operands import given_strides
from compiler.schedule.stage import Stage, StagedStep


def update_in_place(steps: list[StagedStep], draft: Draft) -> list[StagedStep]:
    chains = {target: _scatter_chain(target, value, draft) for target, value in draft.writes}
    if scatters := {array for chain in chains.values() for array in chain}:
        steps = _read_before_overwriting(_fallible_first(steps, draft), scatters)
    stages = {step.array: step for step in steps if isinstance(step, Stage)}
    positions = {step: position for position, step in enumerate(steps)}
    last_read = {array: position for position, step in enumerate(steps) for array in sources_of(step, draft)}
    last_fallible = max((position for step, position in positions.items() if can_fail(step)), default=-1)
    handed_over = {draft.placements[output].array for output in draft.program.outputs if isinstance(output, Operand)}
    written = [value for _, value in draft.writes]

    dropped: set[Array | None] = set()
    writes = []
    for target, value in draft.writes:
        links = [(stages[array], _base(array)) for array in chains[target]]
        # Each scatter must be the last to need the old contents. Its own copy of them does not count.
        unseen = all(last_read[base] <= positions[stages[_copy(scatter)]] for scatter, base in links)
        private = all(scatter.array not in handed_over and base not in written for scatter, base in links)
        if links and unseen and private and written.count(value) == 1 and positions[links[0][0]] > last_fallible:
            for scatter, base in links:
                dropped.add(scatter.overwrites)
                scatter.overwrites = base
        else:
            writes.append(_write(target, value))

    needed = draft.pinned | set(written)
    for scatter in stages.values():
        if scatter.kind == "scatter" and scatter.overwrites is not (base := _base(scatter.array)):
            is_spent = base not in needed and last_read.get(base) == positions[stages[_copy(scatter)]]
            if is_spent and base in stages and stages[base].kind == "scatter":
                dropped.add(scatter.overwrites)
                scatter.overwrites = base
    return [step for step in steps if not (isinstance(step, Stage) and step.array in dropped)] + writes


def sources_of(step: StagedStep, draft: Draft) -> list[Array]:
    if isinstance(step, Stage):
        return step.sources
    if isinstance(step, Check):
        return [step.failed]
    return [draft.placements[operand].array for operand in step.operands]


def can_fail(step: StagedStep) -> bool:
    return isinstance(step, Check) or (isinstance(step, LibraryCall) and step.can_fail)


def _base(array: Array) -> Array:
    assert isinstance(array.definition, Scatter)
    return array.definition.base


def _copy(scatter: Stage) -> Array:
    assert scatter.overwrites is not None
    return scatter.overwrites


def _scatter_chain(target: Array, value: Array, draft: Draft) -> list[Array]:
    """The scatters that lead from `target` to `value`, if nothing else does and they can share its layout."""
    chain = []
    while isinstance(value.definition, Scatter):
        if draft.layouts.get(value, given_strides(target)) != given_strides(target):
            return []
        chain.append(value)
        value = value.definition.base
    return chain[::-1] if value is target else []


def _fallible_first(steps: list[StagedStep], draft: Draft) -> list[StagedStep]:
    """Move the steps that can fail, and all that they need, ahead of the rest."""
    needed: set[Array | None] = set()
    early: list[StagedStep] = []
    late: list[StagedStep] = []
    for step in reversed(steps):
        made = [step.array] if isinstance(step, Stage) else getattr(step, "results", [])
        if can_fail(step) or not needed.isdisjoint(made):
            needed.update(sources_of(step, draft), [getattr(step, "overwrites", None)])
            early.append(step)
        else:
            late.append(step)
    return early[::-1] + late[::-1]


def _read_before_overwriting(steps: list[StagedStep], scatters: set[Array]) -> list[StagedStep]:
    """For `x[1:3] += 1` and the like, compute the updates first: they are far smaller than a copy of `x`."""
    ordered: list[StagedStep] = []
    for step in steps:
        if isinstance(step, Stage) and step.array in scatters:
            base = _base(step.array)
            addressed_by = {read.detail.source for read in ops.reads(step.addressing)}
            if base in step.sources and base not in addressed_by:
                updates, step = _detach_updates(step)
                ordered.insert(-1, updates)  # ahead of the copy of the base, which comes just before the scatter
        ordered.append(step)
    return ordered


def _detach_updates(scatter: Stage) -> tuple[Stage, Stage]:
    """A stage for the scatter's values, and a scatter that reads them."""
    axes = scatter.outer + scatter.inner
    shape: tuple[Size, ...] = tuple(axis.extent for axis in axes)
    like = scatter.array
    array = Array(f"{like.name}_updates", like.dtype, shape, like.device, Map(axes, scatter.body), like.origin)
    updates = Stage(array, "map", axes, (), axes, scatter.body, scatter.origins, scatter.readers)
    return updates, replace(scatter, body=ops.read(array, axes), origins=[like.origin])


def _write(target: Array, value: Array) -> Stage:
    axes = new_axes(target.shape, "i")
    coords = tuple(0 if axis.extent == 1 else axis for axis in axes)
    loops = tuple(axis for axis in axes if axis.extent != 1)
    body = ops.read(value, coords)
    return Stage(copy_of(value), "map", loops, (), coords, body, [value.origin], {}, overwrites=target)
