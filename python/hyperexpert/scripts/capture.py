"""Caches the inputs X and outputs Y of a Hugging Face model's feed-forward blocks, for distill.

Writes OUT/layer_N/shard_00000.safetensors and so on, each with x and y [rows, d] and `offsets`,
its rows where sequences start. The last tenth of the text is left for evaluate.py.
"""

import sys
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .. import files
from ..check import EndOfPass, check_family
from ..families import check_layer
from ..files import folder_lock, free_bytes, layer_folders, save_tensors, size_text, visible
from ..layers import tap
from ..teacher import load_model, teacher_of
from .inputs import teacher_config, text_batches
from .program import layer_list, named_path, positive, teacher_parser

STORAGE = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
HEADER_BYTES = 4096  # An allowance for a shard's header and its last disk block.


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


def check_room(out: Path, needed: int) -> None:
    print(f"disk: {size_text(needed)} needed, {size_text(free_bytes(out))} free", flush=True)
    files.check_room(out, needed, "the cache", "Choose fewer --tokens or --layers, or --dtype bf16")


def with_progress(batches: list[Tensor]) -> Iterable[Tensor]:
    done, total = 0, sum(batch.numel() for batch in batches)
    for batch in batches:
        yield batch
        done += batch.numel()
        end = "\r" if sys.stdout.isatty() and done < total else "\n"
        print(f"captured {done:,} of {total:,} tokens", end=end, flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = teacher_parser(__doc__, batch=8)
    add = parser.add_argument
    add("--out", required=True, type=named_path, metavar="DIR", help="the folder for the caches")
    add("--layers", nargs="+", type=layer_list, metavar="N", help="as 0 1 2, 0,1,2 or 0-2 (all)")
    add("--tokens", type=positive, default=100_000, help="the most rows per layer (%(default)s)")
    add("--dtype", choices=STORAGE, default="fp32", help="how rows are stored (%(default)s)")
    add("--stream", action="store_true", help="hold one layer at a time, on the CPU")
    flags = parser.parse_args(argv)

    config = teacher_config(flags)
    groups = flags.layers or [range(config.num_hidden_layers)]
    layers = sorted({layer for group in groups for layer in group})
    for layer in layers:
        check_layer(config, layer)
    check_unused(flags.out, layers)
    batches = text_batches(flags, config, held_out=False)
    dtype = STORAGE[flags.dtype]
    row_bytes = 2 * config.hidden_size * dtype.itemsize
    layer_bytes = sum(ids.numel() * row_bytes + 8 * len(ids) + HEADER_BYTES for ids in batches)
    check_room(flags.out, len(layers) * layer_bytes)

    with TemporaryDirectory(prefix="weights-") as scratch:
        offload = Path(scratch) if flags.stream else None
        model = load_model(flags.model, flags.device, offload=offload)
        capture(model, with_progress(batches), layers, flags.out, dtype)
    print(f"wrote layers {', '.join(map(str, layers))} to {flags.out}")
