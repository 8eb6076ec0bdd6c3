"""Finds a run of like layers in an ATen graph, and makes a shorter graph with only a few of them.

Nothing here knows of modules. A *run* is a stretch of nodes in which each is like the one a *period* later: the same op
on the same line, with equal arguments and geometry, whose operands are either shared or also a period later.
"""

import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from compiler.bridge.dispatcher import graph_module
from compiler.bridge.fakes.geometry import geometry_key
from compiler.flow.constructs import Construct
from compiler.graph.builder import append
from compiler.graph.launches import LaunchOnMemories
from compiler.graph.metadata import argument_key
from compiler.graph.operators import aten, is_contraction, is_view

# The first period meets what comes before the run, the last what follows it, and the one between them is typical.
PERIODS_KEPT = 3
# Making the shorter graph costs about as much as scheduling this many nodes.
FEWEST_NODES_SPARED = 24
# If its schedule turns out not to repeat, that work is lost. So it must also spare this share of the graph.
LEAST_SHARE_SPARED = 0.2
PLACES_PROBED = 16
PERIODS_TRIED = 64


class _Run(NamedTuple):
    start: int
    end: int
    period: int
    successors: dict[fx.Node, fx.Node]  # of its inputs and constants: the one in the same place, a period later

    @property
    def dropped(self) -> int:
        """The number of periods that the shorter graph does without."""
        return (self.end - self.start) // self.period - PERIODS_KEPT


@dataclass(frozen=True)
class Shortened:
    """`module` lacks the run's last `len(shifts) - 1` periods. Its nodes have the names of those that they copy.

    `shifts[n]` gives, by such a name, the node of the whole graph that lies `n` periods later. A node outside the run
    stays where it is. So `shifts[0]` fits the start of the whole graph, and `shifts[-1]` its end.
    """

    module: fx.GraphModule
    whole: "Outline"
    shifts: list[dict[str, fx.Node]]
    run: list[str]  # what is left of it, in order
    period: int
    operands: dict[str, list[str]]  # of each computed node, as in `Outline`

    def is_faithful(self, name: str, shift: int) -> bool:
        """Whether the shifted node is computed from the shifted operands."""
        moved = self.shifts[shift]
        return name not in self.operands or self.whole.operands[moved[name]] == [
            moved[operand] for operand in self.operands[name]
        ]


