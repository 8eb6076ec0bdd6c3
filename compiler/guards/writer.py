"""Writes the flat Python function of a cache entry: its guards, the reads it needs, then a body.

Every read happens before the body, inside one `try`: a path that no longer exists is a miss like any other.
No text of the user's enters the code, other than attribute names that are identifiers.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import MappingProxyType
from typing import Any

from compiler.guards import native
from compiler.guards.checks import Check, Guard, same_constant, tensor_conditions
from compiler.guards.sources import TEMPLATE_GLOBALS, Source
from compiler.guards.steps import Step

# Fewer steps take about 10 µs in Python, and do not repay the tenth of a second that the checker takes to build.
FEWEST_NATIVE_STEPS = 400


class Miss:
    """What an entry returns when one of its guards fails."""


class FunctionWriter:
    def __init__(self, parameters: Sequence[str]) -> None:
        self._parameters = parameters
        self._constants: dict[str, Any] = {}
        self._constant_names: dict[int, str] = {}
        self._names: dict[Source, str] = {}
        self._steps: list[Step] = []
        self._wanted: dict[str, None] = {}  # the variables that the body reads
        self.body: list[str] = []

    def constant(self, value: Any) -> str:
        if value is None or type(value) is bool or (type(value) is int and 0 <= value < 1 << 62):
            name = repr(value)
        else:
            name = self._constant_names.setdefault(id(value), f"k{len(self._constant_names)}")
        self._constants[name] = value
        return name

    def read(self, source: Source) -> str:
        """The name of a variable that holds the source's value as it was before the body."""
        name = self._read(source)
        if source in self._names:
            self._wanted[name] = None
        return name

    def require(self, guards: Iterable[Guard]) -> None:
        # A class lacks dozens of names, and one test of a live view of its keys does for them all.
        lacking: defaultdict[Source, list[str]] = defaultdict(list)
        for guard in guards:
            if guard.check is Check.LACKS and type(guard.source.value) is MappingProxyType:
                lacking[guard.source].append(guard.expected.value)
            else:
                self._require(guard)
        for source, names in lacking.items():
            if len(names) <= 2:
                self._steps += (Step(Check.LACKS.value, (self._read(source), self.constant(name))) for name in names)
            else:
                operands = self.constant(source.value.keys().isdisjoint), self.constant(tuple(names))
                self._steps.append(Step("{0}({1})", operands))
        if len(self._steps) >= FEWEST_NATIVE_STEPS:
            native.start_checker()  # it builds while the graph compiles

    def build(self, name: str) -> Callable[..., Any]:
        check = None
        if len(self._steps) >= FEWEST_NATIVE_STEPS:
            check = native.checker(self._steps, self._constants, self._parameters, list(self._wanted))
        lines = [f"def {name}({', '.join(self._parameters)}):", " __tracebackhide__ = True", " try:"]
        lines += [f"  {line}" for line in (self._call_of(check) if check else self._in_python())]
        lines += [" except Exception:", "  return Miss", *(f" {line}" for line in self.body)]
        namespace = {**TEMPLATE_GLOBALS, "Miss": Miss, **self._constants}
        exec(compile("\n".join(lines), f"<compiled {name}>", "exec"), namespace)
        return namespace.pop(name)

    def _read(self, source: Source) -> str:
        if source.template is None:
            return self.constant(source.value)
        if not source.operands:
            return source.template
        if source not in self._names:
            operands = tuple([self._read(operand) for operand in source.operands])
            name = self._names[source] = f"v{len(self._names)}"
            self._steps.append(Step(source.template, operands, name))
        return self._names[source]

    def _require(self, guard: Guard) -> None:
        check, value, expected = guard.check, self._read(guard.source), guard.expected
        if check is Check.TRUE or check is Check.FALSE:
            self._steps.append(Step(check.value, (value,)))
            return
        other = self._read(expected) if type(expected) is Source else self.constant(expected)
        if check is Check.VALUE:
            self._steps.append(Step(Check.TYPE.value, (value, self.constant(type(expected)))))
            self._steps.append(Step(Check.EQUAL.value, (value, other)))
        elif check is Check.BITS:
            self._steps.append(Step("{0}({1}, {2})", (self.constant(same_constant), value, other)))
        else:
            self._steps.append(Step(check.value, (value, other)))

    def _call_of(self, check: Callable[..., tuple | None]) -> list[str]:
        found = f"(found := {self.constant(check)}({', '.join(self._parameters)}))"
        return [f"if {found} is None: return Miss", f"[{', '.join(self._wanted)}] = found", "del found"]

    def _in_python(self) -> Iterator[str]:
        yield "pass"
        for template, operands, result in self._steps:
            if template == Check.TENSOR.value:
                text = " and ".join(self._tensor_conditions(*operands))
            else:
                text = template.format(*operands)
            yield f"{result} = {text}" if result else f"if not ({text}): return Miss"

    def _tensor_conditions(self, tensor: str, name_of_facts: str) -> Iterator[str]:
        facts = self._constants[name_of_facts]
        yield f"type({tensor}) is {self.constant(facts.kind)}"
        yield from (template.format(tensor, self.constant(fact)) for template, _, fact, _ in tensor_conditions(facts))
