"""The kinds of value that flags take, and the flags that several subcommands share."""

import math
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from pathlib import Path
from typing import TypeVar, get_type_hints

import torch
from accelerate.utils.modeling import convert_file_size_to_int
from transformers import PreTrainedTokenizerBase

from ..calibration.documents import Text, read_text
from ..models.loading import load_config, usable_device
from ..models.source import Source, find_source
from ..output.record import Record
from ..pipeline.progress import Progress

T = TypeVar("T")

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def decimal(text: str) -> int:
    try:
        return int(text, 10)
    except ValueError:
        raise ArgumentTypeError(f"'{text}' is not a whole number in plain digits") from None


def positive(text: str) -> int:
    if decimal(text) < 1:
        raise ArgumentTypeError(f"{text} is not positive")
    return decimal(text)


def non_negative_real(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ArgumentTypeError(f"{text} is not a finite number of 0 or more")
    return float(text)


def layer_list(text: str) -> list[int]:
    """As 3, or 0,2, or 0,11-18."""
    items, layers = [item.strip() for item in text.strip(",").split(",")], list[int]()
    for item in items:
        if len(items) > 1 and re.match(r"0\d", item):
            raise ArgumentTypeError(
                f"'{item}' in '{text}' has a leading zero: a comma parts layers, not thousands"
            )
        ends = re.fullmatch(r"(\d+)-(\d{1,4})", item)
        first, last = map(decimal, ends.groups() if ends else (item, item))
        if last < first:
            raise ArgumentTypeError(f"the range {item} runs backwards")
        layers += range(first, last + 1)
    return layers


def named_path(text: str) -> Path:
    """Path("") would be the current folder."""
    if not text:
        raise ArgumentTypeError("the name is empty, as from a shell variable that is not set")
    return Path(text)


def memory_size(text: str) -> int:
    with suppress(ValueError, OverflowError):
        if (size := convert_file_size_to_int(text)) > 0:
            return int(size)
    raise ArgumentTypeError(f"'{text}' is not a size such as 2GiB or 500MB")


def add_layers(parser: ArgumentParser, which: str) -> None:
    about = f"{which}, as 11-18 or 0,3 (all)"
    parser.add_argument("--layers", nargs="+", type=layer_list, metavar="N", help=about)


def layers_of(flags: Namespace) -> list[int] | None:
    return sorted({layer for group in flags.layers for layer in group}) if flags.layers else None


def add_model_flags(parser: ArgumentParser, without_text: str) -> None:
    """Of a command that runs a model over a text."""
    add, about = parser.add_argument, f"files or folders of text or records ({without_text})"
    add("--text", nargs="+", action="extend", default=[], type=named_path, help=about)
    add("--text-field", metavar="NAME", help="the field of each record that has its text or chat")
    add("--revision", help="of a teacher on the hub: a branch, a tag or a commit")
    add("--device", default="cpu", help="where the models run, such as cuda (%(default)s)")
    add("--family", type=named_path, metavar="FILE", help="JSON that describes more families")


def add_job_flags(parser: ArgumentParser, without_text: str) -> None:
    """Of one that compares two models."""
    add_model_flags(parser, without_text)
    add = parser.add_argument
    add("--compute-dtype", choices=DTYPES, help="fp32 on a CPU, and elsewhere the checkpoint's")
    add("--max-memory", type=memory_size, metavar="SIZE", help="such as 2GiB (the machine's)")


def text_of(
    flags: Namespace, tokenizer: PreTrainedTokenizerBase, tokens: int, *, from_start: bool = False
) -> Text:
    field, say = flags.text_field, Progress().say
    return read_text(
        flags.text, tokenizer, tokens, text_field=field, from_start=from_start, say=say
    )


def teacher_source(flags: Namespace, record: Record | None) -> Source:
    """By default at the commit that the folder was made from."""
    commit = record.commit if record and record.model == flags.teacher else None
    source = find_source(
        flags.teacher, flags.revision or (None if Path(flags.teacher).is_dir() else commit)
    )
    load_config(source)
    return source


def bytes_per_weight(flags: Namespace) -> int:
    """In the host's memory, so 0 if the models go to a GPU."""
    on_cpu = usable_device(flags.device).type == "cpu"
    return DTYPES[flags.compute_dtype or "fp32"].itemsize * on_cpu


def options_from(kind: type[T], flags: Namespace) -> T:
    """A dataclass of options, with its own defaults for the flags that were not given."""
    given = {name: getattr(flags, name) for name in get_type_hints(kind)}
    return kind(**{name: value for name, value in given.items() if value is not None})
