"""Prints the KL of several shrunk folders on several texts, beside pruning and dropped experts.

It gives what `hyperexpert evaluate --baselines` does for one folder and one text, at less cost. If
the teacher has a chat template, two more texts are its own greedy answers to a few questions.
"""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from ablation import Method, data_for
from hyperexpert.calibration.documents import read_text
from hyperexpert.calibration.examples import Batch, Example, batched, count_tokens
from hyperexpert.calibration.writing import Writer
from hyperexpert.cli.flags import positive
from hyperexpert.cli.main import run
from hyperexpert.evaluation.baselines import make_baselines
from hyperexpert.evaluation.comparison import text_batches
from hyperexpert.evaluation.variants import as_it_is, measure, with_blocks
from hyperexpert.models.loading import load_model
from hyperexpert.models.running import cast_parameters, running
from hyperexpert.models.weights import read_block
from hyperexpert.output.record import read_record
from hyperexpert.pipeline.progress import Progress
from hyperexpert.pipeline.workspace import Workspace
from torch import nn
from transformers import AutoTokenizer

CALIBRATION_TOKENS, CHAT_TOKENS = 16_384, 128
BASELINES = ("activation-aware pruning", "experts dropped")  # How their names begin.
QUESTIONS = (
    "Why is the sky blue?",
    "How do I boil an egg?",
    "Suggest a name for a bakery, and say why.",
    "My laptop will not start. Any ideas?",
    "Summarize the plot of Hamlet.",
    "How do I reverse a list in JavaScript?",
    "Is it better to rent or to buy a house?",
    "Plan a weekend in Lisbon for me.",
    "Translate 'good morning, my friend' into Spanish.",
    "Which is larger, three quarters or two thirds?",
    "Tell me about the Roman Empire.",
    "Make this more polite: send me the report now.",
)


def chats(writer: Writer) -> dict[str, list[Batch]]:
    """In "chat" the predictions within the prompt count too, although no user sees them."""
    answers = writer.answers("chats_to_measure", QUESTIONS, CHAT_TOKENS)
    return {"chat": batched(Example(own.ids) for own in answers), "answers": batched(answers)}


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folders", nargs="+", type=Path)
    add("--teacher", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--text", nargs=2, action="append", required=True, metavar=("PATH", "TOKENS"))
    add("--work", type=Path, default=Path("runs/ablation"), help="keeps the teacher's text")
    add("--baselines", nargs="*", default=BASELINES, help="how their names begin")
    flags = parser.parse_args(argv)

    flags.work.mkdir(parents=True, exist_ok=True)
    model, tokenizer = load_model(flags.teacher), AutoTokenizer.from_pretrained(flags.teacher)
    space = Workspace(Progress(quiet=True), checkpoints=flags.work)
    variants = [teacher := as_it_is("teacher", model)]
    with running(model):
        writer = Writer(model, tokenizer, 0, space)
        sample = data_for(Method(), writer, CALIBRATION_TOKENS).training if flags.baselines else []
        for folder in flags.folders:
            record, shrunk = read_record(folder), load_model(folder)
            if not record:
                raise ValueError(f"{folder} was not written by hyperexpert shrink")
            layers = [layer.layer for layer in record.layers]
            cast_parameters(shrunk, model.dtype)
            own: dict[int, nn.Module] = {index: read_block(shrunk, index) for index in layers}
            rows = {str(folder): own}
            if sample:
                given = model, sample, layers, record.kept(), space
                made, wanted = make_baselines(*given, from_scratch=False), (*flags.baselines,)
                rows |= {f"  {name}": made[name] for name in made if name.startswith(wanted)}
            variants += [with_blocks(name, teacher, blocks) for name, blocks in rows.items()]
        texts = {
            path: text_batches(read_text([path], tokenizer, tokens).documents(), writer, tokens)
            for path, tokens in ((path, positive(count)) for path, count in flags.text)
        }
        if tokenizer.chat_template:
            texts |= chats(writer)
        for name, batches in texts.items():
            print(f"{name}, {count_tokens(batches):,} tokens: KL, top-1, cross-entropy")
            for row in measure(variants, batches, space):
                figures = (f"{x:.4f}" for x in (row.kl, row.top1_agreement, row.cross_entropy))
                print(f"  {row.name:<42}", *figures, f"{row.parameters:,}", flush=True)


if __name__ == "__main__":
    run(main)
