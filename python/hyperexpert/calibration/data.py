"""Mixes the user's text with the teacher's own, and holds some of each kind out."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..models.weights import read_block
from ..runtime.families import decoder_layers
from .duplicates import distinct_windows
from .windows import batches_of, count_tokens, windows_of
from .writing import Writer

HELD_OUT_EVERY = 24
CHAT_SHARE = 0.2  # Of all tokens, where the model has a chat template.
LEAST_TO_FIT, LEAST_TO_JUDGE, JUDGED_TOKENS = 64, 2048, 4096
TOKENS_PER_NEURON, DEFAULT_TOKENS_RANGE = 128, (4096, 131_072)
NARROW_MLP, MOST_WRITTEN_FOR_NARROW = 2048, 65_536


@dataclass(frozen=True)
class Calibration:
    """Batches of ids [sequences, time]. Any prefix of `training` has all kinds of text."""

    training: list[Tensor]
    held_out: list[Tensor]
    user_batches: int = 0  # So many of the first held-out batches are of the user's text.


def default_tokens(model: PreTrainedModel, *, all_written: bool = False) -> int:
    """A refit has an unknown for each neuron of an MLP, so the widest one sets the need. Where the
    teacher writes all the text, narrow MLPs gain too little from more for the time that it takes.
    """
    blocks = (read_block(model, index) for index in range(len(decoder_layers(model))))
    widest, (least, most) = max(max(block.widths()) for block in blocks), DEFAULT_TOKENS_RANGE
    if all_written and widest <= NARROW_MLP:
        most = MOST_WRITTEN_FOR_NARROW
    return min(max(TOKENS_PER_NEURON * widest, least), most)


def gather(
    writer: Writer,
    documents: Sequence[str],
    tokens: int,
    own_share: float,
    *,
    to_judge: bool = False,
) -> Calibration:
    """The teacher writes `own_share` of the tokens and, unless that is 0, what the user's lack.

    With `to_judge`, a decision rests on the user's held-out text, so more of it is held out.
    """
    users, held_share, limit = list[Tensor](), 1 / HELD_OUT_EVERY, round(tokens * (1 - own_share))
    if documents:
        wanted = limit + JUDGED_TOKENS if to_judge else limit
        windows = windows_of(documents, writer.tokenizer, writer.model.config, wanted)
        users, distinct = distinct_windows(windows)
    if documents and to_judge:
        if distinct < LEAST_TO_JUDGE:
            raise ValueError(
                f"too little text to tell whether `max_kl` holds: without duplicates it has about "
                f"{distinct:,} tokens, and needs {LEAST_TO_JUDGE:,}. Give more, or use `keep`"
            )
        found = count_tokens(users)
        held_share = min(JUDGED_TOKENS, max(found // 3, found - limit)) / found
    parts = [_split(group, held_share, writer.seed) for group in users]
    user_batches = sum(len(held_out) for _, held_out in parts)
    if own_share > 0 or not documents:
        own = tokens - min(count_tokens(users), limit)
        written = writer.write(*plain_and_chat(writer, own, tokens))
        parts += [_split(group, 1 / HELD_OUT_EVERY, writer.seed) for group in written]

    placed = [((i + 0.5) / len(part), batch) for part, _ in parts for i, batch in enumerate(part)]
    training = [batch for _, batch in sorted(placed, key=lambda pair: pair[0])]
    held_out = [batch for _, batches in parts for batch in batches]
    if not held_out or count_tokens(training) < LEAST_TO_FIT:
        raise ValueError(
            f"too little text: {count_tokens(training + held_out)} tokens without duplicates, "
            f"where fitting needs {LEAST_TO_FIT} and a window to hold out. Give more text or "
            "tokens, or let the teacher write some"
        )
    return Calibration(training, held_out, user_batches)


def plain_and_chat(writer: Writer, own: int, tokens: int) -> tuple[int, int]:
    """How to share the `own` tokens that the teacher writes, of so many in all."""
    chat = min(round(CHAT_SHARE * tokens), own * 2 // 3) if writer.tokenizer.chat_template else 0
    return own - chat, chat


def _split(windows: Tensor, held_share: float, seed: int) -> tuple[list[Tensor], list[Tensor]]:
    """Batches to train on, and batches to hold out."""
    order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(seed))
    held = min(ceil(len(windows) * held_share - 1e-9), max(len(windows) - 1, 0))
    return batches_of(windows[order[held:]]), batches_of(windows[order[:held]])
