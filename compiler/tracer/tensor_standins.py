"""Python versions of torch's functions that would otherwise read a tensor's value, or run the real autograd engine."""

from typing import Any

import torch

from compiler.bridge import tracing_names
from compiler.bridge.tracing_names import assert_in_graph
from compiler.tracer.markers import is_tracing
from compiler.tracer.registry import stands_for


def scaled_update(name: str, target: Any, first: Any, second: Any, scale: Any) -> Any:
    step = first * scale / second if "div" in name else first * scale * second
    return target.add_(step) if name.endswith("_") else target + step


def scaled_updates(name: str, targets: list, firsts: list, seconds: list, scales: Any) -> list:
    return [scaled_update(name, *operands) for operands in zip(targets, firsts, seconds, scales, strict=True)]


@stands_for(tracing_names.optimizer_step_value)
def _step_value(step: Any) -> Any:
    """Eager reads the step into a Python float, so the bias corrections are worked out in float64."""
    return step.double() if isinstance(step, torch.Tensor) else step


@stands_for(tracing_names.ASSERT)
def _assert(condition: Any, message: str) -> None:
    _check_all(AssertionError, condition, message)


@stands_for(tracing_names.CHECK_ALL)
def _check_tensor(condition: Any, message: Any = None) -> None:
    _check_all(RuntimeError, condition, message)


@stands_for(tracing_names.CHECK_ALL_WITH, tracing_names.CHECK_WITH)
def _check_all(kind: type, condition: Any, message: Any = None) -> None:
    """If the check fails in the graph, eager runs the call again and raises the real exception."""
    if isinstance(condition, torch.Tensor) and is_tracing():
        assert_in_graph(condition.all())
    elif not (condition.all() if isinstance(condition, torch.Tensor) else condition):
        raise kind(message() if callable(message) else message or "Expected cond to be True, but got False.")


class FunctionContext:
    """The `ctx` of a custom Function."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple = ()
        self.saved_variables: tuple = ()
        self.non_differentiable: tuple = ()
        self.dirty: tuple = ()
        self.materializes = True

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = self.saved_variables = tensors

    def save_for_forward(self, *tensors: Any) -> None:
        """Only forward-mode autograd reads these, and nothing is compiled under it."""

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self.non_differentiable = tensors

    def mark_dirty(self, *tensors: Any) -> None:
        self.dirty = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self.materializes = value


def run_forward(function: Any, context: FunctionContext, args: tuple) -> Any:
    if function.setup_context is torch.autograd.Function.setup_context:
        return function.forward(context, *args)
    results = function.forward(*args)
    function.setup_context(context, args, results)
    return results


def without_grad(function: Any, context: FunctionContext, args: tuple) -> Any:
    with torch.no_grad():
        results = run_forward(function, context, args)
        if type(results) is tuple:
            return tuple([_handed_back(result, context, args) for result in results])
        return _handed_back(results, context, args)


def _handed_back(result: Any, context: FunctionContext, args: tuple) -> Any:
    """A Function gives another name for an argument that it returns, unless it has marked it as written."""
    if not (isinstance(result, torch.Tensor) and any(result is arg for arg in args)):
        return result
    if result.requires_grad:
        return result.detach()
    return result if any(result is tensor for tensor in context.dirty) else result.view_as(result)


@stands_for(tracing_names.GROUP_TENSORS)
def _group_by_device_and_dtype(tensorlistlist: list, with_indices: bool = False) -> dict:
    groups: dict = {}
    for position, first in enumerate(tensorlistlist[0]):
        columns, positions = groups.setdefault((first.device, first.dtype), ([[] for _ in tensorlistlist], []))
        for column, tensors in zip(columns, tensorlistlist):
            if tensors:
                column.append(tensors[position])
        if with_indices:
            positions.append(position)
    return groups
