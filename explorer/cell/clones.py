"""Runs a call on copies of all that it can reach, so that the user's weights, variables and random state stay put."""

import copy
import dis
import io
import random
import site
import sys
import sysconfig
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
Variable = tuple[dict[str, Any], str]  # a function's globals, and a name in them

# An installed library's variables hold its caches and registries, never the user's model.
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages(), "<frozen")
_OWN_PACKAGES = ("torch", "compiler", "explorer")


@contextmanager
def cloned(call: Call) -> Iterator[Call]:
    """Give a copy of the call. In the block, the variables that the user's code reads hold copies too."""
    functions = _reached(call)
    variables = [variable for function in functions for variable in _variables_of(function)]
    cells = [cell for function in functions for cell in _cells_of(function)]
    values, contents = [scope[name] for scope, name in variables], [cell.cell_contents for cell in cells]
    try:
        with _CopyComputedTensors():
            call, copied_values, copied_contents = copy.deepcopy((call, values, contents))
    except Exception as error:
        raise CompilerError(f"the call reaches something that cannot be copied ({error})") from error

    with ExitStack() as restore:
        for scope in {id(function.__globals__): function.__globals__ for function in functions}.values():
            restore.callback(_restore, scope, dict(scope))
        for (scope, name), duplicate in zip(variables, copied_values):
            scope[name] = duplicate
        for cell, original, duplicate in zip(cells, contents, copied_contents):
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


def _restore(scope: dict[str, Any], saved: dict[str, Any]) -> None:
    """Dynamo keeps its compiled graphs among a function's globals, under names that start with two underscores."""
    for name in scope.keys() - saved.keys():
        if not name.startswith("__"):
            del scope[name]
    scope.update(saved)


def _reached(call: Call) -> list[FunctionType]:
    """The user's functions that the call can reach through arguments, variables, classes, submodules and hooks."""
    functions = []
    seen: set[int] = set()
    pending = [call[0], *call[1], *call[2].values()]
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, FunctionType) and _is_users(value.__code__.co_filename, value.__globals__.get("__name__")):
            functions.append(value)
            pending += [scope[name] for scope, name in _variables_of(value)]
            pending += [cell.cell_contents for cell in _cells_of(value)]
        else:
            pending += _parts_with_code(value)
    return functions


def _parts_with_code(value: Any) -> list[Any]:
    if isinstance(value, type):
        own_classes = [base for base in value.__mro__ if _is_users_class(base)]
        return [getattr(member, "__func__", member) for base in own_classes for member in vars(base).values()]
    if isinstance(value, nn.Module):
        return [type(value), *value.children(), *value._forward_hooks.values(), *value._forward_pre_hooks.values()]
    return [type(value), python_function(value), getattr(value, "__self__", None)] if callable(value) else [type(value)]


def _is_users_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ == "__main__" or (file is not None and _is_users(file, kind.__module__))


def _is_users(file: str, module: object) -> bool:
    return not file.startswith(_LIBRARY_FOLDERS) and str(module).partition(".")[0] not in _OWN_PACKAGES


def _variables_of(function: FunctionType) -> list[Variable]:
    scope = function.__globals__
    return [(scope, name) for name in global_names(function.__code__) & scope.keys() if _is_data(scope[name])]


def _cells_of(function: FunctionType) -> list[CellType]:
    cells = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # an empty cell
            cells += [cell] if _is_data(cell.cell_contents) else []
    return cells


def _is_data(value: Any) -> bool:
    return not isinstance(value, ModuleType)


def global_names(code: CodeType) -> set[str]:
    """The globals that the code reads or writes. `co_names` would add its attributes."""
    names = {step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")}
    return names.union(*(global_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)))
