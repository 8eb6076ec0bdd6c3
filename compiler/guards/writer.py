"""Writes the flat Python function of a cache entry: its guards, the reads it needs, then a body.

Every read happens before the body, inside one `try`: a path that no longer exists is a miss like any other.
No text of the user's enters the code, other than attribute names that are identifiers.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from types import MappingProxyType
from typing import Any

from compiler.guards.checks import Check, Guard, same_constant, tensor_conditions
from compiler.guards.sources import TEMPLATE_GLOBALS, Source


class Miss:
    """What an entry returns when one of its guards fails."""


class FunctionWriter:
    def __init__(self, parameters: Sequence[str]) -> None:
        self._parameters = ", ".join(parameters)
        self._namespace: dict[str, Any] = {**TEMPLATE_GLOBALS, "Miss": Miss, "same_constant": same_constant}
        self._constants: dict[int, str] = {}
        self._names: dict[Source, str] = {}
        self._reads: list[str] = []
        self.body: list[str] = []

    def constant(self, value: Any) -> str:
        if value is None or type(value) is bool or (type(value) is int and 0 <= value < 1 << 62):
            return repr(value)
        if id(value) not in self._constants:
            name = self._constants[id(value)] = f"k{len(self._constants)}"
            self._namespace[name] = value
        return self._constants[id(value)]

    def read(self, source: Source) -> str:
        """The name of a variable that holds the source's value as it was before the body."""
        if source.template is None:
            return self.constant(source.value)
        if not source.operands:
            return source.template
        if source not in self._names:
            expression = source.template.format(*[self.read(operand) for operand in source.operands])
            name = self._names[source] = f"v{len(self._names)}"
            self._reads.append(f"{name} = {expression}")
        return self._names[source]

    def require(self, guards: Iterable[Guard]) -> None:
        # A class lacks dozens of names, and one test of a live view of its keys does for them all.
        lacking: defaultdict[Source, list[str]] = defaultdict(list)
        for guard in guards:
            if guard.check is Check.LACKS and type(guard.source.value) is MappingProxyType:
                lacking[guard.source].append(guard.expected.value)
            else:
                self._reads.append(f"if not ({self._condition(guard)}): return Miss")
        for source, names in lacking.items():
            if len(names) <= 2:
                found = " or ".join(f"{self.constant(name)} in {self.read(source)}" for name in names)
            else:
                found = f"not {self.constant(source.value.keys().isdisjoint)}({self.constant(tuple(names))})"
            self._reads.append(f"if {found}: return Miss")

    def _condition(self, guard: Guard) -> str:
        value, expected = self.read(guard.source), guard.expected
        if guard.check is Check.TENSOR:
            facts = [
                template.format(value, self.constant(fact)) for template, _, fact, _ in tensor_conditions(expected)
            ]
            return " and ".join([f"type({value}) is {self.constant(expected.kind)}", *facts])
        if guard.check is Check.VALUE:
            return f"type({value}) is {self.constant(type(expected))} and {value} == {self.constant(expected)}"
        return guard.check.value.format(
            value, self.read(expected) if type(expected) is Source else self.constant(expected)
        )

    def text(self, name: str) -> str:
        lines = [f"def {name}({self._parameters}):", " __tracebackhide__ = True", " try:"]
        lines += [f"  {line}" for line in self._reads or ["pass"]]
        lines += [" except Exception:", "  return Miss"]
        return "\n".join(lines + [f" {line}" for line in self.body])

    def build(self, name: str) -> Callable[..., Any]:
        exec(compile(self.text(name), f"<compiled {name}>", "exec"), self._namespace)
        return self._namespace.pop(name)
