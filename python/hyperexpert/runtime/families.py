"""Where the feed-forward block lies in each family of Hugging Face models, and what it holds.

In every family a decoder layer computes Y = X + multiplier * last(... mlp(first(X))).
"""

import json
import math
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel


@dataclass(frozen=True)
class Family:
    """Attribute names; those of modules are relative to a decoder layer. The defaults are Llama's.

    `first` and `last` are read as the block's norms if they are norms.
    """

    layers: str = "layers"  # The decoder's list of layers.
    first: str = "post_attention_layernorm"  # The module that receives X.
    last: str = "mlp"  # The module that returns Y - X, before the multiplier.
    others: tuple[str, ...] = ("mlp",)  # The rest of the block, where the layer has them.
    switches: tuple[str, ...] = ()  # The layer's flags that a splice turns off.
    top_k: str = "num_experts_per_tok"  # The config's count of routed experts per token.
    returns_pair: bool = False  # Whether `last` returns (Y - X, something else).
    needs_bos: bool = False  # Even where the tokenizer adds none.

    # The weights. A layer has the parts that it has: dense first layers lack a router.
    dense: tuple[str, ...] = ("mlp",)  # Where the MLP or the shared expert may be.
    gate: str = "gate_proj"  # Within it. The same as `up` if they are fused, and "" for none.
    up: str = "up_proj"
    down: str = "down_proj"
    router: str = "mlp.gate"
    experts: str = "mlp.experts"  # Has gate_up_proj and down_proj, [experts, ...].
    extras: dict[str, str] = field(default_factory=dict, hash=False)  # A Block's name: the layer's.

    # The form. A string stands for that entry of the config, where it has one.
    multiplier: float | str = 1.0
    norm_offset: float = 0.0
    activation: str = "hidden_act"
    scores: str = "softmax"
    renormalize: bool | str = True
    routed_scale: float | str = 1.0
    group_best: int = 0  # 0 if the router does not choose among the config's n_group groups first.

    # The config's entries that a portable model changes.
    width: str = "intermediate_size"
    expert_width: str = "intermediate_size"
    expert_count: str = "num_local_experts"
    shared_width: str = "intermediate_size"
    shared_count: str = ""  # If set, the shared expert is this many routed ones wide.


GEMMA2 = Family(
    first="pre_feedforward_layernorm",
    last="post_feedforward_layernorm",
    needs_bos=True,
    norm_offset=1.0,
    activation="hidden_activation",
)
GEMMA4 = replace(
    GEMMA2,
    others=(
        "mlp",
        "router",
        "experts",
        "pre_feedforward_layernorm_2",
        "post_feedforward_layernorm_1",
        "post_feedforward_layernorm_2",
    ),
    switches=("enable_moe_block",),
    top_k="top_k_experts",
    router="router.proj",
    experts="experts",
    extras={
        "router_norm.weight": "router.scale",
        "router.expert_scale": "router.per_expert_scale",
        "routed_norm.weight": "pre_feedforward_layernorm_2.weight",
        "base_post_norm.weight": "post_feedforward_layernorm_1.weight",
        "routed_post_norm.weight": "post_feedforward_layernorm_2.weight",
    },
    norm_offset=0.0,
    expert_width="moe_intermediate_size",
    expert_count="num_experts",
)
OLMO2 = Family(first="mlp", last="post_feedforward_layernorm")
OLMOE = Family(renormalize="norm_topk_prob", expert_count="num_experts")
QWEN3_MOE = replace(OLMOE, expert_width="moe_intermediate_size")
QWEN2_MOE = replace(
    QWEN3_MOE,
    dense=("mlp", "mlp.shared_expert"),
    extras={"base_gate.weight": "mlp.shared_expert_gate.weight"},
    shared_width="shared_expert_intermediate_size",
)
DEEPSEEK_V2 = Family(
    dense=("mlp", "mlp.shared_experts"),
    renormalize=False,
    routed_scale="routed_scaling_factor",
    group_best=1,
    expert_width="moe_intermediate_size",
    expert_count="n_routed_experts",
    shared_count="n_shared_experts",
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V2,
    extras={"router.selection_bias": "mlp.gate.e_score_correction_bias"},
    scores="sigmoid",
    renormalize="norm_topk_prob",
    group_best=2,
)

