"""What to do about each failing guard of a recompile: Python that uses the user's own names, and a fix to replay.

The new compilation is asked whether it would have served the old values too. If not, nothing dynamic will help.
"""

import dataclasses
import functools
import inspect
import linecache
import re
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from types import MethodType
from typing import Any

from compiler.driver.dispatch.copies.variables import is_users
from compiler.graph.rows import op_name
from compiler.guards.checks import Guard, guards_that_read
from compiler.guards.explain import Failure, failures
from compiler.guards.sources import Evaluator, Source, sources_in
from compiler.records.options import Options
from compiler.records.privacy import Literals
from compiler.records.tables import Row
from compiler.tracer.core.numbers import INFIX
from compiler.tracer.core.targets import Call, argument_names
from compiler.tracer.record.recorder import GraphInput

_DIMENSION = re.compile(r"(.+)\.shape\[(\d+)\]")
_ROOT = re.compile(r"\w+")
_PATH = re.compile(r"[\w.\[\]']+")  # a label that can be assigned to
_CONVERSIONS = {"dtype": ".to({})", "stride": ".contiguous()"}
_TAKE_TENSORS = frozenset(
    [f"{side}{op}" for op in ("add", "sub", "mul", "div", "truediv", "pow") for side in ("", "r", "i")]
    + ["lt", "le", "gt", "ge", "neg", "lerp", "where", "masked_fill"]
)
_ARITHMETIC = {f"{{0}} {sign} {{1}}" for sign in INFIX.values() if sign[0] not in "<>=!"}

UNIT_SIZE = "A size of 0 or 1 always gets a graph of its own. That costs one compilation; to avoid it, pad to 2."
HELD_SIZE = "The code needs this size itself, for a loop or a branch. Pad the inputs to a few fixed sizes."
HELD_NUMBER = "The code needs this number itself, for a branch, an axis or a loop. Keep it to a few values."
NONE_OR_A_VALUE = "None and a value each need a graph of their own. Give it a value at every call, or at none."
SET_LATE = "It was None at first. Set it before the first call"
NOW_AN_INPUT = "It is an input of the graph from now on, so further values do not compile again."


