"""Copies the part of a trace's graph that some outputs need into a graph of its own. This removes dead code."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

from torch import fx

from compiler.bridge.dispatcher import graph_module
from compiler.graph.builder import Builder, append
from compiler.graph.operators import HasLowering, aten, can_fail_on_data, has_effect
from compiler.graph.random import Repeatable


def ancestors(roots: Iterable[fx.Node], stops: Collection[fx.Node] = ()) -> set[fx.Node]:
    """The roots and all that they are computed from, looking no further than `stops`."""
    found = set(roots)
    pending = list(found)
    while pending:
        node = pending.pop()
        if node not in stops:
            fresh = [source for source in node.all_input_nodes if source not in found]
            found.update(fresh)
            pending += fresh
    return found


def indispensable(nodes: Iterable[fx.Node], has_lowering: HasLowering) -> list[fx.Node]:
    """The nodes that must run even if nothing uses them: eager would have had their effect, or their error."""
    candidates = (node for node in nodes if node.op == "call_function" and "discarded" not in node.meta)
    return [node for node in candidates if has_effect(node) or can_fail_on_data(node, has_lowering)]


def extract(
    builder: Builder,
    inputs: Sequence[fx.Node],
    outputs: Sequence[Any],
    kept: Sequence[fx.Node] = (),
    writes: Sequence[tuple[fx.Node, fx.Node]] = (),
    backward: Sequence[fx.Node] | None = None,
) -> fx.GraphModule:
    """`inputs` become the placeholders.

    `backward` has a backward pass's nodes in its own order, which is not the builder's if it shares some with an
    earlier pass. A recomputed node then goes just before its first use.
    """
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in inputs:
        copies[node] = graph.create_node("placeholder", "input", name=node.meta.get("late", node).name)
        copies[node].target = copies[node].name
        copies[node].meta.update(node.meta)
        copies[node].meta.pop("late", None)
    roots = [*(node for node in outputs if isinstance(node, fx.Node)), *kept, *(source for _, source in writes)]
    needed = ancestors(roots, copies)
    nodes = builder.graph.nodes if backward is None else (node for node in backward if "backward" in node.meta)
    in_order = [node for node in nodes if node in needed]
    for node in (*in_order, *roots):
        _copy_with_sources(node, graph, copies)
    for copy in copies.values():
        if backward is not None and isinstance(copy.target, Repeatable):
            copy.target = replace(copy.target, again=True)
    for target, source in writes:
        write = append(graph, aten.copy_.default, (copies[target], copies[source]), {}, f"write_{target.name}")
        write.meta = source.meta | {"val": target.meta["val"]}
    graph.output(tuple(copies[node] if isinstance(node, fx.Node) else node for node in outputs))
    constants = {
        str(node.target): builder.constants[str(node.target)] for node in graph.find_nodes(op="get_attr", sort=False)
    }
    return graph_module(graph, constants)


def _copy_with_sources(root: fx.Node, graph: fx.Graph, copies: dict[fx.Node, fx.Node]) -> None:
    pending = [root]
    while pending:
        node = pending[-1]
        if node in copies:
            pending.pop()
        elif missing := [source for source in node.all_input_nodes if source not in copies]:
            pending += reversed(missing)
        else:
            copies[node] = _copy(node, graph, copies)


def _copy(node: fx.Node, graph: fx.Graph, copies: dict[fx.Node, fx.Node]) -> fx.Node:
    assert node.op != "placeholder", f"{node.name} is needed but is not among the inputs"
    if "late" in node.meta:
        return copies[node.meta["late"]]
    if node.op == "get_attr":
        copy = graph.create_node("get_attr", node.target, name=node.name)
    else:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), copies.__getitem__)
        copy = append(graph, node.target, args, kwargs, node.name)  # type: ignore[arg-type]
    copy.meta.update(node.meta)
    return copy
