"""Reads a teacher's feed-forward block as a Block, and writes one back into a stock layer."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ..runtime.block import CLAMP_LIMIT, CLAMP_SHARPNESS, Block, Form
from ..runtime.families import Family, decoder_layers, family_of, multiplier_of, setting
from ..runtime.layers import find, layer_of, replacement

# transformers' names for the activations that Form calls otherwise.
ACTIVATIONS = {
    "swish": "silu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def read_block(model: PreTrainedModel, index: int) -> Block:
    """The layer's block, on views of the model's weights. They may be on the meta device."""
    family, layer = family_of(model.config), layer_of(model, index)
    placed: Any = replacement(model, index)
    try:
        if type(placed).__name__ == Block.__name__:
            return Block(Form(**asdict(placed.form)), placed.state_dict())
        if placed is not None:
            raise ValueError(f"a {type(placed).__name__} has replaced it")
        tensors = _views(layer, family)
        if "router_norm.weight" in tensors:  # Gemma 4's router divides by sqrt(d) after its norm.
            scale = tensors["router_norm.weight"]
            tensors["router_norm.weight"] = scale.float() / len(scale) ** 0.5
        return Block(_form(model.config, layer, routed="router.weight" in tensors), tensors)
    except (AttributeError, ValueError) as error:
        raise ValueError(f"cannot read the block of layer {index}: {error}") from error


def placed_expert(model: PreTrainedModel, index: int) -> nn.Module | None:
    """The hyper-expert in the place of the layer's block, if there is one."""
    return getattr(replacement(model, index), "expert", None)


def read_blocks(model: PreTrainedModel) -> list[Block]:
    """Of every layer."""
    return [read_block(model, index) for index in range(len(decoder_layers(model)))]


def is_routed(blocks: Iterable[Block]) -> bool:
    """Whether any of them has a router."""
    return any(block.router is not None for block in blocks)


def count_values(module: nn.Module) -> int:
    return sum(tensor.numel() for tensor in module.state_dict().values())


def with_neurons(block: Block, kept: Mapping[str, Tensor | slice]) -> Block:
    """With only those neurons of each MLP, such as "base" or "experts.3", and no refit."""
    tensors = block.state_dict()
    for name, tensor in tensors.items():
        mlp, part, kind = ["", "", *name.rsplit(".", 2)][-3:]
        if mlp in kept and (part, kind) != ("down", "bias"):
            tensors[name] = tensor[:, kept[mlp]] if part == "down" else tensor[kept[mlp]]
    return Block(block.form, tensors)


def check_fits(model: PreTrainedModel, index: int, block: Block) -> None:
    """Refuses a block whose form, tensors or shapes are not those of the layer's own."""
    own = read_block(model, index)
    has, wants = (
        asdict(b.form) | {name: list(t.shape) for name, t in b.state_dict().items()}
        for b in (block, own)
    )
    for name in has | wants:
        if has.get(name) != wants.get(name):
            raise ValueError(
                f"the block for layer {index} has {name} = {has.get(name, 'nothing')}, where a "
                f"stock {model.config.model_type} layer has {wants.get(name, 'nothing')}"
            )


@torch.no_grad()
def write_block(model: PreTrainedModel, index: int, block: Block) -> None:
    """The inverse of read_block, into a stock layer of the block's sizes."""
    if replacement(model, index) is not None:
        raise ValueError(f"layer {index} is not a stock layer any more: its block was replaced")
    check_fits(model, index, block)
    tensors = block.state_dict()
    for name, view in _views(layer_of(model, index), family_of(model.config)).items():
        factor = len(view) ** 0.5 if name == "router_norm.weight" else 1
        view.copy_(tensors[name] * factor)


def _norm(layer: nn.Module, name: str) -> Any:
    module = layer.get_submodule(name)
    return module if "Norm" in type(module).__name__ else None


def _weight_and_bias(name: str, module: Any) -> dict[str, Tensor | None]:
    weight = module.weight.T if isinstance(module, Conv1D) else getattr(module, "weight", None)
    return {f"{name}.weight": weight, f"{name}.bias": getattr(module, "bias", None)}


