"""`hyperexpert capture`: caches the inputs and outputs of a model's blocks, for distill."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from ..calibration.windows import text_start, token_sequences
from ..distilling.capture import capture, check_unused
from ..files import check_room, check_utf8, free_bytes, size_text
from ..models.loading import load_config, load_model, load_tokenizer, skeleton, stored_itemsize
from ..models.running import running
from ..models.source import Source, find_source
from ..pipeline.progress import Progress
from ..runtime.families import check_layer
from . import flags as kinds
from .flags import DTYPES, named_path, positive

SUMMARY = "cache the inputs and outputs of a model's blocks, for distill"
HEADER_BYTES = 4096  # An allowance for a shard's header and its last disk block.


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, metavar="NAME", help="a name on the hub, or a folder")
    add("--out", required=True, type=named_path, metavar="DIR", help="the folder for the caches")
    kinds.add_layers(parser, "those to capture")
    kinds.add_model_flags(parser, "required")
    add("--whole-text", action="store_true", help="use the last tenth too, holding nothing out")
    add("--tokens", type=positive, default=100_000, help="the most rows per layer (%(default)s)")
    add("--context", type=positive, help="tokens in a sequence (512, or the model's limit)")
    add("--batch", type=positive, default=8, help="sequences in a pass (%(default)s)")
    add("--dtype", choices=DTYPES, default="fp32", help="how rows are stored (%(default)s)")
    add("--compute-dtype", choices=DTYPES, help="that the model runs in (the checkpoint's)")
    add("--stream", action="store_true", help="hold one layer at a time, even if all fit")


def run(flags: Namespace) -> None:
    source = find_source(flags.model, flags.revision)
    config, dtype = load_config(source), DTYPES[flags.dtype]
    layers = kinds.layers_of(flags) or list(range(config.num_hidden_layers))
    for layer in layers:
        check_layer(config, layer)
    check_utf8(flags.out)
    check_unused(flags.out, layers)
    batches = _batches(flags, source, config)
    size = len(layers) * sum(_shard_bytes(batch, config.hidden_size, dtype) for batch in batches)
    print(f"disk: {size_text(size)} needed, {size_text(free_bytes(flags.out))} free", flush=True)
    check_room(flags.out, size, "the cache", "Choose fewer --tokens or --layers, or --dtype bf16")
    with TemporaryDirectory(prefix="weights-") as scratch:
        offload = Path(scratch) if flags.stream or not _fits(flags, source) else None
        model = load_model(source, flags.device, offload=offload)
        with running(model, DTYPES.get(flags.compute_dtype, model.dtype)):
            capture(model, _with_progress(batches), layers, flags.out, dtype)
    print(f"wrote layers {', '.join(map(str, layers))} to {flags.out}")


def _fits(flags: Namespace, source: Source) -> bool:
    """Whether the weights alone do."""
    dtype, hardware = DTYPES.get(flags.compute_dtype), kinds.hardware_of(flags, source)
    itemsize = dtype.itemsize if dtype else stored_itemsize(source)
    return skeleton(source).num_parameters() * itemsize < hardware.limit


def _batches(flags: Namespace, source: Source, config: PreTrainedConfig) -> list[Tensor]:
    """A short last sequence is a batch of its own, so nothing is ever padded."""
    if not flags.text:
        raise ValueError("capture needs --text")
    tokenizer = load_tokenizer(source)
    text = kinds.text_of(flags, tokenizer, flags.tokens, from_start=True)
    documents = text.documents(end=None if flags.whole_text else text.last_tenth)
    kinds.say_how_text_is_set(tokenizer, config)
    windows, last = token_sequences(documents, tokenizer, config, flags.context, flags.tokens)
    count = windows.numel() + len(last)
    if count < 2 or (count != flags.tokens and count < 2 + len(text_start(tokenizer, config))):
        raise ValueError(f"too little text: {count} tokens, where capturing needs 2")
    return [batch for batch in (*torch.split(windows, flags.batch), last[None]) if batch.numel()]


def _shard_bytes(batch: Tensor, width: int, dtype: torch.dtype) -> int:
    """X, Y, and an int64 for each sequence."""
    return 2 * batch.numel() * width * dtype.itemsize + 8 * len(batch) + HEADER_BYTES


def _with_progress(batches: list[Tensor]) -> Iterator[Tensor]:
    with Progress().stage("capturing", sum(batch.numel() for batch in batches)) as advance:
        for batch in batches:
            yield batch
            advance(batch.numel())
