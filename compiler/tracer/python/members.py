"""The tables in which an `nn.Module` keeps its parameters, buffers, children and hooks."""

from typing import Any

from compiler.bridge import tracing_names
from compiler.bytecode.instructions import NULL
from compiler.guards.sources import Source
from compiler.tracer.core.context import Part
from compiler.tracer.core.transcript import transcribed
from compiler.tracer.python import dicts
from compiler.tracer.python.context import PythonContext


class Members(Part):
    _trace: PythonContext

    def __init__(self, trace: PythonContext) -> None:
        super().__init__(trace)
        self._buffer_tables: set[Source] = set()
        self._tables: set[Source] = set()

    def table(self, variables: Any, name: str) -> Any:
        """One of the dicts that a module keeps its members or its hooks in."""
        heap = self._trace.heap
        known = heap.known.get(id(variables))
        if known is None or name in known.writes or type(real := variables.get(name)) not in dicts.KINDS:
            return dicts.get(self._trace, variables, name)
        known.touched.add(name)
        return heap.load_part(heap.sources.item(known.source, heap.sources.constant(name)), real)

    def name_tables(self, variables: Source, real: dict[str, Any]) -> None:
        """The user writes `self.weight`, and never `self._parameters["weight"]`."""
        sources = self._trace.heap.sources
        self._tables.add(variables)
        for name in tracing_names.MODULE_TABLES:
            table = sources.item(variables, sources.constant(name), variables.label)
            self._tables.add(table)
            table.is_scope = True
            if type(real.get(name)) in dicts.KINDS:
                sources.literals.add_attributes(real[name])
            if name == tracing_names.BUFFERS:
                self._buffer_tables.add(table)

    def is_member(self, source: Source) -> bool:
        """Whether it is a parameter, a buffer or a plain attribute of a module."""
        return bool(source.operands) and source.operands[0] in self._tables

    def is_buffer(self, source: Source) -> bool:
        return bool(source.operands) and source.operands[0] in self._buffer_tables

    @transcribed
    def find(self, variables: dict[str, Any], name: str) -> Any:
        """`Module.__getattr__`, given the module's `__dict__`."""
        for table_name in tracing_names.MODULE_TABLES:
            table = self.table(variables, table_name)
            if table is not NULL and (found := dicts.get(self._trace, table, name)) is not NULL:
                return found
        return NULL
