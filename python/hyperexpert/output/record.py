"""shrink.json: what was done to make a folder's model, and which files are of that run."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter
from transformers import PreTrainedModel

from ..evaluation.damage import Damage
from ..healing.options import HealRecord
from ..models.fingerprint import ends_fingerprint, fingerprint
from ..models.source import Source
from ..prompts.answering import JobRecord
from ..runtime.families import entry_of
from ..shrinking.record import ShrinkRecord

T = TypeVar("T")

RECORD, RECORD_VERSION = "shrink.json", 1

Settings = dict[str, Any]  # As JSON. Runs of equal settings make the same model.


@dataclass(frozen=True, kw_only=True)
class Record(ShrinkRecord):
    model: str  # The teacher's name.
    on_hub: bool
    commit: str | None = None  # Of a teacher on the hub.
    teacher_ends: str | None = None  # The fingerprint of its embedding and its head.
    teacher_parameters: int
    parameters: int
    bytes: int | None = None  # Of its weights,
    teacher_bytes: int | None = None  # and of its teacher's.
    healing: list[HealRecord] = field(default_factory=list)
    job: JobRecord | None = None  # If it is for one job alone.
    damage: Damage | None = None
    commands: list[str] = field(default_factory=list)  # That made it, with no folder's path.


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format_version: int = RECORD_VERSION
    settings: Settings
    files: dict[str, int]  # Their sizes.


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        found = json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    if not isinstance(found, dict):
        raise ValueError(f"{path} is damaged: it is not a JSON object")
    return found


def _read(kind: type[T], folder: Path) -> T | None:
    found = read_json(folder / RECORD)
    if (version := found.get("format_version", RECORD_VERSION)) != RECORD_VERSION:
        raise ValueError(f"{folder / RECORD} has format_version {version}: upgrade hyperexpert")
    try:
        return TypeAdapter(kind).validate_python(found) if found else None
    except ValueError as error:
        raise ValueError(f"{folder / RECORD} is damaged: {error}") from error


def read_record(folder: Path) -> Record | None:
    return _read(Record, folder)


def read_manifest(folder: Path) -> Manifest | None:
    return _read(Manifest, folder)


def check_teacher(
    folder: Path, model: PreTrainedModel, name: Source, teacher: PreTrainedModel
) -> None:
    """Refuses a teacher that the folder's model was not made from."""
    record = read_record(folder)
    noted = record.teacher if record else entry_of(model.config).get("teacher")
    ends = record.teacher_ends if record else None
    if noted not in (None, fingerprint(teacher)) or ends not in (None, ends_fingerprint(teacher)):
        made_from = record.model if record else "another model"
        raise ValueError(f"{folder} was made from {made_from}, and {name} has other weights")
    for size in ("vocab_size", "hidden_size", "num_hidden_layers"):
        ours, theirs = (getattr(m.config.get_text_config(), size) for m in (model, teacher))
        if ours != theirs:
            raise ValueError(
                f"{name} is not {folder}'s teacher: its {size} is {theirs}, not {ours}"
            )
