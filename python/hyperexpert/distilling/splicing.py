"""Replaces the feed-forward blocks of a transformers model by trained experts.

model = splice(AutoModelForCausalLM.from_pretrained(name), "experts")
"""

from pathlib import Path

import torch
from safetensors import safe_open
from transformers import PreTrainedConfig, PreTrainedModel

from ..models.fingerprint import teacher_of
from ..runtime.families import check_layer, decoder_layers, family_of
from ..runtime.hyper_expert import check_finite, load_expert
from ..runtime.layers import replace_block
from ..runtime.modeling_hyperexpert import ExpertChange, expert_dtype, make_saveable
from .runs import EXPERT, finished_layers


@torch.inference_mode(False)
def splice(
    model: PreTrainedModel, experts_dir: str | Path, *, any_teacher: bool = False
) -> PreTrainedModel:
    """Puts each experts_dir/layer_N/expert.safetensors in place of layer N's block.

    The model is changed in place and returned, and the old blocks are freed. If any expert does
    not fit, or was made from another model and `any_teacher` is not set, this raises ValueError
    and changes nothing.
    """
    experts, teacher = find_experts(model.config, experts_dir), teacher_of(model)
    if not any_teacher:
        check_origin(experts, teacher)
    for layer, path in experts.items():
        replace_block(model, layer, load_change(model, layer, path))
    return make_saveable(model, teacher)


def find_experts(config: PreTrainedConfig, experts_dir: str | Path) -> dict[int, Path]:
    """The expert files by layer, each checked against the model. It holds one at a time."""
    family_of(config)
    width = config.get_text_config().hidden_size
    if not str(experts_dir):
        raise ValueError("the name of the experts' folder is empty")
    paths = {layer: run / EXPERT for layer, run in finished_layers(Path(experts_dir)).items()}
    if not paths:
        raise ValueError(f"found no layer_N/{EXPERT} in {experts_dir}")
    for layer, path in paths.items():
        check_layer(config, layer)
        expert = load_expert(path)
        if expert.d != width:
            raise ValueError(f"{path} has d = {expert.d}, but the model's width is {width}")
        check_finite(expert.state_dict(), str(path))
        if (origin := _metadata(path).get("layer", str(layer))) != str(layer):
            raise ValueError(f"{path} was trained for layer {origin}, not for layer {layer}")
    return paths


def check_origin(experts: dict[int, Path], teacher: str | None) -> None:
    """Refuses an expert that names another teacher than this fingerprint, if both are known."""
    for path in experts.values() if teacher else ():
        if (origin := _metadata(path).get("teacher", teacher)) != teacher:
            raise ValueError(
                f"{path} was made from another model: its teacher's fingerprint is {origin}, and "
                f"this model's is {teacher}. If that is meant, pass any_teacher or --any-teacher"
            )


def load_change(model: PreTrainedModel, layer: int, path: Path) -> ExpertChange:
    """The expert on the layer's device and in its dtype."""
    weight = next(decoder_layers(model)[layer].parameters())
    device = model.device if weight.is_meta else weight.device
    return ExpertChange(load_expert(path)).to(device, expert_dtype(weight.dtype))


def _metadata(path: Path) -> dict[str, str]:
    with safe_open(path, "pt") as file:
        return file.metadata() or {}
