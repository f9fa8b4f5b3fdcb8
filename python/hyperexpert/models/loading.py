"""Loads a Hugging Face model, whole or with its layers left on disk."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import StrictDataclassError
from safetensors import safe_open
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.activations import ACT2CLS

from ..files import check_finished
from ..runtime.families import decoder_layers, family_of
from ..runtime.modeling_hyperexpert import ShrunkForCausalLM, check_complete, is_shrunk
from .offloading import device_map, layers_path, take_over_layers

OTHER_TASKS = ("MaskedLM", "Classification", "QuestionAnswering", "MultipleChoice")


def _whole_config(name: str | Path) -> Any:
    named_as_path = isinstance(name, Path) or name.startswith(("/", ".")) or Path(name).is_file()
    if not name or (named_as_path and not Path(name).is_dir()):
        raise ValueError(f"there is no model folder {name or 'with an empty name'}")
    check_finished(Path(name))
    try:
        return AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, StrictDataclassError, TypeError) as error:
        # transformers calls a file "not valid JSON", and leaves out where and why.
        cause = error.__context__ if isinstance(error.__context__, ValueError) else error
        raise ValueError(f"cannot read the config.json of {name}: {cause}") from error


def load_config(name: str | Path) -> PreTrainedConfig:
    """The text model's config. It refuses what we cannot shrink before any weight is fetched."""
    whole = _whole_config(name)
    config: PreTrainedConfig = whole.get_text_config()
    kind = (whole.architectures or [whole.model_type])[0]
    if (
        type(whole) not in MODEL_FOR_CAUSAL_LM_MAPPING
        or whole.is_encoder_decoder
        or kind.endswith(OTHER_TASKS)
        or getattr(config, "use_bidirectional_attention", None) in (True, "all")
    ):
        raise ValueError(f"{name} is not a causal language model: it is a {kind}")
    entry = family_of(config).activation
    if isinstance(activation := getattr(config, entry, None), str) and activation not in ACT2CLS:
        raise ValueError(f"the config of {name} has {entry} = {activation!r}, which is unknown")
    return config


def usable_device(device: str | torch.device) -> torch.device:
    target = torch.device(device)
    if not torch.get_device_module(target).is_available():
        raise ValueError(f"PyTorch cannot use the device '{device}' on this machine")
    return target


def skeleton(name: str | Path) -> PreTrainedModel:
    """A stock or a shrunk model's shapes, with no weight fetched."""
    config = _whole_config(name)
    stock: Any = AutoModelForCausalLM
    build = ShrunkForCausalLM._from_config if is_shrunk(config) else stock.from_config
    with torch.device("meta"):
        model: PreTrainedModel = build(config, dtype=torch.float32)
    return model


def load_model(
    name: str | Path,
    device: str | torch.device = "cpu",
    dtype: torch.dtype | str = "auto",
    offload: Path | None = None,
) -> PreTrainedModel:
    """A stock or a shrunk model for inference, by default in its checkpoint's dtype.

    No code from the model's folder is run. With `offload`, a folder for its files, the decoder
    layers stay on disk and run on the CPU.
    """
    target, config = usable_device(device), _whole_config(name)
    if offload and target.type != "cpu":
        raise ValueError(f"a model whose layers stay on disk runs on the CPU, not on '{device}'")
    shapes = skeleton(name)
    loader: Any = ShrunkForCausalLM if is_shrunk(config) else type(shapes)
    options: dict[str, Any] = {
        "dtype": dtype,
        "output_loading_info": True,
        "trust_remote_code": False,
    }
    if offload:
        options |= {"device_map": device_map(shapes), "offload_folder": offload}
    if offload and (weights := _weights_to_convert(name, shapes)):
        loaded = loader.from_pretrained(None, config=config, state_dict=weights, **options)
    else:
        loaded = loader.from_pretrained(name, **options)
    model: PreTrainedModel = loaded[0]
    check_complete(name, loaded[1])
    _check_depth(name, model, loaded[1]["unexpected_keys"])
    model.config.output_router_logits = False  # Their loss is for training, and needs every router.
    module: torch.nn.Module = model
    if offload:
        take_over_layers(model, shapes, Path(offload))
    (module if offload else module.to(target)).eval()
    return model


def _weights_to_convert(name: str | Path, shapes: PreTrainedModel) -> dict[str, Any]:
    """The checkpoint's tensors, each read when it is asked for, unless its layers can be used as
    they lie. transformers would map the files, and keep all that it converts resident."""
    folder = (
        Path(name)
        if Path(name).is_dir()
        else Path(snapshot_download(str(name), allow_patterns="model*.safetensors"))
    )
    files = [safe_open(path, "pt", backend="pread") for path in folder.glob("model*.safetensors")]
    weights = {key: file.get_slice(key) for file in files for key in file.keys()}  # noqa: SIM118
    prefix = layers_path(shapes) + "."
    stored, wanted = (
        {k for k in keys if k.startswith(prefix)} for keys in (weights, shapes.state_dict())
    )
    return {} if stored == wanted or is_shrunk(_whole_config(name)) else weights


def _check_depth(name: str | Path, model: PreTrainedModel, unused: Iterable[str]) -> None:
    """transformers only warns of layers that it leaves out."""
    layers, prefix = decoder_layers(model), layers_path(model)
    # Checkpoints may lack the prefix of the base model. DeepSeek's extra layer predicts further.
    next_layer = f"{prefix.partition('.')[2]}.{len(layers)}."
    beyond = sorted(key for key in unused if next_layer in key)
    if beyond and not getattr(model.config, "num_nextn_predict_layers", 0):
        raise ValueError(
            f"{name}'s config has {len(layers)} layers, but its weights have {beyond[0]}"
        )
