"""Replaces the feed-forward blocks of a transformers model by trained experts.

model = splice(AutoModelForCausalLM.from_pretrained(name), "experts")
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from families import check_layer, decoder_layers, family_of
from hyper_expert import GemmaHyperExpert, load_expert
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel


class ExpertChange(nn.Module):
    """An expert without its residual, which the decoder layer adds."""

    def __init__(self, expert: GemmaHyperExpert) -> None:
        super().__init__()
        self.expert = expert

    def forward(self, x: Tensor) -> Tensor:
        return self.expert.change(x)


def splice(model: PreTrainedModel, experts_dir: str | Path) -> PreTrainedModel:
    """Puts each experts_dir/layer_N/expert.safetensors in place of layer N's block.

    The model is changed in place and returned, and the old blocks are freed. If any expert does
    not fit, this raises ValueError and changes nothing. It turns off `output_router_logits`,
    because transformers' balance loss fails once no router is left.
    """
    for layer, path in find_experts(model.config, experts_dir).items():
        replace_block(model, layer, load_change(model, layer, path))
    if getattr(model.config, "output_router_logits", False):
        model.config.output_router_logits = False
    return model


def find_experts(config: PreTrainedConfig, experts_dir: str | Path) -> dict[int, Path]:
    """The expert files by layer, each checked against the model. It holds one at a time."""
    family_of(config)
    width = config.get_text_config().hidden_size
    names = (re.fullmatch(r"layer_(0|[1-9]\d*)", f.name) for f in Path(experts_dir).glob("layer_*"))
    layers = sorted(int(name[1]) for name in names if name)
    if not layers:
        raise ValueError(f"found no layer_N/expert.safetensors in {experts_dir}")
    paths = {layer: Path(experts_dir, f"layer_{layer}", "expert.safetensors") for layer in layers}
    for layer, path in paths.items():
        check_layer(config, layer)
        if not path.is_file():
            raise ValueError(f"{path} is missing: train that layer, or remove its folder")
        expert = load_expert(path)
        if expert.d != width:
            raise ValueError(f"{path} has d = {expert.d}, but the model's width is {width}")
        for name, tensor in expert.state_dict().items():
            if not tensor.isfinite().all():
                raise ValueError(f"{path} has a value in {name} that is not finite")
    return paths


def load_change(model: PreTrainedModel, layer: int, path: Path) -> ExpertChange:
    """The expert on the layer's device and in its dtype."""
    weight = next(decoder_layers(model)[layer].parameters())
    # fp16 lacks the range for the cubic term and for weights with the channel scales folded in.
    dtype = torch.float32 if weight.dtype == torch.float16 else weight.dtype
    return ExpertChange(load_expert(path)).to(weight.device, dtype)


def replace_block(model: PreTrainedModel, index: int, change: nn.Module) -> dict[str, object]:
    """Makes the layer's block Y = X + change(X), and returns the attributes that it displaced.

    The layer keeps its own forward, so attention, caches and what follows Y work as before.
    """
    check_layer(model.config, index)
    family, layer = family_of(model.config), decoder_layers(model)[index]
    parts = (family.first, *family.others, family.last)
    new: dict[str, object] = {name: nn.Identity() for name in parts if hasattr(layer, name)}
    new |= {family.last: change.train(layer.training)} | dict.fromkeys(family.switches, False)
    old = {name: getattr(layer, name) for name in new}
    _set_attributes(layer, new)
    return old


@contextmanager
def block_replaced(model: PreTrainedModel, index: int, change: nn.Module) -> Iterator[None]:
    """replace_block for the length of a `with` statement."""
    old = replace_block(model, index, change)
    try:
        yield
    finally:
        _set_attributes(decoder_layers(model)[index], old)


def _set_attributes(layer: nn.Module, attributes: dict[str, object]) -> None:
    for name, value in attributes.items():
        setattr(layer, name, value)
