"""Results as Markdown on the terminal, and as CSV."""

import csv
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class Table:
    """One row for each workload. A column whose name starts with "vs" holds ratios, above 1 where we are better."""

    name: str
    rows: list[dict[str, Any]] = field(default_factory=list)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows for column in row))

    def geometric_means(self) -> dict[str, Any]:
        ratios = {column: [row[column] for row in self.rows if row.get(column)] for column in self.columns}
        return {column: statistics.geometric_mean(each) for column, each in ratios.items() if column.startswith("vs")}

    def markdown(self) -> str:
        rows, columns = list(self.rows), self.columns
        if len(rows) > 1 and (means := self.geometric_means()):
            rows.append({columns[0]: "**geometric mean**", **means})
        lines = [
            columns,
            ["---", *["---:"] * (len(columns) - 1)],
            *([_cell(row.get(c)) for c in columns] for row in rows),
        ]
        return f"### {self.name}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)

    def write_csv(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / f"{self.name.lower().replace(' ', '_')}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, self.columns)
            writer.writeheader()
            writer.writerows(self.rows)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"
    return "" if value is None else str(value)
