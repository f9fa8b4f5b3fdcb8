"""PyTorch's scaled_dot_product_attention on the engine's kernel, where it is causal."""

from typing import Any

import torch
from torch import Tensor

from .. import _engine
from ..ops import array, needs_gradient, suits_engine


def attention(q: Tensor, k: Tensor, v: Tensor, *others: object, **options: Any) -> Tensor | None:
    """Of [sequences, heads, time, head width]. None if the engine cannot compute it."""
    if others or options.get("dropout_p") or not (suits_engine(q, k, v) and _fit(q, k, v)):
        return None
    (_, heads, time, width), key_heads = q.shape, k.shape[1]
    if heads != key_heads and not options.get("enable_gqa"):
        return None
    if not _sees_all_before(time, k.shape[2], options.get("attn_mask"), options.get("is_causal")):
        return None
    scale = width**-0.5 if options.get("scale") is None else options["scale"]
    if scale <= 0:
        return None
    if time == 1 and not needs_gradient(q, k, v):
        return _next_token(q, k, v, scale)
    attend: Any = _CausalAttention.apply
    out: Tensor = attend(*(t.transpose(1, 2).contiguous() for t in (q, k, v)), scale)
    return out.transpose(1, 2)


def _fit(q: Tensor, k: Tensor, v: Tensor) -> bool:
    if not (q.dim() == k.dim() == 4 and k.shape == v.shape and q.numel() and k.numel()):
        return False
    return (len(q), q.shape[3]) == (len(k), k.shape[3]) and q.shape[1] % k.shape[1] == 0


def _sees_all_before(queries: int, keys: int, mask: Tensor | None, is_causal: bool | None) -> bool:
    """Whether the queries are the last of the keys' positions, and each sees up to its own."""
    if mask is None:
        return queries == (keys if is_causal else 1)
    if is_causal or mask.dtype != torch.bool or mask.shape[-2:] != (queries, keys):
        return False
    return queries <= keys and bool(
        (mask == mask.new_ones(queries, keys).tril(keys - queries)).all()
    )


def _next_token(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Reads the cache where it lies: to the engine, each head of the keys is a sequence."""
    k, v = (t.flatten(0, 1)[:, :, None] for t in (k, v))
    if not (k[0].is_contiguous() and k.stride() == v.stride() and k.stride(0) >= k[0].numel()):
        k, v = k.contiguous(), v.contiguous()
    by_head = q.reshape(len(k), 1, -1, q.shape[3])
    return _forward(by_head, k, v, scale)[0].view(q.shape)


def _forward(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Of [sequences, time, heads, head width]. With the result comes each softmax's log sum."""
    out, log_sum = q.new_empty(q.shape), q.new_empty(q.shape[:3])
    keys, values = k.detach().numpy(), v.detach().numpy()
    _engine.attention(array(q), keys, values, out.numpy(), log_sum.numpy(), scale)
    return out, log_sum


class _CausalAttention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        out, log_sum = _forward(q, k, v, scale)
        context.save_for_backward(q, k, v, out, log_sum)
        context.scale = scale
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, log_sum = map(array, context.saved_tensors)
        found = [gradient.new_empty(own.shape) for own in (q, k, v)]
        sinks = [*map(array, found)]
        _engine.attention_gradients(q, k, v, out, log_sum, context.scale, array(gradient), sinks)
        return *found, None
