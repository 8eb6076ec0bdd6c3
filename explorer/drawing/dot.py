"""A picture as a pydot graph. Every name and label stays text, and writing an image needs no system Graphviz."""

import contextlib
import html
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import pydot

from explorer.analysis.wording import printable
from explorer.drawing.layout import render
from explorer.drawing.picture import Box, Picture

_FILLS = {"input": "#e6f1fd", "output": "#e5f6ec", "port": "#f6f7f9", "kernel": "#fdf1df"}
_GROUP_FILL = "#efecfc"
_LINE = "#8c96a5"
_FONT = "Helvetica"
_STDERR = 2


class Dot(pydot.Dot):
    """`write_svg`, `create_png` and their kin run the bundled Graphviz."""

    def create(self, prog: Any = None, format: str = "ps", encoding: str | None = None) -> Any:
        """The image, as bytes."""
        if isinstance(prog, list | tuple):  # a command line, which only a program can take
            return super().create(prog, format, encoding)
        with _without_font_warnings():
            return render(self.to_string(), format, prog or self.prog)


@contextlib.contextmanager
def _without_font_warnings() -> Iterator[None]:
    """The bundled fontconfig is older than a system's settings, and says so from C, on the standard error stream."""
    with tempfile.TemporaryFile() as caught:
        original = os.dup(_STDERR)
        os.dup2(caught.fileno(), _STDERR)
        try:
            yield
        finally:
            os.dup2(original, _STDERR)
            os.close(original)
            caught.seek(0)
            os.write(_STDERR, b"".join(line for line in caught if not line.startswith(b"Fontconfig warning")))


def to_dot(picture: Picture, name: str, shape: str) -> Dot:
    graph = Dot(_quoted(name), rankdir="TB", ranksep="0.3", fontname=_FONT, fontsize="11", labeljust="l")
    graph.set_node_defaults(style='"filled,rounded"', fillcolor="white", color=_LINE, fontname=_FONT, fontsize="11")
    graph.set_edge_defaults(color=_LINE, arrowsize="0.6")
    clusters: list[Any] = [
        pydot.Cluster(str(index), label=f"<{_text(frame.title)}>", style="rounded", color=_LINE)
        for index, frame in enumerate(picture.frames)
    ]
    for frame, cluster in zip(picture.frames, clusters):
        (graph if frame.parent is None else clusters[frame.parent]).add_subgraph(cluster)
    names = [_node_name(box.name) for box in picture.boxes]
    for box, node_name in zip(picture.boxes, names):
        node = pydot.Node(node_name, id=node_name, label=_label(box), shape=shape)
        if box.kind != "op":
            node.set("fillcolor", _FILLS.get(box.kind, _GROUP_FILL))
        (graph if box.frame is None else clusters[box.frame]).add_node(node)
    for tail, head in picture.edges:
        graph.add_edge(pydot.Edge(names[tail], names[head]))
    return graph


def _node_name(name: str) -> str:
    """Plain names stay bare, so that `get_node(name)` finds them."""
    is_keyword = name.lower() in ("graph", "digraph", "subgraph", "node", "edge", "strict")
    return name if name.isidentifier() and name.isascii() and not is_keyword else _quoted(name)


def _quoted(text: str) -> str:
    return '"' + " ".join(printable(text).split()).replace("\\", "\\\\").replace('"', '\\"') + '"'


def _text(text: str) -> str:
    """Inside an HTML-like label Graphviz still expands `\\N`, and record shapes still look for fields."""
    escaped = html.escape(" ".join(printable(text).split())).replace("\\", "\\\\")
    return escaped.translate({ord(mark): f"&#{ord(mark)};" for mark in "|{}[]"}) or " "


def _label(box: Box) -> str:
    far = [f"{count} far {end}" for count, end in ((box.far_inputs, "in"), (box.far_outputs, "out")) if count]
    lines = [line for line in (box.detail, *box.notes, ", ".join(far)) if line]
    small = "".join(f'<br/><font point-size="9" color="#57606a">{_text(line)}</font>' for line in lines)
    return f"<<b>{_text(box.title)}</b>{small}>"
