"""A functional ATen graph as a program of arrays. Each node is lowered, or else becomes a library call."""

import functools
import operator
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from compiler.bridge.data_ops import read_integer
from compiler.graph.operators import map_leaves
from compiler.loops.index import Size, dense_strides, hint
from compiler.loops.program import (
    Array,
    Constant,
    Definition,
    Input,
    LibraryCall,
    Operand,
    Origin,
    Program,
    Result,
    leaves,
)
from compiler.lowering.acceptance import eager_refusal
from compiler.lowering.channels_last import channels_last_pays
from compiler.lowering.emptiness import decline_if_empty_matters
from compiler.lowering.gpu_rules import REPEATABLE_REASON, host_scalars, passed_to_kernels, would_not_repeat
from compiler.lowering.library import READ_REASON, plan_call, routine_operand
from compiler.lowering.op import Op, broadcast
from compiler.lowering.registry import LOWERINGS, Declined, qualified_name
from compiler.lowering.routine_plan import ChannelSum, Request, RoutinePlan, Use
from compiler.lowering.sizes import Geometry, Sizes
from compiler.lowering.views import reshape

# What ATen adds to the names that users know.
_DECORATION = re.compile(r"^_*(native_)?|_legit.*|_with_indices|_forward$|_data$|_kernel|(?<=^_to)_copy|_+$")


def lower_graph(module: fx.GraphModule, routines: RoutinePlan | None = None) -> Program:
    """Lower a graph whose nodes have `meta["val"]`, and whose only writes are trailing `copy_`s to its inputs.

    The nodes in `routines` become calls of our own C++ routines.
    """
    return _GraphLowering(module, routines or RoutinePlan()).run()


