"""The host program as a Python function. The helpers that it calls by name are in `runtime.host`."""

import keyword
import math
import struct
from dataclasses import dataclass
from typing import Any

import torch

from compiler.bridge.dispatcher import OpOverload
from compiler.bridge.profiler import IS_ON
from compiler.bridge.symbolic import as_python
from compiler.codegen.host.program import Allocate, Free, HostProgram, Instruction, Launch, Pointer, Word
from compiler.codegen.naming import Names
from compiler.graph.alignment import ALIGNMENT_BYTES
from compiler.loops.expr import Real
from compiler.loops.index import Apply, Atom, Index, Size, dense_strides, exact_quotient, hint, may_be_zero, show
from compiler.loops.program import Constant, Input, Operand, Result
from compiler.schedule.kernel import Buffer, Call, Region, Verify
from compiler.schedule.plan_memory import LINE, Slot

HELPERS = (
    "empty_on_cpu",
    "in_huge_pages",
    "conform",
    "sound",
    "in_turn",
    "marked_in_turn",
    "on_aten",
    "detached",
    "aligned",
    "allocator_on",
    "reinterpreted",
    "float_bits",
    "take_scratch",
    "give_back",
    "CheckFailed",
    "observers",
    "clock",
    "clocks",
    "metered",
    "profiler",
)
_RESERVED = (*HELPERS, *keyword.kwlist, "math", "torch", "min", "max", "abs", "round", "int", "float", "inputs")
_LOCALS = ("scratch", "base", "returned", "observer", "mark")
# On a GPU a call's time is often the host's. These functions take two thirds of the time of their ops.
_MATMULS = {getattr(torch.ops.aten, name).default: getattr(torch, name) for name in ("mm", "addmm", "bmm", "baddbmm")}
# Fewer launches in a row are called one by one. More go to C together, so that no Python runs between them.
FEWEST_IN_TURN = 4
_IN_TURN = "in_turn("
# From this traced size on, asking whether a new tensor is large enough for huge pages costs nothing to speak of.
SMALLEST_ADVISED_BYTES = 4 << 20
_QUERIES = {"number": "", "storage_offset": ".storage_offset()", "size": ".shape[{}]", "stride": ".stride()[{}]"}


@dataclass(frozen=True)
class PythonHost:
    parameters: list[str]
    body: list[str]
    constants: dict[str, Any]  # the tensors, ops and other values that the body names
    marks: list[int]  # the lines of the body before which a lone launch or a library call starts or has ended
    sizes: list[str]  # the names of the integers that the body reads or computes
    touched: list[str]  # the parameters and constants whose memory goes to generated code

    def source(self, from_list: bool, metered: bool = False) -> str:
        """A function `run` of the inputs; or of a list of them, which it empties so that each is freed when dead."""
        names = ", ".join(self.parameters)
        given = "inputs" if from_list else f"[{names}]"
        diverting = [f"if clocks or profiler.{IS_ON}:", f"    return metered({given})"] if metered else []
        places = {name: f"inputs[{position}]" for position, name in enumerate(self.parameters) if from_list}
        touched = ", ".join(places.get(name, name) for name in self.touched)
        admitting = [f"if not sound({touched}):", f"    return on_aten({given})"] if touched else []
        return _function(
            "inputs" if from_list else names, [*admitting, *diverting, *self._opening(from_list), *self.body]
        )

    def marking_source(self) -> str:
        """`run(inputs, mark)` gives `mark` the time before and after each launch and call, and `sizes` at the end."""
        body = [
            f"marked_in_turn(mark, {line.removeprefix(_IN_TURN)}" if line.startswith(_IN_TURN) else line
            for line in self.body
        ]
        body.insert(-1, f"mark(({''.join(f'{name}, ' for name in self.sizes)}))")
        for line in reversed(self.marks):
            body.insert(line, "mark(clock())")
        return _function("inputs, mark", [*self._opening(from_list=True), *body])

    def _opening(self, from_list: bool) -> list[str]:
        names = ", ".join(self.parameters)
        unpacking = [f"[{names}] = inputs", "inputs.clear()"] if from_list else []
        return [*unpacking, "for observer in observers:", f"    observer([{names}])"]


