"""Where the feed-forward block lies in each family of Hugging Face models.

In every family a decoder layer computes Y = X + last(... mlp(first(X))). X is the input of `first`.
"""

from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel


@dataclass(frozen=True)
class Family:
    """Attribute names; those of modules are relative to a decoder layer."""

    layers: str = "layers"  # The decoder's list of layers.
    first: str = "post_attention_layernorm"  # The module that receives X.
    last: str = "mlp"  # The module that returns Y - X.
    others: tuple[str, ...] = ("mlp",)  # The rest of the block, where the layer has them.
    switches: tuple[str, ...] = ()  # The layer's flags that a splice turns off.
    top_k: str = "num_experts_per_tok"  # The config's count of routed experts per token.


GEMMA4 = Family(
    first="pre_feedforward_layernorm",
    last="post_feedforward_layernorm",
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
)

# By the `model_type` of the text model's config.
FAMILIES = {
    "gemma4_text": GEMMA4,
    "gpt2": Family(layers="h", first="ln_2"),
    "llama": Family(),
    "mixtral": Family(),
    "qwen2_moe": Family(),
    "qwen3_moe": Family(),
}


def family_of(config: PreTrainedConfig) -> Family:
    model_type = config.get_text_config().model_type
    if model_type not in FAMILIES:
        raise ValueError(
            f"unknown model family '{model_type}' (known: {', '.join(FAMILIES)}). Add "
            f'"{model_type}": Family(first=..., last=...) to FAMILIES in {__file__}: `first` is '
            "the decoder layer's module that receives the block's input, and `last` the one "
            "whose output is added to it. Family() fits a layer laid out like Llama's"
        )
    return FAMILIES[model_type]


def decoder_layers(model: PreTrainedModel) -> nn.ModuleList:
    layers: nn.ModuleList = getattr(model.get_decoder(), family_of(model.config).layers)
    return layers


def check_layer(config: PreTrainedConfig, layer: int) -> None:
    count = config.get_text_config().num_hidden_layers
    if not 0 <= layer < count:
        raise ValueError(f"the model has no layer {layer}: its layers are 0 to {count - 1}")
