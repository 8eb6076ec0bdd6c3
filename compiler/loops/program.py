"""A program of arrays, each defined element by element from earlier ones.

The program says what is computed. It says nothing of memory, loops or kernels: `schedule` decides those.
Arrays never change. A write to an input is listed in `Program.writes` and happens, in effect, at the very end.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from compiler.loops import expr as ops
from compiler.loops.expr import Expr, Real
from compiler.loops.index import Axis, Indirect, Size, Symbol, atoms_of, product
from compiler.loops.rewrite import Rewriter
from compiler.records.location import Location

# `max` and `min` give NaN if any element is NaN; on bools they are "any" and "all".
# A float32 `sum` is at least as accurate as eager's: back ends accumulate it more widely.
Combine = Literal["sum", "prod", "max", "min"]


class Origin(NamedTuple):
    """The graph node that something was lowered from."""

    node: str
    op: str  # short, as users say it: "add", "softmax"
    location: Location | None = None


@dataclass(frozen=True, eq=False)
class Input:
    position: int


@dataclass(frozen=True, eq=False)
class Constant:
    tensor: torch.Tensor


@dataclass(frozen=True, eq=False)
class Result:
    """What a library call returns, or `returned[path[0]][path[1]]...`. The host enforces the array's strides."""

    call: LibraryCall
    path: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Map:
    """`array[axes] = body`."""

    axes: tuple[Axis, ...]
    body: Expr


@dataclass(frozen=True, eq=False)
class Reduce:
    """`array[axes] = combine(body for all of over)`."""

    axes: tuple[Axis, ...]
    over: tuple[Axis, ...]
    combine: Combine
    body: Expr


@dataclass(frozen=True, eq=False)
class Scan:
    """`array[axes]` combines `body` along `axes[dim]`, up to and including this element."""

    axes: tuple[Axis, ...]
    dim: int
    combine: Combine
    body: Expr


@dataclass(frozen=True, eq=False)
class Scatter:
    """`base`, then for all of `axes` in order where `mask` holds: `array[coords] = body`, or combined with it."""

    base: Array
    axes: tuple[Axis, ...]
    coords: tuple[Size, ...]
    combine: Combine | None
    body: Expr
    mask: Expr


Computed = Map | Reduce | Scan | Scatter
Definition = Input | Constant | Result | Computed


@dataclass(eq=False, repr=False)
class Array:
    name: str
    dtype: torch.dtype
    shape: tuple[Size, ...]
    device: torch.device
    definition: Definition
    origin: Origin
    # The real strides of an input, a constant or a result. For the rest, eager's where known: only a preference.
    strides: tuple[Size, ...] | None = None
    # Only libraries can touch it (complex, sparse, a conjugate view). It is passed on as the tensor that it is.
    opaque: bool = False
    # How many small regions were replaced, one after the other, to make it, as when a loop fills its rows.
    replacements: int = 0
    # One element on the CPU, which a GPU's kernels read: the host passes it to them as a number, so it is stored.
    is_passed: bool = False

    @property
    def numel(self) -> Size:
        return product(self.shape)

    @property
    def is_view(self) -> bool:
        """Whether it only picks elements of another array. Reading a view reads that array."""
        if not isinstance(self.definition, Map) or self.is_passed:
            return False
        body = self.definition.body
        return body.op == "read" and not body.children and body.detail.source.device == self.device

    @property
    def is_read_through(self) -> bool:
        """Whether reading it gives its definition, so that no reader ever names it."""
        return isinstance(self.definition, Map) and (self.is_view or self.definition.body.op in ("const", "index"))

    def read(self, coords: Sequence[Size], mask: Expr = ops.TRUE) -> Expr:
        """One element. `coords` must be in range wherever `mask` holds; elsewhere the value is unspecified."""
        if 0 in self.shape:
            return ops.const(0, self.dtype)
        coords = tuple([0 if size == 1 else coord for coord, size in zip(coords, self.shape, strict=True)])
        if isinstance(self.definition, Map) and self.is_read_through:
            return Rewriter(dict(zip(self.definition.axes, coords)), mask=mask).value(self.definition.body)
        return ops.read(self, coords, mask)

    def __getitem__(self, coords: Sequence[Size]) -> Expr:
        return self.read(coords)

    def __repr__(self) -> str:
        return f"{self.name}: {str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


@dataclass(frozen=True, eq=False)
class Operand:
    """An array as an argument of a library call or as an output, with the layout that it must have there.

    "exact": `strides`. "matrix": a unit stride in one of the last two dimensions, whose rows do not overlap.
    "rows": a unit stride in the last dimension. "any": any strides; for an output, any gapless ones.
    Where the need leaves a choice and a copy must be made, the copy gets `strides`.
    """

    array: Array
    strides: tuple[Size, ...]
    need: Literal["exact", "matrix", "rows", "any"] = "exact"


