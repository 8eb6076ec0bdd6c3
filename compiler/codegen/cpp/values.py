"""Loop-IR values as C++. A value that depends on the vector axis is a vector; any other is a scalar."""

import math
from collections import Counter
from collections.abc import Iterator

import torch

from compiler.codegen.cpp.blocks import Blocks
from compiler.codegen.cpp.idioms import as_idiom
from compiler.codegen.cpp.operations import Form, bare, operation
from compiler.codegen.cpp.rounding import for_storing
from compiler.codegen.cpp.template import float_slot, size_slot
from compiler.codegen.cpp.types import literal, scalar_type, vector_type
from compiler.codegen.cpp.vectorise import (
    SHORT_STRIDES,
    Vectorisation,
    is_scattered,
    is_worth_shuffling,
    split_by,
    suits_int32_lanes,
)
from compiler.loops import expr as ops
from compiler.loops.build import combined
from compiler.loops.expr import Expr, Real
from compiler.loops.index import (
    Apply,
    Atom,
    Indirect,
    Size,
    Symbol,
    axes_of,
    may_be_zero,
    never_negative,
    show,
    stride_along,
)
from compiler.schedule.kernel import Accumulator, Buffer, Kernel, Store

# A value that is used once is written into its user, up to this length.
LONGEST_NESTED_TEXT = 44
# Steps up to this keep sixteen lanes of an index within an int32.
LARGEST_LANE_STEP = 1 << 20


