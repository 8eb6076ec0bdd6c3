"""`torch.func.grad` and `vmap`: the function is traced to a subgraph, and one node applies the real transform to it.

Other transforms, and uses that do not fit here, are breaks and run in eager.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from compiler.bridge import tracing_names
from compiler.bridge.tracing_fakes import FakeTensor
from compiler.bytecode.machine import Raised
from compiler.tracer.breaks import Break
from compiler.tracer.plain import NotPlain, plain
from compiler.tracer.regions import Region, Subgraph, values_of
from compiler.tracer.registry import model, model_each

if TYPE_CHECKING:
    from compiler.tracer.tracer import Tracer


@dataclass(eq=False)
class Gradient:
    """Gives the gradients of the body's first result in its first `count` inputs, and then all of its results."""

    body: Subgraph
    count: int
    __name__ = "grad"

    def __call__(self, *inputs: Any) -> tuple:
        def loss(*primals: Any) -> tuple:
            results = self.body(*[primal.contiguous() for primal in primals], *inputs[self.count :])
            return results[0], results

        gradients, results = torch.func.grad(loss, tuple(range(self.count)), has_aux=True)(*inputs[: self.count])
        return *gradients, *results


@dataclass(eq=False)
class Mapped:
    body: Subgraph
    in_dims: tuple[int, ...]
    out_dims: tuple[int | None, ...]
    randomness: str
    __name__ = "vmap"

    def __call__(self, *inputs: Any) -> tuple:
        count = len(self.in_dims)

        def one(*examples: Any) -> tuple:
            return self.body(*[example.contiguous() for example in examples], *inputs[count:])

        return torch.vmap(one, self.in_dims, self.out_dims, self.randomness)(*inputs[:count])  # type: ignore[arg-type]


def _map_tensors(tracer: Tracer, tree: Any, dims: Any, change: Callable[[FakeTensor, Any], Any]) -> Any:
    """Rebuild nested tuples, lists and dicts with each tensor changed. `dims` has the tree's shape, or is cut short."""
    kind, is_whole = type(tree), type(dims) not in (tuple, list, dict)
    if kind is FakeTensor and is_whole:
        return change(tree, dims)
    if kind is dict and (is_whole or type(dims) is dict):
        pairs = tracer.pairs_of(tree)
        return {key: _map_tensors(tracer, item, dims if is_whole else dims.get(key), change) for key, item in pairs}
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


def _trace_body(tracer: Tracer, region: Region, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    try:
        result = tracer.call(function, *args, **kwargs)
    except Raised:
        raise Break("transform", "a function that raises") from None
    region.close("a function under a torch.func transform")
    return result


def _finish(tracer: Tracer, region: Region, make: Callable[[Subgraph], Any], args: list, results: list) -> Any:
    outputs = [tracer.recorder.node_of(result) for result in results]
    outer = region.needs(outputs)
    target = make(region.extract(outer, outputs))
    region.erase()
    return iter(tracer.recorder.record(target, [*args, *values_of(outer)], {}))


@model_each(tracing_names.GRAD, tracing_names.GRAD_AND_VALUE)
def _grad(which: Any, tracer: Tracer, function: Any, argnums: Any, has_aux: Any, args: tuple, kwargs: Any) -> Any:
    argnums, has_aux = _settings(tracer, argnums, has_aux)
    positions = argnums if type(argnums) is tuple else (argnums,)
    if not all(type(at) is int and 0 <= at < len(args) for at in positions) or len(set(positions)) < len(positions):
        raise Break("transform", "these argnums")
    region = Region(tracer, tracer.recorder.modes._replace(grad=True))
    primals: list[FakeTensor] = []

    def parameter(tensor: FakeTensor, _: Any) -> FakeTensor:
        if not tensor.is_floating_point():
            raise Break("transform", "a gradient in a tensor that is not a float")
        primals.append(tensor)
        return region.parameter(tensor.shape, tensor, requires_grad=True)

    inner = list(args)
    for at in positions:
        inner[at] = _map_tensors(tracer, args[at], 0, parameter)
    returned = _trace_body(tracer, region, function, inner, dict(tracer.pairs_of(kwargs)))
    loss = returned[0] if has_aux and type(returned) is tuple and len(returned) == 2 else returned
    if type(loss) is not FakeTensor or (has_aux and loss is returned):
        raise Break("transform", "a function that does not return a tensor")
    results: list[FakeTensor] = []
    _map_tensors(tracer, returned, 0, lambda tensor, _: results.append(tensor))
    made = _finish(tracer, region, lambda body: Gradient(body, len(primals)), primals, results)
    gradients = tuple(_map_tensors(tracer, args[at], 0, lambda *_: next(made)) for at in positions)
    values = _map_tensors(tracer, returned, 0, lambda *_: next(made))
    gradient = gradients if type(argnums) is tuple else gradients[0]
    if which is tracing_names.GRAD_AND_VALUE:
        return gradient, values
    return (gradient, values[1]) if has_aux else gradient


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
    if chunks is not None:
        raise Break("transform", "chunk_size")
    region = Region(tracer, tracer.recorder.modes)
    batches: list[tuple[FakeTensor, int]] = []

    def example(tensor: FakeTensor, dim: int | None) -> FakeTensor:
        if dim is None:
            return tensor
        if type(dim) is not int or not -tensor.ndim <= dim < tensor.ndim:
            raise Break("transform", "these in_dims")
        batches.append((tensor, dim))
        shape = [size for at, size in enumerate(tensor.shape) if at != dim % tensor.ndim]
        return region.parameter(shape, tensor, tensor.requires_grad)

    returned = _trace_body(tracer, region, function, _map_tensors(tracer, args, in_dims, example), kwargs)
    if type(out_dims) is tuple and len(out_dims) == 1 and type(returned) is FakeTensor:
        out_dims = out_dims[0]
    results: list[tuple[FakeTensor, int | None]] = []
    _map_tensors(tracer, returned, out_dims, lambda *pair: results.append(pair))

    def mapped(body: Subgraph) -> Mapped:
        return Mapped(body, tuple(dim for _, dim in batches), tuple(dim for _, dim in results), randomness)

    made = _finish(tracer, region, mapped, [tensor for tensor, _ in batches], [tensor for tensor, _ in results])
    return _map_tensors(tracer, returned, out_dims, lambda *_: next(made))
