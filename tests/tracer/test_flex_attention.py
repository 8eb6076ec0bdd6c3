"""`flex_attention` is one graph where its functions work element by element, and a break where they do not."""

import pytest
import torch
from torch.nn.attention.flex_attention import and_masks, create_block_mask, flex_attention

from tests.programs import assert_one_graph, compare

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

BIAS, SLOPES = torch.randn(4, 9, 9), torch.rand(4)
DOCUMENTS = torch.tensor([0, 0, 0, 1, 1, 2, 2, 2, 2])


def earlier_in_the_document():
    """The first position of each document sees nothing."""
    both = and_masks(lambda b, h, q, kv: q > kv, lambda b, h, q, kv: DOCUMENTS[q] == DOCUMENTS[kv])
    return create_block_mask(both, None, None, 9, 9, device="cpu")


def heads(shared=4):
    return torch.randn(2, 9, 4, 16).transpose(1, 2), torch.randn(2, shared, 9, 16), torch.randn(2, shared, 9, 16)


OPTIONS = {
    "plain": dict,
    "capped": lambda: {"score_mod": lambda score, b, h, q, kv: 2 * torch.tanh(score / 2), "scale": 0.5},
    "biased": lambda: {"score_mod": lambda score, b, h, q, kv: score + BIAS[h, q, kv] - SLOPES[h] * (q - kv).abs()},
    "masked": lambda: {"block_mask": earlier_in_the_document()},
}


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("shared", [4, 2])
def test_is_one_graph(name, shared):
    options = OPTIONS[name]()

    def attend(query, key, value):
        result = flex_attention(query, key, value, enable_gqa=True, **options)
        return result, result.stride()

    report = compare(attend, lambda: heads(shared), backend="auto", fullgraph=True)
    assert_one_graph(report)
    assert report.table("kernels")


@pytest.mark.parametrize(
    "score_mod",
    [lambda score, b, h, q, kv: score + BIAS[h][q][kv], lambda score, b, h, q, kv: score + BIAS[h, q].sum()],
)
def test_a_function_that_would_not_broadcast_is_a_break(score_mod):
    report = compare(lambda *args: flex_attention(*args, score_mod) * 2, heads)
    assert ["score_mod" in row["reason"] for row in report.table("breaks")] == [True]
