"""One callable under one engine and one set of options: its compiled form, its history, and measuring it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Protocol

import torch
from torch.utils._pytree import tree_leaves

import compiler
from compiler.records.errors import CompilerError
from compiler.records.history import History
from explorer.cell.clones import Call, cloned


class Program(Protocol):
    history: History

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], keep_inputs: bool) -> Any:
        """With `keep_inputs`, this is the call that `bench` and `check` will repeat."""

    def bench(self) -> None: ...

    def check(self) -> None: ...

    def forget_inputs(self) -> None: ...


class Native:
    def __init__(self, compiled: Callable[..., Any]) -> None:
        self._compiled = compiled
        self.history = compiler.report(compiled).histories[0]
        self._session: Any = None

    @classmethod
    def of(cls, target: Any, name: str, version: int, options: Mapping[str, Any]) -> "Native":
        program = cls(compiler.compile(target, name=name, **options))
        program.history.version = version
        return program

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], keep_inputs: bool) -> Any:
        __tracebackhide__ = True
        if keep_inputs and self._session is None:
            self._session = compiler.session(self._compiled)
        with self._session.capture() if keep_inputs else nullcontext():
            return self._compiled(*args, **kwargs)

    def bench(self) -> None:
        self._session.bench()

    def check(self) -> None:
        self._session.check()

    def forget_inputs(self) -> None:
        self._session = None


class Stock:
    """Dynamo has no graphs that can be run again alone, so measuring repeats the whole call, on clones."""

    def __init__(
        self, target: Any, name: str, version: int, options: Mapping[str, Any], namespace: dict[str, Any]
    ) -> None:
        from explorer.stock import StockProgram

        self._stock = StockProgram(name, version, options)
        self._target, self._namespace = target, namespace
        self._compiled = self._wrap(target)
        self._kept: tuple[Call, _Modes] | None = None
        self._awaits_backward: list[Any] = []  # the outputs of the last replay
        self.history = self._stock.history

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], keep_inputs: bool) -> Any:
        __tracebackhide__ = True
        if keep_inputs:
            self._kept = ((self._target, args, kwargs), _Modes())
        return self._stock.call(self._compiled, args, kwargs)

    def replay(self, args: tuple[Any, ...], kwargs: dict[str, Any], keep_inputs: bool) -> None:
        """Make the call on clones. Whatever goes wrong is a note: the cell's results come from elsewhere."""
        try:
            with cloned((self._target, args, kwargs), self._namespace) as (target, own_args, own_kwargs):
                outputs = self._stock.call(self._wrap(target), own_args, own_kwargs)
        except Exception as error:
            self.note("calls", f"A call was not replayed under torch.compile: {_first_line(error)}")
            return
        self._awaits_backward = _differentiable(outputs) or self._awaits_backward
        if keep_inputs:
            self._kept = ((self._target, args, kwargs), _Modes())

    def replay_backward(self) -> None:
        """The clones' graph is cut off from the user's, so this touches no gradient of theirs."""
        try:
            _backward(self._awaits_backward)
        except Exception as error:
            self.note("graphs", f"Backward was not replayed under torch.compile: {_first_line(error)}")

    def bench(self) -> None:
        has_backward = any(graph["phase"] == "backward" for graph in self.history.rows("graphs"))
        with self._kept_call() as (target, args, kwargs):
            compiled = self._wrap(target)

            def step() -> None:
                outputs = compiled(*args, **kwargs)
                _backward(_differentiable(outputs) if has_backward else [])

            self._stock.bench(lambda: target(*args, **kwargs), lambda: compiled(*args, **kwargs), step)

    def check(self) -> None:
        with self._kept_call() as (target, args, kwargs):
            eager = _tensors(target(*args, **kwargs))
            eager += self._tensors_assigned()
        with self._kept_call() as (target, args, kwargs):
            self._stock.check(eager, lambda: _tensors(self._wrap(target)(*args, **kwargs)) + self._tensors_assigned())

    def forget_inputs(self) -> None:
        self._kept, self._awaits_backward = None, []

    def note(self, table: str, note: str) -> None:
        self._stock.recording.note(table, note)

    def _wrap(self, target: Any) -> Any:
        return target if is_stock_compiled(self._target) else self._stock.wrap(target)

    def _tensors_assigned(self) -> list[torch.Tensor]:
        """A run of statements gives its results as variables."""
        code = getattr(self._target, "__code__", None)
        return _tensors([self._namespace.get(name) for name in code.co_names]) if code else []

    @contextmanager
    def _kept_call(self) -> Iterator[Call]:
        if self._kept is None:
            raise CompilerError("no call of it ended without an error")
        call, modes = self._kept
        with cloned(call, self._namespace) as copy, modes.restored():
            yield copy


class _Modes:
    """The grad and autocast modes of a call, which have usually ended by the end of the cell."""

    def __init__(self) -> None:
        self._inference, self._grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        devices = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
        self._autocast = {device: torch.get_autocast_dtype(device) for device in devices}

    @contextmanager
    def restored(self) -> Iterator[None]:
        with torch.inference_mode(self._inference), torch.set_grad_enabled(self._grad), ExitStack() as stack:
            for device, dtype in self._autocast.items():
                stack.enter_context(torch.autocast(device, dtype))
            yield


def is_natively_compiled(target: Any) -> bool:
    try:
        compiler.report(target)
    except (CompilerError, TypeError):
        return False
    return True


def is_stock_compiled(target: Any) -> bool:
    """By the user's own `torch.compile` or `Module.compile`."""
    own = getattr(target, "__dict__", {})
    if isinstance(target, torch.nn.Module):
        return "_orig_mod" in target._modules or own.get("_compiled_call_impl") is not None
    return "_torchdynamo_orig_callable" in own and not own.get("_torchdynamo_disable")


def _tensors(outputs: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, torch.Tensor)]


def _differentiable(outputs: Any) -> list[torch.Tensor]:
    return [tensor for tensor in _tensors(outputs) if tensor.grad_fn is not None]


def _backward(outputs: list[torch.Tensor]) -> None:
    if outputs:
        torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