@dataclasses.dataclass(frozen=True)
class Adviser:
    """For one recompile. `guards` and `inputs` are the new compilation's, and `roots` what it started from."""

    call: Call
    roots: Mapping[str, Any]
    guards: Sequence[Guard]
    inputs: Sequence[GraphInput]
    options: Options
    has_breaks: bool
    literals: Literals

    def cells(self, found: Sequence[Failure]) -> list[Row]:
        """For each failure of one entry: `hint`, `fix`, whether `dynamic=True` reaches it, and the user's name."""
        held, names = self._held(found), self._names
        sizes = [each for each in found if _is_free_size(each) and each.subject not in held]
        rows = []
        for failure in found:
            row = {"hint": failure.hint, "fix": None, "passed": _is_passed(failure)}
            if failure.topic == "shape" and _DIMENSION.fullmatch(failure.subject):
                row |= self._for_sizes(sizes, names) if failure in sizes else {"hint": _why_held(failure)}
            elif failure.topic == "size" and _DIMENSION.fullmatch(failure.subject):
                row["hint"] = HELD_SIZE  # it was symbolic, and the code insisted on one value
            elif failure.topic == "number" and not failure.is_drawn:
                row |= {"hint": HELD_NUMBER} if failure.subject in held else self._for_number(failure, names)
            elif failure.topic == "type" and None in (failure.expected, failure.actual):
                row["hint"] = self._for_none(failure, names)
            elif failure.topic in _CONVERSIONS and (code := _conversion(failure, names)):
                row["hint"] = f"Make it the same at every call: run `{code}` before each."
            rows.append(row)
        return rows

    def _held(self, found: Sequence[Failure]) -> set[str]:
        """The sizes and numbers for whose old values the new compilation would miss too."""
        old = {each.subject: each.expected for each in found if each.topic in ("shape", "number")}
        if self.options.dynamic is False or not old:
            return set()
        assumed = {source: old[source.label] for source in self._sources() if source.label in old}
        assumed = {
            source: value for source, value in assumed.items() if type(value) is type(Evaluator(self.roots)(source))
        }
        guards = guards_that_read(assumed.keys(), self.guards)  # the others hold, since the roots were just traced
        missed = [each for each in failures(guards, self.roots, self.literals, assumed) if each.topic != "stride"]
        return {
            source.label for source in sources_in(each.source for each in missed if each.source) if source in assumed
        }

    def _sources(self) -> Iterator[Source]:
        return sources_in(guard.source for guard in self.guards)

    def _for_sizes(self, sizes: Sequence[Failure], names: Mapping[str, str]) -> Row:
        """One fix for all of them, since any one that is left would compile again."""
        marks: dict[str, list[int]] = {}
        by_hand: dict[str, list[int]] = {}
        for failure in sizes:
            tensor, dim = _DIMENSION.fullmatch(failure.subject).groups()  # type: ignore[union-attr]
            for table in (marks,) if _is_passed(failure) else (marks, by_hand):
                table.setdefault(tensor, []).append(int(dim))
        if self.options.dynamic and not by_hand:
            return {"hint": NOW_AN_INPUT}
        # A mark is on one tensor, and what a break hands on is another.
        needs_option = self.has_breaks and not self.options.dynamic
        marked = by_hand if needs_option else marks
        fix = ({"dynamic": True} if needs_option else {}) | ({"mark_dynamic": marked} if marked else {})
        marking, rest = _marking(marked, names), _marking(by_hand, names)
        option = f"Compile with `{self._compile_call(names)}`"
        if not by_hand:
            hint = f"{option}, so that one graph serves every size"
            hint += f"; or call `{marking}` before each call." if marking else "."
        elif rest is None:
            hint = f"Call compiler.mark_dynamic on {next(iter(by_hand))}, where it is set, so that one graph serves it."
        elif needs_option or not marking:
            hint = f"{option}, and call `{rest}` before each call."
        else:
            hint = f"Call `{marking}` before each call, so that one graph serves every size."
        return {"hint": hint, "fix": fix, "marks": by_hand, "marking": rest}

    def _for_number(self, failure: Failure, names: Mapping[str, str]) -> Row:
        if _is_passed(failure) and not self.options.dynamic:
            hint = f"Compile with `{self._compile_call(names)}`, so that it is an input of the graph."
            return {"hint": hint, "fix": {"dynamic": True}}
        name = _in_users_words(failure.subject, names) or failure.subject
        if type(failure.actual) is float and not _is_passed(failure) and self._takes_tensor(failure):
            hint = f"Make it a tensor, at first and whenever it is set: `{name} = torch.tensor({failure.actual!r})`"
            return {"hint": hint, "as_tensor": failure.subject}
        return {"hint": failure.hint if self.options.dynamic is False else NOW_AN_INPUT}

    def _for_none(self, failure: Failure, names: Mapping[str, str]) -> str:
        if failure.source is None or _is_passed(failure) or failure.actual is None:
            return NONE_OR_A_VALUE
        name, value = _in_users_words(failure.subject, names), Evaluator(self.roots)(failure.source)
        # The row shows the value itself only if that may be shown.
        is_shown = type(value) in (bool, int, float, str) and value == failure.actual
        return f"{SET_LATE}: `{name} = {value!r}`" if name and is_shown else f"{SET_LATE}."

    def _takes_tensor(self, failure: Failure) -> bool:
        """Whether nothing is done with the number but arithmetic, so that a tensor would make no break."""
        users = (
            each for each in self._sources() if failure.subject in (part.label for part in sources_in(each.operands))
        )
        if not all(each.template in _ARITHMETIC or each.label == failure.subject for each in users):
            return False
        given = (each for each in self.inputs if failure.subject in (part.label for part in sources_in([each.source])))
        ops = ((node, each.node) for each in given for node in each.node.users)
        takes_it = (op_name(node).strip("_") in _TAKE_TENSORS and number in node.args for node, number in ops)
        return _PATH.fullmatch(failure.subject) is not None and _is_an_operand(failure) and all(takes_it)

    def _compile_call(self, names: Mapping[str, str]) -> str:
        """With the options that it has now, as far as they can be written."""
        chosen = {field.name: getattr(self.options, field.name) for field in dataclasses.fields(Options)}
        chosen = {name: value for name, value in chosen.items() if value != getattr(Options, name)} | {"dynamic": True}
        words = [f"{name}={getattr(value, '__name__', None) or repr(value)}" for name, value in chosen.items()]
        if "" not in names:
            return "dynamic=True"
        return f"compiler.compile({', '.join([names[''], *words])})"

    @functools.cached_property
    def _names(self) -> dict[str, str]:
        """The caller's variable for each root of a label that it has one for. The callable's own goes under ""."""
        target, args, kwargs = self.call
        given = {"": target, "self": target.__self__ if type(target) is MethodType else target, **kwargs}
        given |= dict(zip(argument_names(target, len(args)), args))
        names: dict[str, str] = {}
        for variables in _users_scopes():
            for name, value in (pair for pair in variables if not str(pair[0]).startswith("_")):
                for root in (root for root, each in given.items() if each is value):
                    names.setdefault(root, name)
                if name not in given:  # a global that the compiled code reads has its name already
                    names.setdefault(name, name)
        return names


