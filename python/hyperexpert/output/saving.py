"""Writes a model as its teacher's folder with other blocks: new weights, the teacher's config with
only our changes, and the model's other files as they are."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from .. import _engine
from ..files import save_text
from ..models.loading import load_config
from ..models.offloading import loaded, offload_folder
from ..models.portable import AUTO_WIDTH
from ..models.source import Source
from ..runtime import modeling_hyperexpert as modeling
from ..runtime.families import decoder_layers, family_of, layers_path
from ..runtime.hyper_expert import save_tensors
from ..runtime.layers import replacements
from ..runtime.staging import CARD, CONFIG, REPORT
from .card import model_card
from .record import RECORD, Record
from .report import report_page

SHARD_BYTES = 10**9
OTHER_SPELLINGS = {"block_ff_dim": "intermediate_size"}  # Those not in a config's attribute_map.
# Layers that predict further tokens. transformers does not load them, so they are not written.
DROPPED_LAYERS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")


def write_folder(
    model: PreTrainedModel, record: Record, source: Source, others: Sequence[Path], folder: Path
) -> None:
    """`others` are the source's files that belong to the model, beside its weights."""
    with modeling.stored_names(model):
        _write_weights(model, folder)
        config = _changed_config(model, source)
    save_text(folder / CONFIG, json.dumps(config, indent=2, ensure_ascii=False) + "\n")
    if replacements(model):
        modeling.write_code(folder)
    save_text(folder / CARD, model_card(record, model, source.folder / CARD))
    save_text(folder / REPORT, report_page(record))
    ours = {path.relative_to(folder) for path in folder.iterdir()}
    source_is_ours = (source.folder / RECORD).exists()  # Then its card and code are replaced.
    for path in others:
        if path not in ours:
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            _engine.copy_file(source.folder / path, folder / path)
        elif not source_is_ours and path.name != CONFIG:
            _engine.copy_file(source.folder / path, folder / f"teacher_{path}")


def _changed_config(model: PreTrainedModel, source: Source) -> dict[str, Any]:
    whole: dict[str, Any] = json.loads((source.folder / "config.json").read_bytes())
    was, now, family = load_config(source), model.config.get_text_config(), family_of(model.config)
    text = whole if now is model.config else whole.setdefault("text_config", {})
    spellings = [{*pair} for pair in (now.attribute_map | OTHER_SPELLINGS).items()]
    for name in (family.width, family.expert_width, family.shared_width, AUTO_WIDTH):
        if (value := getattr(now, name, None)) != getattr(was, name, None):
            text |= dict.fromkeys([name, *(k for k in text if {k, name} in spellings)], value)
    for part in (whole, text):
        part |= {key: 0 for key in DROPPED_LAYERS if key in part} | modeling.tying(model)
        for key in ("quantization_config", "transformers_weights"):
            part.pop(key, None)
    if replacements(model):
        text["hyperexpert"] = modeling.description(model)
        whole["transformers_weights"] = text["transformers_weights"] = modeling.STOCK_CLASS_GUARD
        return whole | {"architectures": [type(model).__name__], "auto_map": modeling.AUTO_MAP}
    for name, place in list(whole.get("auto_map", {}).items()):  # As module.Class.
        local = isinstance(place, str) and "--" not in place
        if local and not (source.folder / f"{place.partition('.')[0]}.py").exists():
            del whole["auto_map"][name]
    return {key: value for key, value in whole.items() if (key, value) != ("auto_map", {})}


def _write_weights(model: PreTrainedModel, folder: Path) -> None:
    """In shards of about SHARD_BYTES or, from offloaded layers, one for each."""
    limit = 0 if offload_folder(model) else SHARD_BYTES
    shards, pending, total = list[list[str]](), dict[str, Tensor](), 0

    def flush() -> None:
        save_tensors(folder / str(len(shards)), pending, {"format": "pt"})
        shards.append(list(pending))
        pending.clear()

    for part in _parts(model):
        pending |= {n: t.contiguous() for n, t in revert_weight_conversion(model, part).items()}
        total += sum(tensor.nbytes for tensor in part.values())
        part.clear()
        if sum(tensor.nbytes for tensor in pending.values()) >= limit:
            flush()
    if pending:
        flush()
    if len(shards) == 1:
        (folder / "0").rename(folder / SAFE_WEIGHTS_NAME)
        return
    places = dict[str, str]()
    for number, names in enumerate(shards):
        shard = f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        places |= dict.fromkeys(names, (folder / str(number)).rename(folder / shard).name)
    totals = {"total_parameters": model.num_parameters(), "total_size": total}
    index = json.dumps({"metadata": totals, "weight_map": places}, indent=2, sort_keys=True)
    save_text(folder / SAFE_WEIGHTS_INDEX_NAME, index + "\n")


def _parts(model: PreTrainedModel) -> Iterator[dict[str, Tensor]]:
    """What lies outside the layers, with a tied weight once, and then each layer."""
    prefix = layers_path(model) + "."
    every, distinct = (dict(model.named_parameters(remove_duplicate=d)) for d in (False, True))
    tied = every.keys() - distinct.keys()
    yield {n: t for n, t in model.state_dict().items() if not (n.startswith(prefix) or n in tied)}
    for index, layer in enumerate(decoder_layers(model)):
        with loaded(layer):
            yield layer.state_dict(prefix=f"{prefix}{index}.")
