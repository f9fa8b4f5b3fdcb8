"""`hyperexpert chat`: a turn from each line of standard input, and answers on standard output."""

import json
import secrets
import signal
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path

from jinja2 import TemplateError
from transformers import GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME

from .. import _engine
from ..calibration.documents import checked
from ..calibration.windows import start_tokens
from ..engine.conversation import Conversation, Sampling, TooLongError
from ..models.loading import load_config, load_tokenizer
from ..models.source import ADAPTER_CONFIG, Source, find_source
from ..pipeline.progress import Progress
from .flags import decimal, named_path, non_negative_real, positive

SUMMARY = "talk to a model, or to one with an adapter"
TOP_K = 50  # transformers' default.


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the hub, or a model's or an adapter's folder")
    add("--adapter", type=named_path, metavar="DIR", help="a LoRA, of ours or of peft's")
    add(
        "--weights",
        choices=("stored", "int8"),
        default="stored",
        help="how matrices are held (%(default)s)",
    )
    add(
        "--dtype",
        choices=("fp32", "bf16"),
        help="to compute in (bf16 if the checkpoint is, else fp32)",
    )
    add("--temperature", type=non_negative_real, metavar="T", help="0 is greedy (the model's own)")
    add("--seed", type=decimal, help="for sampling (a new one each time)")
    add("--system", metavar="TEXT", help="the system prompt (the template's own)")
    add(
        "--answer-tokens",
        type=positive,
        default=1024,
        metavar="N",
        help="the most in an answer (%(default)s)",
    )
    add("--revision", help="of a model on the hub: a branch, a tag or a commit")
    parser.set_defaults(family=None)


def run(flags: Namespace) -> None:
    source, adapter = _model_and_adapter(flags)
    _engine.check_decoder_config(source.folder)
    tokenizer, say = load_tokenizer(source), Progress().say
    start = list[int]()
    if not tokenizer.chat_template:
        if flags.system:
            raise ValueError(f"{source} has no chat template, so it takes no `system`")
        say(f"{source} has no chat template, so it continues each line as plain text")
        start = start_tokens(tokenizer, load_config(source))
    source.safetensors()
    seed = secrets.randbits(64) if flags.seed is None else flags.seed % 2**64
    in_bf16 = flags.dtype == "bf16" if flags.dtype else None
    decoder = _engine.Decoder(source.folder, adapter, flags.weights == "int8", in_bf16, seed)
    talk = Conversation(decoder, tokenizer, _sampling(flags, source), start, flags.system, say)
    for line in _lines():
        try:
            _answer(talk, line)
        except TemplateError as error:
            raise ValueError(f"the chat template of {source} refuses the turn: {error}") from error
        except TooLongError as error:
            if not sys.stdin.isatty():
                raise
            say(str(error))


def _model_and_adapter(flags: Namespace) -> tuple[Source, Path | None]:
    """An adapter's folder names its model."""
    source = find_source(flags.model, flags.revision, takes_adapter=True)
    if flags.adapter and not (flags.adapter / ADAPTER_CONFIG).exists():
        raise ValueError(f"`adapter` is {flags.adapter}, which holds no {ADAPTER_CONFIG}")
    config = source.folder / ADAPTER_CONFIG
    if (source.folder / "config.json").exists() or not config.exists():
        return source, flags.adapter
    base = json.loads(config.read_bytes()).get("base_model_name_or_path")
    if flags.adapter or source.commit or not base:
        raise ValueError(
            f"{source} is an adapter: name its model, and give its folder as `adapter`"
        )
    return find_source(base, takes_adapter=True), source.folder


def _sampling(flags: Namespace, source: Source) -> Sampling:
    """As transformers samples from this model."""
    has_own = (source.folder / GENERATION_CONFIG_NAME).exists()
    own = GenerationConfig.from_pretrained(source.folder) if has_own else GenerationConfig()
    temperature = flags.temperature
    if temperature is None:
        temperature = (1 if own.temperature is None else own.temperature) if own.do_sample else 0
    top_k = TOP_K if own.top_k is None else own.top_k
    return Sampling(flags.answer_tokens, temperature, top_k, own.top_p or 1)


def _lines() -> Iterator[str]:
    """Those that are not blank. At a terminal, it asks for each on standard error."""
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            break
        if (turn := line.removeprefix("\ufeff").rstrip("\r\n")).strip():
            yield checked(turn)
    if sys.stdin.isatty():
        print(file=sys.stderr)


def _answer(talk: Conversation, line: str) -> None:
    """At a terminal, Ctrl-C ends the answer and not the conversation."""
    interrupts = list[int]()

    def write(piece: str) -> bool:
        print(piece, end="", flush=True)
        return not interrupts

    if not sys.stdin.isatty():
        return talk.answer(line, write)
    before = signal.signal(signal.SIGINT, lambda number, _frame: interrupts.append(number))
    try:
        talk.answer(line, write)
    finally:
        signal.signal(signal.SIGINT, before)
