"""The tensors with autograd history that a graph's caller gets, and how eager's autograd graph links them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch

from compiler.bridge.engine import sequence_number
from compiler.graph.boundary import Result, SeenAs
from compiler.graph.gradients import edge_key, nearest
from compiler.graph.trace import Trace
from compiler.graph.unsupported import Unsupported


@dataclass(frozen=True)
class Root:
    """A differentiable result; or an output that the runtime makes as a view, if results are computed from it."""

    result: int | None
    seen_as: SeenAs
    inputs: tuple[int, ...]  # the inputs, by position, that its gradient reaches without passing another result
    roots: tuple[int, ...]  # the roots that it reaches without passing another
    upstream: frozenset[int]  # all the roots that it reaches


@dataclass(frozen=True, eq=False)
class _Candidate:
    tensor: torch.Tensor
    result: int | None
    seen_as: SeenAs


def find_roots(trace: Trace, results: Sequence[Result]) -> tuple[list[Root], list[torch.Tensor]]:
    """The roots, each after those that it is computed from, and their fake tensors."""
    candidates = _candidates(trace, results)
    landmarks: dict[Hashable, object] = {}
    for tensor in trace.outputs:
        if isinstance(tensor, torch.Tensor) and tensor.requires_grad and tensor.grad_fn is None:
            landmarks[id(tensor)] = None
    for given in trace.inputs:
        landmarks[id(given.tensor) if given.history is None else (given.history, 0)] = given.position
    landmarks |= {edge_key(candidate.tensor): candidate for candidate in candidates}
    reached: dict[_Candidate, set[object]] = {}
    wanted: set[object] = {candidate for candidate in candidates if candidate.result is not None}
    for candidate in reversed(candidates):
        if candidate in wanted:
            reached[candidate] = nearest(candidate.tensor, landmarks)
            wanted |= reached[candidate]
            if not reached[candidate] or None in reached[candidate]:
                raise Unsupported("an output's gradient goes to a leaf that the graph itself makes")
    numbers = {candidate: number for number, candidate in enumerate(reversed(reached))}
    roots: list[Root] = []
    for candidate in numbers:
        direct = sorted(numbers[other] for other in reached[candidate] if isinstance(other, _Candidate))
        inputs = {position for position in reached[candidate] if isinstance(position, int)}
        inputs = inputs.union(*(roots[number].inputs for number in direct if roots[number].result is None))
        upstream = frozenset(direct).union(*(roots[number].upstream for number in direct))
        roots.append(Root(candidate.result, candidate.seen_as, tuple(sorted(inputs)), tuple(direct), upstream))
    return roots, [candidate.tensor for candidate in numbers]


def _candidates(trace: Trace, results: Sequence[Result]) -> list[_Candidate]:
    found = {
        id(result.tensor): _Candidate(result.tensor, index, result.seen_as)
        for index, result in enumerate(results)
        if result.tensor is not None
    }
    inputs = {id(given.tensor) for given in trace.inputs}
    for position, tensor in enumerate(trace.outputs):
        if isinstance(tensor, torch.Tensor) and tensor.grad_fn is not None and id(tensor) not in inputs:
            found.setdefault(id(tensor), _Candidate(tensor, None, ("output", position)))
    return sorted(found.values(), key=lambda candidate: sequence_number(candidate.tensor.grad_fn))
