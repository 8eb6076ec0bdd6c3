"""Builds the captured graph: runs each op on fakes for its metadata, and adds its node."""

from __future__ import annotations

import functools
import math
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy
import sympy
import torch
from torch import fx

from compiler.bridge import data_ops, tracing_fakes, tracing_modes
from compiler.bridge.dispatcher import add_node, storage_id
from compiler.bridge.symbolic import expression_of, is_from_data, symbol_of
from compiler.bridge.tracing_fakes import FakeTensor
from compiler.guards.sources import Source, name_of
from compiler.records.location import Location
from compiler.records.privacy import first_line, is_private, shown_error
from compiler.tracer.core.breaks import Break, GiveUp
from compiler.tracer.core.heap import make_tuple
from compiler.tracer.core.inputs import TensorInput
from compiler.tracer.core.numbers import fixed_by, numbers_in
from compiler.tracer.core.profile import OpSite
from compiler.tracer.core.values import VALUE_TYPES, Opaque, Target, Variable
from compiler.tracer.python import sequences
from compiler.tracer.python.members import Members
from compiler.tracer.record.facts import Facts, facts_of, function_of, name_of_target
from compiler.tracer.record.metadata import Metadata
from compiler.tracer.record.ranges import within_range

if TYPE_CHECKING:
    from compiler.tracer.record.context import RecordContext


MOST_NODES = 50_000  # Adam's step over a thousand parameters has about 20,000

# For each function of `operator`, the methods of Tensor that it may call.
_TENSOR_METHODS = {
    name: [method for form in ("", "r") if hasattr(torch.Tensor, method := f"__{form}{name.rstrip('_')}__")]
    for name in operator.__all__
}
_PYTHON_DTYPES = {int: torch.int64, float: torch.float64, bool: torch.bool, complex: torch.complex128}
_SYMBOLIC_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv, "CleanDiv": operator.floordiv,
    "Mod": operator.mod, "PythonMod": operator.mod, "Max": torch.sym_max, "Min": torch.sym_min,
}  # fmt: skip


@dataclass(eq=False)
class GraphInput:
    node: fx.Node
    source: Source
    real: Any
    tensor: TensorInput | None = None
    memory: int = 0  # the storage of its fake


@dataclass
class _Call:
    """The arguments of one op, as the fake run takes them."""

    takes_floats: bool = False
    fixed: bool = False  # every changing number is to be fixed
    symbolic: bool = False
    args: tuple = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    tensors: list[FakeTensor] = field(default_factory=list)
    versions: Sequence[int] = ()  # of the tensors, before the run
    floats: dict[int, Variable] = field(default_factory=dict)  # by the id of the float that stands for it in the run

    def written(self, facts: Facts) -> list[FakeTensor]:
        found = [tensor for tensor, old in zip(self.tensors, self.versions) if tracing_fakes.version_of(tensor) != old]
        found += _tensors_among(self.kwargs.get("out"))  # some ops write to it through a view that has no version
        if facts.writes_unseen and any(flag is True for flag in (*self.args, *self.kwargs.values())):
            found += self.tensors[1:]
        return found


def _tensors_among(value: Any) -> list[FakeTensor]:
    return [item for item in (value if isinstance(value, tuple | list) else [value]) if type(item) is FakeTensor]


