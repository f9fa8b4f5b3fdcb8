"""`hyperexpert distill`: tokenizes a text, and has the engine turn a model's blocks into
hyper-experts."""

import sys
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .. import _engine
from ..calibration.windows import token_sequences
from ..distilling.model import Result, distill_model
from ..files import readable
from ..models.loading import load_config, load_tokenizer, usable_device
from ..models.source import Source, find_source
from ..output.card import distilled_card
from ..runtime.hyper_expert import atomic_path
from . import flags as kinds
from .flags import decimal, named_path, positive
from .run import check_out_differs

SUMMARY = "replace a model's blocks by hyper-experts, one layer in memory at a time"
AS_GIVEN = "keep c r b top_k normalize steps batch lr seed lean multiple buffer_mib exact"


def non_negative(text: str) -> int:
    return 0 if decimal(text) == 0 else positive(text)


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the hub, or a folder")
    add("--out", required=True, type=named_path, metavar="DIR", help="the model folder to write")
    add("--keep", type=float, metavar="SHARE", help="each expert's share of its block's size")
    kinds.add_layers(parser, "those to replace")
    kinds.add_model_flags(parser, "required, or --ids")
    add("--ids", type=named_path, metavar="FILE", help="token ids, as .npy or safetensors")
    add("--save-ids", type=named_path, metavar="FILE", help="a new .npy file, for the C++ program")
    add("--tokens", type=positive, help="the most of --text to use, from all over it (all)")
    add("--context", type=positive, help="tokens in a window of --text (512, or the model's limit)")
    add("--overwrite", action="store_true", help="replace a run of other settings")
    add = parser.add_argument_group("the experts").add_argument
    add("--c", type=positive, help="the number of codes")
    add("--r", type=positive, help="the rank of each code")
    add("--b", type=non_negative, help="the width of the dense base")
    add("--top-k", type=positive, metavar="K", help="the codes that a token uses (all)")
    add("--form", choices=("gated", "reference"), help="of the generator (gated)")
    add("--normalize", action=BooleanOptionalAction, help="each token, inside the expert (on)")
    add("--multiple", type=positive, help="of the sizes that --keep chooses; 8 suits a GPU (1)")
    add = parser.add_argument_group("their training").add_argument
    add("--steps", type=positive, help="for each layer (two passes over the text)")
    add("--batch", type=positive, help="tokens in a step (512)")
    add("--lr", type=float, help="the peak rate, as with a cache")
    add("--seed", type=non_negative, help="for the weights and the order (0)")
    add("--dtype", choices=("fp32", "bf16"), help="to compute in (fp32; bf16 on a GPU)")
    add("--lean", action="store_true", help="with bf16, train in 8 bytes a parameter, not 16")
    add("--exact", action="store_true", help="do not round the factors of large fp32 products")
    add("--buffer-mib", type=positive, metavar="N", help="the buffer that mixes tokens (128)")
    add("--stream-mib", type=non_negative, metavar="N", help="more hidden states go to disk")
    add("--checkpoint-every", type=non_negative, metavar="N", help="steps, within a layer (1000)")


def run(flags: Namespace) -> None:
    if bool(flags.text) == bool(flags.ids):
        raise ValueError("give either --text or --ids to train on")
    if flags.ids and (flags.tokens or flags.context or flags.text_field):
        raise ValueError("--tokens, --context and --text-field are for --text")
    options, device = _options(flags), usable_device(flags.device)
    source = find_source(flags.model, flags.revision)
    load_config(source)
    check_out_differs(flags, model=source)
    ids = _tokenized(flags, source) if flags.text else None
    source.safetensors()  # Fetches them.
    if ids is None:
        ids = _engine.read_ids(flags.ids, source.folder)
    if flags.save_ids:
        _save(flags.save_ids, ids)

    def card(result: Result) -> dict[str, str]:
        return distilled_card(source, result["summary"].splitlines())

    result = distill_model(source.folder, ids, flags.out, options, device, flags.dtype, card)
    print(result["summary"], readable(f"Report: {flags.out / 'report.html'}"), sep="\n")


def _options(flags: Namespace) -> _engine.DistillModelOptions:
    """The engine has the defaults."""
    job = {"overwrite": flags.overwrite, "checkpoint_every": flags.checkpoint_every}
    job["memory"] = flags.stream_mib and flags.stream_mib * 2**20
    given = {name: getattr(flags, name) for name in AS_GIVEN.split()}
    given["form"] = flags.form and _engine.GeneratorForm[flags.form]
    given["layers"] = kinds.layers_of(flags)
    for name, value in (given | job | {"layers": max(map(abs, given["layers"] or [0]))}).items():
        if isinstance(value, int) and value > sys.maxsize:
            raise ValueError(f"`{name}` is too large: {value}")
    given["job"] = _engine.JobOptions(**{k: v for k, v in job.items() if v is not None})
    return _engine.DistillModelOptions(**{k: v for k, v in given.items() if v is not None})


def _tokenized(flags: Namespace, source: Source) -> NDArray[np.int32]:
    tokenizer, config = load_tokenizer(source), load_config(source)
    documents = kinds.text_of(flags, tokenizer, flags.tokens or sys.maxsize).documents()
    kinds.say_how_text_is_set(tokenizer, config)
    given = documents, tokenizer, config, flags.context, flags.tokens
    windows, rest = token_sequences(*given, spread=True)
    if len(windows) < 2:
        raise ValueError(
            f"too little text: {windows.numel() + len(rest)} tokens, where distilling needs two "
            f"windows of {windows.shape[1]}. Give more, or a smaller `context`"
        )
    return windows.numpy().astype(np.int32)


def _save(path: Path, ids: NDArray[np.int32]) -> None:
    """A run that resumes finds its own."""
    if not path.exists():
        with atomic_path(path) as partial, partial.open("wb") as file:
            np.save(file, ids)
    elif not np.array_equal(np.load(path), ids):
        raise ValueError(f"{path} holds other ids: choose a new name for --save-ids")
