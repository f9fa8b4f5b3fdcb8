"""The tokens that students are fitted on: the user's text, and the teacher's own."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from .check import check_family
from .families import decoder_layers
from .kernels import blocks_on_engine
from .layouts import laid_out
from .openings import Openings
from .progress import Progress
from .ranks import ALONE, Team
from .residence import is_on_disk
from .sampling import continuations
from .teacher import start_tokens
from .text import context_for, token_sequences, tokenize
from .weights import read_block

BATCH_TOKENS = 1024
HELD_OUT_EVERY = 24
SAMPLE_LENGTH, CHAT_LENGTH = 128, 192
CHAT_SHARE = 0.2  # Of all tokens, where the model has a chat template.
KV_BYTES, MOST_SEQUENCES = 1 << 30, 256  # For one batch of samples.
LEAST_TOKENS = 64
TOKENS_PER_NEURON, DEFAULT_TOKENS_RANGE = 128, (4096, 131_072)
NARROW_MLP, MOST_WRITTEN_FOR_NARROW = 2048, 65_536

# remember(name, make) gives the tensors that make() returned, now or in an earlier run.
Remember = Callable[[str, Callable[[], dict[str, Tensor]]], dict[str, Tensor]]


def forget(_name: str, make: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    return make()


@dataclass(frozen=True)
class Corpus:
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


def count_tokens(batches: Sequence[Tensor]) -> int:
    return sum(batch.numel() for batch in batches)


def batches_of(windows: Tensor) -> list[Tensor]:
    rows = max(BATCH_TOKENS // max(windows.shape[1], 1), 1)
    return [batch for batch in torch.split(windows, rows) if batch.numel() > 1]


def mixed(groups: Sequence[Tensor], seed: int) -> Corpus:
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
    if not held_out or count_tokens(training) < LEAST_TOKENS:
        raise ValueError(
            f"too little text: {count_tokens(groups)} tokens, where fitting needs {LEAST_TOKENS} "
            "and a window to hold out. Give more text or tokens, or let the teacher write some"
        )
    return Corpus(training, held_out)


def windows_of(
    documents: Sequence[str],
    tokenizer: PreTrainedTokenizerBase,
    config: PreTrainedConfig,
    limit: int | None = None,
) -> list[Tensor]:
    """Half in long windows, for late positions, and half in short ones, for many first tokens."""
    context = context_for(config, None)
    long, rest = token_sequences(documents, tokenizer, config, context, limit, spread=True)
    start, short = torch.tensor(start_tokens(tokenizer, config)).long(), max(context // 4, 2)
    pieces = torch.cat([long[::2].flatten(), rest])
    if len(pieces) < short:
        return [pieces[None]]
    pieces = pieces[: len(pieces) // short * short].view(-1, short).clone()
    pieces[:, : len(start)] = start
    return [long[1::2], pieces]


def kv_bytes(model: PreTrainedModel, length: int) -> int:
    """About the size of one sequence's keys and values. Gemma 4's layers differ in their heads."""
    values = 0
    for layer in model.config.get_text_config().per_layer_config:
        heads = layer.num_attention_heads
        width = max(getattr(layer, "head_dim", None) or 0, layer.hidden_size // heads)
        values += 2 * width * (getattr(layer, "num_key_value_heads", None) or heads)
    return int(values * length * model.dtype.itemsize)


def sequences_at_once(model: PreTrainedModel, length: int, *, on_disk: bool) -> int:
    """Each step reads all the weights, so a larger model takes more memory to share that over: half
    of its own size or, from disk, that of two layers, which fitting one needs anyway."""
    weights = model.num_parameters() * model.dtype.itemsize
    room = max(KV_BYTES, 2 * weights // len(decoder_layers(model)) if on_disk else weights // 2)
    return max(1, min(room // kv_bytes(model, length), MOST_SEQUENCES))


class Writer:
    """Has the teacher write, in batches that an interrupted run need not write again."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        seed: int,
        progress: Progress,
        remember: Remember = forget,
        team: Team = ALONE,
    ) -> None:
        self.model, self.tokenizer, self.seed = model, tokenizer, seed
        self.progress, self.remember, self.team = progress, remember, team
        self.openings = Openings(tokenizer, seed)
        self.start = start_tokens(tokenizer, model.config)

    def write(self, plain: int, chat: int) -> list[Tensor]:
        """Groups of windows with about so many tokens of each kind."""
        context = context_for(self.model.config, None)
        length, chat_length = min(SAMPLE_LENGTH, context), min(CHAT_LENGTH, context)
        openings = [self._plain_opening() for _ in range(ceil(plain / length))]
        questions = [self._chat_opening() for _ in range(ceil(chat / chat_length))]
        steps = len(openings) * (length - 1) + len(questions) * (chat_length - 1)
        with self.progress.stage("writing text", steps) as advance:
            special = self.tokenizer.all_special_ids
            samples = self._sample("plain", openings, length, (0.85, 1.15), special, advance)
            chats = self._sample("chat", questions, chat_length, (0.6, 1.0), [], advance)
        pick = random.Random(self.seed)
        rows = samples[:, len(self.start) :].tolist()
        texts = (self.tokenizer.decode(row, clean_up_tokenization_spaces=False) for row in rows)
        document = "\n".join(laid_out(str(text), pick) for text in texts)
        return [*windows_of([document], self.tokenizer, self.model.config), chats]

    def _plain_opening(self) -> list[int]:
        return self.start + tokenize(self.tokenizer, self.openings.plain(), None)

    def _chat_opening(self) -> list[int]:
        messages = [{"role": "user", "content": self.openings.question()}]
        text = self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )
        ids = tokenize(self.tokenizer, str(text), None)
        return ids if ids[: len(self.start)] == self.start else self.start + ids

    def _sample(
        self,
        kind: str,
        openings: list[list[int]],
        length: int,
        temperatures: tuple[float, float],
        banned: list[int],
        advance: Callable[[int], object],
    ) -> Tensor:
        vocabulary = self.model.config.get_text_config().vocab_size
        banned = [i for i in banned if i < vocabulary] + [*range(len(self.tokenizer), vocabulary)]
        model, depth = self.model, len(decoder_layers(self.model))
        count = ceil(len(openings) / sequences_at_once(model, length, on_disk=is_on_disk(model)))

        def make(number: int) -> dict[str, Tensor]:
            own, draws = openings[number::count], torch.Generator().manual_seed(self.seed + number)
            heat, step = torch.linspace(*temperatures, len(own)), partial(advance, len(own))
            check_family(model, torch.tensor([own[0][:length]]))
            with blocks_on_engine(model, range(depth)):
                ids = continuations(model, own, length, heat, banned, draws, step, self.team.share)
            return {"ids": self.team.rejoined(ids)}

        def make_all() -> dict[str, Tensor]:
            done = (self.remember(f"{kind}_{n}_of_{count}", partial(make, n)) for n in range(count))
            return {"ids": torch.cat([batch["ids"] for batch in done])}

        if not openings:
            return torch.empty(0, length, dtype=torch.long)
        return self.remember(kind, make_all)["ids"]  # Whole, since `count` depends on the memory.


def gather(writer: Writer, documents: Sequence[str], tokens: int, own_share: float) -> Corpus:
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
    return mixed(groups, writer.seed)
