"""What a user would notice, which one KL does not show: which kinds of text suffer, whether the
model repeats itself, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..calibration.examples import Batch, Example, batched, prefixes_of
from ..calibration.openings import PLAIN
from ..calibration.writing import Writer
from ..engine.fitting import CPU
from ..engine.kernels import bf16_products
from ..models.running import blocks_on_engine
from ..pipeline.activations import Activations
from ..pipeline.agreement import compare
from ..pipeline.progress import Progress
from ..pipeline.stream import Stream
from ..pipeline.workspace import Workspace
from ..runtime.families import decoder_layers

SEED = (1 << 62) + (1 << 29)  # Past those that shrink accepts.
SAMPLES_OF_A_KIND, SAMPLE_TOKENS, ANSWER_TOKENS = 3, 80, 80
KINDS = [kind for kind in PLAIN if kind != "anything"]
CHAT, JOB = "chat", "the job's answers"
SHOWN = 4
REQUESTS = (
    "What is the capital of Italy?",
    "Who painted the Mona Lisa?",
    "How do I make a cup of tea?",
    "Write a note to thank a neighbour for watering my plants.",
    "What should I pack for a day at the beach?",
    "Why do leaves fall in autumn?",
    "Help me get ready for a job interview.",
    "How can I sleep better?",
    "Describe a cat to someone who has never seen one.",
    "What is a good way to learn a language?",
    "Explain what a spreadsheet is for.",
    "Suggest a game for a rainy afternoon.",
)


@dataclass(frozen=True)
class Sample:
    request: str
    teacher: str
    model: str


@dataclass(frozen=True)
class Damage:
    kl_by_kind: dict[str, float]
    repeats: float  # The share of word triples in greedy answers that the answer had before.
    teacher_repeats: float
    samples: list[Sample]
    job_prompts: int = 0  # Held out,
    same_answers: float | None = None  # and the share of them that get the teacher's very answer.


def repeats(answers: Sequence[str]) -> float:
    triples = [list(zip(w, w[1:], w[2:], strict=False)) for w in map(str.split, answers)]
    return sum(len(own) - len(set(own)) for own in triples) / max(sum(map(len, triples)), 1)


class Probe:
    """The teacher's side, which stays valid when its blocks are replaced. Use it inside `running`.

    With a job's held-out examples, those are the only kind of text.
    """

    @bf16_products(False)
    def __init__(
        self,
        teacher: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        space: Workspace,
        job: Sequence[Example] = (),
    ) -> None:
        self.tokenizer, self.job_prompts = tokenizer, len(job)
        writer = Writer(teacher, tokenizer, SEED, space)
        chats = writer.answers("answers_to_compare", REQUESTS, ANSWER_TOKENS)
        self.answers = self._texts(chats)
        kinds = {JOB: list(job)} if job else _samples_by_kind(writer) | {CHAT: chats}
        self.kinds = {kind: batched(examples) for kind, examples in kinds.items()}
        self.teacher = self._stream(teacher)

    @bf16_products(False)
    def damage(self, model: PreTrainedModel) -> Damage:
        stream, sizes = self._stream(model), [len(batches) for batches in self.kinds.values()]
        firsts = accumulate(sizes, initial=len(stream.batches) - sum(sizes))
        found = {
            kind: compare(self.teacher, [stream], range(first, first + size))[0]
            for kind, first, size in zip(self.kinds, firsts, sizes, strict=False)
        }
        writer = Writer(model, self.tokenizer, SEED, Workspace(Progress(quiet=True)))
        answers = self._texts(writer.answers("answers", REQUESTS, ANSWER_TOKENS))
        return Damage(
            kl_by_kind={kind: agreement.kl for kind, agreement in found.items()},
            repeats=repeats(answers),
            teacher_repeats=repeats(self.answers),
            samples=[*map(Sample, REQUESTS[:SHOWN], self.answers, answers)],
            job_prompts=self.job_prompts,
            same_answers=found[JOB].same_answers if JOB in found else None,
        )

    def _texts(self, examples: Sequence[Example]) -> list[str]:
        answers = [example.ids[example.answer :] for example in examples]
        texts = self.tokenizer.batch_decode(
            answers, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return [text.strip() for text in texts]

    def _stream(self, model: PreTrainedModel) -> Stream:
        batches: list[Batch] = [batch for own in self.kinds.values() for batch in own]
        stream = Stream(model, [*prefixes_of(batches), *batches], Activations(CPU))
        for index in range(len(decoder_layers(model))):
            with blocks_on_engine(model, [index]):
                stream.step(index)
        return stream


def _samples_by_kind(writer: Writer) -> dict[str, list[Example]]:
    openings = [writer.openings.plain(kind) for _ in range(SAMPLES_OF_A_KIND) for kind in KINDS]
    samples = writer.samples("text_to_compare", openings, SAMPLE_TOKENS)
    return {kind: samples[number :: len(KINDS)] for number, kind in enumerate(KINDS)}
