"""The text that a model heals on, a round at a time, so that only one round is ever held."""

import random
from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import ceil

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..calibration.data import gather
from ..calibration.documents import Text
from ..calibration.duplicates import without_duplicates
from ..calibration.examples import Example, examples_in, in_groups
from ..calibration.writing import Writer
from ..pipeline.progress import Progress
from ..pipeline.ranks import all_ranks
from ..pipeline.workspace import Workspace
from ..prompts.answering import JobData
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
        job: JobData | None = None,
        writing_room: int | None = None,
    ) -> None:
        self.teacher, self.tokenizer, self.options, self.job = teacher, tokenizer, options, job
        self.writing_room = writing_room
        self.key = f"{options.seed} {earlier_healings}"
        self.documents, self.kept_back = split_last_tenth(without_duplicates(documents))
        self.tokens = options.tokens
        if documents and not (options.own_share or job):  # No round may be left without text.
            self.tokens = min(self.tokens, sum(map(len, self.documents)))
        self.count = ceil(self.tokens / ROUND_TOKENS)

    def held_out(self) -> list[Example]:
        if self.job:
            return self.job.varied_held_out()
        least, most = HELD_OUT_TOKENS
        tokens = min(max(round(self.tokens * HELD_OUT_SHARE), least), most)
        writer = self._writer("held out", keep_hidden=False)
        data = gather(writer, self.kept_back, tokens, self.options.own_share)
        return examples_in(data.training + data.held_out)

    def starting_at(self, first: int) -> Iterator[tuple[int, list[Example]]]:
        """Each round's number and examples. The processes write a round each, at the same time."""
        ranks = all_ranks()
        for start in range(first, self.count, ranks.count):
            number = start + ranks.rank
            own = self._examples(number) if number < self.count else []
            yield from zip(range(start, self.count), ranks.from_each(own), strict=False)

    def steps(self, examples: Sequence[Example], stage: int) -> list[list[Example]]:
        """In an order of this stage's own."""
        pick = random.Random(f"{self.key} stage {stage}")
        steps = in_groups(pick.sample(examples, len(examples)), self.options.batch)
        return pick.sample(steps, len(steps))

    def _examples(self, number: int) -> list[Example]:
        # A job's examples are varied, so what the teacher computed as it wrote them is no target.
        writer = self._writer(f"round {number}", keep_hidden=self.job is None)
        documents = share_of_text(self.documents, number, self.count)
        given = writer, documents, ceil(self.tokens / self.count), self.options.own_share
        if self.job:
            return examples_in(self.job.calibration(*given, turn=number).training)
        data = gather(*given)
        return examples_in(data.training + data.held_out)

    def _writer(self, name: str, *, keep_hidden: bool) -> Writer:
        seed = FIRST_SEED + random.Random(f"{self.key} {name}").getrandbits(60)
        space = Workspace(Progress(quiet=True), writing_room=self.writing_room)
        return Writer(self.teacher, self.tokenizer, seed, space, keep_hidden=keep_hidden)
