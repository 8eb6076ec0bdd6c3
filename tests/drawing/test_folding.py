import itertools

import pytest
import torchvision
from torch import fx

import explorer
from explorer.drawing.folding import MOST_CHILDREN, fold
from explorer.drawing.fx_rows import fx_rows
from explorer.drawing.picture import MOST_PORTS, picture_of
from tests.sample_reports import clean_history, report_of


def long_chain(x):
    first = x
    for _ in range(1500):
        x = x.sin() + first
    return x


@pytest.fixture(scope="module", params=["resnet", "3,000 nodes and no modules"])
def rows(request):
    return fx_rows(fx.symbolic_trace(torchvision.models.resnet34() if request.param == "resnet" else long_chain))


def test_every_picture_is_small_and_has_each_of_its_nodes_once(rows):
    groups = fold(rows, "model")
    for group in groups:
        boxes = picture_of(rows, group).boxes
        assert len(boxes) <= MOST_CHILDREN + MOST_PORTS
        members = sorted(member for box in boxes if box.kind != "port" for member in box.members)
        assert members == sorted(member for op in group.ops() for member in op.members)
    assert sum(len(op.members) for op in groups[0].ops()) == len(rows)


def test_boxes_do_not_overlap_and_edges_run_downwards(rows):
    drawing = explorer.FxGraphDrawer.from_nodes(rows).layout()
    places = [box["at"] for box in drawing["boxes"]]
    for (x, y, width, height), (other_x, other_y, other_width, other_height) in itertools.combinations(places, 2):
        assert (
            x + width <= other_x or other_x + other_width <= x or y + height <= other_y or other_y + other_height <= y
        )
    assert drawing["edges"]
    assert all(places[edge["from"]][1] < places[edge["to"]][1] for edge in drawing["edges"])


def test_repeated_layers_are_shown_once():
    rows = fx_rows(fx.symbolic_trace(torchvision.models.resnet34()))
    layer3 = next(group for group in fold(rows, "model") if group.title == "layer3")
    picture = picture_of(rows, layer3)
    assert "layer3.1" in [frame.title for frame in picture.frames]
    (repeat,) = [box for box in picture.boxes if box.kind == "repeat"]
    assert (repeat.title, repeat.detail) == ("layer3.2 … layer3.5", "4 more like layer3.1")


def test_long_edges_are_cut_to_stubs():
    rows = fx_rows(fx.symbolic_trace(long_chain))
    picture = picture_of(rows, fold(rows, "model")[0], unfolded=True)
    assert len(picture.edges) + picture.boxes[0].far_outputs == 4501
    assert picture.boxes[0].far_outputs > 1400


def test_two_launches_of_one_kernel_are_two_groups():
    rows = [row for row in report_of(clean_history()).table("nodes") if row["stage"] == "scheduled"]
    for row in rows:
        row["group"] = row["kernel"] and (1 if row["node"] == "relu" else 2)
    kernels = [group for group in fold(rows, "step", by_kernel=True) if group.kind == "kernel"]
    assert [(group.title, len(group.children)) for group in kernels] == [
        ("relu_mul_add", 1),
        ("relu_mul_add", 2),
        ("softmax", 1),
    ]


def test_kernels_that_end_in_one_shared_module_are_framed_by_the_layer():
    steps = [("conv1", 0), ("relu", 0), ("conv2", 1), ("relu", 1)]
    blank = {"inputs": [], "shape": None, "dtype": None, "file": None, "line": None}
    rows = [blank | {"node": "x", "op": "input", "module": "", "kernel": None}]
    for position, (name, group) in enumerate(steps):
        rows.append(
            blank | {"node": f"n{position}", "op": name, "module": f"block.{name}", "kernel": "k", "group": group}
        )
    assert [group.title for group in fold(rows, "model", by_kernel=True)] == ["model", "block", "k", "k"]
