"""The whole method, on a model in memory."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..calibration.data import (
    DEFAULT_TOKENS_RANGE,
    Calibration,
    default_tokens,
    default_written_tokens,
    gather,
)
from ..calibration.documents import read_text
from ..calibration.duplicates import without_duplicates
from ..calibration.examples import count_tokens, first_batches
from ..calibration.windows import context_for
from ..calibration.writing import Writer
from ..engine.fitting import engine_for
from ..models.check import check_family
from ..models.fingerprint import teacher_of
from ..models.portable import make_portable
from ..models.running import cast_parameters, running, working
from ..models.weights import is_routed, read_block, read_blocks
from ..pipeline.progress import Progress
from ..pipeline.ranks import ALONE
from ..pipeline.workspace import Workspace
from ..prompts.answering import JobData
from ..runtime.layers import replace_block
from ..runtime.modeling_hyperexpert import make_saveable
from .budget import Surveys, widths_for
from .fitting import Fitted, fit_in_order
from .forecast import TRIAL_BATCHES, Forecast, Measured, trial
from .options import Options
from .record import LayerRecord, Mix, ShrinkRecord, Sizes
from .rehearsal import check_shrinkable
from .search import smallest_within
from .students import DEFAULT_MIXES, Students
from .survey import SURVEY_BATCHES, pack, survey, unpack, with_units

JOB_NEURONS = {"narrow_expert_ridge": 0.3}  # A job's model meets no other kind of text.


@torch.inference_mode(False)
def shrink(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    keep: float | None = None,
    *,
    text: str | Path | Sequence[str | Path] = (),
    text_field: str | None = None,
    documents: Sequence[str] = (),
    compute_dtype: torch.dtype | None = None,
    quiet: bool = False,
    **options: Any,
) -> PreTrainedModel:
    """Shrinks the model in place and returns it, ready for save_pretrained.

    `text` names files or folders, and `documents` are strings. The other options are those of
    Options. The model's `shrink_record` says what was done. On an error, the model is unchanged.
    """
    chosen, space = Options(keep, **options), Workspace(Progress(quiet=quiet))
    paths, tokens = [text] if isinstance(text, str | Path) else [*text], chosen.tokens or 0
    say = space.progress.say
    read = read_text(paths, tokenizer, tokens, text_field=text_field, say=say).documents()
    read += [documents] if isinstance(documents, str) else documents
    record = shrink_model(model, tokenizer, read, chosen, space, compute_dtype)
    model.shrink_record = asdict(record)  # type: ignore[assignment]
    return model


def shrink_model(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    documents: Sequence[str],
    options: Options,
    space: Workspace,
    compute_dtype: torch.dtype | None = None,
    job: JobData | None = None,
) -> ShrinkRecord:
    check_shrinkable(model, options)
    if why_not := engine_for(model.device).why_not:
        space.progress.say(f"{why_not}, so the CPU fits the students")
    teacher, stored_dtype = teacher_of(model), model.dtype
    with working(model, compute_dtype):
        method = Method(model, tokenizer, documents, job, options, space, stored_dtype)
        fitted = method.fit(options.keep) if options.keep else method.search()

    record = ShrinkRecord(
        options=method.options,
        tokens=count_tokens(method.data.training),
        held_out=fitted.held_out,
        held_out_text=fitted.held_out_text,
        layers=[_layer_record(fitted.students, index) for index in method.surveys],
        predicted=Forecast(method.surveys, [Measured.of(fitted)], even=options.portable).curve(),
        teacher=teacher,
        seconds=dict(space.progress.seconds),
    )
    _install(fitted.students)
    make_saveable(model, teacher)
    if options.portable:  # The stock layers must compute what the students did.
        with running(model, compute_dtype):
            _check_family(model, tokenizer)
    return record


class Method:
    """The five steps. The first two serve every size. It leaves the model as it is."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        documents: Sequence[str],
        job: JobData | None,
        options: Options,
        space: Workspace,
        stored_dtype: torch.dtype,
    ) -> None:
        self.model, self.space, self.stored_dtype = model, space, stored_dtype
        self.options = replace(options, layers=options.chosen_layers(model.config))
        self.neurons = JOB_NEURONS if job else {}
        _check_family(model, tokenizer)
        # 1. Calibration data: the user's text or prompts, and the teacher's own text.
        writer = Writer(model, tokenizer, options.seed, space)
        self.data = _calibration_data(writer, documents, job, options, space)
        # Settled on all of the text, so that a trial on a little of it takes as many.
        routed = is_routed(read_blocks(model))
        passes = options.passes_over(count_tokens(self.data.training), routed=routed)
        self.options = replace(self.options, passes=passes)
        # 2. The survey: each block's Fisher matrix, and the KL that each width would cost.
        self.surveys = self._survey()

    def _survey(self) -> Surveys:
        model, space, seed = self.model, self.space, self.options.seed
        sample = first_batches(self.data.training, SURVEY_BATCHES)
        layers = self.options.chosen_layers(model.config)

        def measure() -> dict[str, Tensor]:
            alone = replace(space, ranks=ALONE)
            return pack(survey(model, sample, layers, seed, alone, **self.neurons))

        text = [[(e.ids, e.answer, e.shared) for e in batch.examples] for batch in sample]
        with space.progress.timing("surveying"):
            key = text, layers, seed, self.neurons
            packed = space.cached("survey", partial(space.ranks.from_first, measure), key)
        return with_units(model, {index: unpack(packed, index) for index in layers})

    def fit(self, keep: float) -> Fitted:
        return self._fit(keep, self.options, self.space, self.data)

    def _fit(self, keep: float, options: Options, space: Workspace, data: Calibration) -> Fitted:
        # 3. The budget: parameters go to the neurons that save the most KL.
        widths = widths_for(self.surveys, keep, even=options.portable)
        # 4. Layer by layer, choose neurons, refit and train, and 5. keep the best mix.
        given = keep, widths, _mixes(options), options, self.stored_dtype, space, self.neurons
        return fit_in_order(self.model, data, Students(self.model, self.surveys, *given))

    def trial(self, keep: float) -> Measured:
        options = replace(self.options, generator=self.options.generator or 0)
        self.space.progress.say(f"trying {keep:.0%} on a little of the text")
        space = Workspace(Progress(quiet=self.space.progress.quiet), self.space.store)
        fit = partial(self._fit, keep, options, space)
        return self.space.ranks.from_first(lambda: trial(fit, self.data))

    def search(self) -> Fitted:
        limit, even = self.options.max_kl, self.options.portable
        assert limit is not None
        forecast = Forecast(self.surveys, [], even=even)
        if len(self.data.training) > 2 * TRIAL_BATCHES:
            forecast = Forecast(self.surveys, [self.trial(forecast.keep_for(limit))], even=even)
        return smallest_within(limit, self.fit, forecast)


