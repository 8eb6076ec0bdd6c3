import traceback

import pytest
import torch

from compiler.records.errors import GraphBreakError
from tests.agreement import assert_agrees
from tests.notebook_shell import names


def test_variables_stay_and_the_last_expression_is_shown_above_the_summary(notebook, capsys):
    value = notebook.run("%%compile\ny = model(x)\ny.shape")
    assert value == (4, 8) == notebook["_"]
    assert_agrees(notebook["y"], notebook["model"](notebook["x"]))
    shown = capsys.readouterr().out
    assert shown.index("torch.Size([4, 8])") < shown.index("model")


def test_a_compiled_last_expression_is_shown_unless_a_semicolon_ends_it(notebook):
    assert_agrees(notebook.run("%%compile\n(x + b).sum(1)"), (notebook["x"] + notebook["b"]).sum(1))
    assert notebook.run("%%compile\n(x + b).sum(1);  # quiet") is None


def test_a_direct_call_of_the_magic_returns_the_value(notebook):
    assert notebook.shell.run_cell_magic("compile", "", "model(x).shape") == (4, 8)


def test_nothing_is_rebound_and_plain_cells_stay_eager(notebook):
    notebook.run("def double(t):\n    return t * 2")
    before, code = dict(notebook.shell.user_ns), notebook["double"].__code__
    report = notebook.compile("def later(t):\n    return double(t)\ny = model(double(x))")
    notebook.run("model(x), double(x), later(x)")
    assert [row["calls"] for row in report.table("models")] == [1, 1]
    assert notebook["double"] is before["double"] and notebook["double"].__code__ is code
    assert torch.nn.Module._compiled_call_impl is None
    added = {name for name in notebook.shell.user_ns.keys() - before.keys() if not name.lstrip("_i").isdigit()}
    assert added == {"y", "later", "report"}


def test_a_generator_that_outlives_the_cell_runs_eagerly(notebook):
    report = notebook.compile("def double(t):\n    return t * 2\nlazy = (double(t) for t in [x])")
    assert_agrees(notebook.run("next(lazy)"), notebook["x"] * 2)
    assert names(report) == []


def test_line_magics_and_frame_sensitive_builtins_work(notebook):
    notebook.run("%%compile\nfolder = %pwd\nseen = 'folder' in globals() and eval('folder') == locals()['folder']")
    assert notebook["seen"]


@pytest.mark.parametrize(
    ("failing", "kind"),
    [("z = y @ y", RuntimeError), ("z = model(y[:, :3])", RuntimeError), ("z = 1 / 0", ZeroDivisionError)],
)
def test_an_error_points_at_its_line_and_earlier_variables_survive(notebook, failing, kind):
    result = notebook.attempt(f"%%compile -o report\n\ny = x + b\n{failing}\nafter = 1")
    assert type(result.error_in_exec) is kind
    frames = traceback.extract_tb(result.error_in_exec.__traceback__)
    assert (4, failing) in [(frame.lineno, frame.line) for frame in frames]
    assert not [frame for frame in frames if "/compiler/" in frame.filename or "/explorer/cell/" in frame.filename]
    assert_agrees(notebook["y"], notebook["x"] + notebook["b"])
    assert "after" not in notebook and names(notebook["report"])
    assert torch.nn.Module._compiled_call_impl is None


def test_a_syntax_error_stops_the_cell_before_any_of_it_runs(notebook):
    error = notebook.attempt("%%compile\ny = x + 1\nz = (").error_in_exec
    assert isinstance(error, SyntaxError) and error.lineno == 3
    assert "y" not in notebook


def test_fullgraph_makes_a_break_an_error(notebook):
    result = notebook.attempt("%%compile --fullgraph\ndef noisy(t):\n    print(t)\n    return t + 1\nnoisy(x)")
    assert isinstance(result.error_in_exec, GraphBreakError)


def test_rows_point_at_the_cells_own_lines(notebook):
    report = notebook.compile("scale = 2\ny = x * scale")
    (source,) = report.table("sources")
    assert source["text"].splitlines() == ["%%compile -o report", "scale = 2", "y = x * scale"]
    assert source["label"] == "In[4]"
    assert {row["line"] for row in report.table("nodes") if "mul" in row["op"]} == {3}


def test_unloading_removes_the_magic(notebook):
    notebook.run("%reload_ext explorer")
    assert names(notebook.compile("model(x)")) == ["Sequential"]
    notebook.run("%unload_ext explorer")
    assert notebook.shell.find_cell_magic("compile") is None
