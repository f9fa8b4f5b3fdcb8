"""The teacher writes its own calibration data (Williams, Chrysostomou and Aletras, 2025)."""

import random
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from functools import cached_property, partial
from itertools import pairwise
from math import ceil
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..models.check import check_family
from ..models.offloading import offload_folder
from ..models.running import blocks_on_engine
from ..runtime.families import decoder_layers
from .examples import Example, common_length, plain_examples
from .kv_caches import kv_bytes, shares_prefixes
from .layouts import laid_out
from .openings import Openings
from .sampling import UNWRITTEN, Continuations, Style
from .windows import (
    asking,
    context_for,
    start_tokens,
    text_start,
    token_sequences,
    tokenize,
    windows_of,
)

SAMPLE_LENGTH, CHAT_LENGTH = 128, 192
CHAT_ANSWER, FACT_ANSWER, QUESTION = 128, 24, 20  # The most tokens in each.
USUAL_CHAT, USUAL_FACT = 120, 32  # Tokens after the system prompt.
KV_BYTES, MOST_SEQUENCES = 1 << 30, 256  # For one batch of samples.
LEAST_GAP = 32  # Tokens between the lengths of openings that are written apart.

Tensors = dict[str, Tensor]


class Space(Protocol):
    """What writing needs of the pipeline's Workspace, which explains them."""

    @property
    def writing_room(self) -> int | None: ...
    def stage(self, name: str, total: float) -> AbstractContextManager[Callable[..., object]]: ...
    def cached(self, name: str, make: Callable[[], Tensors], key: object = None) -> Tensors: ...
    def by_rows(self, make: Callable[[slice], Tensor]) -> Tensor: ...


