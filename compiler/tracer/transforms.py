"""`torch.func`: the function is traced to a subgraph, and one node applies the real transform to it.

`grad`, `vmap`, `jvp` and `vjp` are modelled here. torch builds `jacrev`, `jacfwd` and `hessian` from them, in Python.
Uses that do not fit are breaks and run in eager.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from compiler.bridge import tracing_names, transforms
from compiler.bridge.tracing_fakes import FakeTensor
from compiler.bytecode.instructions import NULL
from compiler.bytecode.machine import Raised
from compiler.guards.checks import Check
from compiler.tracer import dicts
from compiler.tracer.breaks import Break
from compiler.tracer.plain import NotPlain, plain
from compiler.tracer.regions import Region, Subgraph, values_of
from compiler.tracer.registry import model, model_each
from compiler.tracer.transformed import Evaluation, Gradient, Mapped, Pullback, Pushforward, pull_back

if TYPE_CHECKING:
    from compiler.tracer.tracer import Tracer


def _map_tensors(tracer: Tracer, tree: Any, dims: Any, change: Callable[[FakeTensor, Any], Any]) -> Any:
    """Rebuild nested tuples, lists and dicts with each tensor changed. `dims` has the tree's shape, or is cut short."""
    kind, is_whole = type(tree), type(dims) not in (tuple, list, dict, OrderedDict)
    if kind is FakeTensor and is_whole:
        return change(tree, dims)
    if kind in (dict, OrderedDict) and (is_whole or type(dims) is kind):
        pairs = tracer.pairs_of(tree)
        return kind(
            {key: _map_tensors(tracer, item, dims if is_whole else dims.get(key), change) for key, item in pairs}
        )
    if kind in (tuple, list) and (is_whole or len(dims) == len(tracer.items_of(tree))):
        items = enumerate(tracer.items_of(tree))
        return kind([_map_tensors(tracer, item, dims if is_whole else dims[at], change) for at, item in items])
    if dims is None:
        return tree
    raise Break("transform", "arguments or results that are not tensors in tuples, lists and dicts")


def _settings(tracer: Tracer, *values: Any) -> Any:
    try:
        return plain(tracer, values)
    except NotPlain:
        raise Break("transform", "these settings") from None


def _tensors_of(tracer: Tracer, tree: Any) -> list[FakeTensor]:
    found: list[FakeTensor] = []
    _map_tensors(tracer, tree, 0, lambda tensor, _: found.append(tensor))
    return found


def _refilled(tracer: Tracer, tree: Any, tensors: Any) -> Any:
    """`tree`, with the next of an iterator's tensors in the place of each of its own."""
    return _map_tensors(tracer, tree, 0, lambda *_: next(tensors))


def _structure(tracer: Tracer, tree: Any) -> str:
    return repr(_map_tensors(tracer, tree, 0, lambda *_: None))


