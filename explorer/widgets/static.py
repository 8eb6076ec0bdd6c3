"""What the static views share. They run no script, so they show with no kernel, on GitHub and in a terminal."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from explorer.analysis.wording import printable


class StaticView:
    """`str` and `print` give the text with timings. A notebook keeps it without, so that a rerun compares equal."""

    def text(self, timings: bool = True) -> str:
        raise NotImplementedError

    def html(self) -> str:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        return self.html()

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/plain": self.text(timings=not in_kernel()), "text/html": self.html()}


def in_kernel() -> bool:
    """Whether output goes to a notebook, and not to a terminal."""
    from IPython import get_ipython

    return getattr(get_ipython(), "kernel", None) is not None


@functools.cache
def template(name: str) -> jinja2.Template:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.get_template(name)


def text_table(rows: Sequence[Sequence[str]], indent: str = "") -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return [indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows]


def joined(lines: Sequence[str]) -> str:
    return printable("\n".join(lines))
