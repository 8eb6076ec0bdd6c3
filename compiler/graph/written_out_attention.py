"""Finds attention that is written out as matmul, softmax, matmul, and computes it with the attention op.

The scores then never reach memory. The trace still runs the written-out ops, which end up dead, and swaps
only the last one's result. That changes nothing but rounding, as long as no gradient is needed: see `attention.py`.
A mask that is applied by `masked_fill` is not taken: it hides a NaN in a key, which the attention op, adding its
mask, would pass on.
"""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from compiler.bridge.dispatcher import autocast_is_on
from compiler.graph.attention import attention_on_four_dimensions, may_be_fused

_MATMULS = {"matmul", "bmm", "__matmul__"}
_MATMUL_NAMES = tuple(_MATMULS)  # a target need not be hashable
_TIMES = {"mul", "mul_", "imul", "__mul__"}
_OVER = {"div", "div_", "truediv", "itruediv", "__truediv__"}
_PLUS = {"add", "add_", "iadd", "__add__"}
# These may hand back their argument. Whether they did is seen when they have run.
_PERHAPS_NOTHING = {"dropout", "to", "type", "type_as", "float", "contiguous"}
_HOMES = (operator, torch, torch.nn.functional)


@dataclass
class WrittenOut:
    query: fx.Node
    transposed_key: fx.Node
    value: fx.Node
    chain: list[fx.Node]  # from the first matmul to the operand of the second
    scale: float = 1.0
    mask: fx.Node | None = None
    read: list[tuple[torch.Tensor, Any]] = field(default_factory=list)  # operands, and their contents when used


class AttentionFinder:
    """`contents` gives an object that changes whenever a tensor is written."""

    def __init__(self, graph: fx.Graph, contents: Callable[[torch.Tensor], Any]) -> None:
        self._contents = contents
        self._by_end = {node: found for node in graph.nodes if (found := _match(node))}
        self._by_link = {link: found for found in self._by_end.values() for link in found.chain}

    def is_separable(self, nodes: set[fx.Node]) -> bool:
        """Whether each attention lies wholly among these nodes, or wholly outside them."""
        met = [*filter(None, map(self._by_link.get, nodes))], [*filter(None, map(self._by_end.get, nodes))]
        ended = set(map(id, met[1]))
        return all(id(found) in ended for found in met[0]) and all(nodes.issuperset(found.chain) for found in met[1])

    def result_of(self, node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
        """Call it after each node has run. It gives the value that the node should have."""
        if found := self._by_link.get(node):
            operands = [values[source] for source in node.all_input_nodes if source not in found.chain]
            tensors = [operand for operand in operands if isinstance(operand, torch.Tensor)]
            found.read += [(tensor, self._contents(tensor)) for tensor in tensors]
        found = self._by_end.get(node)
        if found and all(self._contents(tensor) is before for tensor, before in found.read):
            fused = _fused(found, values, values[node])
            return values[node] if fused is None else fused
        return values[node]


def _name(node: Any) -> str | None:
    """The name of the torch function or tensor method that a node calls."""
    if not isinstance(node, fx.Node) or not node.args:
        return None
    if node.op == "call_method":
        return str(node.target)
    name = getattr(node.target, "__name__", "")
    return name if any(getattr(home, name, None) is node.target for home in (*_HOMES, torch.Tensor)) else None


def _is_binary(node: Any, names: set[str]) -> bool:
    return _name(node) in names and len(node.args) == 2 and not node.kwargs


def _match(end: fx.Node) -> WrittenOut | None:
    if getattr(end.target, "__name__", end.target) not in _MATMUL_NAMES or not _is_binary(end, _MATMULS):
        return None
    chain: list[Any] = [end.args[0]]

    def step(operand: int = 0) -> Any:
        chain.append(chain[-1].args[operand])
        return chain[-2]

    while _name(chain[-1]) in _PERHAPS_NOTHING:
        step()
    if _name(chain[-1]) != "softmax":
        return None
    step()
    while _name(chain[-1]) in _PERHAPS_NOTHING:
        step()
    mask, scale = None, 1.0
    if _is_binary(chain[-1], _PLUS):
        mask = step()
    if _is_binary(chain[-1], _TIMES | _OVER) and type(factor := chain[-1].args[1]) in (int, float) and factor > 0:
        scale = factor if _name(step()) in _TIMES else 1 / factor
    operands: list[Any] = [*getattr(chain[-1], "args", ()), end.args[1], *([mask.args[1]] if mask else [])]
    if not _is_binary(chain[-1], _MATMULS) or not all(isinstance(operand, fx.Node) for operand in operands):
        return None
    if any(len(link.users) != 1 for link in chain):
        return None
    return WrittenOut(operands[0], operands[1], operands[2], chain[::-1], scale, mask)


def _fused(found: WrittenOut, values: Mapping[fx.Node, Any], result: torch.Tensor) -> torch.Tensor | None:
    query, transposed_key, value = values[found.query], values[found.transposed_key], values[found.value]
    if query.dim() < 3 or transposed_key.dim() < 3 or autocast_is_on() or not math.isfinite(found.scale):
        return None
    if result.requires_grad or not torch.backends.cuda.flash_sdp_enabled():
        return None
    if not may_be_fused(query, found.mask is not None):
        return None
    key = transposed_key.transpose(-2, -1)
    fits = query.shape[:-2] == key.shape[:-2] and key.shape == value.shape and key.numel() > 0
    if not fits or any(tensor.stride(-1) != 1 for tensor in (query, key, value)) or not _is_plain(found, values):
        return None
    if found.mask is None:
        return attention_on_four_dimensions(query, key, value, scale=found.scale).contiguous()
    mask = values[found.mask.args[1]]  # type: ignore[index]
    if not isinstance(mask, torch.Tensor) or mask.dim() < 2:
        return None
    if mask.dtype != query.dtype or mask.device != query.device:
        return None
    fused = attention_on_four_dimensions(query, key, value, mask, scale=found.scale)
    # Softmax gives NaN for a row that is masked out whole, where the attention op gives zeros.
    hidden = (mask == -math.inf).all(-1, keepdim=True)
    return fused.masked_fill(hidden, math.nan).contiguous()


def _is_plain(found: WrittenOut, values: Mapping[fx.Node, Any]) -> bool:
    """Whether the softmax is over the keys, and the scores keep their shape and dtype all along."""
    scores = values[found.chain[0]]
    for before, link in zip(found.chain, found.chain[1:]):
        if values[link].shape != scores.shape or values[link].dtype != scores.dtype:
            return False
        if _name(link) in _PERHAPS_NOTHING and values[link] is not values[before]:
            return False
        dim = link.args[1] if len(link.args) > 1 else link.kwargs.get("dim")
        if _name(link) == "softmax" and not (type(dim) is int and dim in (-1, scores.dim() - 1)):
            return False
    return bool(scores.is_floating_point())
