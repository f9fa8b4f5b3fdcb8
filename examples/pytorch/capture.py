"""Caches the inputs X and outputs Y of a Hugging Face model's feed-forward blocks, for distill.

Writes OUT/layer_N/shard_00000.safetensors and so on, each with x and y [rows, d] and `offsets`,
its rows where sequences start. The last tenth of the text is left for evaluate.py.
"""

import shutil
import sys
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
from families import check_layer, decoder_layers, family_of
from hyper_expert import save_tensors
from program import positive, run, teacher_parser
from teacher import load_config, load_model, text_batches
from torch import Tensor, nn
from transformers import PreTrainedModel

STORAGE = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
HEADER_BYTES = 4096  # An allowance for a shard's header and its last disk block.


class _Captured(Exception):  # noqa: N818 (not an error)
    """Ends a forward pass after the last wanted block, which skips later layers and the head."""


class _ShardWriter:
    """Hooks for one block. Each forward pass is written at once as a shard, so none is held."""

    def __init__(self, folder: Path, dtype: torch.dtype, *, ends_pass: bool) -> None:
        self.folder, self.dtype, self.ends_pass = folder, dtype, ends_pass
        self.inputs: list[Tensor] = []
        self.shards = 0

    def keep_input(self, _module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        self.inputs.append(arguments[0].to("cpu", torch.float32, copy=True))

    def write(self, _module: nn.Module, _arguments: tuple[Tensor, ...], change: Tensor) -> None:
        x = self.inputs.pop()
        sequences, time, d = x.shape
        shard = {
            "x": x.reshape(-1, d).to(self.dtype),
            "y": (x + change.cpu()).reshape(-1, d).to(self.dtype),
            "offsets": torch.arange(sequences) * time,
        }
        if not (shard["x"].isfinite().all() and shard["y"].isfinite().all()):
            raise ValueError(f"{self.folder.name} has activations not finite in {self.dtype}")
        self.folder.mkdir(parents=True, exist_ok=True)
        save_tensors(self.folder / f"shard_{self.shards:05}.safetensors", shard, {"format": "pt"})
        self.shards += 1
        if self.ends_pass:
            raise _Captured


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
    check_unused(out, layers)
    family = family_of(model.config)
    with ExitStack() as hooks:
        for layer in set(layers):
            writer = _ShardWriter(out / f"layer_{layer}", dtype, ends_pass=layer == max(layers))
            part = decoder_layers(model)[layer].get_submodule
            hooks.enter_context(part(family.first).register_forward_pre_hook(writer.keep_input))
            hooks.enter_context(part(family.last).register_forward_hook(writer.write))
        for ids in batches:
            with suppress(_Captured):
                model(ids.to(model.device), use_cache=False)


def check_unused(out: Path, layers: list[int]) -> None:
    """distill reads every shard in a folder, so it would mix old ones with new."""
    for folder in (out / f"layer_{layer}" for layer in layers):
        if folder.exists() and any(folder.iterdir()):
            raise ValueError(f"{folder} already holds a cache: remove it, or choose another --out")


def check_room(out: Path, needed: int) -> None:
    existing = next(path for path in (out, *out.resolve().parents) if path.exists())
    if not existing.is_dir():
        raise ValueError(f"{existing} is not a folder")
    free = shutil.disk_usage(existing).free
    print(f"disk: {size_text(needed)} needed, {size_text(free)} free", flush=True)
    if needed > free:
        raise OSError(
            f"no room in {out}: the cache needs {size_text(needed)} and {size_text(free)} is "
            "free. Choose fewer --tokens or --layers, or --dtype bf16"
        )


def size_text(size: int) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e9 else f"{size / 1e6:.2f} MB"


def with_progress(batches: list[Tensor]) -> Iterable[Tensor]:
    done, total = 0, sum(batch.numel() for batch in batches)
    for batch in batches:
        yield batch
        done += batch.numel()
        end = "\r" if sys.stdout.isatty() and done < total else "\n"
        print(f"captured {done:,} of {total:,} tokens", end=end, flush=True)


def layer_list(text: str) -> list[int]:
    return [int(word) for word in text.strip(",").split(",")]


def main(argv: list[str] | None = None) -> None:
    parser = teacher_parser(__doc__, batch=8)
    add = parser.add_argument
    add("--out", required=True, type=Path, metavar="DIR", help="the folder for the caches")
    add("--layers", nargs="+", type=layer_list, metavar="N", help="as 0 1 or 0,1 (all)")
    add("--tokens", type=positive, default=100_000, help="the most rows per layer (%(default)s)")
    add("--dtype", choices=STORAGE, default="fp32", help="how rows are stored (%(default)s)")
    flags = parser.parse_args(argv)

    config = load_config(flags.model)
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

    capture(load_model(flags.model, flags.device), with_progress(batches), layers, flags.out, dtype)
    print(f"wrote layers {', '.join(map(str, layers))} to {flags.out}")


if __name__ == "__main__":
    run(main)