def _is_passed(failure: Failure) -> bool:
    return failure.source is not None and failure.source.passed


def _is_free_size(failure: Failure) -> bool:
    is_size = failure.topic == "shape" and _DIMENSION.fullmatch(failure.subject) is not None
    return is_size and all(type(size) is int and size >= 2 for size in (failure.expected, failure.actual))


def _why_held(failure: Failure) -> str:
    return HELD_SIZE if _is_free_size(failure) else UNIT_SIZE


def _is_an_operand(failure: Failure) -> bool:
    """On the line that reads it. The graph cannot say, since an op that takes only a number is rewritten for it."""
    line = linecache.getline(*failure.location[:2]) if failure.location else ""
    name = re.escape(re.findall(r"\w+", failure.subject)[-1])
    return (
        not line or re.search(rf"[-+*/<>]=?[\s(]*[\w.\[\]'\"]*\b{name}\b|\b{name}['\"\]\s)]*[-+*/<>]", line) is not None
    )


def _conversion(failure: Failure, names: Mapping[str, str]) -> str | None:
    """A statement that gives a tensor what it had in the earlier entry."""
    tensor, _, fact = failure.subject.rpartition(".")
    name = _in_users_words(tensor, names) if fact.startswith(failure.topic) else None
    return name and f"{name} = {name}{_CONVERSIONS[failure.topic].format(failure.expected)}"


def _marking(marks: Mapping[str, list[int]], names: Mapping[str, str]) -> str | None:
    """None if the caller has no name for one of the tensors, or there are too many to write out."""
    tensors = [_in_users_words(label, names) for label in marks]
    if not all(tensors) or len(tensors) > 4:
        return None
    calls = (
        f"compiler.mark_dynamic({name}, {dims if dims[1:] else dims[0]})" for name, dims in zip(tensors, marks.values())
    )
    return "; ".join(dict.fromkeys(calls))


def _in_users_words(label: str, names: Mapping[str, str]) -> str | None:
    if (root := _ROOT.match(label)) is None or not _PATH.fullmatch(label):
        return None
    name = names.get(root[0])
    return name and name + label[root.end() :]


def _users_scopes() -> Iterator[list[tuple[str, Any]]]:
    """The variables of the user's frames on the real stack, innermost first."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if is_users(frame.f_code.co_filename, frame.f_globals.get("__name__")):
            local = frame.f_locals
            yield [*local.items(), *(frame.f_globals.items() if local is not frame.f_globals else ())]
            # Before Python 3.13 this is a snapshot that the frame keeps, with every tensor in it.
            if type(local) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED and sys.getrefcount(local) <= 3:
                local.clear()
            if frame.f_code.co_name == "<module>":
                return
