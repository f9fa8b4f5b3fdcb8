"""Parses the command line, and reports a failure in words."""

import re
import signal
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from logging import getLogger
from typing import NoReturn

from safetensors import SafetensorError
from transformers.utils import logging

from ..pipeline.memory import keep_freed_memory, use_huge_pages
from ..runtime.families import load_families
from . import capture, chat, distill, evaluate, heal, plan, shrink, tokenize

SUBCOMMANDS = {
    "plan": plan,
    "shrink": shrink,
    "heal": heal,
    "distill": distill,
    "evaluate": evaluate,
    "capture": capture,
    "tokenize": tokenize,
    "chat": chat,
}


def main(argv: list[str] | None = None) -> None:
    parser = ArgumentParser("hyperexpert", description="Shrinks language models.")
    subparsers = parser.add_subparsers(required=True, dest="command", metavar="COMMAND")
    for name, module in SUBCOMMANDS.items():
        module.add_flags(subparsers.add_parser(name, help=module.SUMMARY))
    flags = parser.parse_args(argv)
    default = subparsers.choices[flags.command].get_default
    flags.given = {k: v for k, v in vars(flags).items() if k != "command" and v != default(k)}
    logging.disable_progress_bar()
    getLogger("accelerate.big_modeling").setLevel("ERROR")  # It warns that layers are offloaded.
    if not getattr(flags, "max_memory", True):
        keep_freed_memory()
        use_huge_pages()
    if flags.family:
        load_families(flags.family)
    try:
        SUBCOMMANDS[flags.command].run(flags)
    except ValueError as error:  # The package names options, as `max_kl`.
        raise ValueError(re.sub(r"`(\w+)`", lambda m: _flag(m, flags), str(error))) from error


def _flag(option: re.Match[str], flags: Namespace) -> str:
    return "--" + option[1].replace("_", "-") if option[1] in flags else option[0]


def run(program: Callable[[], None] = main) -> NoReturn:
    """With no traceback for a failure that the user can mend."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        program()
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        sys.exit(f"error: {error}")
    except MemoryError as error:
        sys.exit(f"error: out of memory. {error}".strip())
    except KeyboardInterrupt:
        sys.exit("interrupted")
    sys.exit(0)
