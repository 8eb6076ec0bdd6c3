"""What the static views share. They run no script, so they show with no kernel, on GitHub and in a terminal."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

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
    environment.filters["prose"] = _prose
    return environment.get_template(name)


def _prose(sentence: str) -> Markup:
    """A sentence of the compiler's, with what it put in backticks as code."""
    pieces = enumerate(re.split(r"`([^`]+)`", str(sentence)))
    return Markup().join(Markup("<code>{}</code>").format(piece) if index % 2 else piece for index, piece in pieces)


def text_table(rows: Sequence[Sequence[str]], indent: str = "") -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return [indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows]


def joined(lines: Sequence[str]) -> str:
    return printable("\n".join(lines))
