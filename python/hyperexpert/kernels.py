"""Runs a PyTorch model's fp32 products and causal attention on the engine's CPU kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from . import _engine
from .engine import array

LEAST_ROWS = 8  # Below this, a product only streams its weights, and PyTorch does as well.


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


def _suits(*tensors: Tensor | None) -> bool:
    return all(t is None or (t.is_cpu and t.dtype == torch.float32) for t in tensors)


def _needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _multiply(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    left, right = ((m if 1 in m.stride() else m.contiguous()).detach().numpy() for m in (a, b))
    out = a.new_empty(a.shape[0], b.shape[1])
    _engine.multiply(left, right, None if bias is None else array(bias), out.numpy())
    return out


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(a if b.requires_grad else None, b)
        return _multiply(a, b, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (a, b), (for_a, for_b, for_bias) = context.saved_tensors, context.needs_input_grad
        return (
            _multiply(gradient, b.T) if for_a else None,
            _multiply(gradient.T, a).T if for_b else None,
            gradient.sum(0) if for_bias else None,
        )


def _product(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor | None:
    if not _suits(a, b, bias) or b.dim() != 2 or a.numel() < LEAST_ROWS * max(len(b), 1):
        return None
    multiply: Any = _Product.apply if _needs_gradient(a, b, bias) else _multiply
    out: Tensor = multiply(a.reshape(-1, a.shape[-1]), b, bias)
    return out.view(*a.shape[:-1], b.shape[1])


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    return _product(input, weight.t(), bias)


def _addmm(bias: Tensor, a: Tensor, b: Tensor, **options: object) -> Tensor | None:
    return None if options or bias.shape != b.shape[1:] else _product(a, b, bias)


def _attention(q: Tensor, k: Tensor, v: Tensor, *others: object, **options: Any) -> Tensor | None:
    """Of [sequences, heads, time, head width], where a token sees all those before it."""
    plain = options.get("is_causal") and options.get("attn_mask") is None and not others
    if not plain or options.get("dropout_p") or not _suits(q) or _needs_gradient(q, k, v):
        return None
    if q.dim() != 4 or k.shape != v.shape or k.shape[2:] != q.shape[2:]:
        return None
    sequences, heads, time, width = q.shape
    if options.get("scale") is not None:
        q = q * (options["scale"] * width**0.5)
    groups = (sequences, time, k.shape[1], heads // k.shape[1], width)
    rows = (q.transpose(1, 2), *(t.transpose(1, 2)[:, :, :, None].expand(groups) for t in (k, v)))
    queries, keys, values = (array(t.reshape(sequences, time, -1)) for t in rows)
    out = q.new_empty(sequences, time, heads * width)
    _engine.attention(queries, keys, values, heads, out.numpy())
    return out.view(sequences, time, heads, width).transpose(1, 2)


_STAND_INS: dict[Callable[..., Any], Callable[..., Tensor | None]] = {
    functional.linear: _linear,
    torch.addmm: _addmm,
    functional.scaled_dot_product_attention: _attention,
}
