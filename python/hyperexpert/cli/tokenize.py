"""`hyperexpert tokenize`: writes the ids, bounds and targets that C++ trains on."""

import sys
from argparse import ArgumentParser, Namespace

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from ..calibration.windows import context_for, token_sequences
from ..files import check_room, check_utf8, readable
from ..models.loading import load_config, load_tokenizer
from ..models.source import find_source
from ..pipeline.progress import Progress
from ..prompts.tuning import TuningExamples, holds_examples, read_answered
from .flags import named_path, positive, text_of

SUMMARY = "turn text or chats into the token ids that C++ trains on"
LONGEST_CHAT = 2048


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the hub, or a folder")
    either = parser.add_mutually_exclusive_group(required=True)
    for name, about in (
        ("--text", "files or folders of text or records: every token is a target"),
        ("--prompts", "chats, or prompts with their answers: only the answers are targets"),
    ):
        either.add_argument(
            name, nargs="+", action="extend", type=named_path, metavar="FILE", help=about
        )
    add("--out", required=True, type=named_path, metavar="FILE", help="the file to write")
    add("--text-field", metavar="NAME", help="the field of each record that has its text or chat")
    add(
        "--context",
        type=positive,
        help=f"the most tokens in an example (512; {LONGEST_CHAT} with --prompts)",
    )
    add("--revision", help="of a model on the hub: a branch, a tag or a commit")
    add("--family", type=named_path, metavar="FILE", help="JSON that describes more families")
    add("--overwrite", action="store_true", help="replace a file that this command did not write")


def run(flags: Namespace) -> None:
    out = flags.out
    check_utf8(out)
    if out.is_dir():
        raise ValueError(f"{out} is a folder, but `out` names a file")
    if any(out.resolve() == path.resolve() for path in flags.text or flags.prompts):
        raise ValueError(f"{out} is an input: choose another `out`")
    if out.exists() and not (flags.overwrite or holds_examples(out)):
        raise ValueError(f"{out} is there already: choose another `out`, or use `overwrite`")
    check_room(out.parent, 0)
    source = find_source(flags.model, flags.revision, takes_adapter=True)
    config, tokenizer = load_config(source), load_tokenizer(source)
    examples = (_of_text if flags.text else _of_prompts)(flags, tokenizer, config)
    if (largest := max(examples.ids)) >= config.vocab_size:
        raise ValueError(f"token {largest} is past the model's {config.vocab_size} tokens")
    out.parent.mkdir(parents=True, exist_ok=True)
    examples.save(out)
    counts = (
        f"{len(examples):,} examples, {len(examples.ids):,} tokens, {examples.scored:,} targets"
    )
    print(f"wrote {readable(out)}: {counts}")


def _of_text(
    flags: Namespace, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig
) -> TuningExamples:
    documents = text_of(flags, tokenizer, sys.maxsize, from_start=True).documents()
    windows, last = token_sequences(documents, tokenizer, config, flags.context)
    examples = TuningExamples()
    for ids in (window.tolist() for window in (*windows, last) if len(window) > 1):
        examples.add(ids, ids)
    if not examples:
        raise ValueError(f"too little text: {len(last)} tokens, where an example needs 2")
    return examples


def _of_prompts(
    flags: Namespace, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig
) -> TuningExamples:
    usual = min(LONGEST_CHAT, getattr(config, "max_position_embeddings", None) or LONGEST_CHAT)
    context = context_for(config, flags.context or usual)
    return read_answered(
        flags.prompts, tokenizer, config, context, flags.text_field, Progress().say
    )
