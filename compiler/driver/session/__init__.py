"""A live session: runs a compiled callable's graphs again, on clones, to time, check and question them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from compiler.driver.backend import AtenProgram
from compiler.driver.compiled import Compiled, compiled_of
from compiler.driver.replay import replay
from compiler.driver.segments import Entry
from compiler.driver.session.bench import time_call
from compiler.driver.session.calls import GraphCall, Recording, calls_for, made_up_calls, tapped
from compiler.driver.session.check import check_call
from compiler.driver.session.fusions import Fusions, what_if
from compiler.guards.writer import Miss
from compiler.records.errors import CompilerError, OptionError
from compiler.records.report import Report
from compiler.records.tables import Row
from compiler.toolchain.cpp import find_compiler
from compiler.toolchain.timing import measure, memory_bandwidth, peak_flops

GUARD_BUDGET_SECONDS = 0.005


def session(source: Any) -> "Session":
    """The session of something that `compile` returned, or of a live report of one callable."""
    if not isinstance(source, Report):
        if (compiled := compiled_of(source)) is None:
            raise CompilerError(f"a session needs what compiler.compile returned, or its report; not {source!r:.80}")
        return Session(compiled)
    native = [history for history in source.histories if history.engine == "native"]
    if not native:
        raise CompilerError("a session needs this project's compiler, and the report has nothing that it compiled")
    live = [compiled for history in native if history.live and (compiled := history.live())]
    if not live:
        raise CompilerError("the report is plain data: it was loaded from a file, or its callable no longer exists")
    if len(live) > 1:
        names = ", ".join(compiled.history.model for compiled in live)
        raise CompilerError(f"the report has several callables ({names}); pass Report([report.histories[i]]) for one")
    return Session(live[0])


class Session:
    """Nothing here changes the user's weights, buffers, gradients or random state.

    `bench` and `check` take the arguments of a call. With none, they use what `capture` last kept, or else made-up
    values of the traced shapes.
    """

    def __init__(self, compiled: Compiled) -> None:
        self._compiled, self._history = compiled, compiled.history
        self._recording = Recording()

    @contextmanager
    def capture(self) -> Iterator[None]:
        """Keep clones of the inputs of the graphs that run inside this block, in place of any kept before."""
        self._recording = Recording()
        with tapped(self._compiled, self._recording.see):
            yield

    def bench(self, *args: Any, **kwargs: Any) -> Row:
        """Time the graphs in eager and compiled, and each kernel. Fills `speedup`, `seconds` and `timings`."""
        calls = self._calls(args, kwargs)
        eager, compiled = 0.0, self._guard_seconds(next(iter(calls)).entry, args, kwargs)
        for call, count in calls.items():
            eager_seconds, compiled_seconds = time_call(call, self._history)
            eager, compiled = eager + count * eager_seconds, compiled + count * compiled_seconds
        row = {"eager_seconds": eager, "compiled_seconds": compiled, "speedup": eager / compiled}
        self._compiled.journal.model["speedup"] = row["speedup"]
        on_cpu = all(not getattr(value, "is_cuda", False) for call in calls for value in call.inputs)
        limits = {"bandwidth": memory_bandwidth(), "peak_flops": peak_flops()} if on_cpu and find_compiler() else {}
        self._history.add("timings", **row, **limits)
        return row

    def check(self, *args: Any, **kwargs: Any) -> Row:
        """Compare the graphs with eager. Where they part, name the first op, and which is nearer to float64."""
        rows = [check_call(call, self._history) for call in self._calls(args, kwargs)]
        parted = (row for row in sorted(rows, key=lambda row: row["agrees"]) if row["node"])
        worst = next(parted, None) or max(rows, key=lambda row: row["error"] or 0)
        return dict(self._history.add("checks", **worst))

    def why_not_fused(self, a: str, b: str, graph: int | None = None) -> Row:
        """Whether two nodes share a kernel; and if not, the first rule that keeps them apart."""
        fusions = self._fusions([a, b], graph)
        return fusions.why_not_fused(fusions.one(a), fusions.one(b))

    def what_if(
        self,
        split: str | Sequence[str] | None = None,
        fuse: Sequence[str] | None = None,
        launch: Mapping[str, Any] | None = None,
        graph: int | None = None,
    ) -> Row:
        """The kernels, decisions and time with another schedule. The compiled callable keeps the one it has.

        `split` is a node to store, a producer and a consumer to part, or a kernel to take apart.
        `fuse` is two nodes to put in one kernel, which raises if that would be wrong.
        """
        if fuse is not None and (isinstance(fuse, str) or len(fuse) != 2):
            raise OptionError(f"fuse takes the names of two nodes, not {fuse!r}")
        cut = [split] if isinstance(split, str) else list(split or ())
        fusions = self._fusions([*cut, *(fuse or ())], graph)
        return what_if(self._program(fusions.graph), fusions, cut, fuse or (), launch)

    def assembly(self, name: str, target: str | None = None, graph: int | None = None) -> dict[str, str]:
        """A kernel's machine code, and any forms on the way to it, by their names."""
        for number in self._graphs(graph):
            for kernel in self._program(number).built.described:
                if kernel.name == name and target in (None, kernel.target):
                    return kernel.assembly()
        raise CompilerError(f"there is no kernel {name!r}; the `kernels` table lists them")

    def replay(self, **fix: Any) -> dict[str, int]:
        """How many compilations the recorded calls take as they are, and with `dynamic=` or `mark_dynamic=`."""
        return replay(self._compiled, **fix)

    def _calls(self, args: tuple, kwargs: dict[str, Any]) -> dict[GraphCall, int]:
        """Each graph call, with the number of times that one call of the callable makes it."""
        if args or kwargs:
            calls = calls_for(self._compiled, args, kwargs)
        else:
            calls = self._recording.counts or made_up_calls(self._compiled)
        if not calls:
            raise CompilerError(f"{self._history.model} has no compiled graph to run: call it first, or pass arguments")
        return calls

    def _guard_seconds(self, entry: Entry, args: tuple, kwargs: dict[str, Any]) -> float:
        """The guards at the start of the call, on these arguments or on stand-ins for the recorded ones."""
        if entry not in self._compiled.start.entries:
            return 0.0
        if not (args or kwargs) and entry.signature is not None:
            try:
                args, kwargs = entry.signature.example()
            except CompilerError:
                return 0.0
        guards, target = entry.guard_function(), self._compiled.target
        if guards(target, args, kwargs) is Miss:
            return 0.0
        return measure(lambda: guards(target, args, kwargs), GUARD_BUDGET_SECONDS)

    def _graphs(self, graph: int | None) -> list[int]:
        """The graph that was asked for; or all, the latest compilation first and its forward before its backward."""
        if graph is not None:
            return [graph]
        rows = (row for row in self._history.rows("graphs") if row["graph"] in self._history.programs)
        return [row["graph"] for row in sorted(rows, key=lambda row: -row["compilation"])]

    def _program(self, graph: int) -> AtenProgram:
        if (program := self._history.programs.get(graph)) is None:
            raise CompilerError(f"graph {graph} of {self._history.model} has no generated kernels that are still live")
        return program

    def _fusions(self, names: Sequence[str], graph: int | None) -> Fusions:
        candidates = [Fusions(self._history, number) for number in self._graphs(graph)]
        if not candidates:
            raise CompilerError(f"{self._history.model} has no graph with generated kernels")
        return next((each for each in candidates if all(map(each.named, names))), candidates[0])
