"""Checks that a family describes its model, so that no run rests on a wrong Y or wrong weights.

Each layer is run again with its block silenced and the tapped Y written over X, in place. That
path uses nothing that the family claims, its multiplier least of all. If the layer's output is
the same, then so are the logits.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..engine.kernels import bf16_products
from ..runtime.families import decoder_layers
from ..runtime.layers import block_replaced, layer_of, tap
from .weights import placed_expert, read_block

SEQUENCES, TOKENS = 2, 16


class EndOfPass(Exception):  # noqa: N818 (not an error)
    """Ends a forward pass after the last wanted block, which skips later layers and the head."""


class _Overwrite(nn.Module):
    def __init__(self, y: Tensor) -> None:
        super().__init__()
        self.y = y

    def forward(self, x: Tensor) -> Tensor:
        return torch.zeros_like(x.copy_(self.y))


@torch.no_grad()
def check_family(
    model: PreTrainedModel,
    ids: Tensor,
    layers: Iterable[int] | None = None,
    *,
    weights: bool = True,
) -> None:
    """Checks the layers, or all, on the first few of ids [sequences, time]; the error names one.

    With `weights`, the block as read_block gives it must also compute the tapped Y.
    """

    def stop(*_: object) -> None:
        raise EndOfPass

    chosen = sorted(set(range(len(decoder_layers(model))) if layers is None else layers))
    with ExitStack() as stack, suppress(EndOfPass), bf16_products(False):
        stack.callback(model.train, model.training)
        model.eval()
        for index in chosen:
            has_block = weights and placed_expert(model, index) is None
            stack.enter_context(_family_checked(model, index, weights=has_block))
        for index in chosen[-1:]:
            stack.enter_context(layer_of(model, index).register_forward_hook(stop))
        model(ids[:SEQUENCES, :TOKENS].to(model.device), use_cache=False)


@contextmanager
def _family_checked(model: PreTrainedModel, index: int, *, weights: bool = True) -> Iterator[None]:
    """Checks every call of one layer, which must be in eval mode and be given no KV cache."""
    tapped: list[Tensor] = []

    @torch.no_grad()
    def check(layer: nn.Module, arguments: Any, keywords: dict[str, Any], output: Any) -> None:
        if not tapped:
            raise _misfit(model, index, "the module `last` never ran")
        x, y = tapped
        expected = hidden_of(output)
        if not expected.isfinite().all():
            raise ValueError(f"the output of layer {index} is not finite in {expected.dtype}")
        try:
            with block_replaced(model, index, _Overwrite(y)):
                again = hidden_of(layer.forward(arguments[0].clone(), *arguments[1:], **keywords))
        except (TypeError, ValueError, RuntimeError, AttributeError) as error:
            cause = f"it does not run with a function of X alone as its block ({error})"
            raise _misfit(model, index, cause) from error
        eps = torch.finfo(expected.dtype).eps
        error_share = float(_share(_size(again - expected), _size(expected)).max())
        if error_share > max(2 * eps, 1e-5):
            cause = f"with the captured Y as its block's, its output is off by {error_share:.2%}"
            raise _misfit(model, index, f"{cause}. Check first, last, others and multiplier")
        if weights:
            _check_weights(model, index, x.to(expected.dtype), y)

    def keep(x: Tensor, y: Tensor) -> None:
        tapped[:] = x, y

    layer = layer_of(model, index)
    with tap(model, index, keep), layer.register_forward_hook(check, with_kwargs=True):
        yield


def _check_weights(model: PreTrainedModel, index: int, x: Tensor, y: Tensor) -> None:
    errors = _share(_size(y - x - read_block(model, index)(x)), _size(y - x) + 1e-3 * _size(y))
    # Rounding may send a token to another expert: rarely in fp32, and often in 16 bits.
    share, tolerance = (0.9, 1e-3) if x.itemsize > 2 else (0.5, 0.05)
    error = float(errors.quantile(share, interpolation="lower"))
    if error > tolerance:
        cause = f"the block, as its weights are read, is off by {error:.2%}"
        raise _misfit(model, index, f"{cause}. Check the fields for the weights and the form")


def hidden_of(output: Any) -> Tensor:
    """The hidden states in what a decoder layer returns."""
    hidden: Tensor = output[0] if isinstance(output, tuple | list) else output
    return hidden


def _size(rows: Tensor) -> Tensor:
    return rows.float().square().sum(-1).sqrt().flatten()


def _share(error: Tensor, whole: Tensor) -> Tensor:
    """0 where both are, and 1 for a NaN, which would pass any comparison."""
    return (error / whole.clamp(min=1e-30)).nan_to_num(1)


def _misfit(model: PreTrainedModel, index: int, cause: str) -> ValueError:
    name = model.config.get_text_config().model_type
    return ValueError(f"the family '{name}' does not describe layer {index}: {cause}")
