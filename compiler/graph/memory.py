"""Aliasing and mutation, turned into values.

A `Memory` stands for one storage and holds the node of its present contents. A `View` stands for one way
to look at it: the root, or a view op applied to another `View`. Reading a view applies its ops to the present
contents. Writing one scatters the new values back through those ops, and gives the memory new contents.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from compiler.graph.builder import Builder, Place
from compiler.graph.geometry import is_dense, may_overlap_itself, outermost_first, span
from compiler.graph.operators import aten
from compiler.graph.unsupported import Unsupported


@dataclass(eq=False)
class Memory:
    contents: fx.Node
    external: bool = False  # whether it existed before the graph ran
    writes: int = 0
    versioned: bool = False  # whether eager counts some write in the version counter; batch norm's it does not
    viewed: bool = False  # whether autograd knows of a view of it
    placed: bool = False  # whether an op has relied on the root's offset in its storage

    @property
    def written(self) -> bool:
        return self.writes > 0


@dataclass(eq=False)
class View:
    memory: Memory
    description: torch.Tensor
    parent: "View | None" = None
    op: Any = None
    args: tuple[Any, ...] = ()
    place: Place = field(default_factory=dict)
    tracked: bool = True  # whether grad mode was on when the view was taken
    undeclared: bool = False  # whether autograd takes it for a fresh tensor
    obstacle: Unsupported | None = None  # why it can only be returned, not read or written
    node: fx.Node | None = None
    node_reads: fx.Node | None = None  # the contents that `node` was made from

    def lineage(self) -> list["View"]:
        """The views from the root to this one."""
        views = [self]
        while (parent := views[-1].parent) is not None:
            views.append(parent)
        return views[::-1]


class Memories:
    """Reads and writes views, with the nodes going to one builder."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder

    def derive(self, parent: View, op: Any, *args: Any) -> View:
        same = op in (aten.detach.default, aten.alias.default)
        description = parent.description if same else self.builder.metadata.infer(op, (parent.description, *args), {})
        return View(parent.memory, description, parent, op, args, self.builder.place(), torch.is_grad_enabled())

    def strided(self, view: View, size: Any, stride: Any, offset: Any) -> View:
        """`as_strided`, restated on the root laid out flat, so that it means the same whatever layout is chosen."""
        root = view.lineage()[0]
        whole = root.description
        if not is_dense(whole) or whole.dtype != view.description.dtype or view.description.is_conj():
            raise Unsupported("as_strided, or a write through unfold or expand, is used on a tensor with gaps")
        start = offset - whole.storage_offset()
        wanted = self.builder.metadata.infer(aten.empty_strided.default, (size, stride), {})
        if start < 0 or start + span(wanted) > whole.numel():
            raise Unsupported("as_strided reaches outside the tensor that it is given")
        flat = self.derive(self.derive(root, aten.permute.default, outermost_first(whole)), aten.view.default, [-1])
        tail = self.derive(flat, aten.slice.Tensor, 0, start, None)
        return self.derive(tail, aten.as_strided.default, list(size), list(stride))

    def as_strided(self, view: View, size: Any, stride: Any, offset: Any) -> View:
        """A view of an input that the graph cannot follow is still one that the runtime can take."""
        view.memory.placed |= offset is not None
        try:
            return self.strided(view, size, stride, view.description.storage_offset() if offset is None else offset)
        except Unsupported as obstacle:
            if not view.memory.external:
                raise
            taken = self.derive(view, aten.as_strided.default, size, stride, offset)
            return replace(taken, op=torch.as_strided, obstacle=obstacle)

    def read(self, view: View) -> fx.Node:
        contents, stale = view.memory.contents, []
        while view.parent is not None and (view.node_reads is not contents or _discarded(view.node)):
            stale.append(view)
            view = view.parent
        node = contents if view.parent is None else view.node
        assert node is not None
        for view in reversed(stale):
            node = self._apply(view, node)
            view.node, view.node_reads = node, contents
        return node

    def write(self, view: View, node: fx.Node) -> None:
        """Give `view` the values of `node`, which has its shape and dtype."""
        lineage = view.lineage()
        if may_overlap_itself(view.description) or may_overlap_itself(lineage[0].description):
            raise Unsupported("the graph writes to a tensor in which several elements share one memory location")
        if not all(_can_scatter_through(step) for step in lineage[1:]):
            here = view.description
            lineage = self.strided(view, here.shape, here.stride(), here.storage_offset()).lineage()
        for step in reversed(lineage[1:]):
            node = _INVERSES[step.op](self, step, node)
        view.memory.contents = self.builder.conform(node, lineage[0].description)
        view.memory.writes += 1

    def reshape(self, node: fx.Node, shape: Any) -> fx.Node:
        """A view where the strides allow one, and else a view of a contiguous copy."""
        if not node.meta["val"].is_contiguous():
            node = self.builder.call(aten.clone.default, node, memory_format=torch.contiguous_format)
        return self.builder.call(aten.view.default, node, list(shape))

    def _apply(self, view: View, parent: fx.Node) -> fx.Node:
        if view.obstacle is not None:
            raise view.obstacle
        if view.op in (aten.detach.default, aten.alias.default):
            return parent
        before = self.builder.last()
        node = self.builder.add(view.op, (parent, *view.args), {}, view.description)
        if node is not before and node is self.builder.last():
            node.meta.update(view.place)
        return node


