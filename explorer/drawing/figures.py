"""The plotly figures of one callable: its calls over time, a roofline, and live memory.

They are plain dicts, which `plotly.graph_objects.Figure` takes: building that class costs more than most compiles.
They set no background or text colour, so they suit both themes.
"""

import html
import math
from collections.abc import Callable
from typing import Any

from compiler.records.tables import Row
from explorer.analysis.snapshot import Snapshot, launched
from explorer.analysis.wording import duration, shortened, size

Figure = dict[str, Any]

_OUTCOME_COLOURS = {"hit": "#2da06a", "compile": "#e5832a", "uncompiled": "#d9485f"}
_BLUE = "#4c82f0"
_GREY = "#8c96a5"
_MOST_MEMORY_GRAPHS = 8


def timeline(model: Snapshot) -> Figure | None:
    """A mark for each recent call, as high as it took. Its custom data is the compilation that it ran."""
    calls = model["calls"]
    if not calls:
        return None
    timed = all((call["seconds"] or 0) > 0 for call in calls)
    traces = []
    for outcome, colour in _OUTCOME_COLOURS.items():
        if rows := [call for call in calls if call["outcome"] == outcome]:
            traces.append(
                {
                    "type": "scatter",
                    "mode": "markers",
                    "name": f"{outcome} ({len(rows)})",
                    "x": [call["call"] for call in rows],
                    "y": [call["seconds"] if timed else outcome for call in rows],
                    "customdata": [call["compilation"] for call in rows],
                    "text": [_call_text(call) for call in rows],
                    "hoverinfo": "text",
                    "marker": _call_marker(outcome, colour, crowded=len(rows) > 100),
                }
            )
    time_axis = (
        _decades([call["seconds"] for call in calls], "time of the call", "s") if timed else {"type": "category"}
    )
    call_axis = _titled("call") | ({"dtick": 1} if len(calls) <= 20 else {"tickformat": ",d"})
    return {"data": traces, "layout": _layout(call_axis, time_axis)}


def _call_marker(outcome: str, colour: str, crowded: bool) -> dict[str, Any]:
    symbol = {"hit": "circle", "compile": "diamond", "uncompiled": "x"}[outcome]
    return {"color": colour, "symbol": symbol, "size": 5 if crowded else 10}


def _call_text(call: Row) -> str:
    signature = _plain(shortened(str(call["signature"] or ""), 90))
    return f"call {call['call']}: {call['outcome']}, {duration(call['seconds'])}<br>{signature}"


def roofline(model: Snapshot) -> Figure | None:
    """Timed kernels under the limits that the benchmark measured. Custom data is [graph, name, target]."""
    kernels = [
        row for row in model["kernels"] if all((row.get(need) or 0) > 0 for need in ("seconds", "bytes", "flops"))
    ]
    if not kernels:
        return None
    intensities = [kernel["flops"] / kernel["bytes"] for kernel in kernels]
    longest = max(launched(kernel, "seconds") for kernel in kernels)
    traces: list[dict[str, Any]] = [
        {
            "type": "scatter",
            "mode": "markers",
            "name": "kernels, sized by time",
            "x": intensities,
            "y": [kernel["flops"] / kernel["seconds"] for kernel in kernels],
            "customdata": [[kernel["graph"], kernel["name"], kernel["target"]] for kernel in kernels],
            "text": [_kernel_text(kernel) for kernel in kernels],
            "hoverinfo": "text",
            "marker": {
                "color": _BLUE,
                "opacity": 0.75,
                "size": [8 + 14 * (launched(kernel, "seconds") / longest) ** 0.5 for kernel in kernels],
            },
        }
    ]
    bandwidth, peak = model.timing("bandwidth"), model.timing("peak_flops")
    if bandwidth and peak:
        ridge = peak / bandwidth
        corners = [min(*intensities, ridge) / 3, ridge, max(*intensities, ridge) * 3]
        traces.append(
            {
                "type": "scatter",
                "mode": "lines",
                "name": f"this machine: {size(bandwidth)}/s from memory, {peak / 1e9:.0f} GFLOP/s",
                "x": corners,
                "y": [min(peak, intensity * bandwidth) for intensity in corners],
                "line": {"color": _GREY, "width": 2},
                "hoverinfo": "name",
            }
        )
    across = {"type": "log", "dtick": 1, **_titled("FLOP per byte")}
    return {"data": traces, "layout": _layout(across, _decades([y for trace in traces for y in trace["y"]], "FLOP/s"))}


