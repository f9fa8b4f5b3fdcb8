"""Takes each part of the shrinking method away in turn, and prints the KL on a text.

Every row fits on the first batches of the text that `hyperexpert shrink` would write, and all share
one survey. The work folder keeps that text and the survey, so rows can be run a few at a time.
"""

from argparse import ArgumentParser
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from unittest import mock

import torch
from hyperexpert.calibration.data import Calibration, default_tokens, gather
from hyperexpert.calibration.documents import read_text
from hyperexpert.calibration.examples import BATCH_TOKENS, batched, plain_examples
from hyperexpert.calibration.layouts import LAYOUTS
from hyperexpert.calibration.windows import token_sequences
from hyperexpert.calibration.writing import Writer
from hyperexpert.cli.flags import layer_list, positive
from hyperexpert.cli.main import run
from hyperexpert.evaluation.variants import as_it_is, measure, with_blocks
from hyperexpert.models.loading import load_model
from hyperexpert.models.portable import portable_units
from hyperexpert.models.running import running
from hyperexpert.pipeline.progress import Progress
from hyperexpert.pipeline.workspace import Workspace
from hyperexpert.shrinking.budget import Surveys, widths_for
from hyperexpert.shrinking.fitting import fit_in_order
from hyperexpert.shrinking.options import Options
from hyperexpert.shrinking.record import Mix
from hyperexpert.shrinking.students import DEFAULT_MIXES, Students
from hyperexpert.shrinking.survey import SURVEY_BATCHES, pack, survey, unpack
from torch import nn
from transformers import AutoTokenizer, PreTrainedModel


@dataclass(frozen=True)
class Method:
    mix: Mix = DEFAULT_MIXES[0]
    passes: float | None = Options.passes
    in_order: bool = True
    even: bool = False
    sensitive: bool = True
    layouts: bool = True
    openings: bool = True


ROWS = {
    "whole": Method(),
    "with-generator": Method(DEFAULT_MIXES[1]),
    "with-dense-mlp": Method(DEFAULT_MIXES[2]),  # Only an MoE block with no shared expert gets one.
    "no-training": Method(passes=0),
    "not-in-order": Method(in_order=False),
    "even-widths": Method(even=True),
    "even-widths-plain-error": Method(even=True, sensitive=False),
    "no-layouts": Method(layouts=False),
    "no-openings": Method(openings=False),
}


def data_for(method: Method, writer: Writer, tokens: int) -> Calibration:
    if not method.openings:
        unprompted = Writer(writer.model, writer.tokenizer, 0, Workspace())
        nothing = "" if writer.start else writer.tokenizer.eos_token
        with (
            mock.patch.object(writer.tokenizer, "chat_template", None),
            mock.patch.object(unprompted.openings, "plain", lambda: nothing),
        ):
            return gather(unprompted, [], tokens * 25 // 24, 1)
    with mock.patch.dict(LAYOUTS, clear=not method.layouts):
        every = default_tokens(writer.model)
        fresh = Writer(writer.model, writer.tokenizer, 0, writer.space)
        data = gather(fresh, [], every, 1)
    return Calibration(data.training[: tokens // BATCH_TOKENS], data.held_out[:1])


def students_by(
    method: Method,
    model: PreTrainedModel,
    data: Calibration,
    surveys: Surveys,
    keep: float,
    seed: int,
) -> dict[int, nn.Module]:
    if not method.sensitive:
        surveys = {
            index: replace(found, fisher=torch.eye(len(found.fisher)) * found.fisher.diag().mean())
            for index, found in surveys.items()
        }
    widths, quiet = widths_for(surveys, keep, even=method.even), Workspace(Progress(quiet=True))
    mixes, options = [method.mix], Options(keep, passes=method.passes, seed=seed)
    students = Students(model, surveys, keep, widths, mixes, options, torch.bfloat16, quiet)
    fit_in_order(model, data, students, in_order=method.in_order)
    return dict(students.made)


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--text", required=True, type=Path, help="to measure on")
    add("--work", type=Path, default=Path("runs/ablation"))
    add("--layers", type=layer_list, default="11-18")
    add("--keep", type=float, default=0.5)
    add("--tokens", type=positive, default=32_768, help="to fit on")
    add("--seeds", type=positive, default=1, help="for fresh weights and the order of training")
    add("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    flags = parser.parse_args(argv)

    flags.work.mkdir(parents=True, exist_ok=True)
    model, tokenizer = load_model(flags.model), AutoTokenizer.from_pretrained(flags.model)
    documents = read_text([flags.text], tokenizer, 8192).documents()
    windows, _ = token_sequences(documents, tokenizer, model.config, limit=8192, spread=True)
    space, variants = Workspace(checkpoints=flags.work), [as_it_is("teacher", model)]
    with running(model):
        writer = Writer(model, tokenizer, 0, space)
        sample = data_for(Method(), writer, SURVEY_BATCHES * BATCH_TOKENS).training
        every = range(model.config.get_text_config().num_hidden_layers)
        packed = space.cached("survey", lambda: pack(survey(model, sample, every, 0, space)))
        surveys = {
            i: replace(unpack(packed, i), units=portable_units(model, i)) for i in flags.layers
        }
        for name, seed in product(flags.rows, range(flags.seeds)):
            data = data_for(ROWS[name], writer, flags.tokens)
            students = students_by(ROWS[name], model, data, surveys, flags.keep, seed)
            variants.append(with_blocks(name, variants[0], students))
            space.progress.say(f"fitted {name}")
        for row in measure(variants, batched(plain_examples(windows)), space)[1:]:
            print(f"{row.name:<24} {row.kl:.4f} {row.parameters:>14,}")


if __name__ == "__main__":
    run(main)
