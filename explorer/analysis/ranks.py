"""How the ranks of a merged report differ. All ranks wait for the one that compiles or lags."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from compiler.records.tables import Row
from explorer.analysis import finding as nominal
from explorer.analysis.finding import Finding, located
from explorer.analysis.recompiles import causes, compile_seconds
from explorer.analysis.snapshot import Snapshot
from explorer.analysis.wording import counted, listed, op_label

_COLLECTIVE = re.compile(
    r"\b_?(all_?reduce|all_?gather|reduce_scatter|all_?to_?all|broadcast_?(?!\w)|barrier|i?send\b|i?recv\b)"
    r"|(?<=distributed\.)(reduce|gather|scatter)\b"
)


def peers(models: list[Snapshot]) -> list[list[Snapshot]]:
    """The same callable on each rank, for callables that more than one rank ran."""
    groups: dict[tuple[Any, ...], list[Snapshot]] = {}
    seen: Counter[tuple[Any, ...]] = Counter()
    for model in models:
        history = model.history
        if history.rank is not None:
            name = (history.model, history.version, history.engine)
            seen[name, history.rank] += 1
            groups.setdefault((name, seen[name, history.rank]), []).append(model)
    return [group for group in groups.values() if len(group) > 1]


def rank_findings(models: list[Snapshot]) -> list[Finding]:
    finders = (_other_collectives, _lone_recompiles, _other_graphs)
    return [finding for group in peers(models) for finder in finders for finding in finder(group)]


def collectives(model: Snapshot) -> list[tuple[str, Row]]:
    """The collectives of a call in order, each with the row that places it: graph nodes, then graph breaks."""
    found = [(_COLLECTIVE.search(row["op"] or ""), row) for row in _first_version_nodes(model)]
    found += [(_COLLECTIVE.search(row["reason"] or ""), row) for row in model["breaks"]]
    return [(match.group().strip("_"), row) for match, row in found if match]


def _first_version_nodes(model: Snapshot) -> list[Row]:
    """The captured nodes, without the graphs that a recompile made again."""
    again = {row["compilation"] for row in model["recompiles"]}
    graphs = {graph["graph"] for graph in model["graphs"] if graph["compilation"] not in again}
    return [row for row in model["nodes"] if row["stage"] == "captured" and row["graph"] in graphs]


def _outliers(group: list[Snapshot], trait: Callable[[Snapshot], Hashable]) -> Iterator[tuple[Snapshot, Snapshot]]:
    """Each rank that differs from most, with one that does not. In a tie the lowest rank is the usual one."""
    traits = [trait(model) for model in group]
    usual = Counter(traits).most_common(1)[0][0]
    reference = group[traits.index(usual)]
    return ((model, reference) for model, own in zip(group, traits) if own != usual)


def _finding(model: Snapshot, row: Row, title: str, cost: str, advice: str, weight: float, **more: Any) -> Finding:
    return Finding("rank", title, cost, advice, weight, **located(model, row), **more)


def _other_collectives(group: list[Snapshot]) -> Iterator[Finding]:
    for model, reference in _outliers(group, lambda each: tuple(name for name, _ in collectives(each))):
        nothing: tuple[str, Row] = ("nothing", {})
        pairs = itertools.zip_longest(collectives(model), collectives(reference), fillvalue=nothing)
        (own, row), (usual, _) = next(pair for pair in pairs if pair[0][0] != pair[1][0])
        yield _finding(
            model,
            row,
            f"Rank {model.history.rank} runs {own} where rank {reference.history.rank} runs {usual}",
            "collectives in another order can hang, or mix up tensors",
            "Make every rank run the same collectives in the same order.",
            nominal.FAULT,
        )


def _lone_recompiles(group: list[Snapshot]) -> Iterator[Finding]:
    fewest = min(model.recompile_count for model in group)
    steady = [model.history.rank for model in group if model.recompile_count == fewest]
    for model in group:
        if extra := model.recompile_count - fewest:
            shared = {cause.subject for other in group if other.history.rank in steady for cause in causes(other)}
            cause = min(causes(model), key=lambda each: (each.subject in shared, -len(each.rows)))
            alone = " alone" if len(steady) == len(group) - 1 else f" without rank {listed(steady)}"
            ops = sum(graph["ops"] or 0 for graph in model["graphs"])
            yield _finding(
                model,
                cause.rows[-1],
                f"Rank {model.history.rank} recompiled{alone}: {cause.subject} changed",
                f"{counted(extra, 'recompile')} that the other ranks wait for",
                cause.rows[-1]["hint"] or "Give every rank inputs of the same kind.",
                len(group) * (model.recompile_count * nominal.COMPILE_SECONDS + ops * nominal.COMPILE_SECONDS_PER_OP),
                seconds=compile_seconds(model, cause.compilations),
            )


def _other_graphs(group: list[Snapshot]) -> Iterator[Finding]:
    def steps(model: Snapshot) -> list[Row]:
        return [row for row in _first_version_nodes(model) if row["op"] not in ("input", "output")]

    for model, reference in _outliers(group, lambda each: tuple(row["op"] for row in steps(each))):
        nothing: Row = {"op": "nothing"}
        pairs = itertools.zip_longest(steps(model), steps(reference), fillvalue=nothing)
        own, usual = next(pair for pair in pairs if pair[0]["op"] != pair[1]["op"])
        yield _finding(
            model,
            own,
            f"Rank {model.history.rank} has another graph: {op_label(own['op'])} where rank "
            f"{reference.history.rank} has {op_label(usual['op'])}",
            f"{counted(len(steps(model)), 'op')} against {len(steps(reference))}",
            "Look for a branch on the rank, or on a value that differs between ranks.",
            len(group) * nominal.COMPILE_SECONDS,
        )
