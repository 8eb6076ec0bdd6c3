"""The explorer under real `%%compile` cells, in a real JupyterLab with a live kernel. The tests share one notebook."""

import json

import pytest
from playwright.sync_api import expect

from tests.browser.views import TABS, downloaded, open_tab, settle

pytestmark = pytest.mark.browser

MODEL = """
%load_ext explorer
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64), nn.Tanh()) for _ in range(4)))

    def forward(self, x):
        x = self.blocks(x)
        return (x.sin() * 2).softmax(-1)

def logged(x):
    y = x.cos() + 1
    print("shape", y.shape)
    return y.sum()

net = Net()
"""
RECOMPILING = """
%%compile --static
with torch.no_grad():
    for batch in (16, 17, 18):
        net(torch.randn(batch, 64))
"""
BREAKING = """
%%compile
logged(torch.randn(8, requires_grad=True)).backward()
"""
SLOW = """
import time, compiler
from explorer.widgets.progress import Progress

def slow_backend(graph, inputs):
    time.sleep(3)
    return graph

with Progress():
    compiler.compile(lambda x: x + 1, backend=slow_backend)(torch.ones(1))
"""


@pytest.fixture(scope="module")
def opened(lab):
    lab.write("views.ipynb", MODEL, RECOMPILING, BREAKING, SLOW)
    with lab.open("views.ipynb") as notebook:
        for index in range(3):
            notebook.run(index)
        yield notebook


@pytest.fixture
def notebook(opened):
    yield opened
    assert opened.errors == []
    assert opened.foreign_requests == []


def test_every_view_opens_in_both_themes(notebook):
    for scheme in ("dark", "light"):
        notebook.page.emulate_media(color_scheme=scheme)
        notebook.page.wait_for_selector("#jupyterlab-splash", state="detached")
        for cell in (notebook.cell(1), notebook.cell(2)):
            expect(cell.locator(".cx")).to_have_attribute("data-theme", scheme)
        for tab in TABS:
            open_tab(notebook.cell(1 if scheme == "dark" else 2), tab)


def test_the_summary_is_shown_once_with_the_cell_s_line(notebook):
    expect(notebook.cell(2).locator(".cx-summary")).to_have_count(1)
    expect(notebook.cell(2).locator(".cx-summary li").first).to_contain_text('In[1]:16\u2002print("shape", y.shape)')
    open_tab(notebook.cell(2), "Breaks")
    expect(notebook.cell(2).locator(".cx-card")).to_contain_text("in logged")


def test_a_line_lights_its_nodes_and_its_kernel_s_code(notebook):
    cell = notebook.cell(1)
    open_tab(cell, "Explore")
    cell.locator(".cx-source .cx-line", has_text="softmax").click()
    expect(cell.locator(".cx-box.cx-lit[data-title=sin]")).to_be_visible()
    expect(cell.locator(".cx-listing .cx-lit").first).to_be_visible()
    expect(cell.locator(".cx-slice.cx-lit")).to_contain_text("sin")


def test_the_kernel_draws_what_the_cell_did_not_save(notebook):
    cell = notebook.cell(1)
    open_tab(cell, "Explore")
    cell.get_by_role("button", name="captured").click()
    cell.locator(".cx-is-repeat .cx-opener").click()
    expect(cell.locator(".cx-trail")).to_contain_text("blocks.1 … blocks.3")
    cell.get_by_role("button", name="assembly").click()
    expect(cell.locator(".cx-listing .cx-line").first).to_have_text("1fused_tanh_sin_mul_softmax:")
    open_tab(cell, "Tables")
    assert json.loads(downloaded(notebook.page, "Report as JSON", cell))["histories"][0]["model"] == "Net"


def test_a_fix_is_verified_by_replay(notebook):
    cell = notebook.cell(1)
    open_tab(cell, "Recompiles")
    expect(cell.locator(".js-plotly-plot .scatterlayer .point")).to_have_count(3)
    cell.get_by_role("button", name="Verify the fix").click()
    expect(cell.locator(".cx-verdict", has_text="verified")).to_contain_text("3 compilations become 1")


def test_fusions_are_questioned_and_tried_otherwise(notebook):
    cell = notebook.cell(1)
    open_tab(cell, "Fusions")
    # The view opens on whichever of the three took longest, and only the second call was kept for timing.
    cell.get_by_label("Graph", exact=True).select_option(index=1)
    answer = cell.locator(".cx-asking .cx-answer")
    cell.get_by_label("First node").fill("addmm")
    cell.get_by_label("Second node").fill("sinn")
    cell.get_by_role("button", name="Why not fused?").click()
    expect(answer).to_contain_text("did you mean 'sin'?")
    cell.get_by_label("Second node").fill("sin")
    cell.get_by_role("button", name="Why not fused?").click()
    expect(answer).to_contain_text("library call")

    group = cell.locator(".cx-disclosure", has=notebook.page.locator(".cx-chip", has_text="sin"))
    group.evaluate("element => { element.open = true }")
    group.get_by_role("button", name="Split").first.click()
    settle(cell)
    expect(answer).to_contain_text("as fast")
    expect(answer.locator(".cx-disclosure")).not_to_have_count(0)


def test_bench_and_check_fill_in_the_summary_and_the_views(notebook):
    cell = notebook.cell(1)
    open_tab(cell, "Kernels")
    cell.get_by_role("button", name="Bench").click()
    settle(cell)
    expect(cell.locator(".cx-summary")).to_contain_text("eager's speed")
    expect(cell.locator("[data-figure=roofline]")).to_contain_text("this machine")
    cell.get_by_role("button", name="Check").click()
    expect(cell.locator(".cx-summary")).to_contain_text("agrees with eager")


def test_a_long_compile_shows_progress_and_then_clears_it(notebook):
    notebook.start(3)
    expect(notebook.cell(3).locator(".cx-progress")).to_contain_text("Compiling")
    expect(notebook.cell(3).locator(".cx-progress")).to_have_count(0)
