"""The `hyperexpert` command."""

import json
import re
import signal
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import Any, NoReturn

import torch
from accelerate.utils.modeling import convert_file_size_to_int
from transformers.utils import logging

from .card import summary
from .evaluation import DEFAULT_TOKENS, evaluate_folder
from .families import load_families
from .files import free_bytes, save_text
from .heal_job import heal_to_folder
from .job import shrink_to_folder
from .options import LEAST_TOKENS, HealOptions, Options
from .output import read_record
from .report import EVALUATION_HEADER, evaluation_rows, report_page
from .scripts import program
from .scripts.program import decimal, layer_list, named_path, positive

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def memory_size(text: str) -> int:
    try:
        if (size := convert_file_size_to_int(text)) > 0:
            return int(size)
    except ValueError:
        pass
    raise ArgumentTypeError(f"'{text}' is not a size such as 2GiB or 500MB")


def _add_shared_flags(parser: ArgumentParser, text: str) -> None:
    add = parser.add_argument
    add(
        "--text", nargs="+", action="extend", default=[], type=named_path, metavar="PATH", help=text
    )
    add("--device", default="cpu", help="where the models run, such as cuda (%(default)s)")
    add("--compute-dtype", choices=DTYPES, help="fp32 on a CPU, and elsewhere the checkpoint's")
    add("--family", type=named_path, metavar="FILE", help="JSON that describes more families")


def _add_again_flags(parser: ArgumentParser) -> None:
    again = parser.add_mutually_exclusive_group().add_argument
    again("--resume", action="store_true", help="go on with an unfinished run, as by default")
    again("--overwrite", action="store_true", help="replace a run of other settings")


def _add_shrink_flags(parser: ArgumentParser) -> None:
    add, size = parser.add_argument, parser.add_mutually_exclusive_group(required=True).add_argument
    add("model", metavar="MODEL", help="a name on the hub, or a folder")
    add("--out", required=True, type=named_path, metavar="DIR", help="the model folder to write")
    size("--keep", type=float, metavar="SHARE", help="of the chosen blocks' parameters")
    size("--max-kl", type=float, metavar="NATS", help="the smallest model within this held-out KL")
    add("--layers", nargs="+", type=layer_list, metavar="N", help="as 11-18 or 0,3 (all)")
    add("--portable", action="store_true", help="a stock checkpoint: even widths, no generator")
    _add_shared_flags(parser, "files or folders of text or JSONL (the teacher writes its own)")
    add("--own-share", type=float, metavar="SHARE", help="the teacher's text beside --text (0.25)")
    add("--tokens", type=positive, help="to fit on (128 a neuron, up to 65,536 or 131,072)")
    add("--passes", type=float, help="of training over them; 0 only refits (2)")
    add("--heal", type=positive, metavar="TOKENS", help="then heal it on so many (none)")
    add("--generator", type=float, metavar="SHARE", help="of each layer (what it earns)")
    add("--seed", type=decimal, help="for the text and the training (0)")
    add("--max-memory", type=memory_size, metavar="SIZE", help="such as 2GiB (the machine's)")
    _add_again_flags(parser)
    parser.set_defaults(action=_shrink)


def _add_heal_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=named_path, metavar="DIR", help="a folder that shrink or heal wrote")
    add("--teacher", required=True, metavar="MODEL", help="the model that it came from")
    add("--tokens", required=True, type=positive, help="of text to train on")
    add("--out", required=True, type=named_path, metavar="DIR2", help="the model folder to write")
    _add_shared_flags(parser, "files or folders of text or JSONL (the teacher writes its own)")
    add(
        "--own-share", type=float, metavar="SHARE", help="the teacher's beside --text (%(default)s)"
    )
    add("--passes", type=positive, help="over each round of the text (%(default)s)")
    add("--lr", type=float, help="the peak rate, relative to each tensor's RMS (%(default)s)")
    add("--batch", type=positive, help="tokens in a step, over all processes (%(default)s)")
    add("--seed", type=decimal, help="for the text and its order (%(default)s)")
    _add_again_flags(parser)
    parser.set_defaults(action=_heal, **asdict(HealOptions()))


