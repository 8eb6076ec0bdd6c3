"""Puts a compiled graph into the autograd graph, so that no user of autograd can tell.

A graph with one differentiable result gets one node. One with several gets a *result node* for each, with the
edges that eager's graph has: to the results that it was computed from, and to the inputs that it depends on.
Inputs that the same results depend on share an *inputs node*.

A result node only notes its gradient. The first inputs node to run then makes one fused backward pass for all
that has been noted. But when somebody waits for the gradient of an upstream result (a hook, `retain_grad`,
`autograd.grad`), a result node runs its own stretch of the backward pass at once, and passes that gradient on.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from compiler.bridge import engine
from compiler.graph.joint import Request, Saved
from compiler.graph.roots import Root
from compiler.graph.symbols import Symbols
from compiler.guards import late
from compiler.records.errors import RaisedAfterGraph
from compiler.runtime.backward import CompiledBackwards, EagerBackward, Gradients, Snapshot
from compiler.runtime.boundary import Epilogue


class DifferentiableGraph:
    """Callable as the forward graph is. Returns its results, with their autograd history."""

    def __init__(
        self,
        forward: Callable[..., Sequence[Any]],
        result_count: int,
        roots: Sequence[Root],
        saved: Sequence[Saved],
        input_positions: Sequence[int],
        symbols: Symbols,
        compiled: CompiledBackwards,
        eager: EagerBackward,
        note_change: Callable[[str], None],
    ) -> None:
        self.forward = forward
        self.result_count = result_count
        self.roots = roots
        self.saved = saved
        self.input_positions = input_positions
        self.symbols = symbols
        self.compiled = compiled
        self.eager = eager
        self.note_change = note_change  # is told of each backward pass whose late guards fail
        self.held = [[index for index, item in enumerate(saved) if root in item.holders] for root in range(len(roots))]
        self.has_dependents = {upstream for root in roots for upstream in root.roots}
        groups: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        users: defaultdict[int, list[int]] = defaultdict(list)
        for index, root in enumerate(roots):
            for position in root.inputs if root.result is not None else ():
                users[position].append(index)
        for position, indices in users.items():
            groups[tuple(indices)].append(position)
        self.groups = dict(groups)

    def __call__(self, *arguments: Any, epilogue: Epilogue | None = None) -> list[Any]:
        symbols, snapshot = self.symbols.read(arguments), self.eager.snapshot(arguments)
        outputs = self.forward(*arguments)
        found = self.symbols.read_found(outputs)
        call = _Call(self, symbols | found, snapshot)
        saved = [self._tensor_for(item, arguments, outputs) for item in self.saved]
        results = list(outputs[: self.result_count])
        if epilogue is not None:
            epilogue.begin(results, found)
        try:
            with torch.enable_grad():
                if len(self.roots) == 1:
                    self._attach(call, arguments, results, saved)
                else:
                    self._link(call, arguments, results, saved, epilogue)
        except Exception as error:  # A hook on saved tensors may raise: `checkpoint` ends a recomputation so.
            raise RaisedAfterGraph("saving tensors for the backward pass failed") from error
        return results

    def _tensor_for(self, item: Saved, arguments: Sequence[Any], outputs: Sequence[Any]) -> torch.Tensor:
        """A detached alias shares the version counter, and a node that keeps one makes no cycle with its output."""
        if item.source == "input":
            return arguments[item.index]
        return outputs[item.index].detach() if item.index < self.result_count else outputs[item.index]

    def _attach(self, call: "_Call", arguments: Sequence[Any], results: list[Any], saved: list[Any]) -> None:
        (root,) = self.roots
        assert root.result is not None
        inputs = [arguments[position] for position in root.inputs]
        results[root.result] = CompiledGraph.apply((call, _unviewed(results[root.result]), saved), *inputs)

    def _link(
        self, call: "_Call", arguments: Sequence[Any], results: list[Any], saved: list[Any], epilogue: Epilogue | None
    ) -> None:
        tokens = {
            users: CompiledInputs.apply((call, positions), *(arguments[position] for position in positions))
            for users, positions in self.groups.items()
        }
        if self.has_dependents:
            probe = torch.empty(0, requires_grad=True).view(0)
            call.probe = probe.grad_fn
        tensors: list[torch.Tensor] = []
        for index, root in enumerate(self.roots):
            if root.result is not None:
                edges = [tensors[upstream] for upstream in root.roots]
                edges += [token for users, token in tokens.items() if index in users]
                edges += [probe] if root.roots else []
                payload = (call, index, _unviewed(results[root.result]), [saved[held] for held in self.held[index]])
                tensor = results[root.result] = CompiledResult.apply(payload, *edges)
                call.nodes[index] = weakref.ref(tensor.grad_fn)
            if root.result is None or root.seen_as[0] == "input":
                assert epilogue is not None
                tensor = epilogue.tensor(root.seen_as)
            tensors.append(tensor)
            if index in self.has_dependents:
                call.watches[index] = _Watch(weakref.ref(tensor), engine.hook_table(tensor))


def _unviewed(tensor: torch.Tensor) -> torch.Tensor:
    """Autograd forbids writing in place to a view that a custom node returns."""
    return tensor if engine.view_base(tensor) is tensor else tensor.detach()


@dataclass
class _Watch:
    """A result that others are computed from."""

    tensor: weakref.ref[torch.Tensor]
    hooks: dict[int, Any]

    def is_observed(self) -> bool:
        tensor = self.tensor()
        return bool(self.hooks) or (tensor is not None and tensor.retains_grad)


@dataclass
class _Pass:
    """What one backward pass has gathered for one call."""

    tangents: dict[int, torch.Tensor] = field(default_factory=dict)
    saved: dict[int, torch.Tensor] = field(default_factory=dict)
    gradients: dict[int, torch.Tensor] = field(default_factory=dict)
    visited: set[int] = field(default_factory=set)  # the roots whose nodes have run

    def accumulate(self, positions: Sequence[int], gradients: Gradients) -> None:
        for position, gradient in zip(positions, gradients):
            if gradient is not None:
                earlier = self.gradients.get(position)
                self.gradients[position] = gradient if earlier is None else earlier + gradient


class _Call:
    """One call of the forward graph, shared by its nodes."""

    def __init__(self, graph: DifferentiableGraph, symbols: dict[str, Any], snapshot: Snapshot) -> None:
        self.graph = graph
        self.symbols = symbols
        self.snapshot: Snapshot | None = snapshot
        self.late = late.CURRENT.get()
        self.watches: dict[int, _Watch] = {}
        self.nodes: dict[int, weakref.ref[Any]] = {}
        self.probe: Any = None  # a node that only a pass for all leaves reaches
        self.unfinished = {index for index, root in enumerate(graph.roots) if root.result is not None}
        self._passes: dict[int, _Pass] = {}

    def current_pass(self) -> _Pass:
        number = engine.current_pass()
        if number not in self._passes:
            self._passes[number] = _Pass()
            engine.after_pass(lambda: self._end_pass(number))
        return self._passes[number]

    def _end_pass(self, number: int) -> None:
        del self._passes[number]
        if not self.unfinished and self.graph.saved:
            self.snapshot = None

    def saved_by(self, root: int, node: Any) -> dict[int, Any]:
        """Asking a node for its tensors fails after a pass, even if it has none."""
        held = self.graph.held[root]
        return dict(zip(held, node.saved_tensors)) if held else {}

    def is_awaited(self, roots: frozenset[int]) -> bool:
        """A pass for chosen tensors does not tell which, so any of `roots` may be among them."""
        hooked = any(getattr(self.nodes[root](), "hooked", False) for root in roots & self.nodes.keys())
        return hooked or any(self.watches[root].is_observed() for root in roots) or not engine.pass_reaches(self.probe)

    def has_heard_from_all(self, gathered: _Pass) -> bool:
        """Whether no other result node is going to run in this pass."""
        others = (node() for root, node in self.nodes.items() if root not in gathered.visited)
        return not any(node is not None and engine.pass_reaches(node) for node in others)

    def differentiate(
        self, request: Request, tangents: list[torch.Tensor], saved: dict[int, Any], last_use: bool
    ) -> Gradients:
        gradients, change = None, self.late and self.late.any_change()
        if change:
            self.graph.note_change(change)
        elif not torch.is_grad_enabled() and not any(map(engine.is_transformed, tangents)):
            gradients = self.graph.compiled.run(request, tangents, saved, self.symbols, last_use)
        if gradients is not None:
            return gradients
        if self.snapshot is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Specify retain_graph=True the first time."
            )
        if self.late is not None:
            return self.late.around(self.graph.eager.run, request, tangents, self.snapshot)
        return self.graph.eager.run(request, tangents, self.snapshot)


_WHOLE = Request((0,))


class CompiledGraph(torch.autograd.Function):
    """The one node of a graph with one differentiable result."""

    @staticmethod
    def forward(ctx: Any, payload: tuple[_Call, torch.Tensor, list[Any]], *inputs: torch.Tensor) -> torch.Tensor:
        ctx.call, result, saved = payload
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, tangent: torch.Tensor | None) -> tuple[Any, ...]:  # type: ignore[override]
        call, graph = ctx.call, ctx.call.graph
        if tangent is None:
            return (None,) * len(ctx.needs_input_grad)
        saved = dict(enumerate(ctx.saved_tensors)) if graph.saved else {}  # with nothing saved, eager can run again
        ctx.maybe_clear_saved_tensors()
        gradients = dict(zip(graph.input_positions, call.differentiate(_WHOLE, [tangent], saved, last_use=True)))
        if graph.saved and not engine.pass_retains_graph():
            call.snapshot = None
        return (None, *(gradients[position] for position in graph.roots[0].inputs))


class CompiledResult(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, payload: tuple[_Call, int, torch.Tensor, list[Any]], *edges: torch.Tensor) -> torch.Tensor:
        ctx.call, ctx.root, result, saved = payload
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, tangent: torch.Tensor | None) -> tuple[Any, ...]:  # type: ignore[override]
        call, graph, gathered = ctx.call, ctx.call.graph, ctx.call.current_pass()
        root, passed_on = graph.roots[ctx.root], list[Any]()
        gathered.saved.update(call.saved_by(ctx.root, ctx))
        gathered.visited.add(ctx.root)
        if tangent is not None and root.roots and call.is_awaited(root.upstream):
            saved = gathered.saved | _saved_upstream(call, root)
            gradients = call.differentiate(Request((ctx.root,), root.roots), [tangent], saved, last_use=False)
            direct = [
                gradient if position in root.inputs else None
                for position, gradient in zip(graph.input_positions, gradients)
            ]
            gathered.accumulate(graph.input_positions, direct)
            passed_on = list(gradients[len(graph.input_positions) :])
        elif tangent is not None:
            gathered.tangents[ctx.root] = tangent
        if not engine.pass_retains_graph():
            call.unfinished.discard(ctx.root)
        return (None, *passed_on, *[None] * (len(ctx.needs_input_grad) - len(passed_on) - 1))


def _saved_upstream(call: _Call, root: Root) -> dict[int, Any]:
    """Two stretches of the backward pass may compute different things from one saved tensor."""
    shared: dict[int, Any] = {}
    for upstream in root.upstream & call.nodes.keys():
        shared.update(call.saved_by(upstream, call.nodes[upstream]()))
    return shared


class CompiledInputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, payload: tuple[_Call, list[int]], *inputs: torch.Tensor) -> torch.Tensor:
        ctx.call, ctx.positions = payload
        ctx.set_materialize_grads(False)
        return torch.empty(0, device=inputs[0].device)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Any, ...]:  # type: ignore[override]
        call, gathered = ctx.call, ctx.call.current_pass()
        if gathered.tangents:
            request = Request(tuple(sorted(gathered.tangents)))
            tangents = [gathered.tangents.pop(root) for root in request.defined]
            gradients = call.differentiate(request, tangents, gathered.saved, call.has_heard_from_all(gathered))
            gathered.accumulate(call.graph.input_positions, gradients)
        return (None, *(gathered.gradients.pop(position, None) for position in ctx.positions))


def _noting_hooks(register: Callable[..., Any]) -> Callable[..., Any]:
    def register_and_note(node: Any, hook: Any) -> Any:
        node.hooked = True
        return register(node, hook)

    return register_and_note


# Autograd has no way to ask a node whether it has hooks.
for _method in ("register_hook", "register_prehook"):
    _node_class = engine.node_class(CompiledResult)
    setattr(_node_class, _method, _noting_hooks(getattr(_node_class, _method)))
