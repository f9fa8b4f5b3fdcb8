"""Reads a job's prompts, keeps a sample of them, and holds some of those out.

Both choices go by each prompt's hash, so they depend neither on the file's order nor on its format.
"""

import copy
import hashlib
import heapq
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from ..calibration.documents import checked, read_file, skipped_note, text_files
from ..calibration.records import PROMPT_FIELDS, Asked, pin_date, prompt_of
from ..calibration.windows import start_tokens
from .record import Prompt, Seen

MOST_PROMPTS, LEAST_PROMPTS = 16_384, 8
HELD_OUT_EVERY, HELD_OUT_RANGE = 10, (2, 256)
MARK_DIGITS = 8
NOTHING_SEEN = Seen()
ANY_DATE = datetime(2000, 1, 1)  # A prompt's hash is of its text on that day.
NO_TEMPLATE = "plain prompts are read as they are. For the chat template, give them as `messages`"

Entry = tuple[Asked, Any]  # With its record, if the text depends on the date.


@dataclass(frozen=True)
class Prompts:
    distinct: list[Prompt]  # In a random order.
    are_chats: bool
    digest: str
    seen: Seen = NOTHING_SEEN  # Those that the model was fitted on before.

    def unseen(self) -> list[Prompt]:
        found = [prompt for prompt in self.distinct if prompt not in self.seen]
        if not found:
            count = len(self.distinct)
            was = "may have been" if self.seen.marks is None else "was"
            raise ValueError(f"no prompt can be held out: the model {was} fitted on all {count}")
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
        places = {prompt.place for prompt in held_out}
        return [prompt for prompt in self.distinct if prompt.place not in places], held_out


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
    is_dated = pin_date(undated := copy.copy(tokenizer), ANY_DATE)

    def ids_of(asked: Asked) -> list[int]:
        ids = prompt_ids(tokenizer, asked, start)
        if limit and len(ids) >= limit:
            raise ValueError(
                f"a prompt has {len(ids):,} tokens, which leaves no room for an answer in the "
                f"model's context of {limit:,}: {asked.prompt[-60:]!r}"
            )
        return ids

    def of_record(record: Any) -> list[Entry]:
        asked = prompt_of(record, undated, field)
        text = checked(asked.prompt + (asked.answer or ""))
        # A token has at least one byte, so most prompts need no counting.
        if limit and len(text.encode()) + 2 >= limit:
            ids_of(asked)
        return [(asked, record if is_dated else None)] if asked.prompt.strip() else []

    def tokenized(own: str, entry: Entry) -> Prompt:
        asked = prompt_of(entry[1], tokenizer, field) if is_dated else entry[0]
        hashes = [own, _hash(asked.chat)] if asked.chat else [own]
        marks, place = tuple(h[-MARK_DIGITS:] for h in hashes), int(own, 16) / 16 ** len(own)
        return Prompt(ids_of(asked), answer_ids(tokenizer, asked), marks, place)

    def read(path: Path) -> Iterator[Entry]:
        def of_text(passages: Iterator[str]) -> Iterator[Entry]:
            texts = _lines(passages) if path in paths else ["".join(passages)]
            return chain.from_iterable(map(of_record, texts))

        return read_file(path, of_record, of_text, field, PROMPT_FIELDS, tables=True)

    sample = _sample(chain.from_iterable(map(read, text_files(paths, read, skipped))))
    note = skipped_note(skipped, "prompts")
    if not sample:
        raise ValueError(
            f"there are no prompts in {', '.join(map(str, paths))}. {note}".strip(". ")
        )
    are_chats = all(asked.chat for asked, _ in sample.values())
    for line in filter(None, (note, tokenizer.chat_template and not are_chats and NO_TEMPLATE)):
        say(str(line))
    prompts = [tokenized(own, entry) for own, entry in sample.items()]
    texts = [(asked.prompt, asked.answer, bool(asked.chat)) for asked, _ in sample.values()]
    return Prompts(prompts, are_chats, _hash(json.dumps(texts)))


def _encoded(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))


def prompt_ids(tokenizer: PreTrainedTokenizerBase, asked: Asked, start: list[int]) -> list[int]:
    """A chat's are those of apply_chat_template, which adds no token to the template's."""
    ids = _encoded(tokenizer, asked.prompt)
    return ids if asked.chat or ids[: len(start)] == start else start + ids


def answer_ids(tokenizer: PreTrainedTokenizerBase, asked: Asked) -> list[int] | None:
    """As they follow the prompt: some tokenizers put a space before a text's beginning. Where one
    token would span both, the prompt stays as it is sent, and the answer is as after a line's end.
    """
    if not asked.answer:
        return None
    for before in (asked.prompt, "\n"):
        lead, whole = (_encoded(tokenizer, text) for text in (before, before + asked.answer))
        if whole[: len(lead)] == lead:
            return whole[len(lead) :]
    return _encoded(tokenizer, asked.answer)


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
        if kept.setdefault(own := _hash(entry[0].prompt), entry)[0].answer is None:
            kept[own] = entry
        if len(kept) > 2 * MOST_PROMPTS:
            kept = dict(heapq.nsmallest(MOST_PROMPTS, kept.items()))
    return dict(heapq.nsmallest(MOST_PROMPTS, kept.items()))
