"""Two runs side by side: the totals, the edit, and each break, op, fusion and kernel that came or went."""

import itertools

from explorer.analysis.diff import changes, figures, source_changes
from explorer.analysis.snapshot import Snapshot
from explorer.analysis.wording import printable
from explorer.widgets.static import StaticView, joined, template, text_table

MOST_ROWS_OF_A_TOPIC = 12
UNCHANGED = "No change in breaks, recompiles, ops, fusions or kernels."


class Diff(StaticView):
    """`figures`, `changes` and `edit` hold all of it; the views show the first of each topic."""

    def __init__(self, before: list[Snapshot], after: list[Snapshot]) -> None:
        self.figures = figures(before, after)
        self.changes = changes(before, after)
        self.edit = source_changes(before, after)

    def _rows(self) -> list[list[str]]:
        rows = []
        for topic, same in itertools.groupby(self.changes, key=lambda change: change.topic):
            of_topic = list(same)
            for change in of_topic[:MOST_ROWS_OF_A_TOPIC]:
                rows.append([topic, change.what, str(change.before), str(change.after), change.place])
            if left_out := len(of_topic[MOST_ROWS_OF_A_TOPIC:]):
                rows.append([topic, f"and {left_out} more", "", "", ""])
        return rows

    def text(self, timings: bool = True) -> str:
        totals = [
            [figure.measure.name, figure.measure.show(figure.before), figure.measure.show(figure.after)]
            for figure in self.figures
            if timings or not figure.measure.timed
        ]
        lines = [*text_table([["", "before", "after"], *totals]), ""]
        if self.edit:
            lines += [*self.edit[: 2 * MOST_ROWS_OF_A_TOPIC], ""]
        table = text_table([["changed", "", "before", "after", "line"], *self._rows()])
        return joined(lines + (table if self.changes else [UNCHANGED]))

    def html(self) -> str:
        page = template("diff.html")
        return printable(page.render(diff=self, rows=self._rows(), most=2 * MOST_ROWS_OF_A_TOPIC, unchanged=UNCHANGED))
