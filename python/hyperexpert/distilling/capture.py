"""Caches the inputs X and outputs Y of a Hugging Face model's feed-forward blocks, for distill.

Writes OUT/layer_N/shard_00000.safetensors and so on, each with x and y [rows, d] and `offsets`,
its rows where sequences start.
"""

from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..files import folder_lock, layer_folders, visible
from ..models.check import EndOfPass, check_family
from ..models.fingerprint import teacher_of
from ..runtime.families import check_layer
from ..runtime.hyper_expert import save_tensors
from ..runtime.layers import tap


class _ShardWriter:
    """Writes each forward pass of one block at once as a shard, so none is held."""

    def __init__(
        self, folder: Path, dtype: torch.dtype, metadata: dict[str, str], *, ends_pass: bool
    ) -> None:
        self.folder, self.dtype, self.metadata, self.ends_pass = folder, dtype, metadata, ends_pass
        self.shards = 0

    def __call__(self, x: Tensor, y: Tensor) -> None:
        sequences, time, d = x.shape
        shard = {
            "x": x.reshape(-1, d).to("cpu", self.dtype),
            "y": y.reshape(-1, d).to("cpu", self.dtype),
            "offsets": torch.arange(sequences) * time,
        }
        if not (shard["x"].isfinite().all() and shard["y"].isfinite().all()):
            raise ValueError(f"{self.folder.name} has activations not finite in {self.dtype}")
        self.folder.mkdir(exist_ok=True)
        save_tensors(self.folder / f"shard_{self.shards:05}.safetensors", shard, self.metadata)
        self.shards += 1
        if self.ends_pass:
            raise EndOfPass


@torch.inference_mode()
def capture(
    model: PreTrainedModel,
    batches: Iterable[Tensor],
    layers: list[int],
    out: Path,
    dtype: torch.dtype = torch.float32,
) -> None:
    """Writes a shard for each layer and each batch of unpadded ids [sequences, time]."""
    for layer in layers:
        check_layer(model.config, layer)
    origin = {"teacher": teacher} if (teacher := teacher_of(model)) else {}
    with folder_lock(out), ExitStack() as taps:
        check_unused(out, layers)
        folders = {layer: out / f"layer_{layer}" for layer in layers} | layer_folders(out)
        for number, ids in enumerate(batches):
            if number == 0:
                check_family(model, ids, layers, weights=False)
                for layer in set(layers):
                    metadata = {"format": "pt", "layer": str(layer), **origin}
                    last = layer == max(layers)
                    writer = _ShardWriter(folders[layer], dtype, metadata, ends_pass=last)
                    taps.enter_context(tap(model, layer, writer))
            with suppress(EndOfPass):
                model(ids.to(model.device), use_cache=False)


def check_unused(out: Path, layers: list[int]) -> None:
    """distill reads every shard in a folder, so it would mix old ones with new."""
    for layer, folder in layer_folders(out).items():
        if layer in layers and any(path.suffix != ".partial" for path in visible(folder)):
            raise ValueError(f"{folder} already holds a cache: remove it, or choose another --out")
