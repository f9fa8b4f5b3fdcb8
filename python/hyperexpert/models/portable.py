"""Turns a model into a stock one with narrower blocks, which loads with no code of ours."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ..runtime.block import Block
from ..runtime.families import Family, decoder_layers, family_of
from ..runtime.layers import find, layer_of, replacements, set_attributes
from .offloading import loaded, offload, offload_folder
from .weights import check_fits, read_block, write_block

AUTO_WIDTH = "block_auto_adjust_ff_dim"


def renumbered(block: Block) -> Block:
    """The block with its router cut down to the experts that it has, which reroutes tokens."""
    if block.router is None or len(block.experts) == len(block.router.weight):
        return block
    form, kept = block.form, [int(name) for name in block.experts]
    if not kept:
        raise ValueError("a stock MoE block needs at least one routed expert")
    group_size = len(block.router.weight) // form.groups
    counts = [sum(n // group_size == group for n in kept) for group in range(form.groups)]
    if len(set(counts)) > 1 or counts[0] < form.group_best:
        raise ValueError(
            f"a stock router needs groups of one size, at least {form.group_best}, but the kept "
            f"experts make groups of {counts}"
        )
    tensors = {
        name: tensor[kept] if name.startswith("router.") else tensor
        for name, tensor in block.state_dict().items()
        if not name.startswith("experts.")
    }
    for number, expert in enumerate(block.experts.values()):
        tensors |= expert.state_dict(prefix=f"experts.{number}.")
    return Block(replace(form, top_k=min(form.top_k, counts[0] * form.top_groups)), tensors)


def _doubled_layers(model: PreTrainedModel) -> list[int]:
    """Gemma 4 may double the MLP of the layers that reuse another's keys and values."""
    double = getattr(model.config.get_text_config(), "use_double_wide_mlp", False)
    layers = enumerate(decoder_layers(model) if double else ())
    return [index for index, layer in layers if find(layer, "self_attn.is_kv_shared_layer")]


def portable_units(model: PreTrainedModel, index: int) -> list[int]:
    """For each of a block's MLPs, the width in the config that its own is a multiple of."""
    base, *experts = read_block(model, index).widths()
    if experts and family_of(model.config).shared_count:
        return [experts[0], *experts]
    return [base // 2 if index in _doubled_layers(model) else base, *experts]


def portable_twin(
    model: PreTrainedModel, blocks: dict[int, Block]
) -> tuple[PreTrainedModel, dict[str, Any]]:
    """A stock model on the meta device that holds these blocks and the model's others, and the
    config's entries that make it so. It raises ValueError where one config cannot."""
    depth = len(decoder_layers(model))
    try:
        every = {i: renumbered(blocks.get(i) or read_block(model, i)) for i in range(depth)}
        config, sizes = copy.deepcopy(model.config), _common_sizes(model, every)
        set_attributes(config.get_text_config(), sizes)
        with torch.device("meta"):
            stock = type(model)(config)
        for index, block in every.items():
            check_fits(stock, index, block)
    except ValueError as error:
        raise ValueError(f"cannot make a portable model: {error}") from error
    return stock, sizes


@torch.inference_mode(False)
def make_portable(model: PreTrainedModel, blocks: dict[int, Block]) -> PreTrainedModel:
    """Puts the blocks in stock layers of their sizes, in place, and changes the config to match.

    Where one config cannot describe every layer, this raises ValueError and changes nothing.
    """
    stock, sizes = portable_twin(model, blocks)
    changed = {index: read_block(model, index) for index in replacements(model)} | blocks
    set_attributes(model.config.get_text_config(), sizes)
    for name in {"num_experts", "num_experts_per_tok"} & vars(stock).keys():  # The balance loss's.
        setattr(model, name, getattr(stock, name))
    folder = offload_folder(model)
    for index, block in changed.items():
        _install_stock_block(model, index, layer_of(stock, index))
        with loaded(block):
            write_block(model, index, renumbered(block))
        offload(decoder_layers(model)[index], folder)
    return model


def _install_stock_block(model: PreTrainedModel, index: int, fresh: nn.Module) -> None:
    """Takes the block of a fresh layer on the meta device, and gives it memory with no values."""
    family, layer = family_of(model.config), decoder_layers(model)[index]
    like = next(layer.parameters())
    names = dict.fromkeys((family.first, *family.others, family.last))
    parts = {name: find(fresh, name) for name in names if find(fresh, name) is not None}
    for part in parts.values():
        for parameter in part.parameters():
            parameter.data = parameter.data.to(model.dtype)
        part.to_empty(device=model.device if like.is_meta else like.device).train(layer.training)
        for module in (module for module in part.modules() if hasattr(module, "config")):
            module.config = model.config.get_text_config()
    set_attributes(layer, parts | {name: getattr(fresh, name) for name in family.switches})


def _common_sizes(model: PreTrainedModel, blocks: dict[int, Block]) -> dict[str, Any]:
    """The config's entries for these blocks, which must agree on each."""
    family, text = family_of(model.config), model.config.get_text_config()
    found, doubled = dict[str, tuple[int, int]](), _doubled_layers(model)
    for index, block in blocks.items():
        for name, value in _sizes(family, block, 2 if index in doubled else 1):
            if not hasattr(text, name):
                raise ValueError(f"the family names the entry '{name}', which the config lacks")
            first, source = found.setdefault(name, (value, index))
            if value != first:
                raise ValueError(
                    f"a stock config has one {name}, but layer {source} needs {first} and "
                    f"layer {index} needs {value}"
                )
    # LFM2 would derive another width from the one in its config.
    literal = {AUTO_WIDTH: False} if getattr(text, AUTO_WIDTH, False) else {}
    return {name: value for name, (value, _) in found.items()} | literal


def _sizes(family: Family, block: Block, factor: int) -> list[tuple[str, int]]:
    base = 0 if block.base is None else len(block.base.up.weight) // factor
    if block.router is None:
        return [(family.width, base)]
    widths = [len(expert.get_parameter("up.weight")) for expert in block.experts.values()]
    sizes = [(family.expert_count, len(widths)), (family.top_k, block.form.top_k)]
    sizes += [(family.expert_width, width) for width in widths]
    if not family.shared_count:
        return [*sizes, (family.shared_width, base)] if base else sizes
    if base % widths[0]:
        raise ValueError(
            f"the shared expert's width, {base}, is no multiple of the routed ones', {widths[0]}"
        )
    return [*sizes, (family.shared_count, base // widths[0])]
