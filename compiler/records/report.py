"""A report: the histories of some compiled callables, read as tables."""

from collections.abc import Iterable

from compiler.records.history import History
from compiler.records.tables import Row, columns_of


class Report:
    """Plain data. A live report grows as its callables are called."""

    def __init__(self, histories: Iterable[History] = ()) -> None:
        self.histories = list(histories)

    def table(self, name: str) -> list[Row]:
        """The rows of one table, as new dicts."""
        columns_of(name)
        return [row for history in self.histories for row in history.rows(name)]