class Outline:
    """A graph's computed nodes in order, each with its operands and a number that is equal for like nodes."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.module = module
        self.returned: list[Any] = list(module.graph.output_node().args[0])  # type: ignore[arg-type]
        calls = [node for node in module.graph.nodes if node.op == "call_function"]
        self.writes = [node for node in calls if node.target is aten.copy_.default]
        self.nodes = _returned_views_early([node for node in calls if node.target is not aten.copy_.default])
        self.positions = {node: position for position, node in enumerate(self.nodes)}
        self.operands: dict[fx.Node, list[fx.Node]] = {}  # the inputs that a node is written to come last
        self._numbers: dict[Hashable, int] = {}
        self._geometries: dict[int, int] = {}
        roles: defaultdict[Any, list[str]] = defaultdict(list)
        free = module.meta.get("any_layout", ())
        for position, node in enumerate(self.returned):
            if isinstance(node, fx.Node):
                roles[node].append("any" if position in free else "exact")
        for write in self.writes:
            roles[write.args[1]].append("written")
        self.kinds = [self._number((*self._description(node), *roles.get(node, ()))) for node in self.nodes]
        for write in self.writes:
            self.operands[write] = write.all_input_nodes
            self.operands.get(write.args[1], []).append(write.args[0])  # type: ignore[arg-type]

    def value_of(self, node: fx.Node) -> Any:
        return operator.attrgetter(str(node.target))(self.module) if node.op == "get_attr" else node.meta.get("val")

    def are_alike(self, leaf: fx.Node, other: fx.Node) -> bool:
        """For inputs and constants."""
        values = self.value_of(leaf), self.value_of(other)
        if leaf.op != other.op or not all(isinstance(value, torch.Tensor) for value in values):
            return False
        return self._layout(values[0]) == self._layout(values[1]) and leaf.meta.get("order") == other.meta.get("order")

    def _description(self, node: fx.Node) -> tuple:
        operands = self.operands[node] = []

        def key(value: Any) -> Any:
            if type(value) is fx.Node:
                operands.append(value)
                return fx.Node
            return tuple(map(key, value)) if isinstance(value, list | tuple) else argument_key(value)

        target, meta = node.target, node.meta
        arguments = key(node.args), *[(name, key(value)) for name, value in node.kwargs.items()]
        # These bring along code, or symbols, that belong to the one node.
        is_unique = isinstance(target, Construct | LaunchOnMemories) or not isinstance(target, Hashable)
        if is_unique or getattr(target, "namespace", None) == "compile_explorer":
            return (node,)
        return target, arguments, self._layout(meta.get("val")), meta.get("location")

    def _layout(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(self._layout, value))
        if not isinstance(value, torch.Tensor):
            return ("number", argument_key(value))
        if id(value) not in self._geometries:
            # Kernels are given the address of an input's first element, so weights may be parts of one flat tensor.
            is_dense = value.layout is torch.strided
            self._geometries[id(value)] = self._number(
                geometry_key(value)._replace(offset=0) if is_dense else id(value)
            )
        return self._geometries[id(value)]

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


def _returned_views_early(nodes: list[fx.Node]) -> list[fx.Node]:
    """A view that is only returned, as many gradients are, is made last. It belongs beside what it views."""
    places = {node: position for position, node in enumerate(nodes)}
    last = len(nodes)
    while last and isinstance(nodes[last - 1].target, Hashable) and is_view(nodes[last - 1].target):
        last -= 1
    for view in nodes[last:]:
        places[view] = max(places.get(source, len(nodes)) for source in view.all_input_nodes)
    return sorted(nodes, key=places.__getitem__)


def shortened(module: fx.GraphModule) -> Shortened | None:
    """Without most of the run that spares the most nodes. None if there is no such run."""
    if len(module.graph.nodes) <= FEWEST_NODES_SPARED:
        return None
    whole = Outline(module)
    if not all(write.args[1] in whole.positions for write in whole.writes):
        return None
    runs = sorted(_runs(whole), key=lambda run: -run.dropped * run.period)
    return next(filter(None, (_without_most_of(run, whole) for run in runs)), None)


def _runs(whole: Outline) -> Iterator[_Run]:
    """Only library calls keep one layer's kernels apart from the next one's, so a period must hold one."""
    kinds, places = whole.kinds, defaultdict[int, list[int]](list)
    products = [position for position, node in enumerate(whole.nodes) if _is_product(node)]
    for position in products:
        places[kinds[position]].append(position)
    covered = 0
    for probe in products[:: max(1, len(products) // PLACES_PROBED)]:
        if probe < covered:
            continue
        for later in [position for position in places[kinds[probe]] if position > probe][:PERIODS_TRIED]:
            if (run := _run_around(probe, later - probe, whole)) is not None:
                covered = run.end
                yield run
                break


def _is_product(node: fx.Node) -> bool:
    return isinstance(node.target, Hashable) and is_contraction(node.target)


def _run_around(probe: int, period: int, whole: Outline) -> _Run | None:
    kinds, start, last = whole.kinds, probe, probe
    while start and kinds[start - 1] == kinds[start - 1 + period]:
        start -= 1
    while last + period < len(kinds) and kinds[last] == kinds[last + period]:
        last += 1
    run = _Run(start, last + period, period, {})
    fewest = max(FEWEST_NODES_SPARED, LEAST_SHARE_SPARED * len(kinds))
    if run.dropped * period < fewest:
        return None
    run = max(_wired_alike(run, whole), key=lambda part: part.end - part.start)
    return run if run.dropped * period >= fewest else None


def _wired_alike(run: _Run, whole: Outline) -> Iterator[_Run]:
    """The parts of a stretch of like nodes in which their operands correspond too."""
    nodes, positions, period = whole.nodes, whole.positions, run.period
    start, successors, predecessors = run.start, dict[fx.Node, fx.Node](), dict[fx.Node, fx.Node]()

    def correspond(operand: fx.Node, later: fx.Node) -> bool:
        if operand in positions:
            return (
                positions[operand] < start if later is operand else positions.get(later) == positions[operand] + period
            )
        if later is not operand and (later in positions or not whole.are_alike(operand, later)):
            return False
        return successors.setdefault(operand, later) is later and predecessors.setdefault(later, operand) is operand

    for position in range(run.start, run.end - period):
        if not all(map(correspond, whole.operands[nodes[position]], whole.operands[nodes[position + period]])):
            yield _Run(start, position + period, period, successors)
            start, successors, predecessors = position + 1, {}, {}
    yield _Run(start, run.end, period, successors)


def _without_most_of(run: _Run, whole: Outline) -> Shortened | None:
    """None if what follows the run reads from more than its last periods."""
    nodes, end = whole.nodes, run.end - run.dropped * run.period
    kept, after = nodes[run.start : end], nodes[run.end :]
    successors = run.successors | dict(zip(nodes[run.start : run.end], nodes[run.start + run.period : run.end]))
    leaves = (operand for node in kept for operand in whole.operands[node] if operand not in whole.positions)
    moves = [{node: node for node in (*kept, *leaves)}]
    for _ in range(run.dropped):
        moves.append({node: successors[moved] for node, moved in moves[-1].items()})
    back = {moved: node for node, moved in moves[-1].items()}
    gone = {*nodes[run.start : run.end], *moves[0]} - back.keys()
    if any(not gone.isdisjoint(whole.operands[node]) for node in after):
        return None

    graph, copies, constants = fx.Graph(), dict[fx.Node, fx.Node](), dict[str, Any]()
    operands: dict[str, list[str]] = {}

    def copy_of(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = graph.create_node(node.op, node.target, name=node.name)
            copies[node].meta = node.meta
            if node.op == "get_attr":
                constants[str(node.target)] = whole.value_of(node)
        return copies[node]

    def copied_call(node: fx.Node, renamed: dict[fx.Node, fx.Node]) -> None:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda each: copy_of(renamed.get(each, each)))
        copies[node] = append(graph, node.target, args, kwargs, node.name)  # type: ignore[arg-type]
        copies[node].meta = node.meta
        operands[node.name] = [copy_of(renamed.get(each, each)).name for each in whole.operands[node]]

    for node in whole.module.graph.find_nodes(op="placeholder"):
        copy_of(node)
    for node in nodes[:end]:
        copied_call(node, {})
    for node in after:
        copied_call(node, back)
    for write in whole.writes:
        if write.args[1] in copies:
            copied_call(write, back if whole.positions[write.args[1]] >= run.end else {})  # type: ignore[index]
    dropped, free = set(nodes[end : run.end]), whole.module.meta.get("any_layout", ())
    returned = [
        (at, each) for at, each in enumerate(whole.returned) if type(each) is not fx.Node or each not in dropped
    ]
    graph.output(tuple(copy_of(each) if type(each) is fx.Node else each for _, each in returned))
    if any(copy.name != node.name for node, copy in copies.items()):
        return None
    module = graph_module(graph, constants)
    module.meta.update(whole.module.meta, any_layout={at for at, (was, _) in enumerate(returned) if was in free})
    shifts = [{node.name: moved.get(node, node) for node in copies} for moved in moves]
    return Shortened(module, whole, shifts, [node.name for node in kept], run.period, operands)
