"""Each recompile gets all of its causes. Its advice is followed as it is printed, and then its finding is gone."""

import re

import pytest
import torch

import compiler
import explorer
from explorer.analysis.findings import rank_all
from explorer.analysis.snapshot import snapshots
from explorer.widgets.actions import act
from tests.notebook_shell import open_notebook

SETUP = """
import dataclasses
@dataclasses.dataclass
class Batch:
    x: torch.Tensor
class Net(nn.Module):
    temperature = 1.0
    def forward(self, x):
        return (x / self.temperature).softmax(-1)
def pair(x, y):
    return (x - y).square()
def broken(x):
    y = x.sin()
    print(end="")
    return y.cos()
def lookup(x):
    return x + table.sum()
def unpack(batch):
    return batch.x + 1
def scaled(x, factor):
    return x * factor
def unrolled(x):
    return sum(x[row] for row in range(len(x)))
net = Net()
"""
LOOP = "for n in (4, 5, 6):\n    images = table = torch.ones(n, 3)\n    b = Batch(images)\n    # before\n    {}\n"


@pytest.fixture
def notebook():
    with open_notebook() as notebook:
        notebook.run(SETUP)
        yield notebook


def recompiles(report):
    return [each for each in rank_all(snapshots(report), everything=True) if each.kind == "recompile"]


def code_in(finding):
    return re.findall("`(.*?)`", finding.advice)


@pytest.mark.parametrize("flags", ["", "--static"])
@pytest.mark.parametrize(
    "call", ["net(images)", "pair(images, images + 1)", "broken(images)", "unpack(b)", "scaled(torch.ones(2), n / 2)"]
)
def test_in_a_cell_it_is_a_flag(notebook, call, flags):
    report = notebook.compile(LOOP.format(call), f"--backend eager {flags}")
    (finding,) = recompiles(report)
    promised = act(report.histories[0], "replay", finding.subject["fix"])["after"]
    flag = next(code for code in code_in(finding) if code.startswith("--") and code != flags)
    fixed = notebook.compile(LOOP.format(call), f"--backend eager {flag}")
    assert not recompiles(fixed) and fixed.table("models")[0]["compilations"] == promised


def test_top_level_statements_take_the_flag_too(notebook):
    def run(flags):
        for rows in (4, 5):
            notebook.run(f"x = torch.ones({rows}, 3)")
            report = notebook.compile("y = x.sin() + 1", f"--backend eager {flags}")
        return report

    report = run("")
    (finding,) = recompiles(report)
    assert act(report.histories[0], "replay", finding.subject["fix"]) == {"before": 2, "after": 1}
    assert not recompiles(run(code_in(finding)[0]))


def test_a_global_gets_code_that_runs_with_nothing_imported(notebook):
    cell = LOOP.format("lookup(torch.ones(2))")
    (finding,) = recompiles(notebook.compile(cell, "--backend eager"))
    notebook.run("del compiler\n%reload_ext explorer")
    assert not recompiles(notebook.compile(cell.replace("# before", code_in(finding)[0]), "--backend eager"))


def test_a_size_and_an_attribute_that_change_together_are_two_causes(notebook):
    cell = LOOP.format("net(images)")
    size, attribute = recompiles(
        notebook.compile(cell.replace("# before", "net.temperature = n / 8"), "--backend eager")
    )
    assert (size.title, attribute.title) == ("x.shape[0] changed: 4 → 5", "self.temperature changed: 0.5 → 0.625")
    (code,) = code_in(attribute)
    assert code == "net.temperature = torch.tensor(0.625)"
    fixed = cell.replace("# before", code.replace("0.625", "n / 8"))
    assert not recompiles(notebook.compile(fixed, f"--backend eager {code_in(size)[0]}"))


@pytest.mark.parametrize("call", ["net(images)", "pair(images, table)", "broken(images)", "unpack(b)"])
def test_in_a_script_it_is_python_with_the_callers_names(notebook, call):
    name, _, arguments = call.partition("(")
    loop = LOOP.format(f"fast({arguments}")
    notebook.run(f"fast = compiler.compile({name}, backend='eager')\n{loop}")
    (finding,) = explorer.findings(notebook["fast"])[:1]
    assert len(code_in(finding)) == (1 if name == "broken" else 2)
    for code in code_in(finding):
        is_mark = "mark_dynamic" in code
        made = f"compiler.compile({name}, backend='eager')" if is_mark else code
        notebook.run(f"fast = {made}\n{loop.replace('# before', code) if is_mark else loop}")
        assert "recompile" not in [each.kind for each in explorer.findings(notebook["fast"])]


