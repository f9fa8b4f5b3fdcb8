"""Runs a PyTorch model's fp32 products, causal attention and blocks on the engine's CPU kernels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .. import _engine
from ..ops import array, linear, suits_engine
from ..runtime.block import Block
from .fitting import weights_of


class EngineKernels(TorchFunctionMode):
    """A context in which the engine takes the calls that it can, with gradients. It shares
    PyTorch's threads."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        _types: Sequence[type],
        arguments: Sequence[Any] = (),
        keywords: dict[str, Any] | None = None,
    ) -> Any:
        own = _STAND_INS.get(function)
        result = own(*arguments, **(keywords or {})) if own else None
        return function(*arguments, **(keywords or {})) if result is None else result

    def __enter__(self) -> "EngineKernels":
        _engine.set_threads(torch.get_num_threads())
        super().__enter__()  # type: ignore[no-untyped-call]
        return self


@contextmanager
def bf16_products(wanted: bool = True) -> Iterator[None]:
    """The engine's large products round their factors to bf16, on a CPU that is faster so. Sums and
    tensors stay in fp32. What is reported or checked runs with False."""
    before = _engine.use_bf16_products(wanted)
    try:
        yield
    finally:
        _engine.use_bf16_products(before)


class EngineBlock(nn.Module):
    """A Block in one call, with no gradient. It shares the weights that are contiguous."""

    def __init__(self, block: Block) -> None:
        super().__init__()
        self.block = _engine.Block(block.form, weights_of(block))

    def forward(self, x: Tensor) -> Tensor:
        out = x.new_empty(x.shape)
        self.block.change(array(x), out.numpy())
        return out


def on_engine(block: Block) -> nn.Module:
    return EngineBlock(block) if suits_engine(*block.parameters()) else block


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return linear(input, weight, bias)


def _addmm(bias: Tensor, a: Tensor, b: Tensor, **options: object) -> Tensor | None:
    return None if options or bias.shape != b.shape[1:] else linear(a, b.T, bias)


class _CausalAttention(torch.autograd.Function):
    """Of contiguous [sequences, time, heads, head width]."""

    @staticmethod
    def forward(context: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out, log_sum = torch.empty_like(q), q.new_empty(q.shape[:3])
        _engine.attention(*map(array, (q, k, v, out, log_sum)))
        context.save_for_backward(q, k, v, out, log_sum)
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        stacked = gradient.new_empty(3, *gradient.shape)
        _engine.attention_gradients(*map(array, (*context.saved_tensors, gradient, stacked)))
        return stacked.unbind()


def _attention(q: Tensor, k: Tensor, v: Tensor, *others: object, **options: Any) -> Tensor | None:
    """Of [sequences, heads, time, head width], where a token sees all those before it."""
    plain = options.get("attn_mask") is None and not (others or options.get("dropout_p"))
    if not (plain and suits_engine(q, k, v) and q.dim() == 4 and k.shape == v.shape):
        return None
    sequences, heads, time, width = q.shape
    scale, shared = options.get("scale"), k.shape[1]
    if time == 1 and not options.get("is_causal"):  # Heads that share keys read them once.
        queries = q.reshape(sequences, shared, heads // shared, width)
        return functional.scaled_dot_product_attention(queries, k, v, scale=scale).reshape(q.shape)
    if not options.get("is_causal") or k.shape[2:] != q.shape[2:]:
        return None
    if scale not in (None, width**-0.5):
        q = q * (scale * width**0.5)
    k, v = (t.transpose(1, 2).repeat_interleave(heads // shared, 2) for t in (k, v))
    attend: Any = _CausalAttention.apply
    out: Tensor = attend(q.transpose(1, 2).contiguous(), k.contiguous(), v.contiguous())
    return out.transpose(1, 2)


_STAND_INS: dict[Callable[..., Any], Callable[..., Tensor | None]] = {
    functional.linear: _linear,
    torch.addmm: _addmm,
    functional.scaled_dot_product_attention: _attention,
}