def _function(parameters: str, body: list[str]) -> str:
    return f"def run({parameters}):\n" + "".join(f"    {line}\n" for line in body)


def write_python(host: HostProgram, frees_inputs: bool = True) -> PythonHost:
    """Without `frees_inputs`, it is for a caller that holds the inputs until it returns."""
    return _Writer(host, frees_inputs).write()


class _Writer:
    def __init__(self, host: HostProgram, frees_inputs: bool) -> None:
        self._frees_inputs = frees_inputs
        self._host, self._program = host, host.schedule.program
        functions = (each.function for each in host.instructions if isinstance(each, Launch))
        symbols = (symbol.name for symbol in (*self._program.bindings, *self._program.formulas))
        self._unread = {each.call.gives for each in host.instructions if isinstance(each, Call) and each.call.gives}
        self._formulas = dict(self._program.formulas)  # those that are not yet computed
        self._names = Names([*_RESERVED, *_LOCALS, *functions, *symbols, *self._unread])
        self._tensors: dict[Buffer, str] = {}
        self._held: dict[Buffer, Region] = {}  # how each tensor that is allocated here views its buffer
        self._allocators: dict[torch.device, str] = {torch.device("cpu"): "empty_on_cpu"}
        self._slots: dict[Slot, str] = {}
        self._constants: dict[str, Any] = {}
        self._constant_names: dict[int, str] = {}
        self._lines: list[str] = []
        self._marks: list[int] = []
        self._waiting: list[Launch] = []

    def write(self) -> PythonHost:
        inputs = self._host.schedule.inputs
        symbols = (*self._program.bindings, *self._program.formulas)
        sizes = sorted({*self._unread, *(symbol.name for symbol in symbols if not isinstance(symbol, Real))})
        parameters = [self._tensor(buffer) if buffer else self._names.new("number") for buffer in inputs]
        self._bind_symbols(parameters)
        self._lay_out_scratch()
        self._find_allocators()
        for buffer in self._host.constants:
            assert isinstance(buffer.array.definition, Constant)
            self._constants[self._tensor(buffer)] = buffer.array.definition.tensor
        for instruction in self._host.instructions:
            self._instruction(instruction)
        self._launch_waiting()
        if self._slots:
            self._lines.append("give_back(scratch)")
        self._lines.append(f"return [{', '.join(map(self._output, self._host.schedule.outputs))}]")
        launches = (each for each in self._host.instructions if isinstance(each, Launch))
        pointed = {word.buffer for each in launches for word in each.words if isinstance(word, Pointer)}
        touched = [self._tensor(buffer) for buffer in (*inputs, *self._host.constants) if buffer in pointed]
        return PythonHost(parameters, self._lines, self._constants, self._marks, sizes, touched)

    def _instruction(self, instruction: Instruction) -> None:
        """Launches wait for each other, and allocations overtake them. No freeing does, so the peak is the same."""
        match instruction:
            case Allocate(region):
                self._held[region.buffer] = region
                self._lines.append(f"{self._tensor(region.buffer)} = {self._allocation(region)}")
            case Launch() if not instruction.takes_tensors and not may_be_zero(instruction.results):
                self._waiting.append(instruction)
            case Launch() | Call():
                self._launch_waiting()
                self._marked(instruction)
            case Verify(failed, message, speculation):
                self._launch_waiting()
                error = f"CheckFailed({message!r}, {speculation!r})"
                self._lines += [f"if {self._tensor(failed)}.item():", f"    raise {error}"]
            case Free(buffers):
                freed = [each for each in buffers if self._frees_inputs or not isinstance(each.array.definition, Input)]
                if freed:
                    self._launch_waiting()
                    self._lines.append(f"del {', '.join(map(self._tensor, freed))}")

    def _launch_waiting(self) -> None:
        waiting, self._waiting = self._waiting, []
        if len(waiting) < FEWEST_IN_TURN:
            for launch in waiting:
                self._marked(launch)
        else:
            rows = "".join(f"        ({launch.function}, {self._words(launch)}),\n" for launch in waiting)
            self._lines.append(f"{_IN_TURN}\n{rows}    )")

    def _marked(self, step: Launch | Call) -> None:
        start = len(self._lines)
        if isinstance(step, Launch):
            self._launch(step)
        else:
            self._call(step)
        self._marks += [start, len(self._lines)]

    def _bind_symbols(self, parameters: list[str]) -> None:
        for symbol, (position, kind, dim) in self._program.bindings.items():
            query = _QUERIES[kind].format(dim)
            self._lines.append(f"{symbol.name} = {parameters[position]}{query}")
        self._compute_formulas()

    def _compute_formulas(self) -> None:
        for symbol, formula in list(self._formulas.items()):
            if self._unread.isdisjoint(map(str, formula.free_symbols)):
                kind_name = "float" if isinstance(symbol, Real) else "int"
                code = as_python(self._formulas.pop(symbol), divides_by_zero=True)
                self._lines.append(f"{symbol.name} = {kind_name}({code})")

    def _launch(self, launch: Launch) -> None:
        line = f"{launch.function}({self._words(launch)})"
        if may_be_zero(launch.results):
            self._lines += [f"if {_size(launch.results)}:", f"    {line}"]
        else:
            self._lines.append(line)

    def _lay_out_scratch(self) -> None:
        if not self._host.slots:
            return
        fixed, ends = 0, list[str]()
        for slot in sorted(self._host.slots, key=lambda slot: any(isinstance(size, Index) for size in slot.sizes)):
            self._slots[slot] = ends[-1] if ends else str(fixed)
            if all(isinstance(size, int) for size in slot.sizes):
                fixed += slot.capacity // LINE * LINE + 2 * LINE
                continue
            ends.append(self._names.new("offset"))
            largest = f"max(0, {', '.join(map(_size, slot.sizes))})"
            self._lines.append(f"{ends[-1]} = {self._slots[slot]} + {largest} // {LINE} * {LINE} + {2 * LINE}")
        self._lines += [f"scratch = take_scratch({ends[-1] if ends else fixed})", "base = scratch.address"]

    def _find_allocators(self) -> None:
        for device in (
            each.region.buffer.array.device for each in self._host.instructions if isinstance(each, Allocate)
        ):
            if device not in self._allocators:
                self._allocators[device] = self._names.new(f"empty_on_{device}")
                self._lines.append(f"{self._allocators[device]} = allocator_on({self._constant(device)})")

    def _allocation(self, region: Region) -> str:
        buffer, device = region.buffer, region.buffer.array.device
        new = f"{self._allocators[device]}({_layout(region)}, {self._constant(buffer.dtype)})"
        may_be_large = device.type == "cpu" and hint(buffer.span) * buffer.dtype.itemsize >= SMALLEST_ADVISED_BYTES
        return f"in_huge_pages({new})" if may_be_large else new

    def _call(self, step: Call) -> None:
        call = step.call
        arguments = [self._argument(argument, step) for argument in call.args]
        if call.kwargs:
            arguments.append(
                f"**{{{', '.join(f'{key!r}: {self._argument(v, step)}' for key, v in call.kwargs.items())}}}"
            )
        is_gpu_matmul = _is_gpu_matmul(step)
        function = self._constant(_MATMULS[call.target] if is_gpu_matmul else call.target, f"call_{call.origin.op}")
        self._lines.append(f"{call.gives or 'returned'} = {function}({', '.join(arguments)})")
        if call.gives:
            self._unread.remove(call.gives)
            self._compute_formulas()
            return
        used = self._host.used
        doubt = ", may_differ=True" if any(may_be_zero(each.array.numel) for each in step.buffers) else ""
        for buffer in step.results:
            value = "returned" + "".join(f"[{index}]" for index in buffer.array.definition.path)  # type: ignore[union-attr]
            if buffer in used and not buffer.array.opaque and not is_gpu_matmul:
                value = f"conform({value}, {_layout(buffer.whole)}, {self._constant(buffer.dtype)}{doubt})"
            if buffer in used and call.aliases and self._program.writes:
                value = f"detached({value})"
            self._lines.append(f"{self._tensor(buffer)} = {value}")
        self._lines.append("del returned")

    def _argument(self, argument: Any, step: Call) -> str:
        if isinstance(argument, Operand):
            region = step.operands[argument]
            is_doubtful = step.call.needs_alignment and _may_be_misaligned(region)
            view = self._view(region, is_tracked=not _is_gpu_matmul(step))
            return f"aligned({view})" if is_doubtful else view
        if isinstance(argument, list | tuple) and not hasattr(argument, "_fields"):
            items = "".join(f"{self._argument(item, step)}, " for item in argument)
            return f"[{items.removesuffix(', ')}]" if isinstance(argument, list) else f"({items})"
        if isinstance(argument, Index):
            return _size(argument)
        if isinstance(argument, Real):
            return argument.name
        is_literal = type(argument) in (int, bool, str, type(None)) or (
            type(argument) is float and math.isfinite(argument)
        )
        return repr(argument) if is_literal else self._constant(argument)

    def _words(self, launch: Launch) -> str:
        return ", ".join(self._word(word, launch.takes_tensors) for word in launch.words)

    def _word(self, word: Word, as_tensor: bool) -> str:
        if isinstance(word, Pointer):
            if as_tensor:
                return self._tensor(word.buffer)
            holder, within = self._host.carriers.get(word.buffer, (word.buffer, 0))
            if slot := self._host.scratch.get(word.buffer):
                start = f"base + {self._slots[slot]}"
            else:
                start = f"{self._tensor(holder)}.data_ptr(){f' + {within}' if within else ''}"
            return start if word.offset == 0 else f"{start} + {_size(word.offset * word.buffer.dtype.itemsize)}"
        if isinstance(word, Real):
            return word.name if as_tensor else f"float_bits({word.name})"
        if isinstance(word, float):
            return self._constant(word) if as_tensor else str(struct.unpack("q", struct.pack("d", word))[0])
        return _size(word)

    def _output(self, output: Region | Size | Real | None) -> str:
        if not isinstance(output, Region):
            return output.name if isinstance(output, Real) else "None" if output is None else _size(output)
        view = self._view(output)
        return view if view.isidentifier() else f"{view}.data"  # not a view, as far as autograd knows

    def _view(self, region: Region, is_tracked: bool = True) -> str:
        name = self._tensor(region.buffer)
        if region == self._held.get(region.buffer, region.buffer.whole):
            return name
        if not is_tracked:
            return f"reinterpreted({name}, {_layout(region)}, {_size(region.offset)})"
        offset = "" if region.offset == 0 else f", {name}.storage_offset() + {_size(region.offset)}"
        return f"{name}.as_strided({_layout(region)}{offset})"

    def _tensor(self, buffer: Buffer) -> str:
        if buffer not in self._tensors:
            self._tensors[buffer] = self._names.new(buffer.name)
        return self._tensors[buffer]

    def _constant(self, value: Any, wish: str | None = None) -> str:
        if id(value) not in self._constant_names:
            name = self._constant_names[id(value)] = self._names.new(wish or str(value).removeprefix("torch.")[:24])
            self._constants[name] = value
        return self._constant_names[id(value)]