@pytest.mark.parametrize(
    ("call", "words"), [("unrolled(images)", "for a loop"), ("net(images[: 1 + n % 2])", "0 or 1")]
)
def test_nothing_dynamic_is_advised_where_it_would_not_help(notebook, call, words):
    finding = recompiles(notebook.compile(LOOP.format(call), "--backend eager"))[0]
    assert words in finding.advice and finding.subject["fix"] is None


@pytest.mark.parametrize("change", ["images.double()", "images.t().contiguous().t()"])
def test_a_dtype_or_a_layout_gets_its_conversion(notebook, change):
    cell = f"images = torch.ones(4, 3)\nfor images in (images, {change}):\n    # before\n    net(images)"
    (finding,) = recompiles(notebook.compile(cell, "--backend eager"))
    notebook.run("net = Net()")
    assert not recompiles(notebook.compile(cell.replace("# before", code_in(finding)[0]), "--backend eager"))


def test_no_tensor_is_advised_for_a_number_that_an_op_takes_only_as_one(notebook):
    notebook.run("act = nn.LeakyReLU()")
    cell = "for act.negative_slope in (0.1, 0.2):\n    act(torch.ones(2))"
    (finding,) = recompiles(notebook.compile(cell, "--backend eager"))
    assert "tensor" not in finding.advice


def test_calls_past_the_limit_are_compiled_with_either_flag_that_is_advised(notebook):
    def uncompiled(flags):
        report = notebook.compile(LOOP.format("net(images)"), f"--backend eager {flags}")
        return [each for each in rank_all(snapshots(report), everything=True) if each.kind == "uncompiled"]

    with pytest.warns(compiler.CompilerWarning):
        (finding,) = uncompiled("--static --recompile-limit 1")
    dynamic, limit = code_in(finding)
    assert not uncompiled(f"{dynamic} --recompile-limit 1") and not uncompiled(f"--static {limit} 3")


def test_generate_needs_only_the_recompile_that_is_expected(notebook):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    notebook.shell.user_ns["llama"] = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=9, **sizes)
    ).eval()
    notebook.shell.user_ns["ids"] = torch.ones(1, 9, dtype=torch.long)
    report = notebook.compile(
        "llama.generate(ids, min_new_tokens=4, max_new_tokens=4, do_sample=False)", "--backend eager"
    )
    assert report.table("models")[0]["compilations"] == 2 and not recompiles(report)


def test_a_growing_cache_is_blamed_on_the_cache(notebook):
    notebook.run("""
        def attend(x, cache):
            keys = x if cache is None else torch.cat([cache, x], 1)
            return (x @ keys.mT).softmax(-1) @ keys, keys
        prompt, token = torch.randn(1, 9, 4), torch.randn(1, 1, 4)
    """)
    cell = "cache = None\nfor x in (prompt, token, token, token):\n    y, cache = attend(x, cache)"
    report = notebook.compile(cell, "--backend eager")
    (first,) = recompiles(report)
    assert "cache" in first.title and "grows: 9 → 10" in first.title and first.cost == "2 recompiles"
    promised = act(report.histories[0], "replay", first.subject["fix"])
    fixed = notebook.compile(cell, f"--backend eager {code_in(first)[0]}")
    assert promised == {"before": 3, "after": 2} and fixed.table("models")[0]["compilations"] == 2
    assert not recompiles(fixed)


def test_an_attribute_that_the_first_call_sets_is_set_before_it(notebook):
    notebook.run("""
        class Lazy(nn.Module):
            def __init__(self):
                super().__init__()
                self.task = None
            def forward(self, x):
                if self.task is None:
                    self.task = "regression"
                return x + len(self.task)
        model = Lazy()
    """)
    cell = "for _ in range(3):\n    model(torch.ones(2))"
    (finding,) = recompiles(notebook.compile(cell, "--backend eager"))
    notebook.run(f"model = Lazy()\n{code_in(finding)[0]}")
    assert notebook.compile(cell, "--backend eager").table("models")[0]["compilations"] == 1


def test_an_edit_is_explained_but_is_no_finding(notebook):
    notebook.run("def outer(x):\n    return pair(x, x)")
    notebook.compile("outer(torch.ones(2))", "--backend eager")
    notebook.run("def pair(x, y):\n    return x * y")
    report = notebook.compile("outer(torch.ones(2))", "--backend eager")
    assert report.table("recompiles") and not recompiles(report)
