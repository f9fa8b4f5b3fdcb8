"""Loads a Hugging Face model, whole or with its layers left on disk."""

from collections.abc import Iterable
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.activations import ACT2CLS
from transformers.utils import GENERATION_CONFIG_NAME

from .. import _engine
from ..files import check_room, size_text
from ..runtime.families import decoder_layers, family_of, layers_path
from ..runtime.modeling_hyperexpert import (
    ShrunkForCausalLM,
    check_complete,
    is_shrunk,
    stored_names,
)
from .checkpoint import Stored, stored_tensors
from .offloading import device_map, leave_layers_stored, take_over_layers
from .source import MERGE, Source, find_source

Name = str | Path | Source

OTHER_TASKS = ("MaskedLM", "Classification", "QuestionAnswering", "MultipleChoice")
UNPACKED = ("fp8", "mxfp4")  # The quantizations that transformers can undo as it loads.
USE_THE_ORIGINAL = "use the model that it was quantized from, and quantize the result"


def _whole_config(source: Source) -> Any:
    try:
        return AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
    except (OSError, StrictDataclassError, TypeError) as error:
        # transformers calls a file "not valid JSON", and leaves out where and why.
        cause = error.__context__ if isinstance(error.__context__, ValueError) else error
        raise ValueError(f"cannot read the config.json of {source}: {cause}") from error


def _model_class(config: Any) -> Any:
    """None unless it can continue a text. A multimodal model keeps its towers."""
    wrapper = getattr(transformers, (config.architectures or [""])[0], None)
    if config.get_text_config() is not config and hasattr(wrapper, "generate"):
        return wrapper
    return MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)


def _quantizations(config: Any) -> list[dict[str, Any]]:
    """The config's own entries that describe one. MLX writes `quantization`."""
    keys = ("quantization_config", "quantization", "compression_config")
    found = (
        getattr(part, key, None) for part in (config, config.get_text_config()) for key in keys
    )
    return [
        entry if isinstance(entry, dict) else {"quant_method": entry} for entry in found if entry
    ]


def load_config(name: Name) -> PreTrainedConfig:
    """The text model's config. It refuses what we cannot shrink before any weight is fetched."""
    whole = _whole_config(find_source(name))
    config: PreTrainedConfig = whole.get_text_config()
    kind = (whole.architectures or [whole.model_type])[0]
    if (
        _model_class(whole) is None
        or whole.is_encoder_decoder
        or kind.endswith(OTHER_TASKS)
        or getattr(config, "use_bidirectional_attention", None) in (True, "all")
    ):
        raise ValueError(f"{name} is not a causal language model: it is a {kind}")
    for entry in _quantizations(whole):
        older = "bitsandbytes" if {"load_in_4bit", "load_in_8bit"} & {*entry} else "an unknown way"
        if (method := entry.get("quant_method", older)) not in UNPACKED:
            raise ValueError(
                f"{name} is quantized by {method}, and only {' and '.join(UNPACKED)} can be "
                f"unpacked: {USE_THE_ORIGINAL}"
            )
    key = family_of(config).activation
    if isinstance(activation := getattr(config, key, None), str) and activation not in ACT2CLS:
        raise ValueError(f"the config of {name} has {key} = {activation!r}, which is unknown")
    return config


def stored_itemsize(source: Source) -> int:
    """Of a weight, as the config says, or else at most."""
    dtype = _whole_config(source).dtype
    return dtype.itemsize if isinstance(dtype, torch.dtype) else 4


