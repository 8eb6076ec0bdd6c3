"""Which of the user's ops each value in a kernel belongs to. It only feeds names and comments.

Values carry no origin, because equal ones are shared, and scheduling rebuilds them with other indices. So they are
recognised by their form: the ops and constants down to the buffers, with the indices left out. A value that was
simplified out of recognition goes by its own op, if only one origin has that op, and else with its operands.
"""

from collections.abc import Hashable

from compiler.loops import expr as ops
from compiler.loops.expr import Expr
from compiler.loops.program import Array, Computed, Map, Origin, Program, values_of
from compiler.schedule.kernel import Kernel


class Attribution:
    def __init__(self, program: Program) -> None:
        self._arrays: dict[Origin, list[tuple[int, Array]]] = {}
        for position, step in enumerate(program.steps):
            if isinstance(step, Array) and isinstance(step.definition, Computed):
                self._arrays.setdefault(step.origin, []).append((position, step))

    def origins(self, kernel: Kernel) -> dict[Expr, Origin]:
        """The origin of each value of `kernel`, and of the result of each of its accumulators."""
        forms = _Forms({load.detail.source.array for load in kernel.loads})
        for _, array in sorted(each for origin in kernel.origins for each in self._arrays.get(origin, ())):
            forms.learn(array)
        rank = {origin: position for position, origin in enumerate(kernel.origins)}
        totals = [accumulator for sweep in kernel.sweeps for accumulator in sweep.accumulators]
        found = {total.result: total.origin for total in totals if total.origin in rank}
        for expr in kernel.exprs:
            operands = (found[child] for child in expr.children if child in found)
            if origin := forms.recognise(expr) or max(operands, key=rank.__getitem__, default=None):
                found.setdefault(expr, origin)
        for expr in reversed(kernel.exprs):  # what is left, such as an index, goes with a value that uses it
            for child in expr.children:
                found.setdefault(child, found.setdefault(expr, kernel.origins[-1]))
        return found


class _Forms:
    def __init__(self, loaded: set[Array]) -> None:
        self._loaded = loaded
        self._of_value: dict[Expr, int] = {}
        self._of_array: dict[Array, int] = {}
        self._by_form: dict[int, Origin] = {}
        self._by_op: dict[Hashable, set[Origin]] = {}

    def learn(self, array: Array) -> None:
        definition = array.definition
        assert isinstance(definition, Computed)
        for expr in ops.walk(values_of(definition)):
            form = self._form(expr)
            if not array.is_view:
                self._by_form.setdefault(form, array.origin)
                self._by_op.setdefault(_own_op(expr), set()).add(array.origin)
        form = self._of_value[definition.body] if isinstance(definition, Map) else hash(array.name)
        self._of_array[array] = form
        if not array.is_view:
            self._by_form.setdefault(form, array.origin)

    def recognise(self, expr: Expr) -> Origin | None:
        form = self._form(expr)
        if expr.op in ("const", "index", "holds"):  # too alike to tell apart
            return None
        if origin := self._by_form.get(form):
            return origin
        candidates = self._by_op.get(_own_op(expr), ())
        return next(iter(candidates)) if len(candidates) == 1 else None

    def _form(self, expr: Expr) -> int:
        """The forms of its operands must be known."""
        if expr.op == "read":
            source = expr.detail.source
            array = source if isinstance(source, Array) else source.array
            is_computed_here = array in self._of_array and array not in self._loaded
            form = self._of_array[array] if is_computed_here else hash(array)
        elif expr.op == "accumulated":
            form = hash(expr.detail.name)
        else:
            form = hash((_own_op(expr), *(self._of_value[arg] for arg in expr.args)))
        self._of_value[expr] = form
        return form


def _own_op(expr: Expr) -> Hashable:
    constants = (repr(each.detail) for each in (expr, *expr.args) if each.op == "const")
    return expr.op, expr.dtype, *constants
