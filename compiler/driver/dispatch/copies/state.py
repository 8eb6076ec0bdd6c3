"""All that some objects reach, as it was at one moment. Any number of copies can be made from it later.

`pickle` does the walking, and keeps cycles and shared references. Its bytes never leave memory.
"""

import hashlib
import io
import os
import pickle
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from compiler.bridge.tracing_names import SUBMODULES
from compiler.bytecode.frames import Frame
from compiler.driver.dispatch.copies.objects import (
    CachedFunction,
    Same,
    Uncopied,
    is_ours,
    is_shared,
    recipe_for,
    uncopied,
)
from compiler.driver.dispatch.copies.tensors import Contents, Memory, Stored, same_bytes, span_of, unchanged
from compiler.driver.dispatch.copies.variables import (
    Variable,
    is_importable,
    is_namespace,
    is_users,
    is_users_class,
    names_in,
    restored,
)
from compiler.records.errors import CompilerError

_PLAIN = frozenset({int, float, bool, type(None), str, bytes, tuple})
_CONTAINERS = frozenset({list, dict, OrderedDict, set, tuple, frozenset})
_PARTS = (Frame, CellType, MethodType)
_LONGEST_TEXT = 1024
# A check holds the state itself, a copy, and what three runs leave behind.
_MOST_BYTES = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 4


@dataclass
class Detail:
    """How much is kept. By default everything is, at once."""

    most_objects: int = 5_000_000
    most_bytes: int = _MOST_BYTES
    contents: Contents | None = None  # without one, a weight is read when a copy is made
    # For a state that costs little to take: models, and tensors past `most_bytes`, stay themselves, weakly held.
    is_light: bool = False
    # For a sketch: the ids of the only objects that matter, and of the only tensors whose values do.
    only: set[int] | None = None
    valued: frozenset[int] = frozenset()


class State:
    def __init__(self, roots: Any, detail: Detail) -> None:
        with torch.inference_mode(False):
            writer = _Writer(detail)
            try:
                writer.write(roots)
            except RecursionError:
                raise CompilerError("the call reaches objects that are nested too deeply to copy") from None
        self._data, self._records = writer.file.getvalue(), writer.records
        self._references = writer.references
        self.stored, self.variables, self.namespaces = writer.stored, writer.variables, [*writer.namespaces.values()]
        self.bytes = writer.bytes

    def load(
        self, tensors: list[torch.Tensor], lent: Iterable[torch.Tensor]
    ) -> tuple[Any, list[tuple[Variable, Any]], Any]:
        """New objects around these tensors: the roots, the variables' values, and what keeps them all alive."""
        reader = _Reader(io.BytesIO(self._data), tensors, self._references)
        try:
            roots, *rest = [reader.load() for _ in range(self._records)]
        except CompilerError:
            raise
        except Exception as error:
            raise CompilerError(f"the call reaches something that cannot be copied ({type(error).__name__})") from error
        values, untouchable = [], set(map(id, lent))
        for owner, *contents in rest:
            if not isinstance(owner, torch.Tensor):
                values.append((self.variables[owner], contents[0]))
            elif id(owner) not in untouchable:
                owner.grad, owner.__dict__ = contents[0], dict(contents[1])
        return roots, values, reader


class Copy:
    """One copy of a state. Its variables hold their copies only inside `installed`."""

    def __init__(self, state: State, lent: Iterable[int] = ()) -> None:
        """The tensors at the positions `lent` are the user's own. The caller knows that nothing will change them."""
        self.state = state
        self._lent = {at: tensor for at in lent if (tensor := state.stored[at].original()) is not None}
        self._memory: dict[Memory, torch.Tensor] = {}
        made = [
            (self._lent[at], torch.empty(0)) if at in self._lent else stored.new(self._memory)
            for at, stored in enumerate(state.stored)
        ]
        self.tensors, self.leaves = [tensor for tensor, _ in made], [leaf for _, leaf in made]
        self._histories = [tensor.grad_fn for tensor in self.tensors]
        self.roots, self._values, self._alive = state.load(self.tensors, self._lent.values())

    @contextmanager
    def installed(self) -> Iterator[None]:
        with restored(self.state.variables, self.state.namespaces):
            self._install()
            yield

    def _install(self) -> None:
        for variable, value in self._values:
            variable.write(value)

    def written(self) -> list[Memory]:
        """The memory that no longer holds what it did."""
        return [
            memory
            for memory, now in self._memory.items()
            if (before := memory.values()) is not None and not same_bytes(before, now)
        ]

    def is_intact(self, position: int) -> bool:
        tensor, stored = self.tensors[position], self.state.stored[position]
        is_like = position in self._lent or stored.is_like(tensor, self._memory)
        return is_like and tensor.grad_fn is self._histories[position]

    def refill(self, written: list[Memory]) -> None:
        for memory in written:
            self._memory[memory].copy_(memory.values())  # type: ignore[arg-type]

    def renew(self, reshaped: list[int]) -> None:
        """Inside `installed`: new Python objects, around the same tensors but for those at these positions."""
        for at in reshaped:
            self.tensors[at], self.leaves[at] = self.state.stored[at].new(self._memory)
            self._histories[at] = self.tensors[at].grad_fn
        for leaf in self.leaves:
            leaf.grad = None
        self.roots, self._values, self._alive = self.state.load(self.tensors, self._lent.values())
        self._install()


