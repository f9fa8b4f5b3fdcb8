"""The whole method, on a model in memory."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..calibration.data import Calibration, default_tokens, gather
from ..calibration.documents import read_text
from ..calibration.duplicates import without_duplicates
from ..calibration.windows import context_for, count_tokens
from ..calibration.writing import Writer
from ..engine.fitting import engine_for
from ..models.check import check_family
from ..models.fingerprint import teacher_of
from ..models.portable import make_portable
from ..models.running import cast_parameters, running
from ..models.weights import read_block
from ..pipeline.progress import Progress
from ..pipeline.ranks import ALONE
from ..pipeline.workspace import Workspace
from ..runtime.layers import replace_block
from ..runtime.modeling_hyperexpert import make_saveable
from .budget import Surveys, predicted_curve, widths_for
from .fitting import Fitted, fit_in_order
from .options import Options
from .record import LayerRecord, Mix, ShrinkRecord, Sizes
from .rehearsal import check_shrinkable
from .search import smallest_within
from .students import DEFAULT_MIXES, Students
from .survey import SURVEY_BATCHES, pack, survey, unpack, with_units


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
    paths, tokens = [text] if isinstance(text, str | Path) else text, chosen.tokens or 0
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
) -> ShrinkRecord:
    check_shrinkable(model, options)
    options = replace(options, layers=options.chosen_layers(model.config))
    if why_not := engine_for(model.device).why_not:
        space.progress.say(f"{why_not}, so the CPU fits the students")
    teacher, stored_dtype = teacher_of(model), model.dtype
    with running(model, compute_dtype):
        # 1. Calibration data: the user's text, and the teacher's own.
        data = _calibration_data(model, tokenizer, documents, options, space)
        # 2. The survey: each block's Fisher matrix, and the KL that each width would cost.
        surveys = _surveys(model, data, options, space)

        def fit(keep: float) -> Fitted:
            # 3. The budget: parameters go to the neurons that save the most KL.
            widths = widths_for(surveys, keep, even=options.portable)
            # 4. Layer by layer, choose neurons, refit and train, and 5. keep the best mix.
            mixes = _mixes(options)
            students = Students(model, surveys, keep, widths, mixes, options, stored_dtype, space)
            return fit_in_order(model, data, students)

        fitted = fit(options.keep) if options.keep else smallest_within(options, fit, surveys)

    record = ShrinkRecord(
        options=options,
        tokens=count_tokens(data.training),
        held_out=fitted.held_out,
        held_out_text=fitted.held_out_text,
        layers=[_layer_record(fitted.students, index) for index in surveys],
        predicted=predicted_curve(surveys, even=options.portable),
        teacher=teacher,
        seconds=dict(space.progress.seconds),
    )
    _install(fitted.students)
    make_saveable(model, teacher)
    if options.portable:  # The stock layers must compute what the students did.
        with running(model, compute_dtype):
            _check_family(model, tokenizer)
    return record


def _check_family(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    probe = torch.tensor([tokenizer.encode("the family of this model is checked first")])
    check_family(model, probe[:, : context_for(model.config, None)])


def _calibration_data(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    documents: Sequence[str],
    options: Options,
    space: Workspace,
) -> Calibration:
    _check_family(model, tokenizer)
    with space.progress.timing("writing text"):
        writer = Writer(model, tokenizer, options.seed, space)
        tokens = options.tokens or default_tokens(model, all_written=not documents)
        distinct, to_judge = without_duplicates(documents), options.max_kl is not None
        return gather(writer, distinct, tokens, options.own_share, to_judge=to_judge)


def _surveys(
    model: PreTrainedModel, data: Calibration, options: Options, space: Workspace
) -> Surveys:
    sample, layers = data.training[:SURVEY_BATCHES], options.chosen_layers(model.config)
    measure = partial(survey, model, sample, layers, options.seed, replace(space, ranks=ALONE))
    with space.progress.timing("surveying"):
        packed = space.cached("survey", lambda: space.ranks.from_first(lambda: pack(measure())))
    return with_units(model, {index: unpack(packed, index) for index in layers})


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