class Recorder:
    def __init__(self, trace: RecordContext) -> None:
        self._trace = trace
        self._metadata = Metadata(trace.fakes)
        self.graph = fx.Graph()
        self.inputs: list[GraphInput] = []
        self.operations = 0
        self.written: list[int] = []  # storages, in order
        self.writers: dict[int, list[fx.Node]] = {}  # by storage
        self.allocated: list[int] = []
        self.region_nodes: list[fx.Node] = []  # since the innermost region was opened
        self._open_regions: list[list[fx.Node]] = []  # the nodes of each, outermost first
        self.has_autocast = False  # some op has run under it
        self.uses_offsets = False
        self.calls_foreign_ops = False  # they may have effects, which a second run would repeat
        self.random_ops: list[fx.Node] = []  # they draw from torch's generator as the graph runs
        self.previewed = 0  # the draws that are made before the graph
        self.checkpoint: int | None = None  # the call of `checkpoint` that is being traced
        self.entry_modes = self.modes = self.graph_modes = tracing_modes.current_modes()
        self._nodes: dict[int, tuple[FakeTensor, fx.Node]] = {}
        self._lost: dict[int, FakeTensor] = {}  # made inside a region, and not among its results
        self._input_of: dict[int, GraphInput] = {}
        self._numbers: dict[sympy.Basic, fx.Node] = {}
        self._symbol_makers: dict[sympy.Basic, tuple[str, fx.Node, int]] = {}
        self._sites: dict[fx.Node, OpSite] = {}
        self._first_operation = self.graph.create_node("output", "output", ((),))

    def tensor_input(self, fake: FakeTensor, tensor: TensorInput) -> None:
        node = self._placeholder(tensor.source, fake)
        node.meta["parameter"] = isinstance(tensor.real, torch.nn.Parameter) or Members.of(self._trace).is_buffer(
            tensor.source
        )
        self._nodes[id(fake)] = fake, node
        self.inputs.append(GraphInput(node, tensor.source, tensor.real, tensor, storage_id(fake)))
        self._input_of[id(fake)] = self.inputs[-1]
        for method, numbers in (("size", tensor.shape), ("stride", tensor.strides)):
            for dim, number in enumerate(numbers):
                if type(number) is not int:
                    self._symbol_makers.setdefault(symbol_of(number), (method, node, dim))

    def number_input(self, symbol: torch.SymInt | torch.SymFloat, source: Source, value: float) -> None:
        node = self._numbers[symbol_of(symbol)] = self._placeholder(source, symbol)
        self.inputs.append(GraphInput(node, source, value))

    def _placeholder(self, source: Source, value: Any) -> fx.Node:
        name = re.sub(r"\W+", "_", source.label, flags=re.ASCII).strip("_")[-60:] or "value"
        with self.graph.inserting_before(self._first_operation):
            node = self.graph.create_node("placeholder", "input", name=name if name != "self" else "self_")
        node.target = node.name
        node.meta.update(val=value, location=self._trace.location(), module=self._trace.scope(), source=source.label)
        return node

    def input_of(self, fake: FakeTensor) -> GraphInput | None:
        return self._input_of.get(id(fake))

    def is_lost(self, fake: Any) -> bool:
        return id(fake) in self._lost

    def node_of(self, fake: FakeTensor) -> fx.Node:
        """For a caller that may look at how the tensor was computed, which differs between like calls."""
        self._trace.transcript.spoil()
        return self.present_node(fake)

    def present_node(self, fake: FakeTensor) -> fx.Node:
        if self.is_lost(fake):
            raise GiveUp("effects", "a custom Function or a transformed function")
        return self._nodes[id(fake)][1]

    def bind(self, fake: FakeTensor, node: fx.Node) -> None:
        self._nodes[id(fake)] = fake, node

    def bind_input(self, fake: FakeTensor, other: FakeTensor) -> None:
        """`fake` is now a second name for the input `other`."""
        self._input_of[id(fake)] = self._input_of[id(other)]

    def query(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Ask a fake about its metadata. That makes no node."""
        call = _Call(fixed=True)
        given, named = self._for_fakes(tuple(args), call), {k: self._for_fakes(v, call) for k, v in kwargs.items()}
        try:
            result = function(*given, **named)
        except (RuntimeError, TypeError, IndexError, ValueError) as error:
            self._restart_if_from_data(args)
            raise self._failure(name_of(function), error, given, named) from None
        numbers = self._trace.numbers
        numbers.guard_conditions()
        return type(result)(map(numbers.simplify, result)) if isinstance(result, tuple) else numbers.simplify(result)

    def record(self, target: Target, args: Sequence[Any], kwargs: dict[str, Any], name: str | None = None) -> Any:
        """Add the node of an op as it is, with no rule, and give its fake result."""
        trace, name = self._trace, name or name_of_target(target)
        numbers, settings, facts = trace.numbers, trace.settings, facts_of(name)
        for method in _TENSOR_METHODS.get(name, ()) if target is vars(operator).get(name) else ():
            trace.lookup(torch.Tensor, method)  # which guards it: the op is whatever the method does now
        target = trace.modes.under_flags(target)
        trace.modes.before_op(target, name)
        site = (name, trace.location()) if numbers.any_dynamic else None
        if site is not None:
            if settings.breaks_at_constants and settings.profile.keeps_fixing(site):
                raise Break("constant", name)
            args, kwargs = within_range(trace, facts, args, kwargs)
        fixed_before, draws = len(numbers.fixed), trace.fakes.mode.draws
        call, result = self._run(target, name, args, kwargs, _Call(facts.takes_floats and not self.in_region))
        numbers.guard_conditions()
        if site is not None:
            settings.profile.note_fixed(site, numbers.fixed[fixed_before:])
        written = call.written(facts)
        if type(result) is FakeTensor and id(result) in self._nodes and not written and not name.endswith("_"):
            return result  # `x.contiguous()` and its like, with nothing to do
        trace.touch()
        if not _is_graph_value(result):
            raise Break("tensor-kind" if type(result) is FakeTensor else "value", f"the result of {name}")
        self.sync_modes()
        node_args = self._for_graph(call.args, call)
        node_kwargs = {key: self._for_graph(value, call) for key, value in call.kwargs.items()}
        kind = "call_method" if type(target) is str else "call_function"
        node = self.add(kind, target, node_args, node_kwargs, result, name.strip("_"))
        self._note_memory(node, call, written)
        self.uses_offsets |= facts.uses_offsets
        if site is not None:
            self._sites[node] = site
        if trace.fakes.mode.draws > draws:
            self.random_ops.append(node)
        if type(result) is FakeTensor and settings.observe_op:
            settings.observe_op(name, call.args, result)
        self.count(1)
        return self._bind_results(result, node)

    def count(self, operations: int) -> None:
        self.operations += operations
        if self.operations > MOST_NODES:
            raise GiveUp("limit", f"{MOST_NODES:,} ops in one graph")

    def _run(
        self, target: Target, name: str, args: Sequence[Any], kwargs: dict[str, Any], call: _Call
    ) -> tuple[_Call, Any]:
        call.args = self._for_fakes(tuple(args), call)
        call.kwargs = {key: self._for_fakes(value, call) for key, value in kwargs.items()}
        call.versions = list(map(tracing_fakes.version_of, call.tensors))
        try:
            return call, self._metadata.run(function_of(target), call.args, call.kwargs, call.tensors, self.modes)
        except RecursionError:
            raise
        except Exception as error:
            failure, given = self._failure(name, error, call.args, call.kwargs), [*call.args, *call.kwargs.values()]
        if failure.kind != "op-error" and numbers_in(given):
            raise failure
        if not call.symbolic or call.fixed:
            self._restart_if_from_data(given)
            raise failure
        return self._run(target, name, args, kwargs, _Call(fixed=True))  # some ops take only plain ints

    def _note_memory(self, node: fx.Node, call: _Call, written: list[FakeTensor]) -> None:
        result, older = node.meta["val"], set(map(storage_id, call.tensors))
        self.allocated += set(map(storage_id, _tensors_among(result))) - older
        for storage in map(storage_id, written):
            self.written.append(storage)
            self.writers.setdefault(storage, []).append(node)
        for tensor in (*written, result) if call.floats else ():
            if type(tensor) is FakeTensor:
                tracing_fakes.forget_value(tensor)

    def _failure(self, name: str, error: Exception, *arguments: Any) -> Break:
        if isinstance(error, tracing_fakes.NEEDS_DATA):
            return Break("value", name)
        if isinstance(error, tracing_fakes.SIZE_NEEDS_DATA):
            return Break("size", "indexing with a mask" if name == "getitem" else name)
        # torch's messages quote an op's arguments. A custom op's can hold anything.
        if self.calls_foreign_ops or is_private(arguments, self._trace.literals):
            return Break("op-error", f"{name} raised {shown_error(error, self._trace.literals)} on fake tensors")
        return Break("op-error", f"{name} raised {type(error).__name__} on fake tensors: {first_line(str(error))}")

    def _restart_if_from_data(self, arguments: Sequence[Any]) -> None:
        """For an op that has failed on fakes. With real sizes it may not."""
        if numbers := numbers_in(arguments):
            self._trace.need_values(numbers)

    def read_integer(self, scalar: FakeTensor, number: torch.SymInt) -> fx.Node:
        symbol = symbol_of(number)
        arguments: tuple = (self.node_of(scalar), symbol.name, "", [])
        self._numbers[symbol] = self.add("call_function", data_ops.read_integer, arguments, {}, number, "read_integer")
        self.operations += 1
        self._trace.touch()
        return self._numbers[symbol]

    def node_of_symbol(self, symbol: sympy.Basic) -> fx.Node:
        return self._expression_node(symbol)

    def note_later_assumptions(self) -> None:
        """Tell the profile which ops had a size fixed while the graph was compiled."""
        for node, site in self._sites.items():
            if "assumes" in node.meta:
                self._trace.settings.profile.note_fixed(site, fixed_by(node.meta.pop("assumes")))

    def add(
        self, kind: str, target: Target, args: tuple, kwargs: dict[str, Any], value: Any, name: str | None = None
    ) -> fx.Node:
        node = add_node(self.graph, kind, target, args, kwargs, name and re.sub(r"\W", "_", name))
        self.place(node, value, self._trace.site(), self._trace.scope())
        return node

    def place(self, node: fx.Node, value: Any, site: Location | None, scope: str) -> None:
        node.meta.update(val=value, location=site, module=scope)
        if self.checkpoint is not None:
            node.meta["checkpoint"] = self.checkpoint
        self.region_nodes.append(node)

    def _add_number(self, kind: str, target: Target, args: tuple) -> fx.Node:
        """Its node is shared, so it belongs to no region, or else to the innermost one in which an operand was read."""
        node = self.add(kind, target, args, {}, None)
        self.region_nodes.pop()
        lists = (nodes for nodes in reversed(self._open_regions) if any(arg in nodes for arg in args))
        next(lists, []).append(node)
        return node

    @property
    def in_region(self) -> bool:
        return bool(self._open_regions)

    @property
    def region_depth(self) -> int:
        return len(self._open_regions)

    def open_region(self, modes: tracing_modes.Modes) -> tuple:
        self._trace.transcript.spoil()
        outer = (self.region_nodes, self.modes, self.graph_modes)
        self.region_nodes, self.modes, self.graph_modes = [], modes, modes
        self._open_regions.append(self.region_nodes)
        tracing_modes.switch_modes(*modes)
        self._trace.touch()
        return outer

    def close_region(self, outer: tuple) -> None:
        self.region_nodes, self.modes, self.graph_modes = outer
        self._open_regions.pop()
        tracing_modes.switch_modes(*self.modes)

    def forget(self, erased: set[fx.Node]) -> None:
        self._lost.update(
            {key: self._nodes.pop(key)[0] for key, (_, node) in list(self._nodes.items()) if node in erased}
        )

    def sync_modes(self, modes: tracing_modes.Modes | None = None) -> None:
        """Switch the graph's modes to the program's. Done only before an op, so that idle switches leave no nodes."""
        modes = modes or self.modes
        self.has_autocast |= bool(modes.autocast)
        if modes != self.graph_modes:
            self.graph_modes = modes
            self.add("call_function", tracing_modes.switch_modes, tuple(modes), {}, None)

    def _bind_results(self, result: Any, node: fx.Node) -> Any:
        if type(result) is FakeTensor:
            self.bind(result, node)
        elif isinstance(result, tuple | list):
            items = [
                self._bind_results(item, self.add("call_function", operator.getitem, (node, position), {}, item))
                if isinstance(item, FakeTensor | tuple | list) and id(item) not in self._nodes
                else self._trace.numbers.simplify(item)
                for position, item in enumerate(result)
            ]
            return items if type(result) is list else make_tuple(type(result), items)
        return result

    def _for_fakes(self, value: Any, call: _Call) -> Any:
        kind, numbers = type(value), self._trace.numbers
        if kind is FakeTensor:
            call.tensors.append(value)
            if item := self._input_of.get(id(value)):
                self._trace.heap.used(item.source)
            return value
        if kind in VALUE_TYPES:
            return value
        if kind is Variable:
            value = numbers.unboxed(value)
        if kind is Variable and type(value.value) is float:
            if not (value.free and call.takes_floats and math.isfinite(value.value)):
                return numbers.fix(value)
            example = float.fromhex(value.value.hex())  # a new object, which `_for_graph` can tell from equal floats
            call.floats[id(example)] = value
            return example
        if kind is Variable or kind is torch.SymInt:
            value = numbers.fix(value) if call.fixed and not is_from_data(value) else numbers.for_size(value)
            call.symbolic |= type(value) is torch.SymInt
            return value
        if issubclass(kind, tuple | list):
            items = [self._for_fakes(item, call) for item in sequences.contents(self._trace, value)]
            return items if issubclass(kind, list) else torch.Size(items) if kind is torch.Size else tuple(items)
        if kind is slice:
            return slice(*self._for_fakes((value.start, value.stop, value.step), call))
        return self._unusual_argument(value, call)

    def _unusual_argument(self, value: Any, call: _Call) -> Any:
        kind = type(value)
        if issubclass(kind, numpy.number | numpy.bool_):
            return value.item()
        if kind is numpy.ndarray:
            return self._for_fakes(self.constant_tensor(value), call)
        if value is int or value is float or value is bool or value is complex:
            return _PYTHON_DTYPES[value]
        if issubclass(kind, str | int):
            return str.__str__(value) if issubclass(kind, str) else int.__int__(value)
        if kind is Opaque:
            raise value.refusal()
        if kind is torch.Generator:
            raise Break("random", "an op with generator=")
        raise Break("object", f"passing {name_of(value)} to an op")

    def constant_tensor(self, array: numpy.ndarray) -> FakeTensor:
        heap = self._trace.heap
        try:
            if id(array) in heap.known:
                return heap.read_again(torch.from_numpy, array)
            tensor = torch.from_numpy(self._trace.tensors.readable(array).copy("K"))
        except (TypeError, ValueError) as error:
            raise self._failure("from_numpy", error) from None
        return heap.load(heap.sources.constant(tensor, "array"), tensor)

    def _for_graph(self, value: Any, call: _Call) -> Any:
        kind = type(value)
        if kind is FakeTensor:
            return self.present_node(value)
        if kind is float and id(value) in call.floats:
            return self._numbers[symbol_of(self._trace.numbers.float_symbol(call.floats[id(value)]))]
        if kind is torch.SymInt:
            return self._number_node(value)
        if kind is tuple or kind is list or kind is torch.Size:
            return (list if kind is list else tuple)(self._for_graph(item, call) for item in value)
        if kind is slice:
            return slice(*self._for_graph((value.start, value.stop, value.step), call))
        return list(value) if kind is range else value

    def _number_node(self, number: torch.SymInt) -> Any:
        expression = expression_of(number)
        node = self._expression_node(expression)
        if node is None:  # Python computes it, and the graph takes it as an input
            variable = self._trace.numbers.variable(number)
            node = self._numbers[expression] = self._placeholder(variable.source, number)
            self.inputs.append(GraphInput(node, variable.source, variable.value))
        if isinstance(node, fx.Node):
            node.meta["val"] = number
        return node

    def _expression_node(self, expression: sympy.Basic) -> Any:
        if expression.is_Integer:
            return int(expression)
        if expression in self._numbers:
            return self._numbers[expression]
        node: Any
        if expression.is_Symbol:
            method, tensor, dim = self._symbol_makers[expression]
            with self.graph.inserting_after(self._first_operation):  # before any op can reshape the input in place
                node = self._add_number("call_method", method, (tensor, dim))
        else:
            function, terms = _SYMBOLIC_OPERATORS.get(type(expression).__name__), expression.args
            if expression.is_Pow and terms[1].is_Integer and terms[1] > 0:
                function, terms = operator.mul, [terms[0]] * int(terms[1])
            operands = [self._expression_node(term) for term in terms] if function else []
            if function is None or any(operand is None for operand in operands):
                return None
            node = functools.reduce(lambda *pair: self._add_number("call_function", function, pair), operands)
        self._numbers[expression] = node
        return node

    def finish(self, outputs: Sequence[FakeTensor | torch.SymInt]) -> None:
        """Close the graph, and drop the inputs that no op uses."""
        self.sync_modes(self.entry_modes)
        results = self._for_graph(tuple(outputs), _Call())
        self.graph.erase_node(self._first_operation)
        self.graph.output(results)
        for node in reversed(self.graph.nodes):
            is_pick = node.target is operator.getitem and isinstance(node.args[0].meta["val"], tuple | list)  # type: ignore[union-attr]
            if is_pick and not node.users:
                self.graph.erase_node(node)
        # Later stages find the value of each symbol in the input that it was made for.
        holders = {node for _, node, _ in self._symbol_makers.values()}
        unused = [item for item in self.inputs if not item.node.users and item.node not in holders and item.tensor]
        for item in unused:
            self.graph.erase_node(item.node)
        dropped = set(unused)
        self.inputs = [item for item in self.inputs if item not in dropped]


def _is_graph_value(result: Any) -> bool:
    if type(result) is FakeTensor:
        return result.layout is torch.strided and not result.is_nested
    if isinstance(result, tuple | list):
        return all(type(item) in (int, torch.SymInt) or _is_graph_value(item) for item in result)
    return result is None
