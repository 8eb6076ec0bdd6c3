"""An FX graph as rows of the `nodes` table."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from compiler.records.location import location_cells
from compiler.records.tables import Row


def node_rows(graph: fx.Graph | fx.GraphModule, stage: str) -> Iterator[Row]:
    """One row for each node, in program order. Reading a size here never adds a guard."""
    for node in (graph.graph if isinstance(graph, fx.GraphModule) else graph).nodes:
        shape, dtype = _shape_and_dtype(node.meta.get("val"))
        yield {
            "stage": stage,
            "node": node.name,
            "op": op_name(node),
            "inputs": [source.name for source in node.all_input_nodes],
            "shape": shape,
            "dtype": dtype,
            "module": node.meta.get("module", ""),
            "origin": node.meta.get("origin"),
            **location_cells(node.meta.get("location")),
        }


def op_name(node: fx.Node) -> str:
    """What the user would call the node's op: `aten.add.Tensor`, `linear`, `input`."""
    if node.op != "call_function":
        return {"placeholder": "input", "output": "output", "get_attr": "constant"}.get(node.op, str(node.target))
    if hasattr(node.target, "overloadpacket"):
        return str(node.target)
    return getattr(node.target, "__name__", type(node.target).__name__)


def _shape_and_dtype(value: Any) -> tuple[list[int | str] | None, str | None]:
    """An op with several results is shown by its first tensor."""
    if isinstance(value, list | tuple):
        value = next((item for item in value if isinstance(item, torch.Tensor)), None)
    if not isinstance(value, torch.Tensor):
        return None, None
    shape = [size if isinstance(size, int) else str(size) for size in value.shape]
    return shape, str(value.dtype).removeprefix("torch.")
