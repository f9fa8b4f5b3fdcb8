"""The whole method, on a model in memory: gather text, survey, share the budget, and fit."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from .activations import Store
from .block import Block
from .budget import (
    Surveys,
    Widths,
    check_keep,
    keep_for,
    least_keep,
    predicted_kl,
    total_size,
    widths_for,
)
from .check import check_family
from .corpus import Corpus, Remember, Writer, count_tokens, default_tokens, forget, gather
from .engine import engine_for
from .families import check_layer
from .fitting import fit_in_order
from .folder import make_saveable
from .layers import replace_block, replacements
from .measures import Agreement
from .options import Options
from .portable import make_portable
from .progress import Progress
from .ranks import ALONE, Team
from .residence import resident
from .running import cast_parameters, running
from .streaming import fill_portable
from .students import DEFAULT_MIXES, Mix, Students, Trial
from .survey import count_values, outline, pack, survey, unpack
from .teacher import teacher_of
from .text import context_for, read_documents
from .weights import read_block

ACTIVATION_BYTES = 3 << 29  # Held in memory, unless the caller says otherwise.
SURVEY_BATCHES = 16
CLOSE_ENOUGH, MOST_ROUNDS = 0.9, 4  # Of the search for max_kl, once a round has met it.

Record = dict[str, Any]  # As JSON.


@dataclass
class Workspace:
    """Where a run keeps what it makes, and says what it does."""

    store: Store = field(default_factory=lambda: Store(ACTIVATION_BYTES))
    progress: Progress = field(default_factory=Progress)
    remember: Remember = forget
    team: Team = ALONE  # Each process writes, and takes through the layers, its share of the text.


@dataclass(frozen=True)
class Attempt:
    """The students of one size."""

    keep: float
    students: dict[int, Block]
    trials: dict[int, list[Trial]]
    held_out: Agreement


def shrink(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    keep: float | None = None,
    *,
    text: str | Path | Sequence[str | Path] = (),
    documents: Sequence[str] = (),
    compute_dtype: torch.dtype | None = None,
    quiet: bool = False,
    **options: Any,
) -> PreTrainedModel:
    """Shrinks the model in place and returns it, ready for save_pretrained.

    `text` names files or folders, and `documents` are strings. The other options are those of
    Options. The model's `shrink_record` says what was done. On an error, the model is unchanged.
    """
    chosen = Options(keep, **options)
    paths = [text] if isinstance(text, str | Path) else text
    texts = [documents] if isinstance(documents, str) else list(documents)
    space = Workspace(progress=Progress(quiet=quiet))
    read = read_documents(paths, tokenizer) + texts
    if paths and not read:
        raise ValueError(f"there is no text in {', '.join(map(str, paths))}")
    vars(model)["shrink_record"] = shrink_model(
        model, tokenizer, read, chosen, space, compute_dtype
    )
    return model


def chosen_layers(config: PreTrainedConfig, options: Options) -> list[int]:
    depth = config.get_text_config().num_hidden_layers
    layers = sorted(set(options.layers or range(depth)))
    for layer in layers:
        check_layer(config, layer)
    if options.portable and len(layers) < depth:
        raise ValueError("a `portable` model has one width for all layers, so it takes no `layers`")
    return layers


def check_size(model: PreTrainedModel, options: Options) -> None:
    """The model may be on the meta device."""
    outlines = {i: outline(read_block(model, i)) for i in chosen_layers(model.config, options)}
    check_keep(outlines, options.keep or 1, even=options.portable)


def shrink_model(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    documents: Sequence[str],
    options: Options,
    space: Workspace,
    compute_dtype: torch.dtype | None = None,
) -> Record:
    layers, stored_dtype = chosen_layers(model.config, options), model.dtype
    if replacements(model):
        raise ValueError("this model has been shrunk already: start again from its teacher")
    check_size(model, options)
    if engine_for(model.device).device != model.device:
        space.progress.say(f"this install has no engine for {model.device}: the CPU fits students")
    teacher, config = teacher_of(model), model.config.get_text_config()
    with running(model, compute_dtype):
        probe = torch.tensor([tokenizer.encode("the family of this model is checked first")])
        check_family(model, probe[:, : context_for(config, None)])
        with space.progress.timing("writing text"):
            shared = space.progress, space.remember, space.team
            writer = Writer(model, tokenizer, options.seed, *shared)
            tokens = options.tokens or default_tokens(model, all_written=not documents)
            corpus = gather(writer, documents, tokens, options.own_share)
        with space.progress.timing("surveying"):
            surveys = _surveys(model, corpus, layers, options.seed, space)
        attempt = partial(_attempt, model, corpus, surveys, options, stored_dtype, space)
        if options.keep is None:
            result = _smallest_within(attempt, surveys, options, space.progress)
        else:
            result = attempt(options.keep)
        record = _record(model, corpus, surveys, result, options)

    trains = any(parameter.requires_grad for parameter in model.parameters())
    for student in result.students.values():
        cast_parameters(student.requires_grad_(trains), stored_dtype)
    if options.portable:
        make_portable(model, result.students)
        fill_portable(model, result.students)
    else:
        for index, student in result.students.items():
            replace_block(model, index, student)
    make_saveable(model, teacher)
    return record | {"teacher": teacher, "seconds": dict(space.progress.seconds)}


def _surveys(
    model: PreTrainedModel, corpus: Corpus, layers: list[int], seed: int, space: Workspace
) -> Surveys:
    sample = corpus.training[:SURVEY_BATCHES]
    measure = partial(survey, model, sample, layers, space.store, seed, space.progress)
    packed = space.remember("survey", lambda: space.team.from_first(lambda: pack(measure())))
    return {index: unpack(packed, index) for index in layers}


def _attempt(
    model: PreTrainedModel,
    corpus: Corpus,
    surveys: Surveys,
    options: Options,
    stored_dtype: torch.dtype,
    space: Workspace,
    keep: float,
) -> Attempt:
    widths = widths_for(surveys, keep, even=options.portable)
    cut = [index for index, found in surveys.items() if widths[index] != found.full_widths()]

    def remember(name: str, make: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        return space.remember(f"keep_{keep}_{name}", make)

    mixes = DEFAULT_MIXES if options.generator is None else [Mix(options.generator)]
    students = Students(
        model,
        surveys,
        widths,
        None if options.portable else mixes,
        options,
        stored_dtype,
        space.progress,
        remember,
        space.team,
    )
    fitted = fit_in_order(model, corpus, cut, students, space.store, space.progress, space.team)
    return Attempt(keep, students.made, students.trials, fitted.held_out)


def _smallest_within(
    attempt: Callable[[float], Attempt], surveys: Surveys, options: Options, progress: Progress
) -> Attempt:
    """The prediction only guides the search: each round is fitted and measured, and corrects it."""
    assert options.max_kl is not None
    limit, even = options.max_kl, options.portable
    best, aim, failed, rounds = None, limit, 0.0, 0
    while best is None or (best.held_out.kl < CLOSE_ENOUGH * limit and rounds < MOST_ROUNDS):
        keep = keep_for(surveys, aim, even=even)
        if best is None and keep <= failed:
            keep = min(failed + max((1 - failed) / 4, 0.01), 1.0)
        if best and not failed < keep < best.keep:
            break
        result, rounds = attempt(keep), rounds + 1
        kl = result.held_out.kl
        progress.say(f"keeping {keep:.1%} gives a held-out KL of {kl:.4f}")
        if kl <= limit or keep == 1:
            best = result
        else:
            failed = keep
        predicted = predicted_kl(surveys, widths_for(surveys, keep, even=even))
        aim = predicted * (1 + CLOSE_ENOUGH) / 2 * limit / max(kl, 1e-12)
    return best


def _record(
    model: PreTrainedModel, corpus: Corpus, surveys: Surveys, result: Attempt, options: Options
) -> Record:
    layers = []
    for index in surveys:
        with resident(model, index):
            teacher = read_block(model, index)
            student = result.students.get(index, teacher)
            generator = (t for n, t in student.state_dict().items() if n.startswith(("enc", "g_")))
            layers.append(
                {"layer": index, "teacher": _sizes(teacher), "student": _sizes(student)}
                | {"generator_parameters": sum(tensor.numel() for tensor in generator)}
                | {"trials": [asdict(trial) for trial in result.trials.get(index, [])]}
            )
    least, total = (
        least_keep(surveys, even=options.portable),
        sum(s.parameters for s in surveys.values()),
    )
    shares = [least + (0.95 - least) * step / 12 for step in range(13)]
    curve: list[Widths] = [
        widths_for(surveys, s, even=options.portable) for s in shares if s >= least
    ]
    return {
        "options": asdict(replace(options, layers=list(surveys))),
        "tokens": count_tokens(corpus.training),
        "held_out": asdict(result.held_out),
        "layers": layers,
        "predicted": [[total_size(surveys, w) / total, predicted_kl(surveys, w)] for w in curve],
    }


def _sizes(block: Block) -> Record:
    return {
        "parameters": count_values(block),
        "per_token": block.parameters_per_token(),
        "widths": block.widths(),
    }