def load_tokenizer(source: Source) -> PreTrainedTokenizerBase:
    try:
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            source.folder, trust_remote_code=False
        )
    except KeyError as error:
        raise ValueError(f"the tokenizer of {source} is damaged: it lacks {error}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # transformers made it up.
        raise ValueError(f"{source} has no tokenizer: put its files, such as tokenizer.json, there")
    return tokenizer


def check_plain_weights(model: PreTrainedModel) -> None:
    """For a model that the user has loaded."""
    check_not_inference(model)
    if getattr(model, "peft_config", None):
        raise ValueError(f"the model has an adapter, such as a LoRA: {MERGE}")
    if _quantizations(model.config) or any(p.itemsize < 2 for p in model.parameters()):
        raise ValueError(
            f"the model is quantized. hyperexpert.load_model unpacks {' and '.join(UNPACKED)}; "
            f"otherwise {USE_THE_ORIGINAL}"
        )


def check_not_inference(model: PreTrainedModel) -> None:
    if any(parameter.is_inference() for parameter in model.parameters()):
        raise ValueError(
            "the model was made under torch.inference_mode(), so no gradient can pass through it: "
            "load it outside of that"
        )


def usable_device(device: str | torch.device) -> torch.device:
    target = torch.device(device)
    if not torch.get_device_module(target).is_available():
        raise ValueError(f"PyTorch cannot use the device '{device}' on this machine")
    return target


def skeleton(name: Name) -> PreTrainedModel:
    """A stock or a shrunk model's shapes, with no weight fetched."""
    config = _whole_config(find_source(name))
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    kind = ShrunkForCausalLM if is_shrunk(config) else _model_class(config)
    with torch.device("meta"):
        model: PreTrainedModel = kind._from_config(config, dtype=torch.float32)
    return model


def load_model(
    name: Name,
    device: str | torch.device = "cpu",
    dtype: torch.dtype | str = "auto",
    offload: Path | None = None,
) -> PreTrainedModel:
    """A stock or a shrunk model for inference, by default in its checkpoint's dtype.

    FP8 and MXFP4 weights are unpacked. No code from the model's folder is run. With `offload`, a
    folder for its files, the decoder layers stay on disk, and go to the device one at a time.
    """
    source, target = find_source(name), usable_device(device)
    load_config(source)
    config, shapes = _whole_config(source), skeleton(source)
    for entry in _quantizations(config):
        entry["dequantize"] = True
    loader: Any = ShrunkForCausalLM if is_shrunk(config) else _model_class(config)
    options = {"config": config, "dtype": dtype, "output_loading_info": True}
    try:
        weights = _weights_by_range(source, target, offloads=bool(offload))
        in_place = bool(offload) and _layers_lie_as_needed(weights, shapes)
        if weights:
            options |= _options_for(source, config, weights, dtype)
        if in_place:
            options["state_dict"] |= _stand_ins(shapes, weights, options["dtype"])
        elif offload:
            values = sum(parameter.numel() for parameter in decoder_layers(shapes).parameters())
            size = values * options["dtype"].itemsize if weights else 0
            check_room(Path(offload), size, f"converting the layers of {source}")
            options |= {"device_map": device_map(shapes, target), "offload_folder": offload}
        elif weights:
            options["device_map"] = {"": target}
        loaded = loader.from_pretrained(
            None if weights else source.name, revision=source.commit or "main", **options
        )
    except (KeyError, UnpicklingError) as error:
        raise ValueError(
            f"the weights of {source}, or their index, are damaged: {error}"
        ) from error
    model: PreTrainedModel = loaded[0]
    check_complete(source.name, loaded[1])
    _check_unused(source, model, loaded[1]["unexpected_keys"])
    model.config.output_router_logits = False  # Their loss is for training.
    module: torch.nn.Module = model
    if offload and in_place:
        Path(offload).mkdir(parents=True, exist_ok=True)
        leave_layers_stored(model, weights, Path(offload), target)
    elif offload:
        take_over_layers(model, shapes, Path(offload), target)
    (module if offload else module.to(target)).eval()
    return model


def _weights_by_range(source: Source, target: torch.device, *, offloads: bool) -> dict[str, Stored]:
    """The checkpoint's tensors, unless transformers may read it, which maps each shard whole."""
    shards = source.safetensors()
    largest = max((path.stat().st_size for path in shards), default=0)
    if not offloads and largest < _engine.total_memory():
        return {}
    if not offloads and target.type == "cpu":
        raise ValueError(
            f"{source} has a shard of {size_text(largest)}, and there is "
            f"{size_text(_engine.total_memory())} of memory: its layers must be offloaded"
        )
    return stored_tensors(shards)


def _options_for(
    source: Source, config: Any, weights: dict[str, Stored], dtype: torch.dtype | str
) -> dict[str, Any]:
    """What transformers would have found in the folder, had it been given that."""
    if dtype == "auto":
        plain = (own.dtype for own in weights.values() if own.dtype.itemsize > 1)
        dtype = config.dtype or next((own for own in plain if own.is_floating_point), "float32")
    found = {"dtype": getattr(torch, dtype) if isinstance(dtype, str) else dtype}
    if (source.folder / GENERATION_CONFIG_NAME).exists():
        found["generation_config"] = GenerationConfig.from_pretrained(source.folder)
    return found | {"state_dict": dict(weights)}


def _layers_lie_as_needed(weights: dict[str, Stored], shapes: PreTrainedModel) -> bool:
    """Whether transformers would neither rename nor convert any tensor of the decoder layers."""
    with stored_names(shapes):
        needed = {(name, tensor.shape) for name, tensor in shapes.state_dict().items()}
    differing = needed ^ {(name, own.shape) for name, own in weights.items()}
    return not any(name.startswith(layers_path(shapes)) for name, _ in differing)


def _stand_ins(
    shapes: PreTrainedModel, weights: dict[str, Stored], dtype: torch.dtype
) -> dict[str, torch.Tensor]:
    """For the layers' parameters. They take no memory."""
    with stored_names(shapes):
        names = [name for name, _ in decoder_layers(shapes).named_parameters(layers_path(shapes))]
    return {name: torch.zeros((), dtype=dtype).expand(weights[name].shape) for name in names}


def _check_unused(source: Source, model: PreTrainedModel, unused: Iterable[str]) -> None:
    """transformers only warns of weights that it leaves out."""
    depth, prefix = len(decoder_layers(model)), layers_path(model)
    # Checkpoints may lack the prefix of the base model. DeepSeek's extra layer predicts further.
    further = (f"{prefix.partition('.')[2]}.{depth}.", "mtp.")
    for key in sorted(unused):
        if further[0] in key and not getattr(model.config, "num_nextn_predict_layers", 0):
            raise ValueError(f"{source}'s config has {depth} layers, but its weights have {key}")
        if "weight_scale" in key and not any(part in key for part in further):
            raise ValueError(
                f"{source} has {key}, but its config names no quantization that uses it: "
                f"{USE_THE_ORIGINAL}"
            )
