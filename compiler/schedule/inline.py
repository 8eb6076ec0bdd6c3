"""Decides for each array whether to store it or to compute it wherever it is read, and builds the stages.

Inlining is for what is used once or costs next to nothing. An array that is stored here may still never reach
memory: fusion can put it in one kernel with all its readers.
"""

from collections import Counter
from dataclasses import dataclass, field, replace

from compiler.loops import expr as ops
from compiler.loops.expr import Expr
from compiler.loops.index import Axis, Size, axes_of, hint, product, stride_along
from compiler.loops.program import Array, Computed, Input, Map, Origin, Reduce, Scan, Scatter, values_of
from compiler.loops.rewrite import Rewriter
from compiler.schedule.cost import own_cost
from compiler.schedule.decisions import Decision, Overrides, bytes_of
from compiler.schedule.draft import Draft, copy_of
from compiler.schedule.stage import Stage, StagedStep, without_divisions

# About the arithmetic that hides behind one load from L2. A division is just above it.
CHEAP = 8
# A padded or split reader has a few more points than the array has elements, and masks them off.
ABOUT_ONCE = 1.15
# A longer chain is cut, which keeps inlining linear. Fusion joins the pieces again.
LONGEST_INLINED_CHAIN = 64
# Recomputing may read a little more than the stored value would be, such as a bias or a mask beside the data.
REREAD_ALLOWANCE = 1.3


@dataclass
class Staged:
    steps: list[StagedStep] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    stored_because: dict[Array, str] = field(default_factory=dict)


@dataclass(frozen=True)
class _Recipe:
    """What one evaluation of an array involves, with all that is inlined into it."""

    cost: int
    depth: int
    sources: frozenset[Array]


def inline(draft: Draft, overrides: Overrides) -> Staged:
    _give_scatters_their_own_base(draft)
    written = _stage_writes(draft)
    staged = Staged()
    inlined = _choose(draft, overrides, written, staged)
    for step in draft.steps:
        if not isinstance(step, Array):
            staged.steps.append(step)
        elif step not in inlined and isinstance(definition := draft.definition(step), Computed):
            staged.steps.append(without_divisions(_Expansion(inlined).stage(step, definition)))
    return staged


def _give_scatters_their_own_base(draft: Draft) -> None:
    """A scatter overwrites its base, so the base becomes a copy. `update_in_place` drops those it can."""
    steps = []
    for step in draft.steps:
        if isinstance(step, Array) and isinstance(step.definition, Scatter):
            steps.append(base := copy_of(step.definition.base, step.origin))
            draft.redefined[step] = replace(step.definition, base=base)
        steps.append(step)  # type: ignore[arg-type]
    draft.steps = [*steps]


def _stage_writes(draft: Draft) -> set[Array]:
    """Every new value is computed before any input changes, so one that merely views an input needs a copy."""
    for position, (target, value) in enumerate(draft.writes):
        if isinstance(value.definition, Input):
            draft.steps.append(value := copy_of(value))
            draft.writes[position] = target, value
    return {value for _, value in draft.writes}


def _choose(draft: Draft, overrides: Overrides, written: set[Array], staged: Staged) -> set[Array]:
    definitions = {
        step: definition
        for step in draft.steps
        if isinstance(step, Array) and isinstance(definition := draft.definition(step), Computed)
    }
    exprs = {array: list(ops.walk(values_of(definition))) for array, definition in definitions.items()}
    read_counts: Counter[Array] = Counter()
    readers_like = draft.program.readers_like
    readers: dict[Array, dict[Origin, None]] = {}
    for array, definition in definitions.items():
        points = hint(product(axis.extent for axis in definition.axes + getattr(definition, "over", ())))
        for expr in exprs[array]:
            if expr.op == "read":
                read_counts[expr.detail.source] += points * readers_like(array.origin, expr.detail.source.origin)
                readers.setdefault(expr.detail.source, {})[array.origin] = None
    needed = draft.pinned | written | {each.base for each in definitions.values() if isinstance(each, Scatter)}

    recipes: dict[Array, _Recipe] = {}
    for array, definition in definitions.items():
        if not isinstance(definition, Map) or array in needed or array.is_passed:
            continue
        node = array.origin.node
        consumers = [reader for reader in readers.get(array, ()) if reader.node != node]
        if node in overrides.split and consumers:
            continue
        recipe = _recipe(exprs[array], recipes)
        evaluations = read_counts[array] / max(1, hint(array.numel))
        if node not in overrides.fuse and (reason := _reason_to_store(array, recipe, evaluations)):
            staged.stored_because[array] = reason
            continue
        recipes[array] = recipe
        count = sum(readers_like(consumer, array.origin) for consumer in consumers)
        staged.decisions += (_inlined(array, consumer, evaluations, count) for consumer in consumers)
    return set(recipes)


