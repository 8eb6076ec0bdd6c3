"""Runs a program on fake tensors and writes down what it does as a functional ATen graph.

The recorder sits below autograd and autocast, so it sees the ops that eager would run, backward ops too. It
runs none of them. A view op makes a `View`; an op that writes becomes its functional variant and a write to a
`View`; any other op becomes a node, or the nodes of its decomposition if the back end cannot lower it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from compiler.bridge import dispatcher
from compiler.bridge.data_ops import read_integer
from compiler.bridge.dispatcher import DispatchMode, FakeTensor, OpOverload, name_of, schema_of
from compiler.bridge.fakes.geometry import geometry_key, take_geometry
from compiler.bridge.symbolic import example_value
from compiler.bridge.triton_launches import announce
from compiler.graph import canonical, foreach, launches, twister
from compiler.graph.builder import Builder
from compiler.graph.geometry import may_overlap, same_numbers
from compiler.graph.interpreter import constant_value
from compiler.graph.kernel_dtypes import eager_refuses_dtypes, rounds_otherwise
from compiler.graph.masks import MaskedWrites
from compiler.graph.memory import Memories, Memory, View
from compiler.graph.mutation import (
    OnCopies,
    depends_on_out_dtype,
    functional_variant,
    variant_arguments,
    writes_out_arguments,
    written_arguments,
)
from compiler.graph.operators import (
    HasLowering,
    aten,
    is_contraction,
    is_foreign,
    is_random,
    is_view,
    map_leaves,
    named_arguments,
    tensors_in,
)
from compiler.graph.random import Fill, GeneratorState, Repeatable, dropout_by_mask
from compiler.graph.unsupported import Unsupported

_DEVICE_QUERY = torch.ops.prim.device.default
_RESHAPES = (aten._unsafe_view.default, aten._reshape_alias.default)
_CUTS = {"split", "unsafe_split", "split_with_sizes", "unsafe_split_with_sizes", "unbind"}
_BATCH_NORMS = (aten.native_batch_norm.default, aten._native_batch_norm_legit.default, aten.cudnn_batch_norm.default)
_ADD_TO_THEIR_FIRST = ("addmm", "addmv", "addbmm", "baddbmm", "addr")
_RANDOM_FILLS = ("bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_", "normal_", "random_", "uniform_")
_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional", "_c10d_functional_autograd")

Args = Sequence[Any]
Kwargs = dict[str, Any]


class Recorder(DispatchMode):
    def __init__(self, builder: Builder, has_lowering: HasLowering) -> None:
        super().__init__()
        self.builder = builder
        self.metadata = builder.metadata
        self.memories = Memories(builder)
        self.has_lowering = has_lowering
        self.masked_writes = MaskedWrites()
        self._rules = canonical.RULES | {
            aten.index_put.default: self.masked_writes.write,
            aten.native_dropout.default: dropout_by_mask,
        }
        self.integers: dict[str, fx.Node] = {}  # those read out of tensors, by the names of their symbols
        self.reshaped: list[tuple[torch.Tensor, OpOverload, Args]] = []  # in-place view ops on external tensors
        self.on_read: Callable[[torch.Tensor], None] = lambda tensor: None
        self.on_write: Callable[[Memory], None] = lambda memory: None
        self.surprises = 0  # the ops so far whose effect does not follow from the geometry of their arguments
        self._views: dict[int, tuple[torch.Tensor, View]] = {}  # holds each tensor, so that its id stays its own
        self._reshaped_among_views: set[Memory] = set()
        self._decomposing: set[OpOverload] = set()
        self._undecomposable: set[tuple[OpOverload, tuple[int, ...]]] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is _DEVICE_QUERY:
            return args[0].fake_device
        return _handler(op)(self, op, args, kwargs or {})

    # Tensors, and what they stand for

    def tensor(self, view: View) -> torch.Tensor:
        """A new fake tensor for the program to hold."""
        tensor = self.metadata.instance(view.description)
        self.bind(tensor, view)
        return tensor

    def fresh(self, node: fx.Node) -> torch.Tensor:
        """A tensor with a storage of its own."""
        return self.tensor(View(Memory(node), node.meta["val"]))

    def bind(self, tensor: torch.Tensor, view: View) -> None:
        self._views[id(tensor)] = (tensor, view)

    def view_of(self, tensor: torch.Tensor) -> View:
        if (known := self._views.get(id(tensor))) is not None:
            return known[1]
        if isinstance(tensor, FakeTensor):
            raise Unsupported("an op uses a tensor that is neither an input of the graph nor made in it")
        if tensor.requires_grad:
            raise Unsupported("an op uses a tensor that requires grad and is not an input of the graph")
        node = self.builder.constant(tensor)
        self.bind(tensor, View(Memory(node, external=True), node.meta["val"]))
        return self.view_of(tensor)

    def read(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return self.memories.read(self.view_of(value))

    def has_stale_view_history(self) -> bool:
        """Autograd replays a view's ops on its base, which goes wrong once either has changed shape in place."""
        memories = self._reshaped_among_views
        return bool(memories) and any(view.memory in memories and t.requires_grad for t, view in self._views.values())

    def _describe(self, value: Any) -> Any:
        return self.view_of(value).description if isinstance(value, torch.Tensor) else value

    def _infer(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        return self.metadata.infer(op, map_leaves(self._describe, args), map_leaves(self._describe, kwargs))

    # Ops that only compute

    def _functional(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        return map_leaves(self._fresh_leaf, self._compute(op, args, kwargs))

    def _index(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        with self:
            selected = self.masked_writes.gradient(*args)
        return self._functional(op, args, kwargs) if selected is NotImplemented else selected

    def _fresh_leaf(self, value: Any) -> Any:
        return self.fresh(value) if isinstance(value, fx.Node) else value

    def _compute(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        """The op's result, with a node in the place of each tensor."""
        like = self._infer(op, args, kwargs)
        restated = self._restate(op, args, kwargs, like)
        if restated is not NotImplemented:
            return restated
        emit = self._emit_draw if is_random(op) and not is_contraction(op) else self._emit
        return self._unpack(emit(op, args, kwargs, like), like)

    def _emit(self, op: Any, args: Args, kwargs: Kwargs, like: Any) -> fx.Node:
        for tensor in tensors_in([args, *kwargs.values()]):
            self.on_read(tensor)
        return self.builder.add(op, map_leaves(self.read, args), map_leaves(self.read, kwargs), like)

    def _unpack(self, node: fx.Node, like: Any) -> Any:
        if isinstance(like, list | tuple):
            parts = [
                self._unpack(self.builder.item(node, position), part) if _holds_tensors(part) else part
                for position, part in enumerate(like)
            ]
            return type(like)(parts)
        return node if isinstance(like, torch.Tensor) else like

    def _restate(self, op: OpOverload, args: Args, kwargs: Kwargs, like: Any) -> Any:
        """The same result by way of other ops, or NotImplemented."""
        if (rule := self._rules.get(op)) is not None and not kwargs.get("pin_memory"):
            with self:
                values = rule(like, named_arguments(op, args, kwargs))
            if values is not NotImplemented:
                return self._conform(values, like)
        if is_random(op) or self._stays_whole(op) or op in self._decomposing:
            return NotImplemented
        return self._decompose(op, args, kwargs, like)

    def _stays_whole(self, op: Any) -> bool:
        return self.has_lowering(op) or is_contraction(op) or is_foreign(op) or op in _ALWAYS_WHOLE

    def _decompose(self, op: OpOverload, args: Args, kwargs: Kwargs, like: Any) -> Any:
        """Try torch's decomposition, and keep it if the back end can lower all of it."""
        tensors = [self._describe(tensor) for tensor in tensors_in([args, *kwargs.values()])]
        attempt = (op, tuple(map(id, tensors)))
        decomposition = dispatcher.library_decomposition(op)
        if decomposition is None or attempt in self._undecomposable or not _holds_tensors(like):
            return NotImplemented
        if any(tensor.is_complex() for tensor in (*tensors, *tensors_in(like))):
            return NotImplemented
        if rounds_otherwise(op, like) or (not self._decomposing and eager_refuses_dtypes(op, args, kwargs)):
            return NotImplemented
        last = self.builder.last()
        self._decomposing.add(op)
        try:
            with self:
                values = decomposition(*args, **kwargs)
            nodes = self._conform(values, like)
            if self._all_lowered_after(last):
                return nodes
        except Exception:  # A decomposition may refuse arguments that the op itself takes.
            pass
        finally:
            self._decomposing.discard(op)
        self.builder.discard_after(last)
        self._undecomposable.add(attempt)
        return NotImplemented

    def _all_lowered_after(self, last: fx.Node | None) -> bool:
        ops = (node.target for node in self.builder.nodes_after(last) if isinstance(node.target, OpOverload))
        return all(is_view(op) or self._stays_whole(op) for op in ops)

    def _conform(self, values: Any, like: Any) -> Any:
        if isinstance(like, list | tuple):
            return type(like)([self._conform(*pair) for pair in zip(values, like, strict=True)])
        if not isinstance(like, torch.Tensor) or values is None:
            return None if isinstance(like, torch.Tensor) else like
        self.on_read(values)
        if torch.broadcast_shapes(values.shape, like.shape) != like.shape:
            raise Unsupported(f"a result of shape {list(values.shape)} should have shape {list(like.shape)}")
        return self.builder.conform(self.read(values), like)

    def _composite(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        with self:
            return dispatcher.run_composite(op, args, kwargs, symbolic=self.metadata.fake_mode.shape_env is not None)

    def _query(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        """An op that returns no tensor: a size, say."""
        if torch.Tag.data_dependent_output in op.tags or (is_foreign(op) and op.namespace != "prim"):
            self.surprises += 1
            nodes = map_leaves(self.read, args)
            with dispatcher.without_modes():
                real = map_leaves(lambda node: constant_value(node, self.builder.constants), nodes)
                return op(*real, **kwargs)
        return op(*map_leaves(self._describe, args), **kwargs)

    def _read_integer(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        """Its check is filled in last, since tracing may add conditions."""
        number = self.metadata.fake_mode.shape_env.named(args[1])  # type: ignore[union-attr]
        self.integers[args[1]] = self.builder.add_distinct(op, (self.read(args[0]), args[1]), {}, number)
        return number

    def _literal(self, op: OpOverload, args: Args, kwargs: Kwargs) -> torch.Tensor:
        """`torch.tensor(...)`: the data is real, and each call gets a copy of its own."""
        data = args[0]
        if isinstance(data, FakeTensor):
            return data
        if data.numel() > 1 or data.is_complex() or data.dtype == torch.uint64:
            return self.fresh(self.read(data))
        with dispatcher.without_modes():
            number = data.item() if data.numel() else 0
        return self.fresh(
            self.builder.call(aten.full.default, list(data.shape), number, dtype=data.dtype, device=data.device)
        )

    # Random numbers

    def _emit_draw(self, draw: Any, args: Args, kwargs: Kwargs, like: Any) -> fx.Node:
        if self.builder.place().get("checkpoint") is None or kwargs.get("generator") is not None:
            return self._emit(draw, args, kwargs, like)
        device = next(tensors_in(like)).device
        with dispatcher.without_modes():
            state = GeneratorState(device)()
        node = self.builder.add_distinct(GeneratorState(device), (), {}, self.metadata.describe(state))
        return self._emit(Repeatable(draw, device), (self.fresh(node), *args), kwargs, like)

    def _random_fill(self, op: OpOverload, args: Args, kwargs: Kwargs) -> torch.Tensor:
        """A mask is drawn as bools, whatever it is stored as: the same numbers, in less memory."""
        target = args[0]
        is_mask = op is aten.bernoulli_.float and (target.is_cpu or target.dtype != torch.float64)
        if is_mask and target.is_cpu and example_value(target.numel()) >= twister.SMALLEST_MASK:
            twister.start()
        with self:
            dtype = torch.bool if is_mask and not target.is_complex() else target.dtype
            blank = torch.empty_strided(target.shape, target.stride(), dtype=dtype, device=target.device)
        drawn = self._emit_draw(Fill(op), (blank, *args[1:]), kwargs, self.view_of(blank).description)
        self._assign(op, target, self.fresh(drawn))
        return target

    # Views

    def _view(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        if not isinstance(args[0], torch.Tensor):  # a Python number that eager has wrapped in a tensor
            dtype = torch.complex128 if isinstance(args[0], complex) else torch.float64
            args = (self.fresh(self.builder.call(aten.full.default, [], args[0], dtype=dtype)), *args[1:])
        views = self._derive(op, args, kwargs)
        for view in views if isinstance(views, list) else [views]:
            view.undeclared = not op.is_view
            view.memory.viewed |= op.is_view and op is not aten.detach.default
        return [self.tensor(view) for view in views] if isinstance(views, list) else self.tensor(views)

    def _derive(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        parent, derive = self.view_of(args[0]), self.memories.derive
        if is_foreign(op) or any(tensors_in(args[1:])):
            raise Unsupported(f"{op} returns an alias that the compiler cannot follow")
        if op in _RESHAPES:
            return derive(parent, aten.view.default, args[1])
        if op is aten.as_strided.default:
            self.surprises += 1
            named = named_arguments(op, args, kwargs)
            return self.memories.as_strided(parent, named["size"], named["stride"], named["storage_offset"])
        if name_of(op) not in _CUTS:
            return derive(parent, op, *args[1:])
        dim = named_arguments(op, args, kwargs)["dim"]
        if name_of(op) == "unbind":
            return [derive(parent, aten.select.int, dim, index) for index in range(args[0].size(dim))]
        pieces, start = [], 0
        for piece in self._infer(op, args, kwargs):
            pieces.append(derive(parent, aten.slice.Tensor, dim, start, start + piece.size(dim)))
            start = start + piece.size(dim)
        return pieces

    def _in_place_view(self, op: OpOverload, args: Args, kwargs: Kwargs) -> torch.Tensor:
        tensor, variant = args[0], functional_variant(op)
        self.surprises += 1
        if variant is None or not is_view(variant):
            return self._resize(op, args, kwargs)
        view = self._derive(variant, args, kwargs)
        if view.memory.viewed:
            self._reshaped_among_views.add(view.memory)
        if view.memory.external:
            self.reshaped.append((tensor, op, args[1:]))
        self._become(tensor, view)
        return tensor

    def _resize(self, op: OpOverload, args: Args, kwargs: Kwargs) -> torch.Tensor:
        if op not in (aten.resize_.default, aten.resize_as_.default):
            raise Unsupported(f"{op} changes the storage of a tensor")
        tensor, shape = args[0], args[1].shape if op is aten.resize_as_.default else args[1]
        if not same_numbers(tensor.shape, shape) or kwargs.get("memory_format"):
            with self:
                blank = torch.empty(shape, dtype=tensor.dtype, device=tensor.device, **kwargs)
            self._replace_storage(tensor, self.read(blank))
        return tensor

    def _replace_storage(self, tensor: torch.Tensor, node: fx.Node) -> None:
        view = self.view_of(tensor)
        if view.memory.external or tensor.numel() != 0:
            raise Unsupported("the graph resizes an input, or a tensor that has elements")
        self._become(tensor, View(Memory(node), node.meta["val"]))

    def _become(self, tensor: torch.Tensor, view: View) -> None:
        take_geometry(tensor, view.description)
        self.bind(tensor, view)

    # Writes

    def _mutating(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        named = named_arguments(op, args, kwargs)
        targets = list(tensors_in([named[name] for name in written_arguments(op)]))
        self._refuse_partial_overlap(op, targets, list(tensors_in(list(named.values()))))
        variant = functional_variant(op)
        if variant is None or depends_on_out_dtype(op, named):
            return self._on_copies(op, args, kwargs, targets)
        args, kwargs = variant_arguments(op, named)
        with self:
            results = list(tensors_in(variant(*args, **kwargs)))
        for target, result in zip(targets, results, strict=True):
            self._assign(op, target, result)
        if not schema_of(op).returns:
            return None
        return targets[0] if len(targets) == 1 else tuple(targets)

    def _assign(self, op: OpOverload, target: torch.Tensor, result: torch.Tensor, versioned: bool = True) -> None:
        if not torch.can_cast(result.dtype, target.dtype):
            raise Unsupported(f"{op} cannot store a {result.dtype} result in a {target.dtype} tensor")
        node = self.read(result)
        if result.dtype != target.dtype:
            node = self.builder.call(aten._to_copy.default, node, dtype=target.dtype)
        if result.shape != target.shape:
            if not writes_out_arguments(op):
                raise Unsupported(f"{op} has a result that does not fit the tensor that it writes to")
            self._replace_storage(target, node)
            return
        view = self.view_of(target)
        self.on_write(view.memory)
        if view.memory.contents.op == "get_attr" and view.memory.external:
            raise Unsupported("the graph writes to a tensor that is not one of its inputs")
        self.memories.write(view, node)
        view.memory.versioned |= versioned

    def _refuse_partial_overlap(self, op: OpOverload, targets: list[torch.Tensor], used: list[torch.Tensor]) -> None:
        """Eager raises an error, or gives a result that depends on the order of its loops."""
        for target in map(self.view_of, targets):
            others = list(enumerate(map(self.view_of, used)))
            others.remove(next(pair for pair in reversed(others) if pair[1] is target))
            for position, other in (pair for pair in others if pair[1].memory is target.memory):
                identical = geometry_key(other.description) == geometry_key(target.description)
                elementwise = torch.Tag.pointwise in op.tags or op is aten.copy_.default
                elementwise |= position == 0 and name_of(op) in _ADD_TO_THEIR_FIRST
                if not (identical and elementwise) and may_overlap(target.description, other.description):
                    raise Unsupported(f"{op} writes to memory that one of its other arguments partly shares")

    def _on_copies(self, op: OpOverload, args: Args, kwargs: Kwargs, targets: list[torch.Tensor]) -> Any:
        on_copies = OnCopies(op)
        result, copies = on_copies.run(map_leaves(self._describe, args), map_leaves(self._describe, kwargs))
        like = [self.metadata.describe(tensor) for tensor in (*tensors_in(result), *copies)]
        nodes = self._unpack(self._emit(on_copies, args, kwargs, like), like)
        for target, node in zip(targets, nodes[len(nodes) - len(copies) :]):
            self._assign(op, target, self.fresh(node))
        originals, remaining = {id(copy): target for copy, target in zip(copies, targets)}, iter(nodes)

        def held(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            node = next(remaining)
            return originals[id(value)] if id(value) in originals else self.fresh(node)

        return map_leaves(held, result)

    def _launch(self, op: OpOverload, args: Args, kwargs: Kwargs) -> None:
        """One of the user's Triton kernels. Eager moves no version counter for what it writes."""
        for tensor in tensors_in(args):
            self.on_read(tensor)
        target, arguments, written = launches.on_memories(self.view_of, self.memories)
        like = [self.builder.blank(root.description).meta["val"] for root in written]
        for root, node in zip(written, self._unpack(self.builder.add_distinct(target, arguments, {}, like), like)):
            self._assign(op, self.tensor(root), self.fresh(node), versioned=False)

    def _batch_norm(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        """It updates its running statistics, though its schema does not say so."""
        x, weight, bias, mean, variance, training, momentum, epsilon = args
        if not training:
            inputs = (x, weight, bias, mean, variance, momentum, epsilon)
            results = self._functional(aten._native_batch_norm_legit_no_training.default, inputs, {})
        elif mean is None and variance is None:
            inputs = (x, weight, bias, training, momentum, epsilon)  # type: ignore[assignment]
            results = self._functional(aten._native_batch_norm_legit.no_stats, inputs, {})
        else:
            results = self._functional(aten._native_batch_norm_legit_functional.default, args, {})
            for statistic, updated in zip((mean, variance), results[3:]):
                self._assign(op, statistic, updated, versioned=False)
        if op is not aten.cudnn_batch_norm.default:
            return results[:3]
        with self:
            return (*results[:3], x.new_empty(0, dtype=torch.uint8))

    def _foreach(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        with self:
            results = foreach.unrolled(op, args, kwargs)
        if results is not NotImplemented:
            return results
        return (Recorder._mutating if schema_of(op).is_mutable else Recorder._functional)(self, op, args, kwargs)

    def _collective(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        raise Unsupported(f"{op} talks to other processes, so it must run exactly once and in order")

    def _ignored(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        """A profiler's mark, which would mean nothing once ops are fused."""
        with dispatcher.without_modes():
            return op(*args, **kwargs)


_ALWAYS_WHOLE = {
    aten.full.default,
    aten.empty_strided.default,
    aten.copy.default,
    aten.clone.default,
    aten._to_copy.default,
    aten._native_batch_norm_legit_functional.default,
    aten._native_batch_norm_legit_no_training.default,
    aten._native_batch_norm_legit.no_stats,
}


def _holds_tensors(value: Any) -> bool:
    return any(True for _ in tensors_in(value))


@functools.cache
def _handler(op: OpOverload) -> Callable[[Recorder, OpOverload, Args, Kwargs], Any]:
    schema = schema_of(op)
    if op.namespace in _COLLECTIVES:
        return Recorder._collective
    if op.namespace == "profiler":
        return Recorder._ignored
    if op is aten.lift_fresh.default:
        return Recorder._literal
    if op is read_integer:
        return Recorder._read_integer
    if op is announce:
        return Recorder._launch
    if op is aten.index.Tensor:
        return Recorder._index
    if op in _BATCH_NORMS:
        return Recorder._batch_norm
    if schema.returns and not any("Tensor" in str(result.type) for result in schema.returns) and not schema.is_mutable:
        return Recorder._composite if op is aten.item.default or op is aten.is_nonzero.default else Recorder._query
    if dispatcher.is_composite(op):
        return Recorder._composite
    if foreach.is_foreach(op):
        return Recorder._foreach
    if torch.Tag.inplace_view in op.tags:
        return Recorder._in_place_view
    if op.namespace == "aten" and name_of(op) in _RANDOM_FILLS:
        return Recorder._random_fill
    if schema.is_mutable:
        return Recorder._mutating
    return Recorder._view if is_view(op) else Recorder._functional
