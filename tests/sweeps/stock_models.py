"""`make stock-check`: the stock engine on whole models. Inductor needs minutes for these, so CI leaves them out."""

import re
import subprocess
import sys
from collections import Counter

from tests.notebook_shell import open_notebook


def resnet(notebook):
    """Each recompile is explained against every earlier entry."""
    notebook.run("import torchvision\nmodel = torchvision.models.resnet18().eval()")
    cell = "with torch.no_grad():\n    for batch in range(16, 32):\n        model(torch.randn(batch, 3, 32, 32))"
    report = notebook.compile(cell, "--engine torch --static")
    rows = [row for row in report.table("recompiles") if row["first"]]
    explained = [(row["compilation"], row["entry"], row["guard"], row["expected"], row["actual"]) for row in rows]
    pairs = [(later, earlier) for later in range(8) for earlier in range(later)]
    assert explained == [(new, old, f"x.shape[0] == {16 + old}", 16 + old, 16 + new) for new, old in pairs], explained
    assert Counter(row["outcome"] for row in report.table("calls")) == {"compile": 8, "uncompiled": 8}
    return report


def llama(notebook):
    """Fusions and refusals name ops and lines."""
    notebook.run("from benchmarks.workloads import INFERENCE\nlogits, (ids,) = INFERENCE['llama']()")
    report = notebook.compile("with torch.no_grad():\n    logits(ids)", "--engine torch --bench logits")
    rows = report.table("fusions")
    assert {row["fused"] for row in rows} == {True, False}
    for row in rows:
        assert row["file"] and row["line"] and re.search(r"\w+ \(\w+\.py:\d+\)", row["reason"]), row
        assert not re.search(r"\b(op|buf)\d", f"{row['producer']} {row['consumer']} {row['reason']}"), row
    assert all(row["source"] and row["seconds"] and row["lines"] for row in report.table("kernels"))
    print("Decisions by rule:", dict(Counter(row["rule"] for row in rows)))
    return report


def main(names):
    if not names:
        # Llama runs twice, each time in a new process, so that the second meets warm disk caches.
        for name in ("llama", "llama", "resnet"):
            subprocess.run([sys.executable, "-m", __spec__.name, name], check=True)
    for name in names:
        with open_notebook() as notebook:
            report = {"resnet": resnet, "llama": llama}[name](notebook)
            assert not report.table("notes"), report.table("notes")
            print(f"{name}: passed\n")


if __name__ == "__main__":
    main(sys.argv[1:])
