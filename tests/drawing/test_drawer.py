import inspect
import types
from xml.etree import ElementTree

import pytest
import torch
from torch import fx, nn
from torch.fx.passes import graph_drawer
from torch.fx.passes.shape_prop import ShapeProp

import explorer
from compiler.records.errors import ReportError
from tests.sample_reports import HOSTILE, clean_history, report_of


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.subgraph = nn.Linear(4, 4)
        self.edge = nn.Parameter(torch.ones(4, 4))

    def forward(self, node):
        return torch.einsum("ij,jk->ik", self.subgraph(node), self.edge).clamp(min=0.5)


def traced():
    module = fx.symbolic_trace(Net())
    ShapeProp(module).propagate(torch.ones(2, 4))
    return module


def image(drawer):
    """The texts of each node and cluster, by id, as Graphviz drew them."""
    root = ElementTree.fromstring(drawer.get_dot_graph().create_svg())
    groups = (group for group in root.iterfind(".//{*}g") if group.get("class") in ("node", "cluster"))
    return {group.get("id"): [text.text for text in group.iterfind(".//{*}text")] for group in groups}


def test_it_is_the_stock_class_with_the_stock_arguments():
    assert issubclass(explorer.FxGraphDrawer, graph_drawer.FxGraphDrawer)
    assert inspect.signature(explorer.FxGraphDrawer) == inspect.signature(graph_drawer.FxGraphDrawer)


@pytest.mark.parametrize("shape", [None, "record", "Mrecord", "box", "ellipse"])
def test_keywords_as_names_and_an_einsum_are_drawn_with_no_system_graphviz(shape, monkeypatch):
    monkeypatch.setenv("PATH", "")
    drawer = explorer.FxGraphDrawer(traced(), "graph", dot_graph_shape=shape)
    nodes = image(drawer)
    assert {"node", "subgraph", "edge", "subgraph.weight", "subgraph.bias", "einsum", "clamp", "output"} == set(nodes)
    assert nodes["einsum"] == ["einsum", "f32[2, 4]", "%einsum", "'ij,jk->ik'"]
    assert drawer.get_dot_graph().get_node("clamp")[0].get_shape() == (shape or "record")


def test_the_stock_options_take_effect():
    def drawn(**options):
        return image(explorer.FxGraphDrawer(traced(), "net", **options))

    assert "edge" not in drawn(ignore_getattr=True)
    assert "subgraph.weight" not in drawn(ignore_parameters_and_buffers=True)
    assert drawn(skip_node_names_in_args=False)["clamp"][-1] == "einsum, min=0.5"
    relu = fx.symbolic_trace(lambda x: nn.functional.leaky_relu(x, 0.5))
    assert "negative_slope=0.5" in image(explorer.FxGraphDrawer(relu, "f", normalize_args=True))["leaky_relu"][-1]
    list(relu.graph.nodes)[1].stack_trace = '  File "/project/net.py", line 7, in f\n    leaky_relu(x)\n'
    assert image(explorer.FxGraphDrawer(relu, "f", parse_stack_trace=True))["leaky_relu"][-1] == "net.py:7"


def test_buffers_of_many_nodes_become_clusters():
    module = traced()
    for node in module.graph.nodes:
        if node.name in ("einsum", "clamp"):
            node.meta["buf_meta"] = types.SimpleNamespace(name="buf0", n_origin=2)
    assert ["buf0"] in image(explorer.FxGraphDrawer(module, "net")).values()


def test_a_nested_graph_module_has_its_own_picture():
    graph = fx.Graph()
    graph.output(graph.call_module("inner", (graph.placeholder("x"),)))
    drawer = explorer.FxGraphDrawer(fx.GraphModule({"inner": traced()}, graph), "outer")
    assert drawer.get_submod_dot_graph("inner").get_node("einsum")


@pytest.mark.parametrize("shape", ["box", "record"])
@pytest.mark.parametrize("text", [*HOSTILE.split(), "a:b", "<b>", "ends\\", "\x00\x1b"])
def test_any_name_stays_text(text, shape):
    rows = [row for row in report_of(clean_history(text=text)).table("nodes") if row["stage"] == "captured"]
    drawer = explorer.FxGraphDrawer.from_nodes(rows, text, dot_graph_shape=shape)
    texts = list(image(drawer).values())
    assert len(texts) == 8
    assert [("block" + text).replace("\x00\x1b", "\ufffd\ufffd")] in texts
    assert len(drawer.layout()["edges"]) == 6


def test_rows_of_several_stages_are_refused():
    with pytest.raises(ReportError, match="2 graphs or stages"):
        explorer.FxGraphDrawer.from_nodes(report_of(clean_history()).table("nodes"))
