"""An example is one sequence: plain text, or a prompt with its answer. A batch holds several."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import accumulate, groupby
from math import inf

import torch
from torch import Tensor

BATCH_TOKENS = 1024
MOST_KEYS = 8 * BATCH_TOKENS  # In a batch. Within a layer, each example has a copy of the prefix's.
NO_TOKEN = -100  # As PyTorch's losses know it.


class Role(IntEnum):
    """Of a position. Only the predictions made at SCORED ones count."""

    PADDING = 0
    PREFIX = 1
    PROMPT = 2
    SCORED = 3


@dataclass(frozen=True)
class Example:
    ids: list[int]
    answer: int = 0  # Where it begins. In plain text that is 0, and every prediction counts.
    shared: int = 0  # So many of the first ids are a prefix, which is read once for all examples.
    hidden: Tensor | None = None  # The teacher's last hidden states at the scored positions.

    @property
    def prefix(self) -> tuple[int, ...]:
        return tuple(self.ids[: self.shared])

    @property
    def tokens(self) -> int:
        """Those that a model reads after the prefix. Nothing follows an answer's last."""
        return len(self.ids) - self.shared - bool(self.answer)


class Batch:
    """Examples of one prefix, without it and padded at the end. Each tensor is [examples, time]."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self.examples, self.tokens = examples, count_tokens(examples)
        self.prefix = examples[0].prefix
        shape = len(examples), max(example.tokens for example in examples)
        self.ids, self.following = torch.full((2, *shape), NO_TOKEN)
        self.roles = torch.full(shape, Role.PADDING, dtype=torch.int8)
        for row, example in enumerate(examples):
            ids, count = torch.tensor(example.ids[example.shared :]), example.tokens
            self.ids[row], self.ids[row, :count] = ids[0], ids[:count]
            self.following[row, : len(ids) - 1] = ids[1:]
            self.roles[row, :count] = Role.SCORED
            self.roles[row, : max(example.answer - example.shared - 1, 0)] = Role.PROMPT

    @property
    def scored(self) -> Tensor:
        return self.roles == Role.SCORED


class Prefix(Batch):
    """The one sequence that other batches continue."""

    def __init__(self, ids: Sequence[int]) -> None:
        super().__init__([Example(list(ids))])
        self.roles[:] = Role.PREFIX


def count_tokens(parts: Iterable[Example | Batch]) -> int:
    return sum(part.tokens for part in parts)


def count_scored(examples: Iterable[Example]) -> int:
    return sum(len(example.ids) - example.answer for example in examples)


def plain_examples(*groups: Tensor) -> list[Example]:
    """Of windows [n, time]."""
    return [Example(ids) for windows in groups for ids in windows.tolist() if len(ids) > 1]


def in_groups(examples: Iterable[Example], tokens: int, keys: float = inf) -> list[list[Example]]:
    """Those of one kind and of similar length, up to so many tokens with their padding, and so
    many `keys` with their prefixes too."""

    def kind(example: Example) -> tuple[tuple[int, ...], bool]:
        return example.prefix, example.hidden is None

    groups = list[list[Example]]()
    for _, same in groupby(sorted(examples, key=lambda e: (kind(e), e.tokens)), kind):
        groups.append([])
        for example in same:
            most = min(
                tokens / max(example.tokens, 1), keys / max(example.shared + example.tokens, 1)
            )
            if groups[-1] and len(groups[-1]) + 1 > most:
                groups.append([])
            groups[-1].append(example)
    return groups


def batched(examples: Iterable[Example]) -> list[Batch]:
    return [Batch(group) for group in in_groups(examples, BATCH_TOKENS, MOST_KEYS)]


def first_batches(batches: Sequence[Batch], count: int) -> list[Batch]:
    """So many, where one that a long prefix has kept small counts as a part of one."""
    times = ((batch.ids.shape[1], len(batch.prefix)) for batch in batches)
    shares = (min(MOST_KEYS / BATCH_TOKENS * own / (own + shared), 1) for own, shared in times)
    return [batch for batch, sum_ in zip(batches, accumulate(shares), strict=True) if sum_ <= count]


def examples_in(batches: Iterable[Batch]) -> list[Example]:
    return [example for batch in batches for example in batch.examples]


def prefixes_of(batches: Iterable[Batch]) -> list[Prefix]:
    return [Prefix(ids) for ids in sorted({batch.prefix for batch in batches}) if ids]


def common_length(sequences: Sequence[Sequence[int]]) -> int:
    """Of what they all begin with, short of the shortest one's last token."""
    columns = list(zip(min(sequences), max(sequences), strict=False))  # type: ignore[type-var]
    differing = (at for at, (low, high) in enumerate(columns) if low != high)
    return min(next(differing, len(columns)), min(map(len, sequences)) - 1)


def as_tensors(examples: Sequence[Example]) -> dict[str, Tensor]:
    """For a file."""
    tensors = {str(number): torch.tensor([e.ids]) for number, e in enumerate(examples)}
    marks = torch.tensor([[example.answer, example.shared] for example in examples])
    return tensors | {"marks": marks}


def from_tensors(tensors: Mapping[str, Tensor]) -> list[Example]:
    """Release 0.1 wrote windows of plain text, and no marks."""
    rows = [ids for n in range(len(tensors.keys() - {"marks"})) for ids in tensors[str(n)].tolist()]
    marks = tensors["marks"].tolist() if "marks" in tensors else [(0, 0)] * len(rows)
    return [Example(ids, *own) for ids, own in zip(rows, marks, strict=True)]