def _kernel_text(kernel: Row) -> str:
    rate = size(kernel["bytes"] / kernel["seconds"])
    return f"{_plain(str(kernel['name']))}<br>{duration(kernel['seconds'])}, {rate}/s"


def memory(model: Snapshot) -> Figure | None:
    """Bytes alive after each step of the latest graphs. Custom data is [graph, the step's label]."""
    by_graph: dict[int | None, list[Row]] = {}
    for row in model["memory"]:
        by_graph.setdefault(row["graph"], []).append(row)
    if not by_graph:
        return None
    graphs = {graph["graph"]: graph for graph in model["graphs"]}
    traces = []
    for graph, rows in list(by_graph.items())[-_MOST_MEMORY_GRAPHS:]:
        phase, forward = (graphs.get(graph, {}).get(column) for column in ("phase", "forward"))
        start = len(by_graph.get(forward, ())) if phase == "backward" else 0
        steps = [*rows, rows[-1]]  # the last step lasts as long as the others
        traces.append(
            {
                "type": "scatter",
                "mode": "lines",
                "fill": "tozeroy",
                "line": {"shape": "hv", "width": 1.5},
                "name": _plain(f"graph {graph}, {phase}: peak {size(max(row['bytes'] or 0 for row in rows))}"),
                "x": list(range(start, start + len(steps))),
                "y": [row["bytes"] for row in steps],
                "customdata": [[graph, row["label"]] for row in steps],
                "text": [f"{_plain(row['label'] or '')}<br>{size(row['bytes'])}" for row in steps],
                "hoverinfo": "text",
            }
        )
    bytes_axis = {"exponentformat": "SI", "ticksuffix": "B", "rangemode": "tozero", **_titled("bytes alive")}
    layout = _layout(_titled("kernel or library call, in order"), bytes_axis)
    return {"data": traces, "layout": layout | {"colorway": [_BLUE, *_OUTCOME_COLOURS.values()]}}


FIGURES: dict[str, Callable[[Snapshot], Figure | None]] = {"timeline": timeline, "roofline": roofline, "memory": memory}


def _titled(text: str) -> dict[str, Any]:
    return {"title": {"text": text, "standoff": 8, "font": {"size": 11}}}


def _decades(values: list[float], title: str, unit: str = "") -> dict[str, Any]:
    """A logarithmic axis over whole powers of ten, so that it always has two labels."""
    span = [math.floor(math.log10(min(values))) - 0.1, math.ceil(math.log10(max(values))) + 0.1]
    return {
        "type": "log",
        "range": span,
        "dtick": 1,
        "exponentformat": "SI",
        "minexponent": 0,
        "ticksuffix": unit,
        **_titled(title),
    }


def _layout(x_axis: dict[str, Any], y_axis: dict[str, Any]) -> dict[str, Any]:
    quiet = {"gridcolor": "rgba(140, 150, 165, 0.2)", "zeroline": False, "automargin": True, "ticklabelstandoff": 4}
    return {
        "xaxis": quiet | x_axis,
        "yaxis": quiet | y_axis,
        "height": 240,
        "margin": {"l": 10, "r": 16, "t": 30, "b": 10},
        "showlegend": True,
        "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom"},
        "hovermode": "closest",
        "paper_bgcolor": "rgba(0, 0, 0, 0)",
        "plot_bgcolor": "rgba(0, 0, 0, 0)",
    }


def _plain(text: str) -> str:
    """plotly reads tags and links in its labels."""
    return html.escape(text, quote=False)
