"""Reads a job's prompts, keeps a sample of them, and holds some of those out.

Both choices go by each prompt's hash, so they depend neither on the file's order nor on its format.
"""

import hashlib
import heapq
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from ..calibration.documents import checked, read_file, skipped_note, text_files
from ..calibration.records import prompt_of
from ..calibration.windows import start_tokens, tokenize

MOST_PROMPTS, LEAST_PROMPTS = 16_384, 8
HELD_OUT_EVERY, HELD_OUT_RANGE = 10, (2, 256)
MARK_DIGITS = 8
NO_TEMPLATE = "plain prompts are read as they are. For the chat template, give them as `messages`"

Entry = tuple[str, str | None, bool]  # As prompt_of gives it.


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    answer: list[int] | None  # The user's own.
    mark: str  # A few digits of its hash, which say whether a model has seen it.


@dataclass(frozen=True)
class Prompts:
    distinct: list[Prompt]  # In a random order.
    are_chats: bool
    digest: str
    seen: frozenset[str] = frozenset()  # The marks of those that the model was fitted on before.

    def unseen(self) -> list[Prompt]:
        found = [prompt for prompt in self.distinct if prompt.mark not in self.seen]
        if not found:
            count = len(self.distinct)
            raise ValueError(f"no prompt can be held out: the model was fitted on all {count}")
        return found

    def split(self) -> tuple[list[Prompt], list[Prompt]]:
        """Those to fit on, and those to hold out."""
        if len(self.distinct) < LEAST_PROMPTS:
            raise ValueError(
                f"too few prompts to hold some out: there are {len(self.distinct)} different ones, "
                f"and at least {LEAST_PROMPTS} are needed"
            )
        least, most = HELD_OUT_RANGE
        held_out = self.unseen()[: min(max(len(self.distinct) // HELD_OUT_EVERY, least), most)]
        marks = {prompt.mark for prompt in held_out}
        return [prompt for prompt in self.distinct if prompt.mark not in marks], held_out


def read_prompts(
    paths: Sequence[Path],
    tokenizer: PreTrainedTokenizerBase,
    config: PreTrainedConfig,
    field: str | None = None,
    say: Callable[[str], object] = lambda _line: None,
) -> Prompts:
    """A plain file has a prompt on each line. In a folder, each plain file is one prompt."""
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    start, skipped = start_tokens(tokenizer, config), list[str]()

    def ids_of(text: str) -> list[int]:
        ids = tokenize(tokenizer, text)
        return ids if ids[: len(start)] == start else start + ids

    def entries(entry: Entry) -> list[Entry]:
        text = checked(entry[0] + (entry[1] or ""))
        # A token has at least one byte, so most prompts need no counting.
        if limit and len(text.encode()) + 2 >= limit and (size := len(ids_of(entry[0]))) >= limit:
            raise ValueError(
                f"a prompt has {size:,} tokens, which leaves no room for an answer in the model's "
                f"context of {limit:,}: {entry[0][-60:]!r}"
            )
        return [entry] if entry[0].strip() else []

    def of_record(record: Any) -> list[Entry]:
        return entries(prompt_of(record, tokenizer, field))

    def read(path: Path) -> Iterator[Entry]:
        def of_text(passages: Iterator[str]) -> Iterator[Entry]:
            texts = _lines(passages) if path in paths else ["".join(passages)]
            return chain.from_iterable(map(of_record, texts))

        return read_file(path, of_record, of_text, field, tables=True)

    sample = _sample(chain.from_iterable(map(read, text_files(paths, read, skipped))))
    note = skipped_note(skipped, "prompts")
    if not sample:
        raise ValueError(
            f"there are no prompts in {', '.join(map(str, paths))}. {note}".strip(". ")
        )
    are_chats = all(is_chat for *_, is_chat in sample.values())
    for line in filter(None, (note, tokenizer.chat_template and not are_chats and NO_TEMPLATE)):
        say(str(line))
    prompts = [
        Prompt(ids_of(text), tokenize(tokenizer, answer) if answer else None, own[-MARK_DIGITS:])
        for own, (text, answer, _) in sample.items()
    ]
    return Prompts(prompts, are_chats, _hash(json.dumps([*sample.values()])))


def _lines(passages: Iterable[str]) -> Iterator[str]:
    rest = ""
    for passage in passages:
        *lines, rest = (rest + passage).split("\n")
        yield from lines
    yield rest


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _sample(entries: Iterable[Entry]) -> dict[str, Entry]:
    """Those with the lowest hashes, in their order. Of equal prompts, the first answer counts."""
    kept = dict[str, Entry]()
    for entry in entries:
        if kept.setdefault(own := _hash(entry[0]), entry)[1] is None:
            kept[own] = entry
        if len(kept) > 2 * MOST_PROMPTS:
            kept = dict(heapq.nsmallest(MOST_PROMPTS, kept.items()))
    return dict(heapq.nsmallest(MOST_PROMPTS, kept.items()))
