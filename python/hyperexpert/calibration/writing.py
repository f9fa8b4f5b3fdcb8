"""The teacher writes its own calibration data (Williams, Chrysostomou and Aletras, 2025)."""

import random
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from itertools import takewhile
from math import ceil
from operator import eq
from typing import Protocol

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..models.check import check_family
from ..models.offloading import offload_folder
from ..models.running import blocks_on_engine
from ..runtime.families import decoder_layers
from .layouts import laid_out
from .openings import Openings
from .sampling import continuations
from .windows import context_for, start_tokens, token_sequences, tokenize, windows_of

SAMPLE_LENGTH, CHAT_LENGTH = 128, 192
AFTER_PROMPT = 120  # The least tokens for a question and its answer.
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
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        seed: int,
        job: Job,
        context: int | None = None,
    ) -> None:
        """With a `context`, its windows have that length, and otherwise several."""
        self.model, self.tokenizer, self.seed, self.job = model, tokenizer, seed, job
        self.openings, self.context = Openings(tokenizer, seed), context
        self.start = start_tokens(tokenizer, model.config)

    def write(self, plain: int, chat: int) -> list[Tensor]:
        """Groups of windows with about so many tokens of each kind."""
        length = min(SAMPLE_LENGTH, context_for(self.model.config, None))
        openings = [self._plain_opening() for _ in range(ceil(plain / length))]
        questions, chat_length = self._chat_openings(chat) if chat else ([], 1)
        steps = len(openings) * (length - 1) + len(questions) * (chat_length - 1)
        with self.job.stage("writing text", steps) as advance:
            special = self.tokenizer.all_special_ids
            samples = self._sample("plain", openings, length, (0.85, 1.15), special, advance)
            chats = self._sample("chat", questions, chat_length, (0.6, 1.0), [], advance)
        pick = random.Random(self.seed)
        rows = samples[:, len(self.start) :].tolist()
        texts = (self.tokenizer.decode(row, clean_up_tokenization_spaces=False) for row in rows)
        document = "\n".join(laid_out(str(text), pick) for text in texts)
        if self.context is None:
            return [*windows_of([document], self.tokenizer, self.model.config), chats]
        windows, rest = token_sequences([document], self.tokenizer, self.model.config, self.context)
        return [windows, rest[None], chats]

    def _plain_opening(self) -> list[int]:
        return self.start + tokenize(self.tokenizer, self.openings.plain())

    def _chat_openings(self, tokens: int) -> tuple[list[list[int]], int]:
        """And the chats' length. A long default system prompt makes them longer or, where the
        context is too short for that, loses its beginning."""
        one, other = (self._chat_opening(question) for question in ("a", "b"))
        prompt = len(list(takewhile(bool, map(eq, one, other))))
        context = context_for(self.model.config, self.context)
        length = min(max(CHAT_LENGTH, prompt + AFTER_PROMPT), context)
        first = len(self.start) + max(prompt - max(length - AFTER_PROMPT, length // 2), 0)
        questions = (
            self.openings.question() for _ in range(ceil(tokens / min(length, CHAT_LENGTH)))
        )
        return [self.start + self._chat_opening(question)[first:] for question in questions], length

    def _chat_opening(self, question: str) -> list[int]:
        messages = [{"role": "user", "content": question}]
        try:
            text = self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
        except TemplateError as error:
            raise ValueError(f"the chat template fails on a user's question: {error}") from error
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
