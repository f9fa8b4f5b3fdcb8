"""Examples to fine-tune on, and the file that `hx::read_examples` reads them from."""

import json
from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from ..calibration.documents import checked, read_file, skipped_note, text_files
from ..calibration.examples import NO_TOKEN
from ..calibration.records import PROMPT_FIELDS, Asked, prompt_of
from ..calibration.windows import start_tokens
from ..runtime.hyper_expert import save_tensors
from .reading import NO_TEMPLATE, answer_ids, prompt_ids

METADATA = {"kind": "examples", "format_version": "1"}

Labelled = tuple[list[int], list[int]]  # Ids, and the same with NO_TOKEN outside the answers.


class TuningExamples:
    """End to end. A position's target is the next token, where that is of an answer."""

    def __init__(self) -> None:
        self.ids, self.targets, self.bounds = array("i"), array("i"), [0]

    def add(self, ids: list[int], labels: list[int]) -> None:
        self.ids.extend(ids)
        self.targets.extend([*labels[1:], NO_TOKEN])
        self.bounds.append(len(self.ids))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @property
    def scored(self) -> int:
        return len(self.targets) - self.targets.count(NO_TOKEN)

    def save(self, path: Path) -> None:
        arrays = {"ids": self.ids, "targets": self.targets}
        tensors = {name: torch.from_numpy(np.asarray(own)) for name, own in arrays.items()}
        save_tensors(path, tensors | {"bounds": torch.tensor(self.bounds)}, METADATA)


def holds_examples(path: Path) -> bool:
    try:
        with safe_open(path, "pt") as file:
            return bool((file.metadata() or {}).get("kind") == METADATA["kind"])
    except (OSError, SafetensorError):
        return False


def read_answered(
    paths: Sequence[Path],
    tokenizer: PreTrainedTokenizerBase,
    config: PreTrainedConfig,
    context: int,
    field: str | None = None,
    say: Callable[[str], object] = lambda _line: None,
) -> TuningExamples:
    """Every record that has an answer, in order, and cut off after `context` tokens."""
    start, skipped = start_tokens(tokenizer, config), list[str]()
    special = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    special -= {tokenizer.unk_token_id}

    def of_record(record: Any) -> list[Asked]:
        asked = prompt_of(record, tokenizer, field)
        return [asked] if checked(asked.prompt + (asked.answer or "")).strip() else []

    def read(path: Path) -> Iterator[Asked]:
        def of_text(passages: Iterator[str]) -> list[Asked]:
            return of_record(next(passages, ""))

        return read_file(path, of_record, of_text, field, PROMPT_FIELDS, tables=True)

    examples, unanswered, cut, lost, plain = TuningExamples(), 0, 0, 0, 0
    for asked in chain.from_iterable(map(read, text_files(paths, read, skipped))):
        sequences = _labelled(asked, tokenizer, start, special)
        unanswered += not sequences
        plain += bool(sequences and not asked.chat)
        for ids, labels in sequences:
            if any(label != NO_TOKEN for label in labels[1:context]):
                examples.add(ids[:context], labels[:context])
                cut += len(ids) > context
            else:
                lost += 1
    notes = [
        skipped_note(skipped, "prompts"),
        unanswered and f"left out {unanswered:,} prompts that have no answer",
        lost and f"left out {lost:,} examples with no answer in their first {context:,} tokens",
        cut and f"cut {cut:,} examples off at {context:,} tokens",
        plain and tokenizer.chat_template and NO_TEMPLATE,
    ]
    said = [str(note) for note in notes if note]
    if not examples:
        raise ValueError(
            f"there is no answer to train on in {', '.join(map(str, paths))}"
            f"{''.join(f'; {note}' for note in said)}. A record needs a turn of the assistant's, "
            'a "completion" or an "output"; for plain text, use `text`'
        )
    for note in said:
        say(note)
    return examples


def _answered_turns(asked: Asked, tokenizer: PreTrainedTokenizerBase) -> list[Asked]:
    """For each of the assistant's turns, all that comes before it, and the turn as the answer."""
    turns, system, options = json.loads(asked.chat) if asked.chat else ([], None, None)
    record = {"system": system, "chat_template_kwargs": options}
    earlier = [
        prompt_of(record | {"messages": turns[: at + 1]}, tokenizer, None)
        for at, turn in enumerate(turns)
        if turn["role"] == "assistant" and any(before["role"] == "user" for before in turns[:at])
    ]
    return [own for own in (*earlier, asked) if own.answer]


def _labelled(
    asked: Asked, tokenizer: PreTrainedTokenizerBase, start: list[int], special: set[int]
) -> list[Labelled]:
    """One sequence for a whole chat. Where the template rewrites earlier turns, as those that drop
    a model's thoughts do, each answer comes after the very prompt that would be sent for it."""
    sequences = list[Labelled]()
    for turn in _answered_turns(asked, tokenizer):
        prompt, answer = prompt_ids(tokenizer, turn, start), answer_ids(tokenizer, turn) or []
        if tokenizer.eos_token_id is not None and special.isdisjoint(answer[-2:]):
            answer.append(tokenizer.eos_token_id)  # Or the model would learn never to stop.
        continues = sequences and prompt[: len(sequences[-1][0])] == sequences[-1][0]
        labels = sequences.pop()[1] if continues else []
        sequences.append(
            (prompt + answer, labels + [NO_TOKEN] * (len(prompt) - len(labels)) + answer)
        )
    return sequences