def _views(layer: nn.Module, family: Family) -> dict[str, Tensor]:
    """The layer's tensors under a Block's names."""
    found = _weight_and_bias("norm", _norm(layer, family.first))
    found |= _weight_and_bias("post_norm", _norm(layer, family.last))
    for path in family.dense:
        if find(layer, f"{path}.{family.down}") is not None:
            found |= _dense_views(layer.get_submodule(path), family)
    if (experts := find(layer, family.experts)) is not None:
        found |= _weight_and_bias("router", layer.get_submodule(family.router))
        found |= _expert_views(experts)
    if not found.keys() & {"base.down.weight", "router.weight"}:
        raise ValueError(f"it has neither {family.dense[0]}.{family.down} nor {family.experts}")
    found |= {name: find(layer, path) for name, path in family.extras.items()}
    return {name: tensor.detach() for name, tensor in found.items() if tensor is not None}


def _dense_views(mlp: nn.Module, family: Family) -> dict[str, Tensor | None]:
    found: dict[str, Tensor | None] = {}
    for part, path in {"gate": family.gate, "up": family.up, "down": family.down}.items():
        views = _weight_and_bias(f"base.{part}", mlp.get_submodule(path)) if path else {}
        for name, view in views.items():
            fused = view is not None and path == family.gate == family.up
            found[name] = view.chunk(2)[part == "up"] if view is not None and fused else view
    return found


def _expert_views(experts: Any) -> dict[str, Tensor | None]:
    stacks = {"weight": (experts.gate_up_proj, experts.down_proj)}
    if getattr(experts, "is_transposed", False):
        stacks["weight"] = (experts.gate_up_proj.mT, experts.down_proj.mT)
    if hasattr(experts, "down_proj_bias"):
        stacks["bias"] = (experts.gate_up_proj_bias, experts.down_proj_bias)
    found: dict[str, Tensor | None] = {}
    for kind, (both, down) in stacks.items():
        in_halves = getattr(experts, "is_concatenated", True)
        gate, up = both.chunk(2, 1) if in_halves else (both[:, ::2], both[:, 1::2])
        for part, stack in {"gate": gate, "up": up, "down": down}.items():
            found |= {f"experts.{n}.{part}.{kind}": view for n, view in enumerate(stack.detach())}
    return found


def _form(config: PreTrainedConfig, layer: nn.Module, *, routed: bool) -> Form:
    family, text = family_of(config), config.get_text_config()
    first = _norm(layer, family.first)
    norm = first or _norm(layer, family.last)
    activation = setting(config, family.activation)
    clamp = (
        getattr(text, "swiglu_limit", CLAMP_LIMIT),
        getattr(text, "swiglu_alpha", CLAMP_SHARPNESS),
    )
    if activation == "clamped_silu" and clamp != (CLAMP_LIMIT, CLAMP_SHARPNESS):
        raise ValueError(
            f"swiglu_limit and swiglu_alpha are {clamp}, not {CLAMP_LIMIT, CLAMP_SHARPNESS}"
        )
    return Form(
        d=text.hidden_size,
        norm="none" if not first else "layer" if "LayerNorm" in type(first).__name__ else "rms",
        eps=getattr(norm, "eps", getattr(norm, "variance_epsilon", Form.eps)),
        norm_offset=family.norm_offset,
        activation=ACTIVATIONS.get(activation, activation),
        multiplier=multiplier_of(config),
        **(_routing(text, family) if routed else {}),
    )


def _routing(config: PreTrainedConfig, family: Family) -> dict[str, Any]:
    routing = {
        "top_k": getattr(config, family.top_k),
        "scores": setting(config, family.scores),
        "renormalize": bool(setting(config, family.renormalize)),
        "routed_scale": float(setting(config, family.routed_scale)),
    }
    if family.group_best and getattr(config, "topk_method", None) != "greedy":
        groups = {"groups": config.n_group, "top_groups": config.topk_group}
        routing |= groups | {"group_best": family.group_best}
    return routing
