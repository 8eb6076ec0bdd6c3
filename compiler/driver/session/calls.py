"""Calls of a compiled callable's graphs, kept so that they can be run again on clones."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from compiler.bridge.dispatcher import storage_key
from compiler.bridge.expressions import example_value
from compiler.bridge.tracing_modes import Modes, current_modes, switch_modes
from compiler.driver.compiled import Compiled
from compiler.driver.segments import Entry
from compiler.graph.footprint import footprint
from compiler.guards.writer import Miss
from compiler.records.errors import CompilerError


@dataclass(frozen=True, eq=False)
class GraphCall:
    entry: Entry
    inputs: list[Any]  # never written: each run takes clones of these
    modes: Modes
    made_up: bool = False

    @property
    def captured(self) -> fx.GraphModule:
        assert self.entry.captured is not None
        return self.entry.captured

    @property
    def run(self) -> Callable[..., Sequence[Any]]:
        assert self.entry.run is not None
        return self.entry.run

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """The modes of the original call, and a random state that is put back afterwards."""
        with forked_random_state(self.inputs), _in_modes(self.modes):
            yield


@contextmanager
def _in_modes(modes: Modes) -> Iterator[None]:
    before = current_modes()
    switch_modes(*modes)
    try:
        yield
    finally:
        switch_modes(*before)


def forked_random_state(values: Sequence[Any]) -> Any:
    devices = {value.device.index for value in values if isinstance(value, torch.Tensor) and value.is_cuda}
    return torch.random.fork_rng(devices=sorted(devices))


def clones(values: Sequence[Any]) -> list[Any]:
    """Copies with the same strides, which share memory with each other just as the originals do.

    A Parameter stays itself, as frozen code knows its weights by identity. `Recording` passes on only those that a
    run leaves alone.
    """
    storages: dict[int, torch.UntypedStorage] = {}

    def clone(tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, torch.nn.Parameter):
            return tensor
        if tensor.layout is not torch.strided or tensor.is_conj() or tensor.is_neg():
            return tensor.detach().clone()
        key = storage_key(tensor)
        storages[key] = storages[key] if key in storages else tensor.untyped_storage().clone()
        copy = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        copy.set_(storages[key], tensor.storage_offset(), tensor.shape, tensor.stride())
        if tensor.requires_grad and not tensor.is_leaf:
            with torch.enable_grad():
                return copy.requires_grad_().clone()  # a leaf could not be written in place
        return copy.requires_grad_(tensor.requires_grad)

    return [clone(value) if isinstance(value, torch.Tensor) else value for value in values]


class Recording:
    """The first call of each graph that it sees, and how many calls there were."""

    def __init__(self) -> None:
        self.counts: dict[GraphCall, int] = {}
        self._first: dict[Entry, GraphCall] = {}

    def see(self, entry: Entry, inputs: Sequence[Any]) -> None:
        if entry not in self._first:
            self._first[entry] = GraphCall(entry, clones(_safe_to_keep(entry, inputs)), current_modes())
        self.counts[self._first[entry]] = self.counts.get(self._first[entry], 0) + 1


def _safe_to_keep(entry: Entry, inputs: Sequence[Any]) -> list[Any]:
    """The inputs, with a plain tensor in the place of each Parameter that a run would write or differentiate."""
    assert entry.captured is not None
    fakes = [node.meta["val"] for node in entry.captured.graph.find_nodes(op="placeholder")]
    changed = footprint(entry.captured, fakes).changed
    return [
        value.detach().requires_grad_(value.requires_grad)
        if isinstance(value, torch.nn.Parameter)
        and (at in changed or (value.requires_grad and torch.is_grad_enabled()))
        else value
        for at, value in enumerate(inputs)
    ]


@contextmanager
def tapped(compiled: Compiled, see: Callable[[Entry, Sequence[Any]], None]) -> Iterator[None]:
    """Show `see` the inputs of each graph just before it runs. Outside this block it costs a call nothing."""
    restore: list[Callable[[], None]] = []

    def tap(entry: Entry) -> None:
        if (run := entry.run) is None:
            return

        def watched(*inputs: Any) -> Sequence[Any]:
            see(entry, inputs)
            return run(*inputs)

        names = entry.function.__globals__
        for name in [name for name, value in names.items() if value is run]:
            names[name] = watched
            restore.append(lambda name=name: names.update({name: run}))  # type: ignore[misc]

    for entry in compiled.entries:
        tap(entry)
    compiled.segments.listeners.append(tap)
    try:
        yield
    finally:
        compiled.segments.listeners.remove(tap)
        for undo in restore:
            undo()


class _Enough(BaseException):
    """Ends a call before its one graph has run. It is no `Exception`, which would have the call repeated in eager."""


def calls_for(compiled: Compiled, args: tuple, kwargs: dict[str, Any]) -> dict[GraphCall, int]:
    """The graph calls that these arguments lead to, with how often each is made.

    A call that is one graph is stopped before it runs. One with breaks has to run, Python effects and all;
    the tensors that its graphs took, their gradients and the random state are then put back.
    """
    recording = Recording()
    saved: dict[int, tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]] = {}

    def save(tensor: torch.Tensor) -> None:
        if id(tensor) not in saved and tensor.is_leaf and tensor.layout is torch.strided:
            saved[id(tensor)] = tensor, tensor.detach().clone(), tensor.grad
            if tensor.grad is not None:
                tensor.grad = tensor.grad.clone()

    def see(entry: Entry, inputs: Sequence[Any]) -> None:
        recording.see(entry, inputs)
        if entry.stop is None and entry in compiled.start.entries:
            raise _Enough
        for value in (*inputs, *_state_of(compiled.target)):
            if isinstance(value, torch.Tensor):
                save(value)

    arguments = [*args, *kwargs.values()]
    copies = clones(arguments)
    try:
        with forked_random_state(arguments), _in_modes(_modes_that_hit(compiled, args, kwargs)), tapped(compiled, see):
            compiled.caller(compiled.target, compiled.start)(
                *copies[: len(args)], **dict(zip(kwargs, copies[len(args) :]))
            )
    except _Enough:
        pass
    finally:
        for tensor, values, grad in reversed(saved.values()):
            if tensor.shape == values.shape and not torch.equal(tensor.data, values):
                tensor.data.copy_(values)
            tensor.grad = grad
    return recording.counts


def _modes_that_hit(compiled: Compiled, args: tuple, kwargs: dict[str, Any]) -> Modes:
    """The present modes, unless these arguments have been compiled for others only, as under `no_grad`."""
    entries = compiled.start.entries
    for modes in dict.fromkeys([current_modes(), *(entry.modes for entry in entries if entry.modes)]):
        with _in_modes(modes):
            if any(entry.guard_function()(compiled.target, args, kwargs) is not Miss for entry in entries):
                return modes
    return current_modes()


def _state_of(target: Any) -> list[torch.Tensor]:
    return [*target.parameters(), *target.buffers()] if isinstance(target, torch.nn.Module) else []


def made_up_calls(compiled: Compiled) -> dict[GraphCall, int]:
    """A call of the latest graph at each place, on made-up values of the traced shapes."""
    latest = [place.entries[-1] for place in compiled.segments.places if place.entries]
    generator, calls = torch.Generator().manual_seed(0), {}
    for entry in latest:
        if entry.captured is not None and entry.modes is not None:
            described = (node.meta["val"] for node in entry.captured.graph.find_nodes(op="placeholder"))
            call = GraphCall(entry, [_made_up(each, generator) for each in described], entry.modes)
            calls[replace(_with_real_weights(call, compiled, generator) or call, made_up=True)] = 1
    return calls


def _with_real_weights(call: GraphCall, compiled: Compiled, generator: torch.Generator) -> GraphCall | None:
    """Where the whole call is one graph whose guards still pass, only its arguments have to be made up."""
    entry = call.entry
    if entry.signature is None or entry not in compiled.start.entries:
        return None
    try:
        args, kwargs = entry.signature.example(
            lambda *args, **kwargs: _made_up(torch.empty_strided(*args, **kwargs), generator)
        )
    except CompilerError:
        return None
    with call.replaying():
        if entry.guard_function()(compiled.target, args, kwargs) is Miss:
            return None
        return next(iter(calls_for(compiled, args, kwargs)))


def _made_up(described: Any, generator: torch.Generator) -> Any:
    """Small positive floats, which suit variances and keep deep models finite; and zeros, which suit indices."""
    if not isinstance(described, torch.Tensor):
        return example_value(described)
    shape, strides = ([example_value(each) for each in sizes] for sizes in (described.shape, described.stride()))
    span = 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
    if described.is_floating_point():
        values = torch.rand(span, generator=generator) + 0.5
        if len(shape) > 1 and span:
            values = (values - 1) * (12 * shape[0] / span) ** 0.5  # the scale of an initialised weight
    else:
        values = torch.full((span,), described.dtype == torch.bool)
    tensor = values.to(described.device, described.dtype).as_strided(shape, strides).data
    return tensor.requires_grad_(described.requires_grad)
