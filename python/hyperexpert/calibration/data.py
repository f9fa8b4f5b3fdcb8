"""Mixes the user's text with the teacher's own, and holds some of each kind out."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

from transformers import PreTrainedModel

from .. import _engine
from ..models.weights import read_blocks
from ..runtime.block import Block
from .duplicates import distinct_windows
from .examples import Batch, Example, batched, count_tokens, plain_examples
from .windows import windows_of
from .writing import Writer

HELD_OUT_EVERY = _engine.ShrinkDefaults.held_out_every
CHAT_SHARE = 0.3  # Of all tokens, where the model has a chat template.
FACT_SHARE = 0.2  # Of those.
LEAST_TO_FIT, LEAST_TO_JUDGE, JUDGED_TOKENS = 64, 2048, 4096
TOKENS_PER_NEURON, DEFAULT_TOKENS_RANGE = 128, (4096, 131_072)
NARROW_MLP, MOST_WRITTEN_FOR_NARROW = 2048, 65_536
FEW_LAYERS, ROUTED_TOKENS_PER_NEURON = 1 / 4, 16


@dataclass(frozen=True)
class Calibration:
    """Any number of the first `training` batches has all kinds of text."""

    training: list[Batch]
    held_out: list[Batch]
    user_batches: int = 0  # So many of the first held-out batches are of the user's text.


def default_tokens(model: PreTrainedModel) -> int:
    """A refit has an unknown for each neuron of an MLP, so the widest one sets the need."""
    return _within_range(TOKENS_PER_NEURON * _widest(read_blocks(model)))


def default_written_tokens(model: PreTrainedModel, layers: Sequence[int]) -> int:
    """Where the teacher writes all the text, which takes time. Narrow MLPs gain too little from
    more. For a few MoE layers it is most of the work, so it ends once each expert has seen enough.
    """
    blocks = read_blocks(model)
    widest, chosen = _widest(blocks), [blocks[index] for index in layers]
    limits = [TOKENS_PER_NEURON * widest]
    if widest <= NARROW_MLP:
        limits.append(MOST_WRITTEN_FOR_NARROW)
    are_few = len(chosen) <= FEW_LAYERS * len(blocks)
    if are_few and all(block.router is not None for block in chosen):
        limits.append(max(map(_tokens_for_experts, chosen)))
    return _within_range(min(limits))


def _tokens_for_experts(block: Block) -> int:
    base, *experts = block.widths()
    routed = ROUTED_TOKENS_PER_NEURON * max(experts) * len(experts) // block.form.top_k
    return max(routed, TOKENS_PER_NEURON * base)


def _widest(blocks: Sequence[Block]) -> int:
    return max(max(block.widths()) for block in blocks)


def _within_range(tokens: int) -> int:
    least, most = DEFAULT_TOKENS_RANGE
    return min(max(tokens, least), most)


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
    users, held_share = list[list[Example]](), 1 / HELD_OUT_EVERY
    limit = round(tokens * (1 - own_share))
    if documents:
        wanted = limit + JUDGED_TOKENS if to_judge else limit
        windows = windows_of(documents, writer.tokenizer, writer.model.config, wanted)
        windows, distinct = distinct_windows(windows)
        users = [*map(plain_examples, windows)]
    found = sum(map(count_tokens, users))
    if documents and to_judge:
        if distinct < LEAST_TO_JUDGE:
            raise ValueError(
                f"too little text to tell whether `max_kl` holds: without duplicates it has about "
                f"{distinct:,} tokens, and needs {LEAST_TO_JUDGE:,}. Give more, or use `keep`"
            )
        held_share = min(JUDGED_TOKENS, max(found // 3, found - limit)) / found
    parts = [_split(group, held_share, writer.seed) for group in users]
    user_batches = sum(len(held_out) for _, held_out in parts)
    if own_share > 0 or not documents:
        written = own_text(writer, tokens - min(found, limit), tokens)
        parts += [_split(group, 1 / HELD_OUT_EVERY, writer.seed) for group in written]

    training = interleaved([batches for batches, _ in parts])
    held_out = [batch for _, batches in parts for batch in batches]
    if not held_out or count_tokens(training) < LEAST_TO_FIT:
        raise ValueError(
            f"too little text: {count_tokens(training + held_out)} tokens without duplicates, "
            f"where fitting needs {LEAST_TO_FIT} and a window to hold out. Give more text or "
            "tokens, or let the teacher write some"
        )
    return Calibration(training, held_out, user_batches)


def own_text(writer: Writer, own: int, tokens: int) -> list[list[Example]]:
    """Each kind of text that the teacher writes: `own` tokens, of so many in all."""
    chat = min(round(CHAT_SHARE * tokens), own * 2 // 3) if writer.tokenizer.chat_template else 0
    facts = round(FACT_SHARE * chat)
    return [*writer.plain(own - chat), writer.chats(chat - facts), writer.facts(facts)]


def interleaved(parts: Sequence[Sequence[Batch]]) -> list[Batch]:
    """Each part's batches, spread evenly among the others'."""
    placed = [((i + 0.5) / len(part), batch) for part in parts for i, batch in enumerate(part)]
    return [batch for _, batch in sorted(placed, key=lambda pair: pair[0])]


def shuffled_batches(examples: Sequence[Example], seed: int) -> list[Batch]:
    batches = batched(examples)
    return random.Random(seed).sample(batches, len(batches))


def _split(
    examples: list[Example], held_share: float, seed: int
) -> tuple[list[Batch], list[Batch]]:
    """Batches to train on, and batches to hold out."""
    mixed = random.Random(seed).sample(examples, len(examples))
    held = min(ceil(len(mixed) * held_share - 1e-9), max(len(mixed) - 1, 0))
    return shuffled_batches(mixed[held:], seed), batched(mixed[:held])
