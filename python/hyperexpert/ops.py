"""The engine's product and generated expert as PyTorch ops, with their gradients.

Saved model folders import `linear` and `generated` from here where the package is installed, so
those names stay.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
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


def generated(x: Tensor, z: Tensor, g_u: Tensor, g_v: Tensor, base: Tensor) -> Tensor | None:
    """base + V gelu(U x), with U = g_u z and V = g_v z for each row; None if the engine cannot."""
    if not (suits_engine(x, z, g_u, g_v, base) and len(x) >= LEAST_ROWS and g_u.numel()):
        return None
    out: Tensor = torch.ops.hyperexpert.generated(x, z, g_u, g_v, base)[0]
    return out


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


def array(tensor: Tensor) -> NDArray[np.float32]:
    return tensor.detach().contiguous().numpy()


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    left, right = ((m if 1 in m.stride() else m.contiguous()).detach().numpy() for m in (x, weight))
    added = None if bias is None else array(bias)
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


def _generated_outputs(x: Tensor, z: Tensor, g_u: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
    """The result, and what ops/generated_expert.hpp keeps for the gradients: P, and a and h."""
    (tokens, c), r = z.shape, len(g_u) // x.shape[1]
    return x.new_empty(x.shape), x.new_empty(tokens, r, c), x.new_empty(2, tokens, r)


def _generate(*inputs: Tensor) -> tuple[Tensor, ...]:
    (*factors, base), (out, *kept) = inputs, _generated_outputs(*inputs)
    _engine.set_threads(torch.get_num_threads())
    _engine.generated([*map(array, (*factors, *kept))], array(base), array(out))
    return out, *kept


def _keep_generated(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:4], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _generated_gradients(ctx: Any, gradient: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if gradient is None:
        return (None,) * 5
    saved = ctx.saved_tensors
    if torch.is_grad_enabled() or not suits_engine(gradient):  # As for second derivatives.
        return *torch.func.vjp(_by_formula, *saved[:4])[1](gradient), gradient
    wanted = zip(saved[:4], ctx.needs_input_grad, strict=False)
    found = [tensor.new_empty(tensor.shape) if needed else None for tensor, needed in wanted]
    sinks = [None if tensor is None else tensor.numpy() for tensor in found]
    _engine.set_threads(torch.get_num_threads())
    _engine.generated_gradients([*map(array, saved)], array(gradient), sinks)
    return *found, gradient


def _by_formula(x: Tensor, z: Tensor, g_u: Tensor, g_v: Tensor) -> Tensor:
    d, c = x.shape[1], z.shape[1]
    h = functional.gelu((x @ g_u.reshape(-1, d, c) * z).sum(2).T, approximate="tanh")
    return (h[:, :, None] * z[:, None]).flatten(1) @ g_v.reshape(d, -1).T


_library = torch.library.Library("hyperexpert", "FRAGMENT")
_library.define("linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
_library.impl("linear", _product, "CPU")
_library.impl("linear", lambda x, weight, _bias: x.new_empty(x.shape[0], weight.shape[0]), "Meta")
torch.library.register_autograd("hyperexpert::linear", _gradients, setup_context=_keep)
_library.define(
    "generated(Tensor x, Tensor z, Tensor g_u, Tensor g_v, Tensor base) -> (Tensor, Tensor, Tensor)"
)
_library.impl("generated", _generate, "CPU")
_library.impl("generated", _generated_outputs, "Meta")
torch.library.register_autograd(
    "hyperexpert::generated", _generated_gradients, setup_context=_keep_generated
)
