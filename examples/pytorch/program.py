"""What the programs here share: flags and error reporting."""

import sys
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from safetensors import SafetensorError


def positive(text: str) -> int:
    if int(text) < 1:
        raise ArgumentTypeError(f"{text} is not positive")
    return int(text)


def teacher_parser(description: str | None, batch: int) -> ArgumentParser:
    """The flags of a program that runs a Hugging Face model over a text."""
    parser = ArgumentParser(description=description)
    add = parser.add_argument
    add("--model", required=True, metavar="NAME", help="a name on the hub, or a folder")
    add("--text", required=True, type=Path, metavar="FILE", help="UTF-8 text")
    add("--whole-text", action="store_true", help="use all the text, holding nothing out")
    add("--context", type=positive, help="tokens in a sequence (512, or the model's limit)")
    add("--batch", type=positive, default=batch, help="sequences in a pass (%(default)s)")
    add("--device", default="cpu", help="where the model runs, such as cuda (%(default)s)")
    return parser


def run(main: Callable[[], None]) -> NoReturn:
    """Runs a program, and reports a failure on stderr with no traceback."""
    try:
        main()
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("interrupted")
    sys.exit(0)
