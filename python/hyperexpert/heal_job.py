"""`hyperexpert heal`: from a model folder to a better one."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
from transformers import AutoTokenizer

from .card import Record, total
from .evaluation import check_teacher
from .job import documents_in, text_hash, write_model
from .options import HealOptions
from .output import RECORD, Output, read_record
from .progress import Progress
from .ranks import everyone, joined
from .stages import check_memory, heal_model
from .teacher import fingerprint, load_config, load_model, usable_device


def heal_to_folder(
    folder: Path,
    teacher_name: str,
    out: Path,
    options: HealOptions,
    *,
    text: Sequence[Path] = (),
    device: str = "cpu",
    compute_dtype: torch.dtype | None = None,
    overwrite: bool = False,
) -> Record | None:
    """Under torchrun only the first process touches `out`, and only it returns the record."""
    load_config(folder)
    record = read_record(folder)
    if not record.keys() >= {"teacher", "layers", "options"}:
        raise ValueError(
            f"{folder} was not written by hyperexpert shrink: it has no {RECORD} that names its "
            "teacher and its layers"
        )
    load_config(teacher_name)
    for whose, path in {"model": folder, "teacher": Path(teacher_name)}.items():
        if out.resolve() == path.resolve():
            raise ValueError(f"--out is the {whose}'s own folder, {out}: choose another")
    record = {k: v for k, v in record.items() if k not in ("format_version", "settings", "files")}
    tokenizer = AutoTokenizer.from_pretrained(teacher_name)
    documents = documents_in(text, tokenizer)
    settings = asdict(options) | {"compute_dtype": compute_dtype and str(compute_dtype)}
    settings |= {"text": text_hash(documents), "input": text_hash([json.dumps(record)])}
    kind = usable_device(device)
    itemsize = (compute_dtype or torch.float32).itemsize if kind.type == "cpu" else 0

    with joined(kind) as target:
        team = everyone()
        output, progress = Output(out, team, overwrite=overwrite), Progress(quiet=not team.is_first)
        output.check(settings)
        with output.locked():
            teacher, model = load_model(teacher_name, target), load_model(folder, target)
            check_teacher(folder, model, teacher_name, teacher)
            keep = total(record, "student", "parameters") / total(record, "teacher", "parameters")
            check_memory(teacher, [x["layer"] for x in record["layers"]], keep, itemsize, None)
            settings["weights"] = fingerprint(model)
            if output.check(settings):
                progress.say(f"{out} was finished earlier")
                return read_record(out) if team.is_first else None
            if output.begin(settings):
                progress.say(f"resuming the run in {out}")
            given = model, teacher, tokenizer, documents, record
            record = heal_model(*given, options, output, progress, compute_dtype)
            output.finish(partial(write_model, model, tokenizer, record), record)
    return record if team.is_first else None