def _add_evaluate_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=named_path, metavar="DIR", help="a model folder")
    add("--teacher", required=True, metavar="MODEL", help="the model that it came from")
    _add_shared_flags(parser, "files or folders of text or JSONL (the teacher writes new text)")
    add("--tokens", type=positive, default=DEFAULT_TOKENS, help="spread over it (%(default)s)")
    add("--context", type=positive, help="tokens in a window (512, or the model's limit)")
    add("--max-memory", type=memory_size, metavar="SIZE", help="such as 2GiB (the machine's)")
    add("--baselines", action="store_true", help="add simpler ways to the same size")
    add("--json", action="store_true", help="print JSON in place of a table")
    add("--report", type=named_path, metavar="FILE", help="with --baselines, DIR/report.html")
    parser.set_defaults(action=_evaluate)


def _shared(flags: Namespace) -> dict[str, Any]:
    dtype = DTYPES.get(flags.compute_dtype)
    return {"text": flags.text, "device": flags.device, "compute_dtype": dtype}


def _shrink(flags: Namespace) -> None:
    flags.layers = flags.layers and [layer for group in flags.layers for layer in group]
    given = {field.name: getattr(flags, field.name) for field in fields(Options)}
    options = Options(**{name: value for name, value in given.items() if value is not None})
    limits = {"max_memory": flags.max_memory, "overwrite": flags.overwrite}
    if flags.heal:
        if flags.heal < LEAST_TOKENS:
            raise ValueError(f"--heal must be at least {LEAST_TOKENS}, but is {flags.heal}")
        limits["heal"] = HealOptions(flags.heal, options.own_share, seed=options.seed)
    if record := shrink_to_folder(flags.model, flags.out, options, **_shared(flags), **limits):
        print(*summary(record), f"Report: {flags.out / 'report.html'}", sep="\n")


def _heal(flags: Namespace) -> None:
    options = HealOptions(**{f.name: getattr(flags, f.name) for f in fields(HealOptions)})
    places = flags.folder, flags.teacher, flags.out
    if record := heal_to_folder(*places, options, **_shared(flags), overwrite=flags.overwrite):
        print(*summary(record), f"Report: {flags.out / 'report.html'}", sep="\n")


def _evaluate(flags: Namespace) -> None:
    record, page = read_record(flags.folder), flags.report
    if page is None and flags.baselines and record:
        page = flags.folder / "report.html"
    if page:
        free_bytes(page.parent)
    sizes = {"tokens": flags.tokens, "context": flags.context, "baselines": flags.baselines}
    sizes["max_memory"] = flags.max_memory
    evaluation = evaluate_folder(flags.folder, flags.teacher, **_shared(flags), **sizes)
    if flags.json:
        print(json.dumps(evaluation, indent=2))
    else:
        print(f"In nats, over {evaluation['tokens']:,} tokens of {evaluation['text']}:")
        _print_table([EVALUATION_HEADER, *evaluation_rows(evaluation)])
    if page:
        page.parent.mkdir(parents=True, exist_ok=True)
        save_text(page, report_page(record, evaluation))


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        print(name.ljust(first), *(c.rjust(w + 1) for c, w in zip(cells, others, strict=True)))


def main(argv: list[str] | None = None) -> None:
    parser = ArgumentParser("hyperexpert", description="Shrinks language models.")
    add = parser.add_subparsers(required=True, metavar="COMMAND").add_parser
    _add_shrink_flags(add("shrink", help="write a smaller model, from a model's name"))
    _add_heal_flags(add("heal", help="train a shrunk model towards its teacher"))
    _add_evaluate_flags(add("evaluate", help="compare a model with its teacher"))
    flags = parser.parse_args(argv)
    logging.disable_progress_bar()
    if flags.family:
        load_families(flags.family)
    try:
        flags.action(flags)
    except ValueError as error:  # The package names options, as `max_kl`.
        raise ValueError(re.sub(r"`(\w+)`", lambda m: _flag(m, flags), str(error))) from error


def _flag(option: re.Match[str], flags: Namespace) -> str:
    return "--" + option[1].replace("_", "-") if option[1] in flags else option[0]


def run() -> NoReturn:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    program.run(main)