class Values:
    def __init__(
        self,
        kernel: Kernel,
        plan: Vectorisation,
        blocks: Blocks,
        parameters: dict[Buffer | Symbol | Real, str],
        numbering: Iterator[int],
    ) -> None:
        self._plan, self._blocks, self._parameters = plan, blocks, parameters
        self._counter = numbering
        self._uses = Counter(child for expr in kernel.exprs for child in expr.children)
        self._uses.update(value for sweep in kernel.sweeps for value in sweep.values * 2)  # roots always get a name
        self._uses.update(value for store in kernel.stores for value in store.values * 2)
        self._uses.update(child for expr in kernel.exprs for child in expr.children[len(expr.args) :])
        self.named: dict[str, Expr] = {}  # the value of each variable and accumulator
        self.tile_columns: dict[Store, str] = {}  # where each store that goes through a tile puts its vector
        self.lanes = ""  # the variable that counts the live lanes, in a loop that has a tail

    def varies(self, expr: Expr) -> bool:
        return self._plan.axis in expr.axes

    def vector_type(self, dtype: torch.dtype) -> str:
        return vector_type(dtype, self._plan.lanes)

    def new_name(self, prefix: str) -> str:
        return f"{prefix}{next(self._counter)}"

    def value(self, root: Expr) -> str:
        """Compute `root`, and all that it needs, each in the outermost block where it can be."""
        stack = [root]
        while stack:
            expr = stack[-1]
            if self._blocks.lookup(expr) is not None:
                stack.pop()
                continue
            form = as_idiom(expr, self._is_unshared) if self.varies(expr) else expr
            if waiting := [child for child in form.children if self._blocks.lookup(child) is None]:
                stack += reversed(waiting)
            else:
                self._define(stack.pop(), self._text(form))
        return self._known(root)

    def vector(self, expr: Expr) -> str:
        """As `value`, with a scalar copied to every lane."""
        text = self.value(expr)
        if self.varies(expr) or self._plan.axis is None:
            return text
        return f"splat<{self.vector_type(expr.dtype)}>({f'-{text}' if expr.dtype == torch.bool else bare(text)})"

    def index(self, index: Size, lane: bool = False) -> str:
        """An index at the first lane; or at the one called `lane`, inside `by_lane`."""
        return show(index, lambda atom: self._atom(atom, lane), size_slot)

    def prepare(self, store: Store) -> None:
        """Compute all that a store needs."""
        for value in store.values:
            self.value(self._stored(store) if value is store.value else value)

    def store(self, store: Store) -> None:
        pointer, axis = self._parameters[store.buffer], self._plan.axis
        value = self._stored(store)
        if store.combine:
            value = combined(store.combine, self._present_value(store), value)
        if store in self.tile_columns:
            line = f"{self.tile_columns[store]} = {self.vector(value)};"
        elif axis is None or axis not in axes_of(store.offset):
            line = f"put({pointer} + {self.index(store.offset)}, {self.value(value)});"
        elif stride_along(store.offset, axis) == 2:
            start = f"{pointer} + {self.index(store.offset)}"
            line = f"store_alternate({start}, {self.vector(value)}, {self._live(store.mask)});"
        elif (stride := stride_along(store.offset, axis)) not in (1, None):
            start = f"{pointer} + {self.index(store.offset)}"
            line = f"store_apart({start}, {self.index(stride)}, {self.vector(value)}{self._tail});"
        elif stride is None:
            each = self._named(self.vector(value))
            target = f"{pointer} + {self.index(store.offset, lane=True)}"
            line = f"for (int lane = 0; lane < {self._lane_count}; ++lane) put({target}, {each}[lane]);"
        elif self.varies(store.mask):
            line = (
                f"store_where({pointer} + {self.index(store.offset)}, {self.vector(value)}, {self._live(store.mask)});"
            )
        else:
            line = f"store({pointer} + {self.index(store.offset)}, {self.vector(value)}{self._tail});"
        always = store.mask is ops.TRUE or self.varies(store.mask)
        self._blocks.line(line if always else f"if ({self.value(store.mask)}) {line}")

    def store_pair(self, even: Store, odd: Store) -> None:
        start = f"{self._parameters[even.buffer]} + {self.index(even.offset)}"
        first, second = self.vector(self._stored(even)), self.vector(self._stored(odd))
        self._blocks.line(f"store_alternately({start}, {first}, {second}{self._tail});")

    def _stored(self, store: Store) -> Expr:
        is_needed_whole = store.combine or self._blocks.lookup(store.value) is not None
        return store.value if is_needed_whole else for_storing(store.value)

    def _present_value(self, store: Store) -> Expr:
        """What the element holds now. It changes as the loops run, so unlike a read it is never hoisted."""
        loops = frozenset(axis for block in self._blocks.stack for axis in block.axes)
        present = Accumulator("present", "sum", store.value, loops).result
        read = ops.read(store.buffer, (store.offset,), store.mask)
        self._blocks.current.known[present] = self._named(self._load(read)) if read.op == "read" else self.vector(read)
        return present

    @property
    def _lane_count(self) -> str:
        return self.lanes or str(self._plan.lanes)

    @property
    def _tail(self) -> str:
        return f", {self.lanes}" if self.lanes else ""

    def _known(self, expr: Expr) -> str:
        text = self._blocks.lookup(expr)
        assert text is not None
        return text

    def _named(self, text: str) -> str:
        if text.isidentifier():
            return text
        name = self.new_name("t")
        self._blocks.line(f"const auto {name} = {text};")
        return name

    def _is_unshared(self, expr: Expr) -> bool:
        return self._uses[expr] <= 1 and self._blocks.lookup(expr) is None

    def _define(self, expr: Expr, text: str) -> None:
        home = self._blocks.home_of(expr)
        if expr.op in ("const", "real"):
            home.known[expr] = f"({text})" if text.startswith("-") else text
        elif (
            self._uses[expr] == 1
            and expr.op != "read"
            and home is self._blocks.current
            and len(text) <= LONGEST_NESTED_TEXT
        ):
            home.known[expr] = text if _is_one_term(text) else f"({text})"
        else:
            home.known[expr] = name = self.new_name("t")
            self.named[name] = expr
            kind = self.vector_type(expr.dtype) if self.varies(expr) else scalar_type(expr.dtype)
            home.lines.append(f"const {kind} {name} = {text};")

    def _text(self, expr: Expr) -> str:
        match expr.op:
            case "const" if expr.dtype.is_floating_point and math.isfinite(expr.detail) and expr.detail:
                slot = float_slot(abs(expr.detail), expr.dtype)
                return f"-{slot}" if expr.detail < 0 else slot
            case "const":
                return literal(expr.detail, expr.dtype)
            case "real":
                return self._parameters[expr.detail]
            case "read":
                return self._load(expr)
            case "index" | "holds":
                return self._position(expr)
        form = Form(self._plan.lanes if self.varies(expr) else None, expr.op == "where" and self.varies(expr.args[0]))
        operands = [self.vector(arg) if self.varies(expr) else self._known(arg) for arg in expr.args]
        if expr.op == "where" and not form.by_mask:
            operands[0] = self._known(expr.args[0])
        elif expr.op in ("add", "sub", "mul", "div") and form.lanes:
            operands = [self._known(arg) for arg in expr.args]  # C++ spreads a scalar over the lanes by itself
        return operation(expr, operands, form)

    def _load(self, expr: Expr) -> str:
        pointer, (offset,) = self._parameters[expr.detail.source], expr.detail.coords
        mask = expr.args[0] if expr.args else None
        if not self.varies(expr):
            element = f"get({pointer} + {self.index(offset)})"
            return f"{self._known(mask)} ? {element} : 0" if mask else element
        assert self._plan.axis is not None
        kind, stride = self.vector_type(expr.dtype), stride_along(offset, self._plan.axis)
        if stride == 1 and mask and self.varies(mask):
            return f"load_where<{kind}>({pointer} + {self.index(offset)}, {self._live(mask)})"
        if stride is not None and stride not in (0, -1) and not (mask and self.varies(mask)):
            whole = self._load_every_lane(kind, f"{pointer} + {self.index(offset)}", stride)
            return f"{self._known(mask)} ? {whole} : {kind}{{}}" if mask else whole
        if stride == -1 or stride in SHORT_STRIDES:
            function = f"load_backwards<{kind}>" if stride == -1 else f"load_strided<{kind}, {stride}>"
            return f"{function}({pointer} + {self.index(offset)}, {self._live(mask or ops.TRUE)})"
        shared, own = split_by(offset, self._plan.axis)
        if stride is None and suits_int32_lanes(own) and is_scattered(own) and not mask:
            return f"load_at<{kind}>({pointer} + {self.index(shared)}, {self._lane_indices(own)}{self._tail})"
        if stride is None and suits_int32_lanes(own):
            arguments = f"{self._lane_indices(own)}, {self._live(mask or ops.TRUE)}"
            return f"gather<{kind}>({pointer} + {self.index(shared)}, {arguments})"
        sign = "-" if expr.dtype == torch.bool else ""
        if stride == 0:
            assert mask is not None
            element = f"any({self._live(mask)}) ? {sign}get({pointer} + {self.index(offset)}) : 0"
            return f"select({self._known(mask)}, splat<{kind}>({element}), {kind}{{}})"
        element = f"{sign}get({pointer} + {self.index(offset, lane=True)})"
        if mask:
            element = f"{self._known(mask)}{'[lane]' if self.varies(mask) else ''} ? {element} : 0"
        return self._by_lane(kind, element)

    def _load_every_lane(self, kind: str, start: str, stride: Size) -> str:
        if stride == 1:
            return f"load<{kind}>({start}{self._tail})"
        if is_worth_shuffling(stride, self._plan.lanes):
            return f"load_strided<{kind}, {stride}>({start}{self._tail})"
        return f"load_apart<{kind}>({start}, {self.index(stride)}{self._tail})"

    def _position(self, expr: Expr) -> str:
        is_test = expr.op == "holds"
        if not self.varies(expr):
            return (
                f"{self.index(expr.detail)} >= 0"
                if is_test
                else f"({scalar_type(expr.dtype)})({self.index(expr.detail)})"
            )
        kind, step = self.vector_type(expr.dtype), self._lane_step(expr.detail)
        if step is None and suits_int32_lanes(expr.detail):
            each = self._lane_indices(expr.detail)
            return f"{each} >= 0" if is_test else f"convert<{kind}>({each})"
        if step is None:
            each = self.index(expr.detail, lane=True)
            return self._by_lane(kind, f"-({each} >= 0)" if is_test else each)
        if is_test:
            return f"holds<{kind}>({self.index(expr.detail)}, {step})"
        return f"splat<{kind}>({self.index(expr.detail)}) + iota<{kind}>() * {step}"

    def _lane_indices(self, index: Size) -> str:
        """An index at every lane, as a vector of int32."""
        assert self._plan.axis is not None
        kind, (shared, own) = self.vector_type(torch.int32), split_by(index, self._plan.axis)

        def atom_at_lanes(atom: Atom) -> str:
            if self._plan.axis not in atom.axes:
                return f"(i32){self._atom(atom, lane=False)}"
            if isinstance(atom, Indirect):
                return f"convert<{kind}>(clamp_lanes({self.value(atom.value)}, {self.index(atom.extent)}))"
            if not isinstance(atom, Apply):
                return f"(iota<{kind}>() + (i32){atom})"
            left = self._lane_indices(atom.left)
            if atom.op in ("min", "max"):
                return f"{atom.op}imum({left}, {self._lane_indices(atom.right)})"
            return f"(({left}) {atom.op[0]} {atom.right})"

        varying = show(own, atom_at_lanes, lambda number: f"(i32){size_slot(number)}")
        if own == 0:
            return f"splat<{kind}>({self.index(shared)})"
        return varying if shared == 0 else f"{varying} + (i32)({self.index(shared)})"

    def _lane_step(self, index: Size) -> int | None:
        assert self._plan.axis is not None
        step = stride_along(index, self._plan.axis)
        return step if isinstance(step, int) and abs(step) <= LARGEST_LANE_STEP else None

    def _by_lane(self, kind: str, element: str) -> str:
        return f"by_lane<{kind}>({self._lane_count}, [&](int lane) CE_INLINE {{ return {element}; }})"

    def _live(self, mask: Expr) -> str:
        text = self.vector(mask)
        return f"{text} & first_lanes<{self.vector_type(torch.bool)}>({self.lanes})" if self.lanes else text

    def _atom(self, atom: Atom, lane: bool) -> str:
        if isinstance(atom, Symbol):
            return self._parameters[atom]
        if isinstance(atom, Indirect):
            value = self.value(atom.value) + ("[lane]" if self.varies(atom.value) else "")
            return f"clamp({value}, {self.index(atom.extent)})"
        if not isinstance(atom, Apply):
            return f"({atom} + lane)" if lane and atom is self._plan.axis else str(atom)
        left = self.index(atom.left, lane)
        if atom.op in ("min", "max"):
            return f"{atom.op}({left}, {self.index(atom.right, lane)})"
        # A constant divisor stays in the text, where the C++ compiler can turn it into a multiplication.
        right = str(atom.right) if isinstance(atom.right, int) else self.index(atom.right, lane)
        if may_be_zero(atom.right):  # a masked read of an empty tensor still works out its position
            right = f"max({right}, 1L)"
        if not never_negative(atom.left):
            return f"{'floor_div' if atom.op == '//' else 'floor_mod'}({left}, {right})"
        left, right = (side if _is_one_term(side) else f"({side})" for side in (left, right))
        return f"({left} {atom.op[0]} {right})"


def _is_one_term(text: str) -> bool:
    """Whether `text` has no operator outside brackets, so that it needs none around it."""
    depth = 0
    for character in text:
        depth += (character in "([{") - (character in ")]}")
        if depth == 0 and character in " -~!":
            return False
    return not text.startswith("(")
