"""The engine takes causal attention in each form that transformers asks for it, and no other."""

import pytest
import torch
from hyperexpert.engine.attention import attention
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close


def operands(queries, keys, key_heads=2, sequences=3):
    torch.manual_seed(0)
    shapes = (6, queries), (key_heads, keys), (key_heads, keys)
    return [torch.randn(sequences, *shape, 8, requires_grad=True) for shape in shapes]


def after_a_prefix(queries, keys):
    return torch.ones(1, 1, queries, keys, dtype=torch.bool).tril(keys - queries)


@pytest.mark.parametrize("key_heads", [1, 2, 6])
@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        (70, 70, {"is_causal": True}),
        (5, 5, {"is_causal": True, "scale": 0.9}),
        (7, 300, {"attn_mask": after_a_prefix(7, 300)}),
        (1, 9, {}),
    ],
)
def test_it_has_pytorchs_values_and_gradients(queries, keys, options, key_heads):
    given = operands(queries, keys, key_heads)
    found = []
    for attend in (attention, scaled_dot_product_attention):
        out = attend(*given, enable_gqa=True, **options)
        found.append((out, torch.autograd.grad(out.square().sum(), given)))
    assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("sequences", [1, 3])
@pytest.mark.parametrize(
    "in_cache",
    [
        lambda room: room[:, :, :9],
        lambda room: room[:, :, :1],
        lambda room: room[:, :, ::2],
        lambda room: room[:1, :1].expand_as(room),
        lambda room: room.transpose(1, 2).contiguous().transpose(1, 2),
    ],
)
@torch.no_grad()
def test_the_next_token_reads_a_cache_of_any_layout(in_cache, sequences):
    q, *rooms = operands(1, 20, sequences=sequences)
    given = q, *map(in_cache, rooms)
    expected = scaled_dot_product_attention(*given, enable_gqa=True)
    assert_close(attention(*given, enable_gqa=True), expected)


@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        (5, 5, {}),
        (3, 5, {"is_causal": True}),  # PyTorch aligns those with the first keys.
        (1, 5, {"is_causal": True}),
        (5, 5, {"attn_mask": after_a_prefix(5, 5).triu(-2)}),
        (5, 5, {"attn_mask": after_a_prefix(5, 5).float()}),
        (5, 5, {"is_causal": True, "dropout_p": 0.1}),
        (5, 5, {"is_causal": True, "scale": -1.0}),
    ],
)
def test_other_attention_is_left_to_pytorch(queries, keys, options):
    assert attention(*operands(queries, keys), enable_gqa=True, **options) is None
