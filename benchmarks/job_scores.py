"""Counts the right answers of models on a test file of job_prompts.py, in transformers."""

import json
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from hyperexpert.calibration.records import prompt_of
from hyperexpert.calibration.sampling import Style
from hyperexpert.calibration.windows import tokenize
from hyperexpert.calibration.writing import Writer
from hyperexpert.cli.main import run
from hyperexpert.models.loading import load_model
from hyperexpert.models.running import running
from hyperexpert.pipeline.progress import Progress
from hyperexpert.pipeline.workspace import Workspace
from transformers import AutoTokenizer, PreTrainedTokenizerBase

ANSWER_TOKENS = 40


def read_test(path: Path, tokenizer: PreTrainedTokenizerBase) -> list[tuple[list[int], str]]:
    """Each prompt's ids, and its right answer."""
    records = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    return [(tokenize(tokenizer, prompt_of(r, tokenizer, None)[0]), r["right"]) for r in records]


def is_right(answer: str, right: str) -> bool:
    return answer.strip().split("\n")[0].strip() == right


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("test", type=Path)
    parser.add_argument("models", nargs="+")
    flags = parser.parse_args(argv)
    for name in flags.models:
        model, tokenizer = load_model(name), AutoTokenizer.from_pretrained(name)
        prompts, wanted = zip(*read_test(flags.test, tokenizer), strict=True)
        with running(model):
            writer = Writer(model, tokenizer, 0, Workspace(Progress(quiet=True)))
            style = Style(writer.longest, ANSWER_TOKENS, stops=writer.stops, stop_text="\n")
            written = [e.ids[e.answer :] for e in writer.continued("answers", prompts, style)]
        answers = tokenizer.batch_decode(
            written, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        print(f"{name}: {sum(map(is_right, answers, wanted))} of {len(wanted)} right", flush=True)


if __name__ == "__main__":
    run(main)