class _Reader(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, tensors: list[torch.Tensor], references: list[Callable[[], Any]]) -> None:
        super().__init__(file)
        self._tensors, self._references = tensors, references

    def persistent_load(self, number: int) -> Any:
        return self._references[number]() if number >= 0 else self._tensors[~number]


class _Writer(pickle.Pickler):
    """Writes the roots, and then a record for each variable and for each tensor's gradient and attributes."""

    def __init__(self, detail: Detail) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, protocol=4)
        self.records = self.bytes = 0
        self.references: list[Callable[[], Any]] = []
        self.stored: list[Stored] = []
        self.variables: list[Variable] = []
        self.namespaces: dict[int, Any] = {}
        self._detail, self._only, self._objects_left = detail, detail.only, detail.most_objects
        self._numbers: dict[int, tuple[int, Any]] = {}  # by id; the object is held so that its id stays its own
        self._tensors: list[torch.Tensor] = []
        self._memories: dict[int, Memory] = {}
        self._layouts: dict[type, tuple] = {}
        self._waiting: list[tuple] = []
        self._noted: set[tuple[int, str]] = set()
        self._modules: list[ModuleType] = []
        self._names: set[str] = set()

    def write(self, roots: Any) -> None:
        self._waiting.append(roots)
        while self._waiting:
            while self._waiting:
                self.dump(self._waiting.pop())
                self.records += 1
            for module in self._modules:  # only the attributes that some code names
                for name in self._names & vars(module).keys():
                    self._note(vars(module), name, f"{module.__name__}.{name}")
        self._keep_values()
        self.clear_memo()

    def persistent_id(self, value: Any) -> int | None:
        self._objects_left -= 1
        kind = type(value)
        if kind in _PLAIN:
            if self._only is not None and (kind is str or kind is bytes) and len(value) > _LONGEST_TEXT:
                return self._refer(value, _like_text(value))
            if kind is not tuple or len(value) < self._objects_left:
                return None
        elif kind in _CONTAINERS and not value and self._objects_left > 0:  # a module has a dozen
            return None
        if id(value) in self._numbers:
            return self._numbers[id(value)][0]
        if self._objects_left < 0:
            raise CompilerError(f"the call reaches more than {self._detail.most_objects:,} objects")
        if kind is Same:
            return self._share(value.value)
        if kind is FunctionType and (value.__closure__ is None or is_importable(value)):
            return self._share(value)
        if (kind is dict and is_namespace(value)) or (kind not in _CONTAINERS and is_shared(value)):
            return self._share(value)
        is_too_long = kind in _CONTAINERS and len(value) >= self._objects_left
        is_unread = self._only is not None and id(value) not in self._only and kind not in _PARTS
        if is_too_long or (is_unread and not (kind in _CONTAINERS and not value)):
            return self._leave_out(value)
        if self._detail.is_light and issubclass(kind, torch.nn.Module | torch.optim.Optimizer | torch.nn.Parameter):
            return self._refer(value, _weakly(value))
        return self._tensor(value) if issubclass(kind, torch.Tensor) else None

    def reducer_override(self, value: Any) -> tuple:
        kind = type(value)
        if kind is OrderedDict and not value and not vars(value):
            return OrderedDict, ()
        if kind is FunctionType:
            self._note_code(value.__code__, value.__globals__)
        elif kind is Frame:
            self._note_code(value.code.raw, value.globals)
        elif getattr(kind, "__array_interface__", None) and not self._has_room(getattr(value, "nbytes", 0)):
            return uncopied(value)
        elif self._only is not None and issubclass(kind, torch.nn.Module):  # the tracer names submodules, unguarded
            self._only.add(id(vars(value).get(SUBMODULES)))
        recipe = recipe_for(value, self._layouts)
        if self._only is not None:  # an object's own parts matter if it does
            parts = [*recipe[1], *recipe[2:3], *(recipe[2] if len(recipe) > 2 and type(recipe[2]) is tuple else ())]
            self._only.update(map(id, [*parts, *recipe[5:], *((value.locals, value.stack) if kind is Frame else ())]))
        return recipe

    def _refer(self, value: Any, fetch: Callable[[], Any]) -> int:
        self._numbers[id(value)] = len(self.references), value
        self.references.append(fetch)
        return len(self.references) - 1

    def _leave_out(self, value: Any) -> int:
        stand_in = Uncopied(*uncopied(value)[1])
        return self._refer(value, lambda: stand_in)

    def _share(self, value: Any) -> int:
        if id(value) in self._numbers:
            return self._numbers[id(value)][0]
        # Our own objects hold the compiled callable, and so its model.
        is_weak = (self._only is not None or self._detail.is_light) and is_ours(value) and type(value).__weakrefoffset__
        number = self._refer(value, _weakly(value) if is_weak else lambda: value)
        self._follow(value)
        return number

    def _follow(self, value: Any) -> None:
        """Find the variables of something that is not copied."""
        if type(value) is FunctionType:
            self._note_function(value)
        elif isinstance(value, type):
            for base in filter(is_users_class, value.__mro__):
                self._note_class(base)
        elif isinstance(value, ModuleType):
            if is_users(getattr(value, "__file__", None), value.__name__):
                self._modules.append(value)
                self.namespaces[id(vars(value))] = vars(value)
        elif isinstance(value, property):
            for accessor in filter(None, (value.fget, value.fset, value.fdel)):
                self._share(accessor)
        elif isinstance(value, staticmethod | classmethod | CachedFunction):
            self._share(value.__wrapped__)

    def _note_class(self, kind: type) -> None:
        if id(kind) not in self.namespaces:
            self.namespaces[id(kind)] = kind
            for name, member in list(vars(kind).items()):
                if type(member) is FunctionType or is_shared(member):
                    self._share(member)
                if not name.startswith(("__", "_abc_")) and not hasattr(type(member), "__get__"):
                    self._note(kind, name, f"{kind.__name__}.{name}")

    def _note_function(self, function: FunctionType) -> None:
        code = function.__code__
        if self._note_code(code, function.__globals__):
            self._note(function, "__dict__", function.__name__)
            for name in ("__defaults__", "__kwdefaults__"):
                if getattr(function, name):
                    self._note(function, name, f"{function.__name__}.{name}")
            if self._only is not None:
                self._only.update((id(vars(function)), id(function.__kwdefaults__)))
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            self._note(cell, "cell_contents", name)

    def _note_code(self, code: CodeType, namespace: dict[str, Any]) -> bool:
        if not is_users(code.co_filename, namespace.get("__name__")):
            return False
        self.namespaces[id(namespace)] = namespace
        variables, names = names_in(code)
        self._names |= names
        for name in sorted(variables):
            self._note(namespace, name, name)
        return True

    def _note(self, owner: Any, name: str, label: str) -> None:
        if (id(owner), name) not in self._noted:
            self._noted.add((id(owner), name))
            self.variables.append(Variable(owner, name, label))
            self._waiting.append((len(self.variables) - 1, self.variables[-1].read()))

    def _has_room(self, size: int) -> bool:
        if fits := self.bytes + size <= self._detail.most_bytes:
            self.bytes += size
        return fits

    def _tensor(self, tensor: torch.Tensor) -> int:
        is_dense = tensor.layout is torch.strided and not tensor.is_nested and not torch.nn.parameter.is_lazy(tensor)
        if self._only is None and is_dense and not self._has_room(span_of(tensor) * tensor.itemsize):
            if not self._detail.is_light:
                raise CompilerError("copies of the tensors that the call reaches would not fit in memory")
            return self._refer(tensor, unchanged(tensor))
        if self._only is not None and not is_dense:
            return self._leave_out(tensor)
        number = ~len(self.stored)
        self._numbers[id(tensor)] = number, tensor
        self._tensors.append(tensor)
        self.stored.append(Stored(tensor, self._memories, from_start=self._only is not None))
        grad = tensor.grad if tensor.is_leaf and (self._only is None or id(tensor.grad) in self._only) else None
        if grad is not None or vars(tensor):
            if self._only is not None:
                self._only.update(id(value) for value in vars(tensor).values() if type(value) is set)  # its marks
            self._waiting.append((tensor, grad, tuple(vars(tensor).items())))
        return number

    def _keep_values(self) -> None:
        detail = self._detail
        users: defaultdict[Memory, list[torch.Tensor]] = defaultdict(list)
        for stored, tensor in zip(self.stored, self._tensors):
            if stored.memory is not None:
                users[stored.memory].append(tensor)
        for memory, tensors in users.items():
            weights = [tensor for tensor in tensors if isinstance(tensor, torch.nn.Parameter)]
            if detail.only is not None and detail.valued.isdisjoint(map(id, tensors)):
                continue
            if weights and detail.contents is None:
                memory.sources = [weakref.ref(weight) for weight in weights]
            else:
                memory.contents = (detail.contents or Contents()).of(memory, tensors)


def _weakly(value: Any) -> Callable[[], Any]:
    reference, name = weakref.ref(value), type(value).__name__

    def fetch() -> Any:
        if (found := reference()) is None:
            raise CompilerError(f"the {name} that the call used no longer exists")
        return found

    return fetch


def _like_text(text: str | bytes) -> Callable[[], str | bytes]:
    """Text that is as long as the user's, and equal to another only if theirs were. It keeps nothing of theirs."""
    is_bytes, length = isinstance(text, bytes), len(text)
    digest = hashlib.sha256(text if isinstance(text, bytes) else text.encode(errors="surrogatepass")).hexdigest()
    return lambda: (digest.encode() if is_bytes else digest).ljust(length)
