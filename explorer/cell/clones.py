"""Runs a call on copies of all that it can reach, so that the user's weights, variables and random state stay put."""

import copy
import io
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from compiler.records.errors import CompilerError
from explorer.cell.choosing import python_function

Call = tuple[Any, tuple[Any, ...], dict[str, Any]]  # a callable and its arguments


@contextmanager
def cloned(call: Call, namespace: dict[str, Any]) -> Iterator[Call]:
    """Give a copy of the call. In the block, the variables that the notebook's code reads hold copies too."""
    names, cells = _reached(call, namespace)
    variables = {name: namespace[name] for name in names}
    contents = [cell.cell_contents for cell in cells]
    try:
        with _CopyComputedTensors():
            call, variables, copies = copy.deepcopy((call, variables, contents))
    except Exception as error:
        raise CompilerError(f"the call reaches something that cannot be copied ({error})") from error

    with ExitStack() as restore:
        restore.callback(_restore, namespace, dict(namespace))
        namespace.update(variables)
        for cell, original, duplicate in zip(cells, contents, copies):
            restore.callback(setattr, cell, "cell_contents", original)
            cell.cell_contents = duplicate
        restore.callback(random.setstate, random.getstate())
        restore.callback(numpy.random.set_state, numpy.random.get_state())
        devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
        restore.enter_context(torch.random.fork_rng(devices))
        restore.enter_context(redirect_stdout(io.StringIO()))
        yield call


class _CopyComputedTensors(TorchFunctionMode):
    """`deepcopy` refuses a tensor that autograd computed. Its copy becomes a leaf."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone().requires_grad_()
        return func(*args, **(kwargs or {}))


def _restore(namespace: dict[str, Any], saved: dict[str, Any]) -> None:
    for name in namespace.keys() - saved.keys():
        del namespace[name]
    namespace.update(saved)


def _reached(call: Call, namespace: dict[str, Any]) -> tuple[set[str], list[CellType]]:
    """The variables and closure cells that are read by the notebook's functions that the call can reach."""
    names: set[str] = set()
    cells: list[CellType] = []
    seen: set[int] = set()
    pending = [call[0], *call[1], *call[2].values()]
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if not (isinstance(value, FunctionType) and value.__globals__ is namespace):
            pending += _parts_with_code(value, namespace)
            continue
        for name in _names_in(value.__code__) & namespace.keys():
            pending.append(namespace[name])
            if not isinstance(namespace[name], ModuleType):
                names.add(name)
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # an empty cell
                pending.append(cell.cell_contents)
                if not isinstance(cell.cell_contents, ModuleType):
                    cells.append(cell)
    return names, cells


def _parts_with_code(value: Any, namespace: dict[str, Any]) -> list[Any]:
    if isinstance(value, type):
        own_classes = [base for base in value.__mro__ if base.__module__ == namespace.get("__name__")]
        return [getattr(member, "__func__", member) for base in own_classes for member in vars(base).values()]
    if isinstance(value, nn.Module):
        return [type(value), *value.children(), *value._forward_hooks.values(), *value._forward_pre_hooks.values()]
    return [type(value), python_function(value), getattr(value, "__self__", None)] if callable(value) else [type(value)]


def _names_in(code: CodeType) -> set[str]:
    nested = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*nested)
