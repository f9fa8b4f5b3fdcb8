"""Takes each part of the shrinking method away in turn, and prints the KL on a text.

Every row fits on the first batches of the text that `hyperexpert shrink` would write, and all share
one survey. The work folder keeps that text and the survey, so rows can be run a few at a time.
"""

from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from unittest import mock

import torch
from hyperexpert.activations import Store
from hyperexpert.budget import Surveys, widths_for
from hyperexpert.corpus import (
    BATCH_TOKENS,
    Corpus,
    Writer,
    batches_of,
    default_tokens,
    forget,
    gather,
)
from hyperexpert.evaluation import as_it_is, measure, with_blocks
from hyperexpert.fitting import fit_in_order
from hyperexpert.layouts import LAYOUTS
from hyperexpert.options import Options
from hyperexpert.progress import Progress
from hyperexpert.running import running
from hyperexpert.scripts.program import layer_list, positive, run
from hyperexpert.shrinking import ACTIVATION_BYTES, SURVEY_BATCHES
from hyperexpert.students import DEFAULT_MIXES, Mix, Students
from hyperexpert.survey import pack, survey, unpack
from hyperexpert.teacher import load_model
from hyperexpert.text import read_documents, token_windows
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoTokenizer, PreTrainedModel


@dataclass(frozen=True)
class Method:
    mix: Mix = DEFAULT_MIXES[0]
    passes: float = Options.passes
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


class UnpromptedWriter(Writer):
    def _plain_opening(self) -> list[int]:
        return self.start or [self.tokenizer.eos_token_id]


def kept_in(folder: Path, name: str, make: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    if not (path := folder / f"{name}.safetensors").exists():
        save_file(make(), path)
    return load_file(path)


def corpus_for(method: Method, writer: Writer, tokens: int) -> Corpus:
    if not method.openings:
        unprompted = UnpromptedWriter(writer.model, writer.tokenizer, 0, writer.progress)
        with mock.patch.object(writer.tokenizer, "chat_template", None):
            return gather(unprompted, [], tokens * 25 // 24, 1)
    with mock.patch.dict(LAYOUTS, clear=not method.layouts):
        every = default_tokens(writer.model)
        fresh = Writer(writer.model, writer.tokenizer, 0, writer.progress, writer.remember)
        corpus = gather(fresh, [], every, 1)
    return Corpus(corpus.training[: tokens // BATCH_TOKENS], corpus.held_out[:1])


def students_by(
    method: Method, model: PreTrainedModel, corpus: Corpus, surveys: Surveys, keep: float, seed: int
) -> dict[int, nn.Module]:
    if not method.sensitive:
        surveys = {
            index: replace(
                found,
                sensitivity=torch.eye(len(found.sensitivity)) * found.sensitivity.diag().mean(),
            )
            for index, found in surveys.items()
        }
    widths, quiet = widths_for(surveys, keep, even=method.even), Progress(quiet=True)
    mixes, options = [method.mix], Options(keep, passes=method.passes, seed=seed)
    students = Students(model, surveys, widths, mixes, options, torch.bfloat16, quiet, forget)
    layers, store = list(surveys), Store(ACTIVATION_BYTES)
    fitted = fit_in_order(model, corpus, layers, students, store, quiet, in_order=method.in_order)
    return fitted.students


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
    documents = read_documents([flags.text], tokenizer)
    batches = batches_of(token_windows(documents, tokenizer, model.config, limit=8192, spread=True))
    remember, store = partial(kept_in, flags.work), Store(ACTIVATION_BYTES)
    progress, variants = Progress(), [as_it_is("teacher", model)]
    with running(model):
        writer = Writer(model, tokenizer, 0, progress, remember)
        sample = corpus_for(Method(), writer, SURVEY_BATCHES * BATCH_TOKENS).training
        every = range(model.config.get_text_config().num_hidden_layers)
        packed = remember("survey", lambda: pack(survey(model, sample, every, store, 0, progress)))
        surveys = {index: unpack(packed, index) for index in flags.layers}
        for name, seed in product(flags.rows, range(flags.seeds)):
            corpus = corpus_for(ROWS[name], writer, flags.tokens)
            students = students_by(ROWS[name], model, corpus, surveys, flags.keep, seed)
            variants.append(with_blocks(name, variants[0], students))
            progress.say(f"fitted {name}")
        for row in measure(variants, batches, store, progress)[1:]:
            print(f"{row['name']:<24} {row['kl']:.4f} {row['parameters']:>14,}")


if __name__ == "__main__":
    run(main)