def sequences_at_once(
    model: PreTrainedModel, length: int, *, on_disk: bool, most_bytes: int | None = None
) -> int:
    """Each step reads all the weights, so a larger model takes more memory to share that over: half
    of its own size or, from disk, that of two layers, which fitting one needs anyway."""
    weights = model.num_parameters() * model.dtype.itemsize
    room = max(KV_BYTES, 2 * weights // len(decoder_layers(model)) if on_disk else weights // 2)
    return max(1, min(min(room, most_bytes or room) // kv_bytes(model, length), MOST_SEQUENCES))


class Writer:
    """Has the teacher write, in batches that an interrupted run need not write again."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        seed: int,
        space: Space,
        context: int | None = None,
        *,
        keep_hidden: bool = False,
    ) -> None:
        """With a `context`, its windows have that length, and otherwise several. With
        `keep_hidden`, which is for one process, examples that stay as written have their `hidden`.
        """
        self.model, self.tokenizer, self.seed, self.space = model, tokenizer, seed, space
        self.context, self.keep_hidden = context, keep_hidden
        self.longest = context_for(model.config, context)
        self.start = text_start(tokenizer, model.config)
        self.chat_start = start_tokens(tokenizer, model.config)
        self.family_is_checked = False

    @cached_property
    def openings(self) -> Openings:
        return Openings(self.tokenizer, self.seed)

    @cached_property
    def stops(self) -> list[int]:
        """The tokens that end an answer."""
        own = self.model.generation_config.eos_token_id
        found = [*(own if isinstance(own, list) else [own]), self.tokenizer.eos_token_id]
        return sorted({token for token in found if token is not None})

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def plain(self, tokens: int) -> list[list[Example]]:
        """Groups of examples, with about so many tokens in all."""
        count = ceil(tokens / min(SAMPLE_LENGTH, self.longest))
        samples = self.samples("plain", [self.openings.plain() for _ in range(count)])
        pick, as_written, texts = random.Random(self.seed), [], []
        for sample in samples:
            text = self.decode(sample.ids[len(self.start) :])
            if (changed := laid_out(text, pick)) == text and self.keep_hidden:
                as_written.append(sample)
            else:
                texts.append(changed)
        given = ["\n".join(texts)], self.tokenizer, self.model.config
        if self.context is None:
            return [*map(plain_examples, windows_of(*given)), as_written]
        windows, rest = token_sequences(*given, self.context)
        return [plain_examples(windows, rest[None])]

    def samples(
        self, name: str, openings: Sequence[str], length: int = SAMPLE_LENGTH
    ) -> list[Example]:
        """Texts of one length. All their predictions count, also those within the openings."""
        special = self.tokenizer.all_special_ids
        style = Style(min(length, self.longest), temperatures=(0.85, 1.15), banned=special)
        ids = [self.start + tokenize(self.tokenizer, opening) for opening in openings]
        return self.continued(name, ids, style, score_openings=True)

    def chats(self, tokens: int) -> list[Example]:
        """Long answers. The teacher makes up half of the questions."""
        count = self._count(tokens, USUAL_CHAT)
        questions = self._completed(
            "requests", [self.openings.request() for _ in range(count // 2)]
        )
        questions += [self.openings.question() for _ in range(count - len(questions))]
        return self.answers("chats", questions, CHAT_ANSWER, (0.6, 1.0))

    def facts(self, tokens: int) -> list[Example]:
        """Short answers to quiz questions, which the teacher also makes up."""
        quizzes = [self.openings.quiz() for _ in range(self._count(tokens, USUAL_FACT))]
        return self.answers("facts", self._completed("quiz", quizzes), FACT_ANSWER, (0.2, 0.6))

    def _completed(self, name: str, begun: Sequence[tuple[str, str]]) -> list[str]:
        """Distinct questions, each from a heading and its first words."""
        ids = [self._fitting(tokenize(self.tokenizer, "".join(own))) for own in begun]
        special = self.tokenizer.all_special_ids
        style = Style(self.longest, QUESTION, (0.5, 0.8), special, stop_text="?")
        written = zip(begun, self.continued(name, ids, style), strict=True)
        questions = (stem + self.decode(e.ids[e.answer :]) for (_, stem), e in written)
        return list(dict.fromkeys(question.strip().split("\n")[0] for question in questions))

    def answers(
        self,
        name: str,
        questions: Sequence[str],
        most: int,
        temperatures: tuple[float, float] = (0, 0),
    ) -> list[Example]:
        is_chat = bool(self.tokenizer.chat_template)
        prompts = [self._fitting(self._prompt(own), is_chat=is_chat) for own in questions]
        style = Style(self.longest, most, temperatures, stops=self.stops)
        examples = self.continued(name, prompts, style)
        shared = self.shared_length([example.ids[: example.answer] for example in examples])
        return [replace(example, shared=shared) for example in examples]

    def shared_length(self, prompts: Sequence[list[int]]) -> int:
        return common_length(prompts) if prompts and shares_prefixes(self.model) else 0

    def _count(self, tokens: int, usual: int) -> int:
        return ceil(tokens / min(usual, self.longest))

    def _prompt(self, question: str) -> list[int]:
        if not self.tokenizer.chat_template:
            return tokenize(self.tokenizer, f"Question: {question}\nAnswer:")
        return asking(self.tokenizer, question)

    def _fitting(self, prompt: list[int], *, is_chat: bool = False) -> list[int]:
        """With the start tokens, unless a chat template gave none. Where it would leave too little
        room, it loses its beginning."""
        start = self.chat_start if is_chat else self.start
        has_start = prompt[: len(start)] == start
        start = start if has_start or not is_chat else []
        own = prompt[len(start) :] if has_start else prompt
        room = max(self.longest - CHAT_ANSWER, self.longest // 2) - len(start)
        return start + own[len(own) - min(max(room, 0), len(own)) :]

    def continued(
        self,
        name: str,
        openings: Sequence[list[int]],
        style: Style,
        *,
        score_openings: bool = False,
    ) -> list[Example]:
        """Each opening, with what the model writes after it as the answer."""
        if not openings:
            return []
        vocabulary = self.model.config.get_text_config().vocab_size
        banned = [i for i in style.banned if i < vocabulary]
        length = min(style.length, max(map(len, openings)) + (style.most or style.length))
        style = replace(
            style, length=length, banned=[*banned, *range(len(self.tokenizer), vocabulary)]
        )
        parts = self._parts(openings, style)
        key = openings, asdict(style), parts, self.seed if any(style.temperatures) else 0
        # Kept whole as well as in parts, because those depend on the memory.
        found = self.space.cached(name, partial(self._write, name, openings, style, parts), key)
        examples = []
        for row, ids in enumerate(found["ids"]):
            own, answer = ids[ids != UNWRITTEN].tolist(), 1
            if not score_openings:
                answer = int(found["starts"][row])
            hidden = found["hidden"][row, answer - 1 : len(own) - 1] if self.keep_hidden else None
            examples.append(Example(own, answer, hidden=hidden))
        return examples

    def _parts(self, openings: Sequence[list[int]], style: Style) -> list[int]:
        """How many openings are written together, from the shortest to the longest. Rows advance
        a token at a time from the shortest's end, so a gap that takes longer than an answer parts
        them."""
        lengths, most = sorted(map(len, openings)), style.most or style.length
        gap, on_disk = max(most, LEAST_GAP), offload_folder(self.model) is not None
        cuts = [at for at in range(1, len(lengths)) if lengths[at] - lengths[at - 1] > gap]
        sizes, room = list[int](), self.space.writing_room
        for first, end in pairwise([0, *cuts, len(lengths)]):
            length = min(lengths[end - 1] + most, style.length)
            at_once = sequences_at_once(self.model, length, on_disk=on_disk, most_bytes=room)
            sizes += map(len, torch.arange(first, end).tensor_split(ceil((end - first) / at_once)))
        return sizes

    def _write(
        self, name: str, openings: Sequence[list[int]], style: Style, sizes: list[int]
    ) -> Tensors:
        starts = torch.tensor([len(opening) for opening in openings])
        order, parts, done = starts.argsort(stable=True), [], 0
        with self.space.stage(f"writing text ({name.replace('_', ' ')})", len(sizes)) as advance:
            for number, rows in enumerate(torch.split(order, sizes)):
                own, done = [openings[row] for row in rows], done + len(rows)
                make = partial(self._write_part, own, style, self.seed + number, advance)
                parts.append(self.space.cached(f"{name}_part_{number}_{len(own)}_to_{done}", make))
        whole = {key: torch.cat([part[key] for part in parts])[order.argsort()] for key in parts[0]}
        return whole | {"starts": starts}

    def _write_part(
        self, openings: list[list[int]], style: Style, seed: int, advance: Callable[[float], object]
    ) -> Tensors:
        found, model = Tensors(), self.model

        def write(share: slice) -> Tensor:
            rows = Continuations(model, openings, style, seed, share)
            missing = style.length - rows.ids.shape[1]
            if self.keep_hidden:
                rows.keep_hidden()
            ids = rows.write(self.decode, advance)
            if rows.hidden is not None:
                found["hidden"] = functional.pad(rows.hidden, (0, 0, 0, missing))
            return functional.pad(ids, (0, missing), value=UNWRITTEN)

        if not self.family_is_checked:
            check_family(model, torch.tensor([openings[0][: style.length]]))
            self.family_is_checked = True
        with blocks_on_engine(model, range(len(decoder_layers(model)))):
            found["ids"] = self.space.by_rows(write)
        return found
