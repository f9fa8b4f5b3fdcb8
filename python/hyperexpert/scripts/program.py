"""What the programs here share: flags and error reporting."""

import math
import re
import sys
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from safetensors import SafetensorError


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


def teacher_parser(description: str | None, batch: int) -> ArgumentParser:
    """The flags of a program that runs a Hugging Face model over a text."""
    parser = ArgumentParser(description=description)
    add = parser.add_argument
    add("--model", required=True, metavar="NAME", help="a name on the hub, or a folder")
    add("--text", required=True, type=named_path, metavar="PATH", help="text, JSONL or a folder")
    add("--whole-text", action="store_true", help="use all the text, holding nothing out")
    add("--context", type=positive, help="tokens in a sequence (512, or the model's limit)")
    add("--batch", type=positive, default=batch, help="sequences in a pass (%(default)s)")
    add("--device", default="cpu", help="where the model runs, such as cuda (%(default)s)")
    add("--family", type=named_path, metavar="FILE", help="JSON that describes more families")
    return parser


def run(main: Callable[[], None]) -> NoReturn:
    """Runs a program, and reports a failure on stderr with no traceback."""
    try:
        main()
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        sys.exit(f"error: {error}")
    except MemoryError as error:
        sys.exit(f"error: out of memory. {error}".strip())
    except KeyboardInterrupt:
        sys.exit("interrupted")
    sys.exit(0)