def _is_gpu_matmul(step: Call) -> bool:
    """Its result needs no check: it is always new and row-major, in the shape and dtype that the graph expects."""
    if not (step.call.is_expected and isinstance(step.call.target, OpOverload) and step.call.target in _MATMULS):
        return False
    (result,) = step.results
    return result.array.device.type == "cuda" and result.strides == dense_strides(result.array.shape)


def _may_be_misaligned(region: Region) -> bool:
    """The allocator aligns what this graph and its library calls allocate."""
    array = region.buffer.array
    definition = array.definition
    is_given = isinstance(definition, Input | Constant) or (isinstance(definition, Result) and definition.call.aliases)
    is_shifted = exact_quotient(region.offset * array.dtype.itemsize, ALIGNMENT_BYTES) is None
    return array.device.type != "cpu" and not array.opaque and (is_given or is_shifted)


def _layout(region: Region) -> str:
    return f"{_sizes(region.shape)}, {_sizes(region.strides)}"


def _size(size: Size) -> str:
    return str(size) if isinstance(size, int) else show(size, _atom)


def _sizes(sizes: tuple[Size, ...]) -> str:
    return f"({', '.join(map(_size, sizes))}{',' if len(sizes) == 1 else ''})"


def _atom(atom: Atom) -> str:
    if not isinstance(atom, Apply):
        return repr(atom)
    left, right = _size(atom.left), _size(atom.right)
    return f"{atom.op}({left}, {right})" if atom.op in ("min", "max") else f"(({left}) {atom.op} ({right}))"
