"""Checks lowerings one op at a time: each ATen op that eager runs is also lowered, evaluated and compared."""

import operator

import torch
from torch import fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from compiler.loops.evaluate import evaluate
from compiler.loops.program import LibraryCall
from compiler.loops.verify import verify
from compiler.lowering import has_lowering, lower_graph
from tests.agreement import assert_agrees

# These promise no values, or speak of memory that a graph's input does not show.
UNCHECKED = ("empty", "as_strided", "zerotensor")


def one_op_graph(target, args, kwargs, result):
    """A graph of one op, and its inputs. Real tensors serve as the nodes' metadata."""
    graph, inputs = fx.Graph(), []

    def described(node, value):
        node.meta["val"] = value
        return node

    def placeholder(tensor):
        inputs.append(tensor)
        return described(graph.placeholder(f"input{len(inputs)}"), tensor)

    node = described(graph.call_function(target, *tree_map_only(torch.Tensor, placeholder, (args, kwargs))), result)
    if isinstance(result, list | tuple):
        graph.output([described(graph.call_function(operator.getitem, (node, k)), r) for k, r in enumerate(result)])
    else:
        graph.output([node])
    return fx._lazy_graph_module._LazyGraphModule({}, graph), inputs


class CompareLowerings(TorchDispatchMode):
    """Inside it, every op that has a lowering must give eager's result by that lowering too."""

    def __init__(self):
        super().__init__()
        self.lowered, self.declined, self.failures = set(), {}, []

    def __torch_dispatch__(self, target, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = target(*args, **kwargs)
        if has_lowering(target) and not any(word in target.name() for word in UNCHECKED):
            try:
                self.compare(target, args, kwargs, result)
            except Exception as error:
                error.add_note(f"{target}{tree_map(_summary, args)} {kwargs}")
                self.failures.append((target.name(), error))
        return result

    def compare(self, target, args, kwargs, result):
        module, inputs = one_op_graph(target, args, kwargs, result)
        program = lower_graph(module)
        verify(program)
        for step in program.steps:
            if isinstance(step, LibraryCall):
                self.declined[target.name()] = step.reason
                return

        def in_float64():
            wide_args, wide_kwargs = tree_map(_widened, (args, kwargs))
            return target(*wide_args, **wide_kwargs)

        assert_agrees(evaluate(program, inputs), tree_leaves(result), in_float64)
        self.lowered.add(target.name())


def _widened(value):
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.double()
    return torch.float64 if isinstance(value, torch.dtype) and value.is_floating_point else value


def _summary(value):
    return f"{value.dtype}{list(value.shape)}" if isinstance(value, torch.Tensor) else value
