"""`hyperexpert shrink`: from a model's name to a model folder."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from .activations import Store
from .card import model_card
from .files import save_text
from .options import HealOptions, Options
from .output import Output, read_record
from .progress import Progress
from .ranks import everyone, joined
from .report import report_page
from .residence import is_on_disk
from .room import ON_DISK, Room, room_to_shrink
from .shrinking import Record, Workspace, check_size, chosen_layers, shrink_model
from .stages import check_memory, heal_model
from .streaming import save_by_layer, scratch_folder
from .teacher import fingerprint, load_config, load_model, skeleton, usable_device
from .text import read_documents


def documents_in(paths: Sequence[Path], tokenizer: PreTrainedTokenizerBase) -> list[str]:
    documents = read_documents(paths, tokenizer)
    if paths and not any(document.strip() for document in documents):
        raise ValueError(f"there is no text in {', '.join(map(str, paths))}")
    return documents


def text_hash(documents: Sequence[str]) -> str | None:
    return hashlib.sha256(json.dumps(documents).encode()).hexdigest()[:16] if documents else None


def public_name(name: str) -> str:
    """A folder's own name, without the path to it."""
    return Path(name).resolve().name if Path(name).is_dir() else name


def write_model(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, record: Record, folder: Path
) -> None:
    if is_on_disk(model):
        save_by_layer(model, folder)
    else:
        model.save_pretrained(folder, max_shard_size="1GB")
    tokenizer.save_pretrained(folder)
    save_text(folder / "README.md", model_card(record))
    save_text(folder / "report.html", report_page(record))


def _room(
    name: str,
    options: Options,
    heal: HealOptions | None,
    itemsize: int,
    max_memory: int | None,
    out: Path,
) -> Room:
    shapes = skeleton(name)
    check_size(shapes, options)
    room = room_to_shrink(shapes, options, itemsize, max_memory, out)
    if heal and room.on_disk:
        raise ValueError(f"{ON_DISK}, but `heal` needs it whole: shrink it without")
    if heal:
        check_memory(shapes, options.layers or (), options.keep or 1, itemsize, max_memory)
    return room


def shrink_to_folder(
    name: str,
    out: Path,
    options: Options,
    *,
    text: Sequence[Path] = (),
    device: str = "cpu",
    compute_dtype: torch.dtype | None = None,
    max_memory: int | None = None,
    overwrite: bool = False,
    heal: HealOptions | None = None,
) -> Record | None:
    """All that can be refused without the teacher's weights is refused before they are fetched.
    Under torchrun only the first process returns the record."""
    config, kind = load_config(name), usable_device(device)
    if hasattr(config, "hyperexpert"):
        raise ValueError(f"{name} has been shrunk already: start again from its teacher")
    if out.resolve() == Path(name).resolve():
        raise ValueError(f"--out is the teacher's own folder, {out}: choose another")
    options = replace(options, layers=chosen_layers(config, options))
    with ExitStack() as stack:
        target, team = stack.enter_context(joined(kind)), everyone()
        output, progress = Output(out, team, overwrite=overwrite), Progress(quiet=not team.is_first)
        settings = asdict(options) | {"compute_dtype": compute_dtype and str(compute_dtype)}
        settings["heal"] = heal and heal.tokens
        output.check(settings)
        tokenizer = AutoTokenizer.from_pretrained(name)
        documents = documents_in(text, tokenizer)
        settings["text"] = text_hash(documents)
        output.check(settings)
        itemsize = (compute_dtype or torch.float32).itemsize if kind.type == "cpu" else 0
        room = team.from_first(partial(_room, name, options, heal, itemsize, max_memory, out))

        stack.enter_context(output.locked())
        own = out if team.is_first else Path(stack.enter_context(TemporaryDirectory()))
        offload = stack.enter_context(scratch_folder(own / ".weights"))
        model = load_model(name, target, offload=offload if room.on_disk else None)
        settings["teacher"] = fingerprint(model)
        if output.check(settings):
            progress.say(f"{out} was finished earlier")
            return read_record(out) if team.is_first else None
        if output.begin(settings):
            progress.say(f"resuming the run in {out}")
        if room.on_disk:
            progress.say(ON_DISK)
        store = Store(room.activations, output.work if team.is_first else own)
        space = Workspace(store, progress, output.remember, team)
        record: Record = {"model": public_name(name), "teacher_parameters": model.num_parameters()}
        record |= shrink_model(model, tokenizer, documents, options, space, compute_dtype)
        record |= {"parameters": model.num_parameters(), "on_hub": not Path(name).is_dir()}
        if heal and record["parameters"] < record["teacher_parameters"]:
            given = model, load_model(name, target), tokenizer, documents, record
            record = heal_model(*given, heal, output, progress, compute_dtype)
        output.finish(partial(write_model, model, tokenizer, record), record)
    return record if team.is_first else None