class _GraphLowering:
    def __init__(self, module: fx.GraphModule, routines: RoutinePlan) -> None:
        self.module = module
        self.routines = routines.nodes
        self.program = Program()
        self.sizes = Sizes(self.program)
        self.values: dict[fx.Node, Any] = {}
        self.written: set[Array] = set()
        self.passed: dict[Array, Array] = {}
        self.widened: dict[fx.Node, Array] = {}
        self.channels_last = channels_last_pays(module)

    def run(self) -> Program:
        nodes = list(self.module.graph.nodes)
        placeholders = [node for node in nodes if node.op == "placeholder"]
        for position, node in enumerate(placeholders):
            self.sizes.offer(position, node.meta.get("val"))
        for position, node in enumerate(placeholders):
            self.values[node] = self._input(node, position)
        self.written.update(self._argument(node.args[0]) for node in nodes if _is_write(node))
        for node in nodes:
            if node in self.routines:
                self.values[node] = self._by_routines(node)
            elif node.op == "call_function":
                self.values[node] = self._call(node)
            elif node.op == "get_attr":
                self.values[node] = self._constant(node)
            elif node.op == "output":
                self._outputs(list(leaves(node.args[0])))
        return self.program

    def _input(self, node: fx.Node, position: int) -> Any:
        value = node.meta.get("val")
        if not isinstance(value, torch.Tensor):
            self.program.inputs.append(None)
            return self.sizes.number(value)
        array = _stored(node.name, self.sizes.geometry(value), Input(position), _origin(node, "input"))
        if node.meta.get("order") is not None:
            array.strides = dense_strides(array.shape, node.meta["order"])
        self.program.inputs.append(array)
        return array

    def _constant(self, node: fx.Node) -> Any:
        value = operator.attrgetter(str(node.target))(self.module)
        if not isinstance(value, torch.Tensor):
            return value
        array = _stored(node.name, self.sizes.geometry(value), Constant(value), _origin(node, "constant"))
        self.program.steps.append(array)
        return array

    def _outputs(self, returned: list[Any]) -> None:
        free = self.module.meta.get("any_layout", ())
        fixed = {node for position, node in enumerate(returned) if position not in free and isinstance(node, fx.Node)}
        for node in returned:
            output = self._operand(node)
            if isinstance(output, Operand) and node not in fixed:
                output = Operand(output.array, output.strides, "any")
            self.program.outputs.append(output)

    def _call(self, node: fx.Node) -> Any:
        if node.target is operator.getitem and isinstance(items := self._argument(node.args[0]), list | tuple):
            return items[self._argument(node.args[1])]
        if _is_write(node):
            return self._write(node)
        name, origin = qualified_name(node.target), _named_origin(node)
        if node.target is read_integer:
            return self._read_integer(node, origin)
        expected = map_leaves(self._geometry, node.meta.get("val"))
        scalars = host_scalars(node, origin.op)
        reason = self._obstacle(node, expected, [node.args[position] for position in scalars])
        if reason is None and name in LOWERINGS:
            args = list(map_leaves(self._argument, node.args))
            for position in scalars:
                args[position] = self._passed(args[position])
            steps_before = len(self.program.steps)
            try:
                made = self._lower(node, LOWERINGS[name], tuple(args), origin, expected)
                if not would_not_repeat(origin.op, self.program.steps[steps_before:]):
                    return made
                reason = REPEATABLE_REASON
            except Declined as declined:
                reason = str(declined)
            del self.program.steps[steps_before:]
        return self._library_call(node, origin, expected, reason)

    def _passed(self, scalar: Array) -> Array:
        if scalar not in self.passed:
            self.passed[scalar] = passed_to_kernels(self.program, scalar)
        return self.passed[scalar]

    def _read_integer(self, node: fx.Node, origin: Origin) -> Size:
        args = map_leaves(self._operand, node.args)
        self.program.steps.append(LibraryCall(read_integer, args, {}, READ_REASON, origin, gives=args[1]))
        self.sizes.offer_found(node.meta["val"])
        return self.sizes.number(node.meta["val"])

    def _obstacle(self, node: fx.Node, expected: Any, scalars: Sequence[object]) -> str | None:
        """Why no kernel can take this node's tensors, whatever the op."""
        tensors = [result for result in leaves(expected) if isinstance(result, Geometry)]
        operands = {source: geometry for source in node.all_input_nodes if (geometry := self._geometry_of(source))}
        if obstacle := next((tensor.obstacle for tensor in (*tensors, *operands.values()) if tensor.obstacle), None):
            return obstacle
        tensors += [geometry for source, geometry in operands.items() if source not in scalars]
        for tensor in tensors:
            if tensor.device != tensors[0].device:
                return f"it joins tensors on {tensor.device} and {tensors[0].device}"
        return None

    def _lower(self, node: fx.Node, lowering: Any, args: tuple[Any, ...], origin: Origin, expected: Any) -> Any:
        results = [result for result in leaves(expected) if result] or [self._geometry_of(node.args[0])]
        op = Op(self.program, origin, results, self.sizes, self.written)
        kwargs = map_leaves(self._argument, dict(node.kwargs)) if node.kwargs else {}
        if refusal := eager_refusal(node.target, args, kwargs):
            raise Declined(refusal)
        decline_if_empty_matters(node.target, lowering, [*results, *leaves((args, tuple(kwargs.values())))])
        made = lowering(op, *args, **kwargs)
        if isinstance(expected, Geometry):
            return _conform(op, made, expected, node.name)
        return expected and [
            want and _conform(op, array, want, f"{node.name}_result{position}")
            for position, (array, want) in enumerate(zip(made, expected, strict=True))
        ]

    def _library_call(self, node: fx.Node, origin: Origin, expected: Any, reason: str | None) -> Any:
        args, kwargs = map_leaves(self._operand, (node.args, dict(node.kwargs)))
        call, expected = plan_call(node.target, args, kwargs, origin, expected, reason, self.channels_last)
        return self._results(call, node.name, origin, expected)

    def _by_routines(self, node: fx.Node) -> Any:
        plan = self.routines[node]
        if plan is None:
            return None
        expected = map_leaves(self._geometry, node.meta["val"])
        if isinstance(plan, Request):
            return self._routine_call(plan, node.name, _named_origin(node), expected)
        return [
            part and self._routine_call(part, f"{node.name}_result{position}", _named_origin(node), want)
            for position, (part, want) in enumerate(zip(plan, expected, strict=True))
        ]

    def _routine_call(self, request: Request | ChannelSum, name: str, origin: Origin, expected: Any) -> Any:
        if isinstance(request, ChannelSum):
            op, summed = Op(self.program, origin, [expected], self.sizes, self.written), self.values[request.node]
            dims = [dim for dim in range(len(summed.shape)) if dim != 1]
            return _conform(op, LOWERINGS["aten::sum.dim_IntList"](op, summed, dims), expected, name)

        def argument(given: Any) -> Any:
            if isinstance(given, Use):
                operand = self._operand(given.node)
                if request.in_float32:
                    operand = Operand(self._widened(given.node, origin), operand.strides)
                return routine_operand(operand, given.need, given.order)
            return self._argument(given)

        routine, arguments = request.routine, map_leaves(argument, request.arguments)
        call = LibraryCall(routine, (), arguments, routine.reason, _named_origin(request.node), can_fail=False)
        call.is_expected, call.absorbed = True, tuple(map(_named_origin, request.absorbed))
        if request.order is not None:
            expected = replace(expected, strides=dense_strides(expected.shape, request.order))
        if not request.in_float32:
            return self._results(call, name, origin, expected)
        sums = self._results(call, f"{name}_sums", origin, replace(expected, dtype=torch.float32))
        return _conform(Op(self.program, origin, [expected], self.sizes, self.written), sums, expected, name)

    def _widened(self, node: fx.Node, origin: Origin) -> Array:
        if node not in self.widened:
            wide = replace(self._geometry_of(node), dtype=torch.float32)
            op = Op(self.program, origin, [wide], self.sizes, self.written)
            self.widened[node] = _conform(op, self.values[node], wide, f"{node.name}_widened")
        return self.widened[node]

    def _results(self, call: LibraryCall, stem: str, origin: Origin, expected: Any) -> Any:
        self.program.steps.append(call)

        def results(want: Any, path: tuple[int, ...]) -> Any:
            if isinstance(want, list | tuple):
                return [results(item, (*path, position)) for position, item in enumerate(want)]
            if not isinstance(want, Geometry):
                return want
            name = stem + "".join(f"_result{position}" for position in path)
            call.results.append(_stored(name, want, Result(call, path), origin))
            return call.results[-1]

        return results(expected, ())

    def _write(self, node: fx.Node) -> Array:
        target, value = map(self._argument, node.args[:2])
        if (value.shape, value.dtype) != (target.shape, target.dtype) and not (target.opaque or value.opaque):
            source = value
            op = Op(self.program, _origin(node, "copy"), [self._geometry_of(node.args[0])], self.sizes, self.written)
            value = op.map(target.shape, lambda at: broadcast(source, at, target.dtype))
        self.program.writes.append((target, value))
        return value

    def _argument(self, argument: Any) -> Any:
        return self.values[argument] if isinstance(argument, fx.Node) else self.sizes.number(argument)

    def _operand(self, argument: Any) -> Any:
        """An argument for code outside our kernels, which must see tensors laid out as eager has them."""
        value = self._argument(argument)
        if isinstance(value, Array):
            return Operand(value, self._geometry_of(argument).strides)
        if isinstance(value, list):
            expected = map_leaves(self._geometry, argument.meta["val"])
            return [item and Operand(item, want.strides) for item, want in zip(value, expected)]
        return value

    def _geometry(self, value: Any) -> Any:
        return self.sizes.geometry(value) if isinstance(value, torch.Tensor) else self.sizes.number(value)

    def _geometry_of(self, node: Any) -> Any:
        """The geometry of a node that is one tensor, and None for any other."""
        value = node.meta.get("val")
        if node.op == "get_attr":
            value = operator.attrgetter(node.target)(self.module)
        return self.sizes.geometry(value) if isinstance(value, torch.Tensor) else None


