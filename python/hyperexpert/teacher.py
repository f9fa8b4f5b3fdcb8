"""Loads a Hugging Face model, and says which one it is."""

import hashlib
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.activations import ACT2CLS

from .families import decoder_layers, family_of
from .files import check_finished
from .layers import replacements
from .modeling_hyperexpert import ShrunkForCausalLM, check_complete, description_of
from .residence import values_of
from .streaming import layers_path, load_on_disk

OTHER_TASKS = ("MaskedLM", "Classification", "QuestionAnswering", "MultipleChoice")
SIGNS_PER_MATRIX = 1 << 16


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
    build = ShrunkForCausalLM._from_config if description_of(config) else stock.from_config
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
    target = usable_device(device)
    if offload and target.type != "cpu":
        raise ValueError(f"a model whose layers stay on disk runs on the CPU, not on '{device}'")
    loader: Any = ShrunkForCausalLM if description_of(_whole_config(name)) else AutoModelForCausalLM
    load = partial(
        loader.from_pretrained, name, dtype=dtype, output_loading_info=True, trust_remote_code=False
    )
    loaded = load_on_disk(load, skeleton(name), offload) if offload else load()
    model: PreTrainedModel = loaded[0]
    check_complete(name, loaded[1])
    _check_depth(name, model, loaded[1]["unexpected_keys"])
    model.config.output_router_logits = False  # Their loss is for training, and needs every router.
    module: torch.nn.Module = model
    (module if offload else module.to(target)).eval()
    return model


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


def start_tokens(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> list[int]:
    """[BOS] if the tokenizer adds it or the family needs it, and otherwise nothing."""
    bos = tokenizer.bos_token_id
    if bos is None:
        bos = getattr(config.get_text_config(), "bos_token_id", None)
    needed = family_of(config).needs_bos
    if needed and bos is None:
        raise ValueError("the model needs a BOS token, but neither tokenizer nor config has one")
    return [bos] if needed or tokenizer.encode("a")[:1] == [bos] else []


def fingerprint(model: PreTrainedModel) -> str:
    """Names the decoder layers' weights, whatever the model's path, name or dtype."""
    return fingerprint_of(map(values_of, decoder_layers(model).parameters()))


def teacher_of(model: PreTrainedModel) -> str | None:
    """The fingerprint from before any block was replaced, or None if nobody noted it then."""
    return (
        getattr(model, "teacher_fingerprint", None) if replacements(model) else fingerprint(model)
    )


def fingerprint_of(tensors: Iterable[Tensor]) -> str:
    """A hash of the matrices' shapes and of a sample of their signs, which no rounding changes.

    It holds one tensor at a time, and their order does not matter.
    """
    digests = []
    for tensor in (tensor.detach() for tensor in tensors if tensor.dim() > 1):
        sample = tensor.flatten()[:: tensor.numel() // SIGNS_PER_MATRIX | 1]
        signs = sample.float().signbit().cpu().numpy().tobytes()
        digests.append(hashlib.sha256(str(list(tensor.shape)).encode() + signs).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]
