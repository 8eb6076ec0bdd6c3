"""`nn.Module`: its call, members and path. These are shortcuts to what interpreting torch's code would find."""

from typing import Any

import torch

from compiler.bridge import tracing_names
from compiler.bridge.symbolic import example_value, is_from_data
from compiler.bridge.tracing_fakes import FakeTensor
from compiler.bytecode.frames import Frame
from compiler.bytecode.instructions import NULL
from compiler.tracer.core.breaks import Break
from compiler.tracer.core.registry import intrinsic
from compiler.tracer.core.transcript import transcribed
from compiler.tracer.core.values import Decline
from compiler.tracer.intrinsics import data_parallel
from compiler.tracer.python import attributes, dicts
from compiler.tracer.python.members import Members
from compiler.tracer.python.plain import natively
from compiler.tracer.record.context import RecordContext

_HOOKS = tracing_names.FORWARD_HOOKS + tracing_names.BACKWARD_HOOKS


@transcribed
def _has_hooks(trace: RecordContext, module: Any) -> bool:
    variables, everywhere = attributes.namespace(trace, module), trace.heap.namespace(tracing_names.MODULE_GLOBALS)
    table = Members.of(trace).table
    tables = [table(variables, name) for name in _HOOKS]
    tables += [table(everywhere, tracing_names.GLOBAL_HOOK_PREFIX + name) for name in _HOOKS]
    return any(hooks is NULL or trace.truth(dicts.length(trace, hooks)) for hooks in tables)


@intrinsic(tracing_names.call_with_hooks, torch.nn.Module.__call__)
def _call_module(trace: RecordContext, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _has_hooks(trace, module):
        result = trace.invoke(trace.call(getattr, module, "forward"), args, kwargs)
    elif data_parallel.is_sharded(trace, module):
        result = trace.interpret(data_parallel.call_sharded, (module, args, kwargs), {})
    else:
        result = trace.interpret(tracing_names.call_with_hooks, (module, *args), kwargs)
    if type(result) is Frame:
        result.scope = path_of(trace, module)
    return result


@transcribed
def path_of(trace: RecordContext, module: Any) -> str:
    paths = trace.settings.module_paths
    known = trace.heap.known.get(id(module))
    if known is None:
        return trace.scope()
    if id(module) not in paths:
        prefix = known.source.label.removeprefix("self").lstrip(".")
        pending = [(prefix, module)]  # `named_modules` would hash them, and a dataclass cannot be hashed
        while pending:
            path, member = pending.pop()
            if member is not None and id(member) not in paths:
                paths[id(member)] = path
                children = vars(member).get(tracing_names.SUBMODULES, {}).items()
                pending += [(f"{path}.{name}" if path else name, child) for name, child in reversed(children)]
    return paths[id(module)]


@intrinsic(torch.nn.Module.__getattr__)
def _member(trace: RecordContext, module: Any, name: Any) -> Any:
    found = Members.of(trace).find(attributes.namespace(trace, module), name := trace.numbers.fix(name))
    if found is NULL:
        raise attributes.missing(trace, module, name)
    return found


@intrinsic(tracing_names.INITIALISE_LAZY_MODULE)
def _initialise(trace: RecordContext, owner: Any, module: Any, args: Any, kwargs: Any = None) -> Any:
    """torch's lazy layers need only a shape, so they get their weights now, for real, from eager's own draws."""
    is_torchs = type(module).initialize_parameters.__module__.startswith("torch.nn.modules.")
    given = trace.items_of(args)
    if not is_torchs or id(module) not in trace.heap.known or [type(arg) for arg in given] != [FakeTensor]:
        return Decline
    if trace.truth(kwargs) or any(map(is_from_data, given[0].shape)):
        return Decline
    shape = list(map(example_value, given[0].shape))
    with trace.modes.as_in_eager():
        natively(tracing_names.INITIALISE_LAZY_MODULE, owner, module, (torch.empty(shape, device="meta"),))
    trace.is_stale = True
    return None


@intrinsic(torch.utils.hooks.BackwardHook.setup_input_hook, torch.utils.hooks.BackwardHook.setup_output_hook)
def _backward_hook(trace: RecordContext, hook: Any, args: Any) -> Any:
    if trace.recorder.modes.grad:
        raise Break("autograd", "a module's backward hook")
    return args
