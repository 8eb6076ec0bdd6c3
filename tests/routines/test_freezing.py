import copy
import gc

import pytest
import torch
from torch import nn

import compiler
from tests.agreement import assert_agrees


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def network():
    norm = nn.BatchNorm2d(16)
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    layers = nn.Conv2d(16, 16, 3, padding=1), norm, nn.ReLU(), nn.Flatten(2), nn.Linear(64, 24)
    return nn.Sequential(*layers).eval()


def assert_compiled_agrees(fast, eager, *inputs):
    assert_agrees(fast(*inputs), eager(*inputs))
    assert compiler.report(fast).table("uncompiled") == []


def constants_of(fast):
    (history,) = compiler.report(fast).histories
    return [buffer for program in history.programs.values() for buffer in program.host.constants]


def test_weights_are_packed_once():
    model = network()
    fast = compiler.compile(model, freeze=True)
    assert_compiled_agrees(fast, model, torch.randn(2, 16, 8, 8))
    assert sum(buffer.name.endswith("_panels") for buffer in constants_of(fast)) == 2


def test_without_freeze_every_change_of_a_weight_is_seen():
    model, x = network(), torch.randn(2, 16, 8, 8)
    fast = compiler.compile(model)
    for tensor in (model[0].weight, model[1].running_var, model[4].weight):
        assert_compiled_agrees(fast, model, x)
        tensor.detach().numpy()[...] *= 1.5  # no version counter sees this
    assert_compiled_agrees(fast, model, x)
    assert constants_of(fast) == [] and len(compiler.report(fast).table("graphs")) == 1


def test_what_depends_only_on_weights_is_folded():
    weight, gain = nn.Parameter(torch.randn(24, 40)), nn.Parameter(torch.rand(24, 1))

    def normalised(x):
        return x @ (gain * weight / weight.norm(dim=1, keepdim=True)).T

    fast = compiler.compile(normalised, freeze=True)
    assert_compiled_agrees(fast, normalised, torch.randn(20, 40))
    assert compiler.report(fast).table("kernels") == []


def test_other_parameter_objects_get_constants_of_their_own():
    def call(model, x):
        return model(x)

    fast, x, first, second = compiler.compile(call, freeze=True), torch.randn(2, 16, 8, 8), network(), network()
    for model in (first, second, first, second):
        assert_compiled_agrees(fast, call, model, x)
    assert len(compiler.report(fast).table("graphs")) == 2


def test_parameters_that_keep_being_replaced_stop_being_frozen():
    def call(layer, x):
        return layer(x)

    fast = compiler.compile(call, freeze=True, recompile_limit=2)
    for _ in range(7):
        assert_compiled_agrees(fast, call, nn.Linear(8, 8), torch.randn(20, 8))
        gc.collect()
    assert len(compiler.report(fast).table("graphs")) == 3


def test_buffers_and_written_parameters_stay_live():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = nn.Parameter(torch.zeros(3))
            self.register_buffer("offset", torch.zeros(3))

        def forward(self, x):
            self.total.add_(x)
            return 2 * self.total + self.offset.exp()

    model, twin = Counter(), Counter()
    fast = compiler.compile(model, freeze=True)
    for _ in range(3):
        assert_compiled_agrees(fast, twin, torch.ones(3))
        for each in (model, twin):
            each.offset += 1


def test_folded_output_is_fresh_at_each_call_and_a_returned_weight_is_itself():
    weight = nn.Parameter(torch.randn(5))
    fast = compiler.compile(lambda x: (weight.exp(), weight, x + weight), freeze=True)
    fast(torch.ones(5))[0].zero_()
    folded, same, _ = fast(torch.ones(5))
    assert_agrees(folded, weight.exp())
    assert same is weight and compiler.report(fast).table("uncompiled") == []


def test_random_numbers_are_not_folded():
    weight = nn.Parameter(torch.ones(64))
    fast = compiler.compile(lambda: nn.functional.dropout(weight, 0.5), freeze=True)
    assert not torch.equal(fast(), fast())
    assert compiler.report(fast).table("uncompiled") == []


def test_bad_constant_index_raises_eagers_error():
    table, index = nn.Parameter(torch.ones(4, 3)), nn.Parameter(torch.tensor([9]), requires_grad=False)
    with pytest.raises(IndexError):
        compiler.compile(lambda x: x + nn.functional.embedding(index, table), freeze=True)(torch.ones(3))


def test_gradients_still_flow():
    model, x = network(), torch.randn(2, 16, 8, 8)
    twin, fast = copy.deepcopy(model), compiler.compile(model, freeze=True)
    with torch.enable_grad():
        fast(x).mean().backward()
        twin(x).mean().backward()
    assert_agrees([each.grad for each in model.parameters()], [each.grad for each in twin.parameters()])
    assert compiler.report(fast).table("uncompiled") == []


@pytest.mark.parametrize("freeze", [False, True])
def test_dynamic_sizes_share_one_graph_of_routines(freeze):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolutions = nn.Sequential(
                nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 16, 3, 1, 1, groups=16)
            )
            self.project = nn.Linear(16, 48)

        def forward(self, x):
            heads = self.project(self.convolutions(x).flatten(2).mT).unflatten(-1, (3, 2, 8))
            return nn.functional.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4), is_causal=True)

    model = Block()
    fast = compiler.compile(model, dynamic=True, freeze=freeze)
    for batch, height, width in [(2, 11, 20), (5, 9, 7), (4, 30, 16)]:
        assert_compiled_agrees(fast, model, torch.randn(batch, 3, height, width))
    calls = compiler.report(fast).table("library_calls")
    assert len(calls) == 4 and all("our own" in row["reason"] for row in calls)