def tokens_for(model: PreTrainedModel, options: Options, *, has_text: bool, has_job: bool) -> int:
    """A job's text is narrow, and healing does most of its work."""
    if options.tokens:
        return options.tokens
    if has_job:
        return max(default_tokens(model) // 4, DEFAULT_TOKENS_RANGE[0])
    if has_text:
        return default_tokens(model)
    return default_written_tokens(model, options.chosen_layers(model.config))


def _check_family(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    probe = torch.tensor([tokenizer.encode("the family of this model is checked first")])
    check_family(model, probe[:, : context_for(model.config, None)])


def _calibration_data(
    writer: Writer,
    documents: Sequence[str],
    job: JobData | None,
    options: Options,
    space: Workspace,
) -> Calibration:
    tokens = tokens_for(writer.model, options, has_text=bool(documents), has_job=bool(job))
    given = writer, without_duplicates(documents), tokens, options.own_share
    with space.progress.timing("writing text"):
        return job.calibration(*given) if job else gather(*given, to_judge=bool(options.max_kl))


def _mixes(options: Options) -> Sequence[Mix] | None:
    if options.portable:
        return None
    return DEFAULT_MIXES if options.generator is None else [Mix(options.generator)]


def _layer_record(students: Students, index: int) -> LayerRecord:
    teacher = read_block(students.model, index)
    student = students.made.get(index, teacher)
    generator = sum(p.numel() for n, p in student.named_parameters() if n.startswith(("enc", "g_")))
    trials = students.trials.get(index, [])
    return LayerRecord(index, Sizes.of(teacher), Sizes.of(student), generator, trials)


def _install(students: Students) -> None:
    model = students.model
    trains = any(parameter.requires_grad for parameter in model.parameters())
    for student in students.made.values():
        cast_parameters(student.requires_grad_(trains), students.stored_dtype)
    if students.options.portable:
        make_portable(model, students.made)
    else:
        for index, student in students.made.items():
            replace_block(model, index, student)