def _discarded(node: fx.Node | None) -> bool:
    return node is None or "discarded" in node.meta


def _can_scatter_through(view: View) -> bool:
    """Where a view shows one element twice, a scatter could put the stale copy back over the new one."""
    repeats = view.op in (aten.as_strided.default, aten.unfold.default) and may_overlap_itself(view.description)
    repeats |= view.op is aten.expand.default and view.description.numel() != _parent(view).description.numel()
    return view.op in _INVERSES and not repeats


def _parent(view: View) -> View:
    assert view.parent is not None
    return view.parent


def _as_it_is(memories: Memories, view: View, node: fx.Node) -> fx.Node:
    return node


def _again(memories: Memories, view: View, node: fx.Node) -> fx.Node:
    return memories.builder.call(view.op, node, *view.args)


def _reshaped(memories: Memories, view: View, node: fx.Node) -> fx.Node:
    parent = _parent(view).description
    if node.meta["val"].is_contiguous() or not is_dense(view.description):
        return memories.reshape(node, parent.shape)
    # In the view's own strides the reshape is certain to be a view, and lands in the parent's strides.
    return memories.builder.call(
        aten.view.default, memories.builder.conform(node, view.description), list(parent.shape)
    )


def _unpermuted(memories: Memories, view: View, node: fx.Node) -> fx.Node:
    order = [dim % len(view.args[0]) for dim in view.args[0]]
    return memories.builder.call(aten.permute.default, node, [order.index(dim) for dim in range(len(order))])


def _reinterpreted(memories: Memories, view: View, node: fx.Node) -> fx.Node:
    packed = memories.builder.call(aten.clone.default, node, memory_format=torch.contiguous_format)
    if view.op is aten.view.dtype:
        return memories.builder.call(view.op, packed, _parent(view).description.dtype)
    is_real = view.op is aten.view_as_real.default
    return memories.builder.call(aten.view_as_complex.default if is_real else aten.view_as_real.default, packed)


def _folded(memories: Memories, view: View, node: fx.Node) -> fx.Node:
    """Windows that do not overlap are scattered into a packed copy, whatever gaps the parent has."""
    builder = memories.builder
    around = builder.call(aten.clone.default, memories.read(_parent(view)), memory_format=torch.contiguous_format)
    windows = builder.metadata.infer(view.op, (around.meta["val"], *view.args), {})
    arguments = (around, node, list(windows.shape), list(windows.stride()))
    return builder.add(aten.as_strided_scatter.default, arguments, {}, around.meta["val"])


def _scattered(scatter: Any) -> Callable[[Memories, View, fx.Node], fx.Node]:
    def inverse(memories: Memories, view: View, node: fx.Node) -> fx.Node:
        builder, around = memories.builder, memories.read(_parent(view))
        return builder.add(scatter, (around, node, *view.args), {}, builder.blank(around.meta["val"]).meta["val"])

    return inverse


# From the new values of a view to the new values of its parent.
_INVERSES: dict[Any, Callable[[Memories, View, fx.Node], fx.Node]] = {
    aten.detach.default: _as_it_is,
    aten.alias.default: _as_it_is,
    aten.t.default: _again,
    aten.transpose.int: _again,
    aten._conj.default: _again,
    aten._neg_view.default: _again,
    aten.permute.default: _unpermuted,
    aten.view.default: _reshaped,
    aten.expand.default: _reshaped,
    aten.unsqueeze.default: _reshaped,
    aten.squeeze.default: _reshaped,
    aten.squeeze.dim: _reshaped,
    aten.squeeze.dims: _reshaped,
    aten.view.dtype: _reinterpreted,
    aten.view_as_real.default: _reinterpreted,
    aten.view_as_complex.default: _reinterpreted,
    aten.slice.Tensor: _scattered(aten.slice_scatter.default),
    aten.select.int: _scattered(aten.select_scatter.default),
    aten.diagonal.default: _scattered(aten.diagonal_scatter.default),
    aten.unfold.default: _folded,
    aten.as_strided.default: _scattered(aten.as_strided_scatter.default),
}
