"""Writes a model's files. One whose layers are offloaded is saved a layer at a time."""

import json
from pathlib import Path

from safetensors import safe_open
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ..files import save_text
from ..models.offloading import layers_path, loaded, offload_folder
from ..runtime.families import decoder_layers
from ..runtime.hyper_expert import save_tensors
from ..runtime.layers import replacement
from ..runtime.modeling_hyperexpert import check_finite
from .card import model_card
from .record import Record
from .report import report_page


def write_model(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, record: Record, folder: Path
) -> None:
    if offload_folder(model):
        save_by_layer(model, folder)
    else:
        model.save_pretrained(folder, max_shard_size="1GB")
    tokenizer.save_pretrained(folder)
    save_text(folder / "README.md", model_card(record))
    save_text(folder / "report.html", report_page(record))


def save_by_layer(model: PreTrainedModel, folder: Path) -> None:
    """As save_pretrained, with a shard for each layer and one for the rest."""
    layers, prefix = decoder_layers(model), layers_path(model) + "."
    count = len(layers) + 1
    first, *others = (folder / f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count))
    rest = {name: t for name, t in model.state_dict().items() if not name.startswith(prefix)}
    model.save_pretrained(folder, state_dict=rest, max_shard_size=1 << 62)
    (folder / SAFE_WEIGHTS_NAME).rename(first)
    for index, shard in enumerate(others):
        with loaded(layers[index]):
            _save_layer(model, index, f"{prefix}{index}.", shard)
    places, size = dict[str, str](), 0
    for shard in (first, *others):
        with safe_open(shard, "pt") as file:
            names = file.keys()
            places |= dict.fromkeys(names, shard.name)
            size += sum(file.get_tensor(name).nbytes for name in names)
    totals = {"total_parameters": model.num_parameters(), "total_size": size}
    index_text = json.dumps({"metadata": totals, "weight_map": places}, indent=2, sort_keys=True)
    save_text(folder / SAFE_WEIGHTS_INDEX_NAME, index_text + "\n")


def _save_layer(model: PreTrainedModel, index: int, prefix: str, shard: Path) -> None:
    if (block := replacement(model, index)) is not None:
        check_finite(index, block)
    tensors = revert_weight_conversion(
        model, decoder_layers(model)[index].state_dict(prefix=prefix)
    )
    save_tensors(shard, {name: t.contiguous() for name, t in tensors.items()}, {"format": "pt"})
