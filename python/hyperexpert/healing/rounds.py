"""The text that a model heals on, a round at a time, so that only one round is ever held."""

import random
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from math import ceil

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..calibration.data import gather
from ..calibration.documents import Text
from ..calibration.duplicates import without_duplicates
from ..calibration.writing import Writer
from ..pipeline.progress import Progress
from ..pipeline.ranks import all_ranks
from ..pipeline.workspace import Workspace
from .options import HealOptions

ROUND_TOKENS = 65_536
HELD_OUT_SHARE, HELD_OUT_TOKENS = 1 / 16, (1024, 8192)
STRETCH = 16_384  # Characters of the user's text that stay together.
FIRST_SEED = 3 << 61  # Past those of shrink and of evaluate.


def split_last_tenth(documents: Sequence[str]) -> tuple[list[str], list[str]]:
    """The first nine tenths of the characters, and the rest."""
    starts = [0, *accumulate(map(len, documents))]
    text = Text([(at, True, own) for at, own in zip(starts, documents, strict=False)], starts[-1])
    return text.documents(end=text.last_tenth), text.documents(text.last_tenth)


def share_of_text(documents: Sequence[str], share: int, shares: int) -> list[str]:
    """One of so many disjoint shares of the text, each in stretches from all over it."""
    if shares == 1:
        return list(documents)
    total = sum(map(len, documents))
    size = max(ceil(total / (shares * max(total // (shares * STRETCH), 1))), 1)
    pieces, start = [], 0
    for document in documents:
        for stretch in range(start // size, (start + len(document)) // size + 1):
            if stretch % shares == share:
                at = stretch * size - start
                pieces.append(document[max(at, 0) : at + size])
        start += len(document)
    return list(filter(None, pieces))


class Rounds:
    """A round depends on its number alone, not on where a run began or on which process made it."""

    def __init__(
        self,
        teacher: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        documents: Sequence[str],
        options: HealOptions,
        earlier_healings: int,
    ) -> None:
        self.teacher, self.tokenizer, self.options = teacher, tokenizer, options
        self.key = f"{options.seed} {earlier_healings}"
        self.documents, self.kept_back = split_last_tenth(without_duplicates(documents))
        self.tokens = options.tokens
        if documents and not options.own_share:  # No round may be left without text.
            self.tokens = min(self.tokens, sum(map(len, self.documents)))
        self.count = ceil(self.tokens / ROUND_TOKENS)

    def held_out(self) -> list[Tensor]:
        least, most = HELD_OUT_TOKENS
        tokens = min(max(round(self.tokens * HELD_OUT_SHARE), least), most)
        return self._windows("held out", self.kept_back, tokens)

    def starting_at(self, first: int) -> Iterator[tuple[int, list[Tensor]]]:
        """Each round's number and windows. The processes write a round each, at the same time."""
        ranks = all_ranks()
        for start in range(first, self.count, ranks.count):
            number, own = start + ranks.rank, []
            if number < self.count:
                documents = share_of_text(self.documents, number, self.count)
                own = self._windows(f"round {number}", documents, ceil(self.tokens / self.count))
            yield from zip(range(start, self.count), ranks.from_each(own), strict=False)

    def batches(self, windows: Sequence[Tensor], stage: int) -> list[Tensor]:
        """In an order of this stage's own."""
        pick = random.Random(f"{self.key} stage {stage}")
        batches: list[Tensor] = []
        for group in windows:
            order = pick.sample(range(len(group)), len(group))
            steps = ceil(len(group) / max(self.options.batch // group.shape[1], 1))
            batches += group[order].tensor_split(steps)
        pick.shuffle(batches)
        return batches

    def _windows(self, name: str, documents: Sequence[str], tokens: int) -> list[Tensor]:
        """[n, time] for each length."""
        seed = FIRST_SEED + random.Random(f"{self.key} {name}").getrandbits(60)
        writer = Writer(self.teacher, self.tokenizer, seed, Workspace(Progress(quiet=True)))
        data = gather(writer, documents, tokens, self.options.own_share)
        batches = sorted(data.training + data.held_out, key=lambda ids: ids.shape[1])
        return [torch.cat(list(same)) for _, same in groupby(batches, lambda ids: ids.shape[1])]
