"""Mixes the user's text with the teacher's own, and holds some of each kind out."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..models.weights import read_block
from ..runtime.families import decoder_layers
from .windows import batches_of, count_tokens, windows_of
from .writing import Writer

HELD_OUT_EVERY = 24
CHAT_SHARE = 0.2  # Of all tokens, where the model has a chat template.
LEAST_TO_FIT = 64  # Tokens.
TOKENS_PER_NEURON, DEFAULT_TOKENS_RANGE = 128, (4096, 131_072)
NARROW_MLP, MOST_WRITTEN_FOR_NARROW = 2048, 65_536


@dataclass(frozen=True)
class Calibration:
    """Batches of ids [sequences, time]. Any prefix of `training` has all kinds of text."""

    training: list[Tensor]
    held_out: list[Tensor]


def default_tokens(model: PreTrainedModel, *, all_written: bool = False) -> int:
    """A refit has an unknown for each neuron of an MLP, so the widest one sets the need. Where the
    teacher writes all the text, narrow MLPs gain too little from more for the time that it takes.
    """
    blocks = (read_block(model, index) for index in range(len(decoder_layers(model))))
    widest, (least, most) = max(max(block.widths()) for block in blocks), DEFAULT_TOKENS_RANGE
    if all_written and widest <= NARROW_MLP:
        most = MOST_WRITTEN_FOR_NARROW
    return min(max(TOKENS_PER_NEURON * widest, least), most)


def gather(writer: Writer, documents: Sequence[str], tokens: int, own_share: float) -> Calibration:
    """The teacher writes `own_share` of the tokens and, unless that is 0, what the user's lack."""
    groups = []
    if documents:
        limit = round(tokens * (1 - own_share))
        groups = windows_of(documents, writer.tokenizer, writer.model.config, limit)
    if own_share > 0 or not documents:
        own = tokens - count_tokens(groups)
        chat = (
            min(round(CHAT_SHARE * tokens), own * 2 // 3) if writer.tokenizer.chat_template else 0
        )
        groups += writer.write(own - chat, chat)
    return _mixed(groups, writer.seed)


def _mixed(groups: Sequence[Tensor], seed: int) -> Calibration:
    """From groups of windows [n, time]. Each gives its share of the held-out windows."""
    placed, held_out = [], []
    for windows in groups:
        windows = windows[
            torch.randperm(len(windows), generator=torch.Generator().manual_seed(seed))
        ]
        held = ceil(len(windows) / HELD_OUT_EVERY) if len(windows) > 1 else 0
        held_out += batches_of(windows[:held])
        batches = batches_of(windows[held:])
        placed += [((i + 0.5) / len(batches), batch) for i, batch in enumerate(batches)]
    training = [batch for _, batch in sorted(placed, key=lambda pair: pair[0])]
    if not held_out or count_tokens(training) < LEAST_TO_FIT:
        raise ValueError(
            f"too little text: {count_tokens(groups)} tokens, where fitting needs {LEAST_TO_FIT} "
            "and a window to hold out. Give more text or tokens, or let the teacher write some"
        )
    return Calibration(training, held_out)