@dataclass(eq=False)
class LibraryCall:
    """`target(*args, **kwargs)`. Lists and tuples in them may hold `Operand`s, indices and `Real`s."""

    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reason: str
    origin: Origin
    can_fail: bool = True  # it may raise on some data, or have effects: inputs are written only after it
    is_expected: bool = False  # it belongs in a library, and no kernel is missing
    aliases: bool = False  # a result may share memory with an operand
    needs_alignment: bool = False  # its operands must start on a 16-byte boundary
    results: list[Array] = field(default_factory=list)
    absorbed: tuple[Origin, ...] = ()  # the later nodes that it also computes, each from the one before
    gives: str | None = None  # it returns an integer, which is the value of the symbol with this name

    @property
    def operands(self) -> list[Operand]:
        return [leaf for leaf in leaves((self.args, tuple(self.kwargs.values()))) if isinstance(leaf, Operand)]


@dataclass(frozen=True, eq=False)
class Check:
    """Raise `CheckFailed(message)` if `failed`, a bool with no dimensions, is true."""

    failed: Array
    message: str
    origin: Origin
    speculation: str | None = None  # the one that has then failed. Without one, eager raises too


class Binding(NamedTuple):
    """Where a symbol gets its value: a number among the inputs, or a size, stride or offset of a tensor there."""

    position: int
    kind: Literal["number", "size", "stride", "storage_offset"]
    dim: int = 0


class Repeat(NamedTuple):
    """Some like layers, by the names of their nodes, of which one stands for `times` layers of the real graph."""

    layers: frozenset[str]
    one: frozenset[str]
    times: int


@dataclass
class Program:
    inputs: list[Array | None] = field(default_factory=list)  # None for a number
    steps: list[Array | LibraryCall | Check] = field(default_factory=list)  # constants and computed arrays, in order
    outputs: list[Operand | Size | Real | None] = field(default_factory=list)
    writes: list[tuple[Array, Array]] = field(default_factory=list)  # (input, its new value of equal shape and dtype)
    bindings: dict[Symbol | Real, Binding] = field(default_factory=dict)
    # Symbols that the host computes, as sympy expressions over the names of the bound ones.
    formulas: dict[Symbol | Real, Any] = field(default_factory=dict)
    repeats: list[Repeat] = field(default_factory=list)

    def readers_like(self, reader: Origin, source: Origin) -> int:
        """How many nodes of the real graph read `source` as `reader` does: one in each layer, if they all share it."""
        shared = (each for each in self.repeats if reader.node in each.one and source.node not in each.layers)
        return max((each.times for each in shared), default=1) if self.repeats else 1

    def __str__(self) -> str:
        lines = [f"{array}  # input" for array in self.inputs if array]
        lines += map(_show_step, self.steps)
        lines += [f"{target.name}.copy_({value.name})" for target, value in self.writes]
        returned = (output.array.name if isinstance(output, Operand) else repr(output) for output in self.outputs)
        return "\n".join([*lines, f"return {', '.join(returned)}"])


def values_of(definition: Computed) -> list[Expr]:
    """The roots of everything that a definition evaluates."""
    if not isinstance(definition, Scatter):
        return [definition.body]
    indirect = (atom.value for coord in definition.coords for atom in atoms_of(coord) if isinstance(atom, Indirect))
    return [*indirect, definition.mask, definition.body]


def leaves(argument: Any) -> Iterator[Any]:
    if isinstance(argument, list | tuple):
        for item in argument:
            yield from leaves(item)
    else:
        yield argument


def _show_step(step: Array | LibraryCall | Check) -> str:
    if isinstance(step, Check):
        return f"assert not {step.failed.name}, {step.message!r}"
    if isinstance(step, LibraryCall):
        operands = ", ".join(operand.array.name for operand in step.operands)
        return f"{', '.join(result.name for result in step.results) or '_'} = {step.target}({operands})"
    match step.definition:
        case Map(axes, body):
            return f"{step} = lambda {_names(axes)}: {body}"
        case Reduce(axes, over, combine, body):
            loops = " ".join(f"for {axis} in range({axis.extent})" for axis in over)
            return f"{step} = lambda {_names(axes)}: {combine}({body} {loops})"
        case Scan(axes, dim, combine, body):
            return f"{step} = cumulative_{combine}(lambda {_names(axes)}: {body}, dim={dim})"
        case Scatter(base, axes, coords, combine, body, mask):
            return f"{step} = scatter({base.name}, lambda {_names(axes)}: ({list(coords)}, {body}, {mask}), {combine})"
    return f"{step}  # constant"


def _names(axes: tuple[Axis, ...]) -> str:
    return ", ".join(axis.name for axis in axes)
