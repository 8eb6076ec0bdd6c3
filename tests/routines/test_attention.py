import math

import pytest
import torch

import compiler
from tests.agreement import assert_agrees

forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
LENGTHS = [1, 5, 16, 24, 25, 65, 130, 300]


def heads(rng, batch, count, length, size, dtype=torch.float32):
    if rng.random() < 0.5:
        return torch.randn(batch, count, length, size, dtype=dtype)
    return torch.randn(batch, length, 3, count, size, dtype=dtype)[:, :, 1].transpose(1, 2)


def test_attention_and_its_gradients(rng, checked):
    batch, key_heads, sharing = rng.choice([1, 2]), rng.choice([1, 3]), rng.choice([1, 1, 2])
    queries, keys, size = rng.choice(LENGTHS[1:]), rng.choice(LENGTHS), rng.choice([1, 8, 20, 64, 80, 150])
    dtype = rng.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])
    query, gradient = (heads(rng, batch, key_heads * sharing, queries, size, dtype) for _ in range(2))
    key, value = (heads(rng, batch, key_heads, keys, size, dtype) for _ in range(2))
    causal, scale = rng.random() < 0.4, rng.choice([None, 0.1, -0.1])
    scale = scale and (abs(scale) if causal else scale)  # eager scales after its causal mask, so that gives NaN
    masks = []
    if not causal and rng.random() < 0.7:
        shape = rng.choice([(queries, keys), (batch, 1, 1, keys), (1, key_heads * sharing, queries, keys)])
        masks = [torch.randn(shape, dtype=dtype).masked_fill(torch.rand(shape) < 0.3, -math.inf)]

    def both(gradient, query, key, value, mask=None):
        results = forward(query, key, value, 0.0, causal, attn_mask=mask, scale=scale)
        return *results, *backward(gradient, query, key, value, *results, 0.0, causal, attn_mask=mask, scale=scale)

    result = checked(lambda *inputs: both(*inputs), gradient / 8, query, key, value, *masks)
    assert result.routines == ["attention", "attention_backward"]


@pytest.mark.parametrize("hidden", [-math.inf, torch.finfo(torch.float32).min])
def test_query_that_sees_no_key_is_as_in_eager(checked, hidden):
    mask = torch.zeros(20, 20)
    mask[3] = hidden
    result = checked(lambda q, k, v, mask: forward(q, k, v, attn_mask=mask), *torch.randn(3, 1, 2, 20, 8), mask)
    assert result.routines == ["attention"]


def test_nan_reaches_only_its_own_query(checked):
    query, key, value = torch.randn(3, 1, 2, 20, 8)
    query[0, 1, 7, 0] = math.nan
    assert checked(lambda *inputs: forward(*inputs)[0], query, key, value).routines == ["attention"]


def test_large_scores_are_as_accurate_as_eagers(checked):
    inputs = 10 * torch.randn(3, 2, 4, 300, 64)
    assert checked(lambda *each: forward(*each, is_causal=True)[0], *inputs).routines == ["attention"]


def test_few_queries_in_any_precision(rng, checked):
    dtype = rng.choice([torch.float32, torch.bfloat16, torch.float16])
    batch, key_heads, sharing = rng.choice([1, 2]), rng.choice([1, 3]), rng.choice([1, 2, 3, 7])
    queries, keys, size = rng.choice([1, 1, 2]), rng.choice([*LENGTHS, 700]), rng.choice([1, 8, 20, 64, 80])
    query = heads(rng, batch, key_heads * sharing, queries, size, dtype)
    key, value = (heads(rng, batch, key_heads, keys, size, dtype) for _ in range(2))
    scale, masks = rng.choice([None, 0.1, -0.1]), []
    if rng.random() < 0.7:
        shape = rng.choice([(queries, keys), (batch, 1, 1, keys), (1, key_heads * sharing, queries, keys)])
        masks = [torch.randn(shape, dtype=dtype).masked_fill(torch.rand(shape) < 0.3, -math.inf)]

    def attend(query, key, value, mask=None):
        return forward(query, key, value, attn_mask=mask, scale=scale)

    result = checked(lambda *inputs: attend(*inputs), query, key, value, *masks)
    assert result.routines == ["thin_attention"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_one_query_with_hidden_keys_and_special_values(checked, dtype):
    query, (key, value) = torch.randn(1, 6, 1, 8, dtype=dtype), torch.randn(2, 1, 6, 21, 8, dtype=dtype)
    mask = torch.zeros(1, 6, 1, 21, dtype=dtype)
    mask[0, 0], mask[0, 1] = -math.inf, torch.finfo(dtype).min
    query[0, 2, 0, 3], key[0, 3, 20, 0], value[0, 4, 20, 7] = math.nan, math.nan, math.inf
    result = checked(lambda q, k, v, mask: forward(q, k, v, attn_mask=mask)[0], query, key, value, mask)
    assert result.routines == ["thin_attention"]


@pytest.mark.parametrize("queries", [1, 20])
def test_keys_hidden_for_a_long_stretch_count_for_nothing(checked, queries):
    query, (key, value) = torch.randn(1, 4, queries, 8), torch.randn(2, 1, 4, 900, 8)
    mask = torch.zeros(1, 4, 1, 900)
    mask[0, 0, :, :600], mask[0, 1, :, 10:], mask[0, 2], mask[0, 3, :, 300:] = -math.inf, -math.inf, -math.inf, -200
    result = checked(lambda q, k, v, mask: forward(q, k, v, attn_mask=mask), query, key, value, mask)
    assert "aten" not in result.routines


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize(
    ("repeat", "is_copied"),
    [
        (lambda x: x.repeat_interleave(3, 1), False),
        (lambda x: x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2), False),
        (lambda x: x[:, None].expand(-1, 3, -1, -1, -1).flatten(1, 2), True),
        (lambda x: x[:, :, None].expand(-1, -1, 3, -1, -1).reshape(2, 2, -1, 8), True),
    ],
)
def test_repeated_heads_are_not_copied(queries, repeat, is_copied):
    def attend(query, key, value):
        return torch.nn.functional.scaled_dot_product_attention(query, repeat(key), repeat(value), enable_gqa=True)

    fast, inputs = compiler.compile(attend), (torch.randn(2, 6, queries, 8), *torch.randn(2, 2, 2, 9, 8))
    assert_agrees(fast(*inputs), attend(*inputs))
    (call,) = compiler.report(fast).table("library_calls")
    assert "our own" in call["reason"] and bool(compiler.report(fast).table("kernels")) == is_copied
    inputs = [each.clone().requires_grad_() for each in inputs]
    assert_agrees(*(torch.autograd.grad(function(*inputs).square().sum(), inputs) for function in (fast, attend)))


def test_one_query_for_a_growing_cache_and_its_gradients():
    def attend(query, key, value):
        return torch.nn.functional.scaled_dot_product_attention(query, key, value)

    fast = compiler.compile(attend, dynamic=True, fullgraph=True)
    for keys in (5, 6, 200):
        inputs = [torch.randn(2, 3, length, 16, requires_grad=True) for length in (1, keys, keys)]
        results = [function(*inputs) for function in (fast, attend)]
        assert_agrees(*((result, torch.autograd.grad(result.sum(), inputs)) for result in results))
    reasons = [row["reason"] for row in compiler.report(fast).table("library_calls")]
    assert sum(reason.endswith("thin_attention") for reason in reasons) == 1
    with torch.no_grad():
        inputs[2] = inputs[2][:, :, :150]
        assert_agrees(fast(*inputs), attend(inputs[0], inputs[1][:, :, :150], inputs[2]))
