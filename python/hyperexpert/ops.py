"""The engine's product as a PyTorch op, `hyperexpert::linear`, with its gradients.

Saved model folders import `linear` from here where the package is installed, so that name stays.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from . import _engine

LEAST_ROWS = 8  # Below this, a product only streams its weights, and PyTorch does as well.


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """functional.linear, on the engine's kernels for fp32 on a CPU."""
    rows_suit = weight.dim() == 2 and x.numel() >= LEAST_ROWS * max(weight.shape[1], 1)
    if not (suits_engine(x, weight, bias) and rows_suit and x.shape[-1] == weight.shape[1]):
        return functional.linear(x, weight, bias)
    multiply = torch.ops.hyperexpert.linear if needs_gradient(x, weight, bias) else _product
    out: Tensor = multiply(x.reshape(-1, x.shape[-1]), weight, bias)
    return out.view(*x.shape[:-1], len(weight))


def suits_engine(*tensors: Tensor | None) -> bool:
    """Autocast, tracers and torch.func must see PyTorch's own ops."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.is_autocast_enabled("cpu")
    ) and all(t is None or _is_plain(t) for t in tensors)


def _is_plain(tensor: Tensor) -> bool:
    stock = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return stock and tensor.is_cpu and tensor.dtype == torch.float32


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    left, right = ((m if 1 in m.stride() else m.contiguous()).detach().numpy() for m in (x, weight))
    added = None if bias is None else bias.detach().contiguous().numpy()
    out = x.new_empty(len(x), len(weight))
    _engine.set_threads(torch.get_num_threads())
    _engine.multiply(left, right.T, added, out.numpy())
    return out


def _keep(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor | None], output: Tensor) -> None:
    x, weight, _ = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight)


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight), (for_x, for_weight, *for_bias) = ctx.saved_tensors, ctx.needs_input_grad
    of_weight = None
    if for_weight:  # In the weight's own layout, which spares autograd a copy.
        by_row = weight.stride(1) == 1
        of_weight = linear(gradient.T, x.T) if by_row else linear(x.T, gradient.T).T
    of_bias = gradient.sum(0) if any(for_bias) else None
    return linear(gradient, weight.T) if for_x else None, of_weight, of_bias


_library = torch.library.Library("hyperexpert", "FRAGMENT")
_library.define("linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
_library.impl("linear", _product, "CPU")
_library.impl("linear", lambda x, weight, _bias: x.new_empty(x.shape[0], weight.shape[0]), "Meta")
torch.library.register_autograd("hyperexpert::linear", _gradients, setup_context=_keep)
