"""How long the explorer takes to open a graph of 3,000 nodes in JupyterLab, and how much a cell saves for GPT-2.

The time runs from starting a cell that holds `explorer.show(report)` until the graph is on the screen. It leaves out
the compile, and the first import of the widgets.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

from tests.browser.lab import chromium, jupyterlab

MOST_SECONDS = 2.0
MOST_BYTES = 300_000

SETUP = """
%load_ext explorer
import torch, compiler, explorer
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

def flat(x):
    first = x
    for _ in range(1500):
        x = x.sin() + first
    return x

def report_of(model, x):
    fast = compiler.compile(model)
    with torch.no_grad():
        fast(x)
    compiler.report(fast).table("kernels")  # their registers are read from assembly, which is part of the build
    return compiler.report(fast)

layers = nn.Sequential(*(nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64), nn.GELU()) for _ in range(340)))
reports = {"layers": report_of(layers, torch.randn(8, 64)), "flat": report_of(flat, torch.randn(8, 64))}
gpt2 = GPT2LMHeadModel(GPT2Config(use_cache=False)).eval()
explorer.show(report_of(nn.Tanh(), torch.randn(8)))
"""
OPEN = """
print(sum(row["stage"] == "scheduled" for row in reports[{0!r}].table("nodes")), end="")
"""
GPT2 = """
%%compile
with torch.no_grad():
    logits = gpt2(torch.randint(50257, (1, 128))).logits
"""
GRAPHS = {"layers": "340 like layers", "flat": "one function with no modules"}


def main() -> int:
    cells = [cell for name in GRAPHS for cell in (OPEN.format(name), f"explorer.show(reports[{name!r}])")]
    misses = 0
    with chromium() as browser, tempfile.TemporaryDirectory() as home, jupyterlab(browser, Path(home)) as lab:
        path = lab.write("speed.ipynb", SETUP, *cells, GPT2)
        with lab.open("speed.ipynb") as notebook:
            notebook.run(0).locator(".cx-box").first.wait_for()
            for position, words in enumerate(GRAPHS.values()):
                nodes = int(notebook.run(1 + 2 * position).locator(".jp-OutputArea-output").inner_text())
                started = time.perf_counter()
                notebook.run(2 + 2 * position).locator(".cx-box").first.wait_for()
                seconds = time.perf_counter() - started
                misses += seconds > MOST_SECONDS
                print(f"{nodes:,} nodes, {words}: opens in {seconds:.2f} s (limit {MOST_SECONDS:.0f} s)")
            notebook.run(len(cells) + 1)
            notebook.save()
        saved = len(json.dumps(json.loads(path.read_text(encoding="utf-8"))["cells"][-1]["outputs"], indent=1))
    print(f"GPT-2 with 12 layers: the cell saves {saved / 1e3:.0f} kB (limit {MOST_BYTES / 1e3:.0f} kB)")
    return int(misses > 0 or saved > MOST_BYTES)


if __name__ == "__main__":
    sys.exit(main())