def _conform(op: Op, array: Array | None, want: Geometry, name: str) -> Array:
    """An array of this node's own, with eager's shape, dtype and strides."""
    if array is None or 0 in want.shape:
        array = op.zeros(want.shape, want.dtype)
    array = op.converted(array, want.dtype)
    if array.shape != want.shape and _equal_by_guards(array.shape, want.shape):
        array = op.map(want.shape, array.read)
    elif array.shape != want.shape or array.origin is not op.origin or array.strides is not None:
        array = reshape(op, array, want.shape)
    array.name, array.strides = name, want.strides
    return array


def _equal_by_guards(ours: tuple[Size, ...], eagers: tuple[Size, ...]) -> bool:
    """Whether a result's shape is only spelt differently, as `n` and `2 * (n // 2)` are where n must be even."""
    return list(map(hint, ours)) == list(map(hint, eagers))


def _stored(name: str, geometry: Geometry, definition: Definition, origin: Origin) -> Array:
    opaque = geometry.obstacle is not None
    return Array(name, geometry.dtype, geometry.shape, geometry.device, definition, origin, geometry.strides, opaque)


def _is_write(node: fx.Node) -> bool:
    return node.target is torch.ops.aten.copy_.default


def _origin(node: fx.Node, op: str) -> Origin:
    return Origin(node.name, op, node.meta.get("location"))


def _named_origin(node: fx.Node) -> Origin:
    name = qualified_name(node.target)
    return _origin(node, _short_name(name) if name else getattr(node.target, "__name__", "call"))


@functools.cache
def _short_name(qualified: str) -> str:
    return _DECORATION.sub("", qualified.partition("::")[2].partition(".")[0])
