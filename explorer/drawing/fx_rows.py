"""Any `torch.fx.GraphModule` as rows of the `nodes` table, from whatever its tracer left in `node.meta`."""

import re
from typing import Any

import torch
from torch import fx

from compiler.records.tables import Row
from explorer.analysis.wording import shortened

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_TRACER_ROOTS = re.compile(r"^L\['\w+'\]\.?")  # how Dynamo spells the module that it was given
_MOST_ARGUMENT_CHARACTERS = 80


def fx_rows(module: fx.GraphModule, stage: str = "captured") -> list[Row]:
    return [fx_row(module, node) | {"stage": stage} for node in module.graph.nodes]


def fx_row(module: fx.GraphModule, node: fx.Node) -> Row:
    shape, dtype = _type_of(module, node)
    file, line = _place(node)
    return {
        "node": node.name,
        "op": _op(module, node),
        "inputs": [source.name for source in node.all_input_nodes],
        "arguments": arguments_text(node.args, node.kwargs),
        "shape": shape,
        "dtype": dtype,
        "module": _module_path(node),
        "kernel": getattr(node.meta.get("buf_meta"), "name", None),
        "file": file,
        "line": line,
    }


def arguments_text(args: Any, kwargs: Any, with_nodes: bool = False) -> str:
    def shown(value: Any) -> bool:
        nodes: list[fx.Node] = []
        fx.node.map_arg(value, nodes.append)
        return with_nodes or not nodes

    def text(value: Any) -> str:
        return f"tensor{list(value.shape)}" if isinstance(value, torch.Tensor) else repr(value)

    words = [text(value) for value in args if shown(value)]
    words += [f"{name}={text(value)}" for name, value in kwargs.items() if shown(value)]
    return shortened(", ".join(words), _MOST_ARGUMENT_CHARACTERS)


def _op(module: fx.GraphModule, node: fx.Node) -> str:
    if node.op in ("placeholder", "output"):
        return "input" if node.op == "placeholder" else "output"
    if node.op == "call_module":
        return type(module.get_submodule(str(node.target))).__name__
    if node.op == "get_attr":
        return "get_attr"
    if isinstance(node.target, str) or hasattr(node.target, "overloadpacket"):
        return str(node.target)
    return getattr(node.target, "__name__", type(node.target).__name__)


def _type_of(module: fx.GraphModule, node: fx.Node) -> tuple[list[int | str] | None, str | None]:
    value = next((node.meta[key] for key in ("val", "example_value", "tensor_meta") if key in node.meta), None)
    if value is None and node.op == "get_attr":
        value = module
        for name in str(node.target).split("."):
            value = getattr(value, name, None)
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        return None, None
    shape = [size if isinstance(size, int) else str(size) for size in value.shape]  # type: ignore[union-attr]
    return shape, str(value.dtype).removeprefix("torch.")  # type: ignore[union-attr]


def _module_path(node: fx.Node) -> str | None:
    if isinstance(node.meta.get("module"), str):
        return node.meta["module"]
    if node.op == "call_module":
        return str(node.target)
    if stack := node.meta.get("nn_module_stack"):
        innermost = list(stack.values())[-1]
        return _TRACER_ROOTS.sub("", innermost[0]) if isinstance(innermost, tuple) else list(stack)[-1]
    return None if node.op == "get_attr" else ""


def _place(node: fx.Node) -> tuple[str | None, int | None]:
    if location := node.meta.get("location"):
        return location.file, location.line
    frames = _FRAME.findall(node.stack_trace or "")
    outside_torch = [frame for frame in frames if not frame[0].startswith(torch.__path__[0] + "/")]
    file, line = (outside_torch or frames or [(None, None)])[-1]
    return file, int(line) if line else None