class _Body:
    """The function under a transform."""

    def __init__(self, tracer: Tracer, grad: bool) -> None:
        self._tracer = tracer
        self._effects = len(tracer.outside.effects)
        self._pending = {key: dict(known.writes) for key, known in tracer.outside.known.items() if known.written}
        self.region = Region(tracer, tracer.recorder.modes._replace(grad=grad))
        self.primals: list[FakeTensor] = []

    def varying(self, args: Sequence[Any], positions: Sequence[int], requires_grad: bool) -> list[Any]:
        """The arguments, with parameters for the tensors of those at `positions`."""

        def parameter(tensor: FakeTensor, _: Any) -> FakeTensor:
            if not tensor.is_floating_point():
                raise Break("transform", "a derivative in a tensor that is not a float")
            self.primals.append(tensor)
            return self.region.parameter(tensor.shape, tensor, requires_grad, tensor.stride())

        inner = list(args)
        for at in positions:
            inner[at] = _map_tensors(self._tracer, args[at], 0, parameter)
        return inner

    def trace(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            result = self._tracer.call(function, *args, **kwargs)
        except Raised:
            raise Break("transform", "a function that raises") from None
        self._drop_undone_writes()
        self.region.close("a function under a torch.func transform")
        return result

    def _drop_undone_writes(self) -> None:
        """`functional_call` puts other tensors into a module's tables, and then the first ones back."""
        outside = self._tracer.outside
        effects = outside.effects[self._effects :]
        if all(function in (dict.__setitem__, OrderedDict.__setitem__) for function, _, _ in effects):
            last = {(id(mapping), key): (mapping, key, value) for _, (mapping, key, value), _ in effects}
            if all(self._earlier_value(mapping, key) is value for mapping, key, value in last.values()):
                del outside.effects[self._effects :]

    def _earlier_value(self, mapping: Any, key: Any) -> Any:
        if key in (pending := self._pending.get(id(mapping), {})):
            return pending[key]
        writes = self._tracer.outside.known[id(mapping)].writes
        latest = writes.pop(key, NULL)
        earlier = dicts.get(self._tracer, mapping, key)
        writes[key] = latest
        return earlier

    def cut_out(self, results: Sequence[FakeTensor]) -> tuple[Subgraph, list[Any]]:
        """The body as a subgraph, and the values that it uses from the graph around it."""
        outputs = [self._tracer.recorder.node_of(result) for result in results]
        outer = self.region.needs(outputs)
        subgraph = self.region.extract(outer, outputs)
        self.region.erase()
        return subgraph, values_of(outer)


def _positions(tracer: Tracer, argnums: Any, count: int) -> Sequence[int]:
    """Of the arguments to differentiate in, which are all of them for None."""
    if tracer.modes.inference():  # the transforms leave that mode, and a graph cannot
        raise Break("inference", "a torch.func derivative")
    positions = range(count) if argnums is None else argnums if type(argnums) is tuple else (argnums,)
    if not all(type(at) is int and 0 <= at < count for at in positions) or len(set(positions)) < len(positions):
        raise Break("transform", "these argnums")
    return positions


def _chosen(args: Sequence[Any], argnums: Any) -> Any:
    return args[argnums] if type(argnums) is int else tuple(args[at] for at in argnums or range(len(args)))


def _without_auxiliary(returned: Any, has_aux: bool) -> Any:
    if has_aux and not (type(returned) is tuple and len(returned) == 2):
        raise Break("transform", "has_aux and a function that does not return a pair")
    return returned[0] if has_aux else returned


@model_each(tracing_names.GRAD, tracing_names.GRAD_AND_VALUE)
def _grad(which: Any, tracer: Tracer, function: Any, argnums: Any, has_aux: Any, args: tuple, kwargs: Any) -> Any:
    argnums, has_aux = _settings(tracer, argnums, has_aux)
    positions, body = _positions(tracer, argnums, len(args)), _Body(tracer, grad=True)
    returned = body.trace(function, body.varying(args, positions, True), dict(tracer.pairs_of(kwargs)))
    if argnums is None or type(_without_auxiliary(returned, has_aux)) is not FakeTensor:
        raise Break("transform", "a function that does not return a tensor")
    subgraph, outer = body.cut_out(_tensors_of(tracer, returned))
    made = iter(tracer.recorder.record(Gradient(subgraph, len(body.primals)), [*body.primals, *outer], {}))
    gradient, values = _refilled(tracer, (_chosen(args, argnums), returned), made)
    if which is tracing_names.GRAD_AND_VALUE:
        return gradient, values
    return (gradient, values[1]) if has_aux else gradient


@model(transforms.JVP)
def _jvp(
    tracer: Tracer, function: Any, args: Any, tangents: Any, argnums: Any, *, strict: Any = False, has_aux: Any
) -> Any:
    argnums, strict, has_aux = _settings(tracer, argnums, strict, has_aux)
    if type(args) is not tuple:
        raise Break("transform", "primals that are not a tuple")
    positions = _positions(tracer, argnums, len(args))
    if _structure(tracer, tuple(args[at] for at in positions)) != _structure(tracer, tangents):
        raise Break("transform", "tangents that do not match the primals")
    body = _Body(tracer, tracer.recorder.modes.grad)
    tracer.forward_mode_depth += 1
    returned = body.trace(function, body.varying(args, positions, False), {})
    tracer.forward_mode_depth -= 1
    outputs = _without_auxiliary(returned, has_aux)
    subgraph, outer = body.cut_out(_tensors_of(tracer, returned))
    node = Pushforward(subgraph, len(body.primals), len(_tensors_of(tracer, outputs)), strict)
    made = iter(tracer.recorder.record(node, [*body.primals, *_tensors_of(tracer, tangents), *outer], {}))
    pushed, values = _refilled(tracer, (outputs, returned), made)
    return (values[0], pushed, values[1]) if has_aux else (values, pushed)


@model(transforms.VJP)
def _vjp(tracer: Tracer, function: Any, /, *args: Any, argnums: Any = None, has_aux: Any = False) -> Any:
    argnums, has_aux = _settings(tracer, argnums, has_aux)
    positions, body = _positions(tracer, argnums, len(args)), _Body(tracer, grad=True)
    returned = body.trace(function, body.varying(args, positions, True), {})
    outputs = _without_auxiliary(returned, has_aux)
    subgraph, outer = body.cut_out(_tensors_of(tracer, returned))
    sizes, inputs = (subgraph, len(body.primals), len(_tensors_of(tracer, outputs))), [*body.primals, *outer]
    with transforms.RepeatabilityWatch() as watch:
        values = _refilled(tracer, returned, iter(tracer.recorder.record(Evaluation(*sizes), inputs, {})))
    if not watch.is_repeatable:
        raise Break("transform", "a function that draws random numbers or calls a custom op, to take its vjp")
    # The program may write to these before it pulls back. Where it does not, the copies are simplified away.
    kept = [tracer.call(torch.Tensor.clone, value) if type(value) is FakeTensor else value for value in inputs]
    node, outside = Pullback(*sizes, tracer.recorder.modes), tracer.outside
    for constant in (node, pull_back):  # or a break would rebuild them
        if id(constant) not in outside.known:
            outside.note(constant, outside.sources.constant(constant, "pullback"))
    trees = (_map_tensors(tracer, tree, 0, lambda *_: 0) for tree in (_chosen(args, argnums), outputs))
    pullback = tracer.call(transforms.pullback_of, pull_back, node, kept[: node.count], kept[node.count :], *trees)
    return (values[0], pullback, values[1]) if has_aux else (values, pullback)


@model(pull_back)
def _pull_back(tracer: Tracer, node: Pullback, create_graph: Any, *inputs: Any) -> Any:
    tracer.outside.guard(Check.IDENTITY, tracer.outside.source_of(node), node, "code")
    return tracer.recorder.record(node, [*_settings(tracer, create_graph), *inputs], {})


@model(tracing_names.VMAP)
def _vmap(
    tracer: Tracer,
    function: Any,
    in_dims: Any,
    out_dims: Any,
    randomness: Any,
    chunks: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    in_dims, out_dims, randomness, chunks = _settings(tracer, in_dims, out_dims, randomness, chunks)
    body = _Body(tracer, tracer.recorder.modes.grad)
    batches: list[tuple[FakeTensor, int]] = []

    def example(tensor: FakeTensor, dim: int | None) -> FakeTensor:
        if dim is None:
            return tensor
        if type(dim) is not int or not -tensor.ndim <= dim < tensor.ndim:
            raise Break("transform", "these in_dims")
        batches.append((tensor, dim))
        shape = [size for at, size in enumerate(tensor.shape) if at != dim % tensor.ndim]
        return body.region.parameter(shape, tensor, tensor.requires_grad)

    returned = body.trace(function, _map_tensors(tracer, args, in_dims, example), kwargs)
    if type(out_dims) is tuple and len(out_dims) == 1 and type(returned) is FakeTensor:
        out_dims = out_dims[0]
    results: list[tuple[FakeTensor, int | None]] = []
    _map_tensors(tracer, returned, out_dims, lambda *pair: results.append(pair))
    subgraph, outer = body.cut_out([tensor for tensor, _ in results])
    node = Mapped(subgraph, tuple(dim for _, dim in batches), tuple(dim for _, dim in results), randomness, chunks)
    made = iter(tracer.recorder.record(node, [*(tensor for tensor, _ in batches), *outer], {}))
    return _map_tensors(tracer, returned, out_dims, lambda *_: next(made))
