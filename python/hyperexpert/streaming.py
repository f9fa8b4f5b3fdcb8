"""Loads a model with its decoder layers left on disk, and saves one a layer at a time."""

import json
import logging
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_module
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel, modeling_utils
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from .block import Block
from .families import decoder_layers
from .files import save_tensors, save_text
from .layers import replacement, set_attributes
from .modeling_hyperexpert import check_complete, check_finite
from .residence import (
    READ,
    held,
    is_on_disk,
    placeholder,
    resident,
    run_from_disk,
    set_aside,
    set_parameter,
)
from .weights import write_block

Loaded = tuple[PreTrainedModel, dict[str, Any]]  # With transformers' report.


@contextmanager
def scratch_folder(path: Path) -> Iterator[Path]:
    """Its name is fixed, so the next run removes what a killed one left."""
    shutil.rmtree(path, ignore_errors=True)
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


def layers_path(model: PreTrainedModel) -> str:
    layers = decoder_layers(model)
    return str(next(path for path, module in model.named_modules() if module is layers))


def load_on_disk(load: Callable[..., Loaded], shapes: PreTrainedModel, folder: Path) -> Loaded:
    """load(**options) is from_pretrained. Weights stay in the checkpoint's files, but for those
    that transformers converts, which it writes to the folder."""
    # transformers maps the checkpoint until all is loaded, so all that it converts stays resident.
    old = set_attributes(modeling_utils, {"safe_open": _open_unmapped})
    log = logging.getLogger("accelerate.big_modeling")  # It warns that weights are on disk.
    log.addFilter(_is_error)
    try:
        model, report = load(device_map=_device_map(shapes), offload_folder=folder)
    finally:
        log.removeFilter(_is_error)
        set_attributes(modeling_utils, old)
    check_complete(str(model.name_or_path), report)
    layers, placeholders = decoder_layers(model), {}
    for path, module in layers.named_modules():
        for own, like in module.named_parameters(recurse=False):
            stored, name = vars(module)["_hf_hook"].weights_map, f"{path}.{own}"
            placeholders[name] = placeholder(like, partial(_read, stored, own, like.shape, name))
    remove_hook_from_module(model, recurse=True)  # They would fetch weights again for each batch.
    del model.hf_device_map
    for name, parameter in placeholders.items():
        set_parameter(layers, name, parameter)
    run_from_disk(model, folder)
    return model, report


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


def _open_unmapped(*arguments: Any, **options: Any) -> safe_open:
    return safe_open(*arguments, **options | {"backend": "pread"})


def _device_map(model: PreTrainedModel) -> dict[str, str]:
    """accelerate wants entries that do not overlap: the layers, and all that branches off above."""
    path = layers_path(model)
    steps, places = path.split("."), {path: "disk"}
    for depth, step in enumerate(steps):
        owner = model.get_submodule(".".join(steps[:depth]))
        own = (owner.named_parameters(recurse=False), owner.named_buffers(recurse=False))
        others = (name for name, _ in chain(owner.named_children(), *own) if name != step)
        places |= {".".join([*steps[:depth], name]): "cpu" for name in others}
    return places


def _read(stored: Mapping[str, Tensor], key: str, shape: torch.Size, name: str) -> Tensor:
    """transformers does not compare the shapes of weights that it leaves on disk."""
    values = stored[key]
    if values.shape != shape:
        raise ValueError(
            f"the weight {name} of the layers has shape {list(values.shape)}, but the config "
            f"describes {list(shape)}"
        )
    return values


def fill_portable(model: PreTrainedModel, blocks: Mapping[int, Block]) -> None:
    """Of layers on disk, make_portable could only change the shapes. This writes the values."""
    for index, block in blocks.items() if is_on_disk(model) else ():
        layer: nn.Module = decoder_layers(model)[index]
        for name, tensor in layer.state_dict(keep_vars=True).items():
            if tensor.is_meta and READ not in vars(tensor):
                empty = {name: torch.empty_like(tensor, device="cpu")}
                layer.load_state_dict(empty, strict=False, assign=True)
        with held(block):
            write_block(model, index, block)
        set_aside(model, layer)


def save_by_layer(model: PreTrainedModel, folder: Path) -> None:
    """As save_pretrained, with a shard for each layer and one for the rest."""
    layers, prefix = decoder_layers(model), layers_path(model) + "."
    count = len(layers) + 1
    first, *others = (folder / f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count))
    rest = {name: t for name, t in model.state_dict().items() if not name.startswith(prefix)}
    model.save_pretrained(folder, state_dict=rest, max_shard_size=1 << 62)
    (folder / SAFE_WEIGHTS_NAME).rename(first)
    for index, shard in enumerate(others):
        with resident(model, index):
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
