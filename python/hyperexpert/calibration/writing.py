"""The teacher writes its own calibration data (Williams, Chrysostomou and Aletras, 2025)."""

import random
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from math import ceil
from typing import Protocol

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..models.check import check_family
from ..models.offloading import offload_folder
from ..models.running import blocks_on_engine
from ..runtime.families import decoder_layers
from .layouts import laid_out
from .openings import Openings
from .sampling import continuations
from .windows import context_for, start_tokens, tokenize, windows_of

SAMPLE_LENGTH, CHAT_LENGTH = 128, 192
KV_BYTES, MOST_SEQUENCES = 1 << 30, 256  # For one batch of samples.

Tensors = dict[str, Tensor]


class Job(Protocol):
    """What writing needs of the pipeline's Workspace, which explains them."""

    def stage(self, name: str, total: float) -> AbstractContextManager[Callable[..., object]]: ...
    def cached(self, name: str, make: Callable[[], Tensors]) -> Tensors: ...
    def by_rows(self, make: Callable[[slice], Tensor]) -> Tensor: ...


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
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, seed: int, job: Job
    ) -> None:
        self.model, self.tokenizer, self.seed, self.job = model, tokenizer, seed, job
        self.openings = Openings(tokenizer, seed)
        self.start = start_tokens(tokenizer, model.config)

    def write(self, plain: int, chat: int) -> list[Tensor]:
        """Groups of windows with about so many tokens of each kind."""
        context = context_for(self.model.config, None)
        length, chat_length = min(SAMPLE_LENGTH, context), min(CHAT_LENGTH, context)
        openings = [self._plain_opening() for _ in range(ceil(plain / length))]
        questions = [self._chat_opening() for _ in range(ceil(chat / chat_length))]
        steps = len(openings) * (length - 1) + len(questions) * (chat_length - 1)
        with self.job.stage("writing text", steps) as advance:
            special = self.tokenizer.all_special_ids
            samples = self._sample("plain", openings, length, (0.85, 1.15), special, advance)
            chats = self._sample("chat", questions, chat_length, (0.6, 1.0), [], advance)
        pick = random.Random(self.seed)
        rows = samples[:, len(self.start) :].tolist()
        texts = (self.tokenizer.decode(row, clean_up_tokenization_spaces=False) for row in rows)
        document = "\n".join(laid_out(str(text), pick) for text in texts)
        return [*windows_of([document], self.tokenizer, self.model.config), chats]

    def _plain_opening(self) -> list[int]:
        return self.start + tokenize(self.tokenizer, self.openings.plain())

    def _chat_opening(self) -> list[int]:
        messages = [{"role": "user", "content": self.openings.question()}]
        text = self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )
        ids = tokenize(self.tokenizer, str(text))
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
        on_disk = offload_folder(model) is not None
        count = ceil(len(openings) / sequences_at_once(model, length, on_disk=on_disk))

        def make(number: int) -> Tensors:
            own, draws = openings[number::count], torch.Generator().manual_seed(self.seed + number)
            heat, step = torch.linspace(*temperatures, len(own)), partial(advance, len(own))
            check_family(model, torch.tensor([own[0][:length]]))
            write = partial(continuations, model, own, length, heat, banned, draws, step)
            with blocks_on_engine(model, range(depth)):
                return {"ids": self.job.by_rows(write)}

        def make_all() -> Tensors:
            done = (
                self.job.cached(f"{kind}_{n}_of_{count}", partial(make, n)) for n in range(count)
            )
            return {"ids": torch.cat([batch["ids"] for batch in done])}

        if not openings:
            return torch.empty(0, length, dtype=torch.long)
        return self.job.cached(kind, make_all)["ids"]  # Whole: `count` depends on the memory.
