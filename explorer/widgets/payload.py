"""The JSON that the views start from: gzipped parts, and plain marks and totals for the JupyterLab extension."""

import base64
import json
import math
import zlib
from collections.abc import Iterable
from typing import Any

from compiler.records.errors import ToolchainError
from explorer.analysis.snapshot import Snapshot, launched
from explorer.analysis.wording import duration, shortened
from explorer.widgets.parts import Key, Parts

MIME_TYPE = "application/vnd.compile-explorer.v1+json"
FORMAT = 1

# A cell's saved output stays under 300 kB: this grows by a third as base64, and the marks and the summary add to it.
CELL_BUDGET_BYTES = 180_000
MOST_MARKS = 60
MOST_MARK_CHARACTERS = 300
# A kernel is hot if it takes this share of the time of all kernels.
HOT_SHARE = 0.2

_GZIP = 16 + zlib.MAX_WBITS


def cell_payload(parts: Parts) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "data": pack(parts, parts.keys_for_a_cell(), CELL_BUDGET_BYTES),
        "marks": _marks(parts)[:MOST_MARKS],
        "history": [_totals(parts, model) for model in parts.models[:MOST_MARKS]],
    }


def page_payload(parts: Parts) -> dict[str, Any]:
    return {"format": FORMAT, "data": pack(parts, parts.keys_for_a_page())}


def pack(parts: Parts, keys: Iterable[Key], budget: float = math.inf) -> str:
    """A line of JSON, `[key, part]`, for each part that still fits the budget, gzipped and in base64."""
    stream = zlib.compressobj(wbits=_GZIP)
    packed = bytearray()
    for key in {json.dumps(key): key for key in keys}.values():
        try:
            line = json.dumps([key, parts.get(key)], separators=(",", ":")) + "\n"
        except ToolchainError:  # no layout engine; the view that asks for the part says so
            continue
        trial = stream.copy()
        chunk = trial.compress(line.encode()) + trial.flush(zlib.Z_SYNC_FLUSH)
        if len(packed) + len(chunk) <= budget:
            stream = trial
            packed += chunk
    return base64.b64encode(packed + stream.flush()).decode()


def _marks(parts: Parts) -> list[dict[str, Any]]:
    marks = [
        (finding.kind, finding.file, finding.line, finding.code, f"{finding.title} ({finding.cost}). {finding.advice}")
        for finding in parts.findings
    ]
    for model in parts.models:
        timed = [(launched(kernel, "seconds"), kernel) for kernel in model.kernels if kernel["seconds"]]
        whole = sum(seconds for seconds, _ in timed)
        for seconds, kernel in timed:
            text = f"Kernel {kernel['name']} takes {duration(seconds)}, {seconds / whole:.0%} of the time in kernels."
            lines = kernel["lines"] or () if seconds >= HOT_SHARE * whole else ()
            marks += [("hot", file, line, model.code(file, line), text) for file, line, *_ in lines]
    return [
        {"kind": kind, "file": file, "line": line}
        | {"code": code[:MOST_MARK_CHARACTERS], "text": shortened(text, MOST_MARK_CHARACTERS)}
        for kind, file, line, code, text in marks
        if file and line
    ]


def _totals(parts: Parts, model: Snapshot) -> dict[str, Any]:
    history = model.history
    return {
        "model": history.model,
        "version": history.version,
        "engine": history.engine,
        **{column: model.figure(column) for column in ("calls", "compilations", "compile_seconds")},
        "graphs": len(model["graphs"]),
        "kernels": model.kernel_count,
        "breaks": len(model["breaks"]),
        "top": next((finding.title for finding in parts.findings if finding.position == model.position), None),
    }
