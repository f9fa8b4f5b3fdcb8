"""Makes a job's examples. The teacher answers the prompts that need it, as they are used."""

import random
from collections.abc import Sequence
from dataclasses import replace
from math import ceil

from ..calibration.data import Calibration, gather, interleaved, shuffled_batches
from ..calibration.examples import Example, batched, common_length, count_tokens
from ..calibration.sampling import Style
from ..calibration.writing import Writer
from ..engine.kernels import bf16_products
from .reading import Prompts
from .record import Ending, Prompt
from .variation import Variation

CHUNK = 256  # Prompts that are answered together, whichever run or process asks for one of them.
LEAST_GENERAL_TOKENS = 256


def _most_tokens(writer: Writer) -> int:
    config = writer.model.config.get_text_config()
    return getattr(config, "max_position_embeddings", None) or 1 << 30


def answered(
    writer: Writer, name: str, prompts: Sequence[Prompt], ending: Ending, shared: int
) -> list[Example]:
    """Greedy answers, for the prompts that have none."""
    limit = _most_tokens(writer)
    style = Style(
        limit, min(ending.answer_tokens, limit), stops=writer.stops, stop_text=ending.stop
    )
    written = iter(writer.continued(name, [p.ids for p in prompts if not p.answer], style))

    def example(prompt: Prompt) -> Example:
        if not prompt.answer:
            return next(written)
        ends = [at for at, token in enumerate(prompt.answer, 1) if token in writer.stops]
        answer = prompt.answer[: ends[0]] if ends else prompt.answer + writer.stops[:1]
        return Example((prompt.ids + answer)[:limit], len(prompt.ids))

    return [replace(example(prompt), shared=shared, hidden=None) for prompt in prompts]


def teachers_answers(
    writer: Writer, prompts: Sequence[Prompt], ending: Ending, shared: int
) -> list[Example]:
    """To measure on: its very own, whatever answers the prompts came with."""
    with bf16_products(False):
        bare = [replace(prompt, answer=None) for prompt in prompts]
        return answered(writer, "held_out_answers", bare, ending, shared)


class JobData:
    """An endless supply of examples. Once the prompts run out they come again, varied anew."""

    def __init__(self, prompts: Prompts, ending: Ending, writer: Writer) -> None:
        self.ending, (self.training, held_out) = ending, prompts.split()
        self.shared = writer.shared_length([prompt.ids for prompt in prompts.distinct])
        self.held_out = teachers_answers(writer, held_out, ending, self.shared)
        self.chunks = dict[int, list[Example]]()
        first = self._chunk(writer, 0)
        self.usual_tokens = count_tokens(first) / len(first)
        self.variation = Variation(writer, first)
        beginning = held_out[0].ids[: common_length([p.ids for p in prompts.distinct])]
        about = writer.decode(beginning), prompts.are_chats, ending
        self.record = prompts.seen.job_record(self.training, held_out, *about)

    def unfinished(self, stops: Sequence[int]) -> int:
        """How many of the held-out answers were cut off."""
        full = (e for e in self.held_out if len(e.ids) - e.answer >= self.ending.answer_tokens)
        return sum(example.ids[-1] not in stops for example in full)

    def varied_held_out(self) -> list[Example]:
        """Held-out records resemble the fitted ones, and would hide what is lost on new words."""
        return self.variation.varied(self.held_out, random.Random("held out"))

    def examples(self, writer: Writer, tokens: int, turn: int = 0) -> list[Example]:
        """About so many tokens, apart from the prefix. Each `turn` takes the next prompts."""
        count = ceil(tokens / self.usual_tokens)
        numbers = (at % len(self.training) for at in range(turn * count, (turn + 1) * count))
        own = [self._chunk(writer, number // CHUNK)[number % CHUNK] for number in numbers]
        varied = self.variation.varied(own, random.Random(writer.seed))
        return [replace(example, ids=example.ids[: _most_tokens(writer)]) for example in varied]

    def calibration(
        self, writer: Writer, documents: Sequence[str], tokens: int, own_share: float, turn: int = 0
    ) -> Calibration:
        """General text gets the `own_share` and, with documents, half of the rest."""
        for_job = round(tokens * (1 - own_share) / (2 if documents else 1))
        parts = [shuffled_batches(self.examples(writer, for_job, turn), writer.seed)]
        if general := tokens - for_job:
            share = min(own_share * tokens / general, 1)
            data = gather(writer, documents, max(general, LEAST_GENERAL_TOKENS), share)
            parts.append(data.training + data.held_out)
        return Calibration(interleaved(parts), batched(self.held_out))

    def _chunk(self, writer: Writer, number: int) -> list[Example]:
        if number not in self.chunks:
            own = self.training[number * CHUNK : (number + 1) * CHUNK]
            self.chunks[number] = answered(
                writer, f"answers_{number}", own, self.ending, self.shared
            )
        return self.chunks[number]
