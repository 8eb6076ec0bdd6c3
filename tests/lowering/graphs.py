"""Programs for small functions, made with torch's own tracer so that these tests depend on the lowerings alone."""

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from compiler.loops.evaluate import evaluate
from compiler.loops.program import Array, Check, LibraryCall
from compiler.loops.verify import verify
from compiler.lowering import lower_graph
from tests.agreement import assert_agrees


def traced(function, *args, dynamic=False):
    """A functional ATen graph, with symbolic numbers placed straight in the arguments that use them."""
    flat = torch.func.functionalize(lambda *inputs: tree_leaves(function(*inputs)))
    module = make_fx(flat, tracing_mode="symbolic" if dynamic else "fake", _allow_non_fake_inputs=True)(*args)

    def inlined(node):
        is_number = isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat)
        return node.meta["val"] if is_number else node

    for node in module.graph.nodes:
        node.args, node.kwargs = torch.fx.map_arg((node.args, node.kwargs), inlined)
    for node in list(module.graph.nodes):
        if node.op == "call_function" and inlined(node) is not node:
            module.graph.erase_node(node)
    return module


def lowered(function, *args, dynamic=False):
    program = lower_graph(traced(function, *args, dynamic=dynamic))
    verify(program)
    return program


def library_calls(program):
    return [step for step in program.steps if isinstance(step, LibraryCall)]


def checks(program):
    return [step for step in program.steps if isinstance(step, Check)]


def definitions(program, kind):
    return [step.definition for step in program.steps if isinstance(step, Array) and isinstance(step.definition, kind)]


def assert_evaluates_as_eager(program, function, *args):
    """The same results, and the same arguments afterwards."""
    ours, eager = ([arg.clone() if isinstance(arg, torch.Tensor) else arg for arg in args] for _ in range(2))
    assert_agrees(evaluate(program, ours), function(*eager))
    assert_agrees(ours, eager)