def _recipe(exprs: list[Expr], recipes: dict[Array, _Recipe]) -> _Recipe:
    cost, depth, sources = 0, 0, set[Array]()
    for expr in exprs:
        if expr.op != "read":
            cost += own_cost(expr)
        elif part := recipes.get(expr.detail.source):
            cost, depth = cost + part.cost, max(depth, part.depth)
            sources |= part.sources
        else:
            cost += own_cost(expr)
            sources.add(expr.detail.source)
    return _Recipe(cost, depth + 1, frozenset(sources))


def _reason_to_store(array: Array, recipe: _Recipe, evaluations: float) -> str | None:
    if recipe.depth > LONGEST_INLINED_CHAIN or recipe.cost > 4 * LONGEST_INLINED_CHAIN:
        return "it ends a long chain of ops"
    if evaluations <= ABOUT_ONCE:
        return None
    if recipe.cost > CHEAP:
        return f"each element is used {evaluations:.3g} times and is dear to compute"
    elements = hint(array.numel)
    reread = sum(min(elements, hint(source.numel)) * source.dtype.itemsize for source in recipe.sources)
    if reread > REREAD_ALLOWANCE * bytes_of(array):
        return f"each element is used {evaluations:.3g} times, and computing it again would read more than it saves"
    return None


def _inlined(array: Array, consumer: Origin, evaluations: float, consumers: int) -> Decision:
    saved = bytes_of(array) + bytes_of(array) // consumers  # its own read, and its share of the write
    if evaluations <= ABOUT_ONCE:
        reason = "{producer} is computed where {consumer} uses it, and never stored"
        return Decision(array.origin, consumer, True, "inlined", reason, saved)
    reason = "{producer} is so cheap that {consumer} computes it again rather than read it"
    return Decision(array.origin, consumer, True, "recomputed", reason, saved)


class _Expansion:
    """Builds one stage, putting the body of each inlined array in the place of its reads."""

    def __init__(self, inlined: set[Array]) -> None:
        self._inlined = inlined
        self._expanded: dict[tuple[Array, tuple[Size, ...], Expr], Expr] = {}
        self._origins: dict[Origin, None] = {}
        self._readers: dict[Array, Origin] = {}

    def stage(self, array: Array, definition: Computed) -> Stage:
        every = definition.axes + getattr(definition, "over", ())
        rewriter = self._rewriter(array.origin, array.origin, {axis: 0 for axis in every if axis.extent == 1}, ops.TRUE)
        body, axes, coords = rewriter.value(definition.body), _loops(definition.axes), rewriter.coords(definition.axes)
        stage = Stage(array, "map", axes, (), coords, body, [], self._readers)
        match definition:
            case Reduce(_, over, combine):
                stage.kind, stage.inner, stage.combine = "reduce", _loops(over), combine
            case Scan(_, dim, combine):
                stage.kind, stage.inner, stage.combine = "scan", (definition.axes[dim],), combine
                stage.outer = tuple(axis for axis in axes if axis is not definition.axes[dim])
            case Scatter(base, _, places, combine, _, mask):
                stage.kind, stage.combine, stage.overwrites = "scatter", combine, base
                stage.coords, stage.mask = rewriter.coords(places), rewriter.value(mask)
                stage.outer = tuple(axis for axis in axes if _separates(axis, stage.coords))
                stage.inner = tuple(axis for axis in axes if axis not in stage.outer)
        stage.origins = list({**self._origins, array.origin: None})
        return stage

    def _rewriter(self, node: Origin, consumer: Origin, axes: dict[Axis, Size], mask: Expr) -> Rewriter:
        """For an array of `node`, inlined into `consumer`: who is the one to read the other arrays of `node`."""

        def on_read(source: Array, coords: tuple[Size, ...], mask: Expr) -> Expr:
            reader = consumer if source.origin == node else node
            if source not in self._inlined or mask is ops.FALSE:
                self._readers.setdefault(source, reader)
                return ops.read(source, coords, mask)
            key = source, coords, mask
            if key not in self._expanded:
                assert isinstance(source.definition, Map)
                inner = self._rewriter(source.origin, reader, dict(zip(source.definition.axes, coords)), mask)
                self._expanded[key] = inner.value(source.definition.body)
                self._origins[source.origin] = None
            return self._expanded[key]

        return Rewriter(axes, on_read, mask)


def _loops(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
    return tuple([axis for axis in axes if axis.extent != 1])


def _separates(axis: Axis, coords: tuple[Size, ...]) -> bool:
    """Whether updates at different values of `axis` always land on different elements."""
    strides = (stride_along(coord, axis) for coord in coords if axes_of(coord) == {axis})
    return any(isinstance(stride, int) and stride != 0 for stride in strides)