# By the `model_type` of the text model's config.
FAMILIES = {
    "deepseek_v2": DEEPSEEK_V2,
    "deepseek_v3": DEEPSEEK_V3,
    "ernie4_5": Family(),
    "gemma": Family(needs_bos=True, norm_offset=1.0),
    "gemma2": GEMMA2,
    "gemma3_text": GEMMA2,
    "gemma4_text": GEMMA4,
    "gemma4_unified_text": replace(GEMMA2, norm_offset=0.0),
    "glm4_moe": DEEPSEEK_V3,
    "gpt2": Family(
        layers="h",
        first="ln_2",
        gate="",
        up="c_fc",
        down="c_proj",
        activation="activation_function",
        width="n_inner",
    ),
    "gpt_neox": Family(gate="", up="dense_h_to_4h", down="dense_4h_to_h"),
    "gpt_oss": Family(returns_pair=True, router="mlp.router", activation="clamped_silu"),
    "granite": Family(multiplier="residual_multiplier"),
    "granitemoe": Family(
        last="block_sparse_moe",
        router="block_sparse_moe.router",
        experts="block_sparse_moe.experts",
        multiplier="residual_multiplier",
    ),
    "lfm2": Family(
        first="ffn_norm",
        last="feed_forward",
        others=(),
        dense=("feed_forward",),
        gate="w1",
        up="w3",
        down="w2",
        activation="silu",
    ),
    "llama": Family(),
    "ministral": Family(),
    "ministral3": Family(),
    "mistral": Family(),
    "mixtral": Family(),
    "olmo2": OLMO2,
    "olmo3": OLMO2,
    "olmoe": OLMOE,
    "phi3": Family(gate="gate_up_proj", up="gate_up_proj"),
    "qwen2": Family(),
    "qwen2_moe": QWEN2_MOE,
    "qwen3": Family(),
    "qwen3_5_moe_text": replace(QWEN2_MOE, norm_offset=1.0, renormalize=True),
    "qwen3_5_text": Family(norm_offset=1.0),
    "qwen3_moe": QWEN3_MOE,
    "qwen3_next": replace(QWEN2_MOE, norm_offset=1.0),
    "smollm3": Family(),
    "starcoder2": Family(gate="", up="c_fc", down="c_proj"),
}


def register_family(model_type: str, family: Family) -> None:
    FAMILIES[model_type] = family


def load_families(path: str | Path) -> None:
    """Registers the families in a JSON file: {"model_type": {"like": "llama", field: value}}."""
    try:
        entries = json.loads(Path(path).read_bytes())
        if not (isinstance(entries, dict) and all(isinstance(e, dict) for e in entries.values())):
            raise ValueError('it must look like {"model_type": {"first": "ln_2"}}')
        FAMILIES.update({name: family_from(entry) for name, entry in entries.items()})
    except ValueError as error:
        raise ValueError(f"cannot read families from {path}: {error}") from error


def family_from(entry: dict[str, Any]) -> Family:
    """From JSON's values. What the entry leaves out comes from the family that it is `like`."""
    changes: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in entry.items()}
    like = changes.pop("like", "llama")
    if not isinstance(like, str) or like not in FAMILIES:
        raise ValueError(f"'like' is {like!r}, but the known families are {', '.join(FAMILIES)}")
    types: dict[str, Any] = {f.name: f.type for f in fields(Family)}
    for name, value in changes.items():
        if name not in types:
            raise ValueError(f"a family has no field '{name}', only like, {', '.join(types)}")
        wanted = getattr(types[name], "__origin__", types[name])  # tuple, for tuple[str, ...].
        if not (isinstance(value, wanted) or (type(value) is int and isinstance(0.0, wanted))):
            example = json.dumps(getattr(Family(), name))
            raise ValueError(f"'{name}' is {json.dumps(value)}, but must be a value like {example}")
    return replace(FAMILIES[like], **changes)


def entry_of(config: PreTrainedConfig) -> dict[str, Any]:
    """The config's `hyperexpert` entry, which a stock model lacks."""
    return getattr(config.get_text_config(), "hyperexpert", {})


def family_of(config: PreTrainedConfig) -> Family:
    text = config.get_text_config()
    if text.model_type in FAMILIES:
        return FAMILIES[text.model_type]
    if saved := entry_of(config).get("family"):  # A model folder brings its own.
        return family_from(saved)
    raise ValueError(
        f"unknown model family '{text.model_type}' (known: {', '.join(FAMILIES)}). Add it with "
        f'register_family("{text.model_type}", Family(first=..., last=...)), or with --family '
        f'FILE that holds {{"{text.model_type}": {{"first": ..., "last": ...}}}}: `first` is the '
        "decoder layer's module that receives the block's input, and `last` the one whose output "
        "is added to it. Leave both out for a layer laid out like Llama's"
    )


def setting(config: PreTrainedConfig, value: Any) -> Any:
    """A family's value, looked up in the text model's config if it names an entry there."""
    return getattr(config.get_text_config(), value, value) if isinstance(value, str) else value


def multiplier_of(config: PreTrainedConfig) -> float:
    value = setting(config, family_of(config).multiplier)
    if isinstance(value, str) or not value or not math.isfinite(value):
        raise ValueError(f"the family's multiplier is {value!r}: no factor, nor the config's entry")
    return float(value)


def decoder_layers(model: PreTrainedModel) -> nn.ModuleList:
    name, decoder = family_of(model.config).layers, model.get_decoder()
    layers = getattr(decoder, name, None)
    if not isinstance(layers, nn.ModuleList):
        parts = ", ".join(dict(decoder.named_children()))
        raise ValueError(f"the family's `layers` is '{name}', but the decoder has {parts}")
    return layers


def layers_path(model: PreTrainedModel) -> str:
    layers = decoder_layers(model)
    return str(next(path for path, module in model.named_modules() if module is layers))


def check_layer(config: PreTrainedConfig, layer: int) -> None:
    count = config.get_text_config().num_hidden_layers
    if not 0 <= layer < count:
        raise ValueError(f"the model has no layer {layer}: its layers are 0 to {count - 1}")
