"""The kinds of value that flags take, and the flags that several subcommands share."""

import math
import re
import shlex
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar, get_type_hints

import torch
from accelerate.utils.modeling import convert_file_size_to_int
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from ..calibration.documents import Text, read_text
from ..calibration.windows import needs_turns
from ..files import readable
from ..models.loading import load_config, usable_device
from ..models.source import Source, find_source
from ..output.record import Record
from ..pipeline.memory import Hardware
from ..pipeline.progress import Progress
from ..pipeline.ranks import all_ranks
from ..prompts.reading import Prompts, read_prompts
from ..prompts.record import Ending, marks_folder, seen_by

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
    add("--compute-dtype", choices=DTYPES, help="fp32 with 16-bit products, or a GPU's: as stored")
    add("--max-memory", type=memory_size, metavar="SIZE", help="such as 2GiB (the machine's)")
    add, about = parser.add_argument_group("for one job").add_argument, "its prompts or messages"
    add(
        "--prompts",
        nargs="+",
        action="extend",
        default=[],
        type=named_path,
        metavar="FILE",
        help=about,
    )
    add("--answer-tokens", type=positive, metavar="N", help="the most in an answer (128)")
    add("--stop", metavar="TEXT", help="ends an answer, as the model's own stop does")


def add_folder_flags(parser: ArgumentParser) -> None:
    """Of one that writes a model."""
    add = parser.add_argument
    add("--overwrite", action="store_true", help="replace a run of other settings")
    about = "put what the prompts begin with, and a hash of each, in the folder"
    add("--record-prompts", action="store_true", help=about)


def ending_of(flags: Namespace, record: Record | None = None) -> Ending:
    """By default that of the folder's job."""
    earlier = record.job.ending if record and record.job else Ending()
    if not flags.prompts and (flags.answer_tokens or flags.stop):
        raise ValueError("--answer-tokens and --stop are for --prompts")
    return Ending(flags.answer_tokens or earlier.answer_tokens, flags.stop or earlier.stop)


def prompts_of(
    flags: Namespace, tokenizer: PreTrainedTokenizerBase, source: Source, record: Record | None
) -> Prompts | None:
    if not flags.prompts:
        return None
    given = tokenizer, load_config(source), flags.text_field, Progress().say
    seen = seen_by(record.job if record else None)
    if seen.marks is None:
        Progress().say(
            f"{marks_folder()} does not say which prompts the model was fitted on, so only the "
            f"{seen.below:.1%} of any prompts that it cannot have seen count as held out"
        )
    return replace(read_prompts(flags.prompts, *given), seen=seen)


def command_line(flags: Namespace, first: str, **changed: str) -> str:
    """The flags that were given and that shape the model. Of a path, only the last part."""
    words = ["hyperexpert", flags.command, first]
    for name, value in (flags.given | changed).items():
        if name not in ("model", "folder", "out", "overwrite", "no_cache"):
            values = layers_of(flags) if name == "layers" else [] if value is True else value
            own = values if isinstance(values, list) else [values]
            words += [f"--{name.replace('_', '-')}", *(getattr(v, "name", str(v)) for v in own)]
    return readable(shlex.join([*words, "--out", "DIR"]))


def text_of(
    flags: Namespace, tokenizer: PreTrainedTokenizerBase, tokens: int, *, from_start: bool = False
) -> Text:
    field, say = flags.text_field, Progress().say
    return read_text(
        flags.text, tokenizer, tokens, text_field=field, from_start=from_start, say=say
    )


def say_how_text_is_set(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> None:
    if needs_turns(tokenizer, config) and all_ranks().is_first:
        Progress().say(
            "text is set as the model's own turn in a chat, since instruction-tuned models of this "
            "family are reported to collapse on bare text"
        )


def teacher_source(flags: Namespace, record: Record | None) -> Source:
    """By default at the commit that the folder was made from."""
    commit = record.commit if record and record.model == flags.teacher else None
    source = find_source(
        flags.teacher, flags.revision or (None if Path(flags.teacher).is_dir() else commit)
    )
    load_config(source)
    return source


def hardware_of(flags: Namespace, source: Source) -> Hardware:
    """A device that is not CUDA's is taken to share the host's memory."""
    device = usable_device(flags.device)
    stored = torch.float32 if device.type == "cpu" else load_config(source).dtype
    dtype = DTYPES.get(flags.compute_dtype) or stored
    gpu = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None
    itemsize = dtype.itemsize if isinstance(dtype, torch.dtype) else 4
    return Hardware(itemsize, getattr(flags, "max_memory", None), gpu)


def options_from(kind: type[T], flags: Namespace, **others: object) -> T:
    """A dataclass of options, with its own defaults for the flags that were not given."""
    given = {name: getattr(flags, name, None) for name in get_type_hints(kind)} | others
    if flags.prompts and flags.own_share is None:
        given["own_share"] = 0.0
    return kind(**{name: value for name, value in given.items() if value is not None})


def print_table(rows: list[list[str]]) -> None:
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        print(name.ljust(first), *(c.rjust(w + 1) for c, w in zip(cells, others, strict=True)))
