"""The one screen that says what is wrong: a run's totals, and the findings that cost most."""

from collections.abc import Iterable
from typing import NamedTuple

from explorer.analysis.finding import Finding
from explorer.analysis.findings import rank_all
from explorer.analysis.measures import comparisons
from explorer.analysis.snapshot import Snapshot
from explorer.analysis.wording import counted, duration, number, op_label, printable, ratio, shortened
from explorer.widgets.static import StaticView, joined, template, text_table

TOP_FINDINGS = 3
MOST_MODELS = 8
MOST_CODE_CHARACTERS = 110

CLEAN = "Clean: no graph break, no recompile, nothing uncompiled and no spill."
NOTHING = "Nothing was compiled."


class Fact(NamedTuple):
    figure: str
    words: str
    timed: bool = False


class Summary(StaticView):
    def __init__(self, models: list[Snapshot], chosen: Iterable[str] = ()) -> None:
        self.models = models
        self.chosen = [str(name) for name in chosen]
        self.findings: list[Finding] = rank_all(models)
        self.comparisons = comparisons(models)

    @property
    def verdict(self) -> str | None:
        """What to say where there is no finding."""
        if self.findings:
            return None
        return CLEAN if any(model["graphs"] for model in self.models) else NOTHING

    @property
    def notes(self) -> list[str]:
        rows = [row for model in self.models for row in model["notes"] if row["note"]]
        notes = [f"{row['table']}: {row['note']}" if row["table"] else row["note"] for row in rows]
        if len(self.models) > MOST_MODELS:
            notes.append(f"{counted(len(self.models) - MOST_MODELS, 'more callable')} in the report.")
        if self.chosen and self.chosen != [model.history.model for model in self.models]:
            notes.append(f"Chosen: {', '.join(self.chosen)}.")
        return list(dict.fromkeys(notes))

    def text(self, timings: bool = True) -> str:
        lines = []
        for model in self.models[:MOST_MODELS]:
            shown = (f"{fact.figure} {fact.words}" for fact in facts(model) if timings or not fact.timed)
            lines.append(f"{model.title}: {', '.join(shown)}")
        for comparison in self.comparisons:
            lines += ["", *text_table([[comparison.title, *comparison.columns], *comparison.rows(timings)]), ""]
        if self.verdict:
            lines.append(self.verdict)
        for rank, finding in enumerate(self.findings[:TOP_FINDINGS], 1):
            owner = f" [{finding.model}]" if len(self.models) > 1 else ""
            lines += ["", f"{rank}. {finding.title}{owner}"]
            if finding.place:
                lines.append(f"   {finding.place}  {shortened(finding.code, MOST_CODE_CHARACTERS)}".rstrip())
            lines += [f"   Cost: {finding.cost_text(timings)}", f"   Fix: {finding.advice}"]
        if len(self.findings) > TOP_FINDINGS:
            lines += ["", f"{counted(len(self.findings) - TOP_FINDINGS, 'smaller finding')} in the explorer."]
        return joined([*lines, *self.notes])

    def html(self) -> str:
        html = template("summary.html").render(
            summary=self,
            models=[(model.title, facts(model)) for model in self.models[:MOST_MODELS]],
            top=self.findings[:TOP_FINDINGS],
            more=counted(more, "smaller finding") if (more := len(self.findings[TOP_FINDINGS:])) else None,
            clean=self.verdict == CLEAN,
            short=lambda code: shortened(code, MOST_CODE_CHARACTERS),
        )
        return printable(html)


def facts(model: Snapshot) -> list[Fact]:
    def count(figure: int | None, noun: str) -> Fact:
        return Fact(number(figure), noun if figure == 1 else f"{noun}s")

    found = [count(len(model["graphs"]), "graph"), count(model.kernel_count, "kernel")]
    optional = {
        "library call": len(model["library_calls"]),
        "graph break": len(model["breaks"]),
        "recompile": model.recompile_count,
    }
    found += [count(figure, noun) for noun, figure in optional.items() if figure]
    if (calls := model.figure("calls")) is not None:
        found.append(count(calls, "call"))
    if (seconds := model.figure("compile_seconds")) is not None:
        found.append(Fact(duration(seconds), "to compile", timed=True))
    if model.speedup is not None:
        eager, compiled = model.timing("eager_seconds"), model.timing("compiled_seconds")
        both = f" ({duration(eager)} → {duration(compiled)})" if eager and compiled else ""
        found.append(Fact(ratio(model.speedup), f"eager's speed{both}", timed=True))
    for check in model["checks"][-1:]:
        differs = Fact("differs", "from eager" + (f" at {op_label(check['op'])}" if check["op"] else ""))
        found.append(Fact("agrees", "with eager") if check["agrees"] else differs)
    return found
