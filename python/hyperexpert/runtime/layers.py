"""Watches or replaces the feed-forward block in a decoder layer, which keeps its own forward."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .families import check_layer, decoder_layers, family_of, multiplier_of


class Adapter(nn.Module):
    """Gives Y - X as a layer expects it: before its multiplier, or as the first of a pair."""

    def __init__(self, change: nn.Module, multiplier: float, *, returns_pair: bool) -> None:
        super().__init__()
        self.change, self.multiplier, self.returns_pair = change, multiplier, returns_pair

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, None]:
        out: Tensor = self.change(x) / self.multiplier
        return (out, None) if self.returns_pair else out


def find(owner: Any, path: str) -> Any:
    """The attribute at a dotted path, or None."""
    for name in filter(None, path.split(".")):
        owner = getattr(owner, name, None)
    return owner


def layer_of(model: PreTrainedModel, index: int) -> nn.Module:
    """The decoder layer, once it is known to have the ends that its family names."""
    check_layer(model.config, index)
    family, layer = family_of(model.config), decoder_layers(model)[index]
    for name in (family.first, family.last):
        if not isinstance(find(layer, name), nn.Module):
            parts = ", ".join(dict(layer.named_children()))
            raise ValueError(f"layer {index} has no '{name}', which its family names: only {parts}")
    return layer


def replacement(model: PreTrainedModel, index: int) -> nn.Module | None:
    """The module that replace_block put in the layer, if it did."""
    family, layer = family_of(model.config), layer_of(model, index)
    if not isinstance(layer.get_submodule(family.first), nn.Identity):
        return None
    last = layer.get_submodule(family.last)
    # By name, because a model folder's code defines the class again.
    return last.get_submodule("change") if type(last).__name__ == Adapter.__name__ else last


def replacements(model: PreTrainedModel) -> dict[int, nn.Module]:
    """By layer."""
    found = {index: replacement(model, index) for index in range(len(decoder_layers(model)))}
    return {index: module for index, module in found.items() if module is not None}


def replace_block(model: PreTrainedModel, index: int, change: nn.Module) -> dict[str, object]:
    """Makes the layer's block Y = X + change(X), and returns the attributes that it displaced.

    The layer keeps its own forward, so attention, caches and what follows Y work as before.
    """
    family, layer = family_of(model.config), layer_of(model, index)
    multiplier = multiplier_of(model.config)
    if multiplier != 1 or family.returns_pair:
        change = Adapter(change, multiplier, returns_pair=family.returns_pair)
    parts = (family.first, *family.others, family.last)
    new: dict[str, object] = {p: nn.Identity() for p in parts if find(layer, p) is not None}
    new |= {family.last: change.train(layer.training)} | dict.fromkeys(family.switches, False)
    return set_attributes(layer, new)


@contextmanager
def block_replaced(model: PreTrainedModel, index: int, change: nn.Module) -> Iterator[None]:
    """replace_block for the length of a `with` statement."""
    old = replace_block(model, index, change)
    try:
        yield
    finally:
        set_attributes(decoder_layers(model)[index], old)


def set_attributes(owner: object, attributes: dict[str, object]) -> dict[str, object]:
    """Returns their old values."""
    old = {path: attrgetter(path)(owner) for path in attributes}
    for path, value in attributes.items():
        parent, _, name = path.rpartition(".")
        setattr(find(owner, parent), name, value)
    return old


@contextmanager
def tap(
    model: PreTrainedModel,
    index: int,
    on_block: Callable[[Tensor, Tensor], object] | None,
    on_gradient: Callable[[Tensor], object] | None = None,
) -> Iterator[None]:
    """Calls on_block(X, Y) in each forward pass, and on_gradient(dloss/dY) in each backward pass.

    All are [sequences, time, d], detached, in fp32 or wider, and the callback's to keep. No
    parameter needs to require a gradient for on_gradient to be called.
    """
    family, layer = family_of(model.config), layer_of(model, index)
    multiplier = multiplier_of(model.config)
    inputs: list[Tensor] = []

    def wide(tensor: Tensor) -> Tensor:
        return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)

    def before(_module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        if on_block:
            inputs[:] = [wide(arguments[0])]

    def backward(gradient: Tensor) -> None:
        if on_gradient:
            on_gradient(wide(gradient).div_(multiplier))

    def after(_module: nn.Module, _arguments: tuple[Tensor, ...], output: Any) -> None:
        if isinstance(output, tuple) != family.returns_pair:
            raise ValueError(
                f"layer {index}'s '{family.last}' returns a {type(output).__name__}, but its "
                f"family has returns_pair = {family.returns_pair}"
            )
        change = output[0] if family.returns_pair else output
        if on_gradient and torch.is_grad_enabled():
            change.requires_grad_().register_hook(backward)
        if on_block:
            x = inputs.pop()
            on_block(x, x.add(change.detach(), alpha=multiplier))

    with (
        layer.get_submodule(family.first).register_forward_pre_hook(before),
        layer.get_submodule(family.last).register_forward_hook(after),
    ):
        yield
