"""The nodes of one graph as a tree of groups, so that a picture can show a few dozen boxes of any graph.

A group is a run of consecutive nodes: one call of a module, one kernel, the layers that repeat an earlier one,
or a slice of a long run. Groups keep program order, so folding them never makes a cycle.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from compiler.records.tables import Row
from explorer.analysis.wording import op_label

# A picture of more boxes than this no longer reads without scrolling far.
MOST_CHILDREN = 48
# More inputs than this are saved values or weights, which belong beside their users and not on top.
MOST_TOP_INPUTS = 8

_WEIGHT_VIEWS = ("t", "permute", "transpose")


@dataclass(eq=False)
class Op:
    """One box of an unfolded picture. `members` are positions in the rows: its own first, then those it absorbed."""

    row: Row
    members: list[int]


@dataclass(eq=False)
class Group:
    kind: str  # "module", "kernel", "repeat" or "slice"
    title: str
    children: list["Group | Op"]
    like: str | None = None  # the title of the earlier group that it repeats
    number: int = 0
    parent: "Group | None" = field(default=None, repr=False)

    def ops(self) -> Iterator[Op]:
        for child in self.children:
            yield from child.ops() if isinstance(child, Group) else (child,)

    def groups(self) -> Iterator["Group"]:
        yield self
        for child in self.children:
            if isinstance(child, Group):
                yield from child.groups()


def fold(rows: list[Row], title: str, by_kernel: bool = False) -> list[Group]:
    """Every group, by its number. The first is the whole graph."""
    ops = _absorb(rows)
    units = _launches(ops) if by_kernel else list(ops)
    root = Group("module", title, _nest(_with_paths(units), depth=0))
    while len(root.children) == 1 and isinstance(only := root.children[0], Group) and only.kind == "module":
        root.children = only.children
    groups = list(root.groups())
    for number, group in enumerate(groups):
        group.number = number
        for child in group.children:
            if isinstance(child, Group):
                child.parent = group
    return groups


def _absorb(rows: list[Row]) -> list[Op]:
    """Give no box to weights, which go with their first user, or to the `getitem`s of an op with many results."""
    boxes: dict[str, Op] = {}
    weights: dict[str, list[int]] = {}
    ops = []
    for position, row in enumerate(rows):
        inputs, label = row["inputs"] or [], op_label(row["op"])
        if row.get("parameter"):
            weights[row["node"]] = [position]
        elif label in _WEIGHT_VIEWS and len(inputs) == 1 and inputs[0] in weights:
            weights[row["node"]] = [position, *weights.pop(inputs[0])]
        elif label == "getitem" and len(inputs) == 1 and inputs[0] in boxes and _has_many_results(boxes[inputs[0]].row):
            boxes[inputs[0]].members.append(position)
        else:
            op = Op(row, [position, *(member for name in inputs for member in weights.pop(name, ()))])
            boxes[row["node"]] = op
            ops.append(op)
    return _inputs_beside_users(ops) if sum(op.row["op"] == "input" for op in ops) > MOST_TOP_INPUTS else ops


def _has_many_results(row: Row) -> bool:
    shape = row["shape"]
    return row["op"] != "input" and (not isinstance(shape, list) or any(isinstance(size, list) for size in shape))


def _inputs_beside_users(ops: list[Op]) -> list[Op]:
    waiting = {op.row["node"]: op for op in ops if op.row["op"] == "input"}
    ordered = []
    for op in ops:
        if op.row["op"] != "input":
            for name in op.row["inputs"] or ():
                if name in waiting:
                    moved = waiting.pop(name)
                    ordered.append(Op(moved.row | {"module": op.row["module"]}, moved.members))
            ordered.append(op)
    return [*waiting.values(), *ordered]


def _launches(ops: list[Op]) -> list[Group | Op]:
    """A group for each launch of a kernel, where its last op was. Like kernels share a name, but not a group."""
    keys = [(op.row["kernel"], op.row.get("group")) if op.row["kernel"] else None for op in ops]
    last = {key: position for position, key in enumerate(keys)}
    members: dict[Any, list[Group | Op]] = {}
    units: list[Group | Op] = []
    for position, (op, key) in enumerate(zip(ops, keys)):
        if key is None:
            units.append(op)
            continue
        members.setdefault(key, []).append(op)
        if last[key] == position:
            units.append(Group("kernel", key[0], _sliced(members[key])))
    return units


def _with_paths(units: list[Group | Op]) -> list[tuple[list[str], Group | Op]]:
    """A kernel is in the module of its first op. An op of unknown module stays with the one before it."""
    paths: list[list[str]] = []
    for unit in units:
        row = _ops_of(unit)[0].row
        if row["module"] is None and row["op"] not in ("input", "output") and paths:
            paths.append(paths[-1])
        else:
            paths.append(row["module"].split(".") if row["module"] and row["op"] != "output" else [])
    return list(zip(paths, units))


def _nest(placed: list[tuple[list[str], Group | Op]], depth: int) -> list[Group | Op]:
    children: list[Group | Op] = []
    for step, same in itertools.groupby(placed, key=lambda item: item[0][depth : depth + 1]):
        run = list(same)
        if not step or len(run) == 1:
            children += [unit for _, unit in run]
        else:
            steps = zip(*(path for path, _ in run))
            shared = [same[0] for same in itertools.takewhile(lambda step: len(set(step)) == 1, steps)]
            children.append(Group("module", module_title(shared), _nest(run, len(shared))))
    return _sliced(_with_repeats_folded(children))


def module_title(path: list[str]) -> str:
    """The last name of a path, with the numbers after it: `h.0`, where `0` alone would say nothing."""
    named = [position for position, step in enumerate(path) if not step.isdecimal()]
    return ".".join(path[named[-1] if named else 0 :])


def _with_repeats_folded(children: list[Group | Op]) -> list[Group | Op]:
    folded: list[Group | Op] = []
    for _, same in itertools.groupby(children, key=_structure):
        first, *rest = same
        folded.append(first)
        layers = [layer for layer in rest if isinstance(layer, Group)]
        if layers and isinstance(first, Group):
            for layer in layers:
                layer.like = first.title
            title = f"{layers[0].title} … {layers[-1].title}"
            folded.append(layers[0] if len(layers) == 1 else Group("repeat", title, _sliced(rest), like=first.title))
    return folded


def _structure(child: Group | Op) -> Any:
    """Equal for layers that do the same to tensors of the same shapes."""
    if isinstance(child, Group) and child.kind == "module":
        return [(op.row["op"], op.row["shape"]) for op in child.ops() if op.row["op"] != "input"]
    return child


def _sliced(children: list[Group | Op]) -> list[Group | Op]:
    while len(children) > MOST_CHILDREN:
        length = math.ceil(len(children) / math.ceil(len(children) / MOST_CHILDREN))
        runs = [children[start : start + length] for start in range(0, len(children), length)]
        children = [Group("slice", f"{_ops_of(run[0])[0].row['node']} …", run) for run in runs]
    return children


def _ops_of(unit: Group | Op) -> list[Op]:
    return list(unit.ops()) if isinstance(unit, Group) else [unit]
