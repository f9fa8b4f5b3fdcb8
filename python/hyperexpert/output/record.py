"""shrink.json: what was done to make a folder's model, and which files are of that run."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter
from transformers import PreTrainedModel

from ..evaluation.damage import Damage
from ..healing.options import HealRecord
from ..models.fingerprint import ends_fingerprint, fingerprints, unrelated_matrix
from ..models.source import Source
from ..prompts.record import JobRecord
from ..runtime.families import entry_of
from ..runtime.staging import RECORD as RECORD
from ..runtime.staging import is_as_written
from ..shrinking.record import ShrinkRecord

T = TypeVar("T")

RECORD_VERSION = 1

Settings = dict[str, Any]  # As JSON. Runs of equal settings make the same model.


@dataclass(frozen=True, kw_only=True)
class Record(ShrinkRecord):
    model: str  # The teacher's name.
    on_hub: bool
    commit: str | None = None  # Of a teacher on the hub.
    teacher_ends: str | None = None  # The fingerprint of its embedding and its head.
    teacher_order: str | None = None  # That of its layers' matrices in their order.
    teacher_parameters: int
    parameters: int
    bytes: int | None = None  # Of its weights,
    teacher_bytes: int | None = None  # and of its teacher's.
    healing: list[HealRecord] = field(default_factory=list)
    job: JobRecord | None = None  # If it is for one job alone.
    damage: Damage | None = None
    commands: list[str] = field(default_factory=list)  # That made it, with no folder's path.
    retrained: bool = False  # By other means, so that `held_out` is no longer this model's.


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format_version: int = RECORD_VERSION
    settings: Settings
    files: dict[str, int]  # Their sizes.
    hashes: dict[str, str] = field(default_factory=dict)  # SHA-256.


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


def changed_weights(folder: Path) -> list[str]:
    """The files of weights that are not the ones that the folder's record is about."""
    manifest = read_json(folder / RECORD)
    weights = (name for name in manifest.get("files", ()) if name.endswith(".safetensors"))
    return [name for name in weights if not is_as_written(folder, name, manifest)]


def current_record(folder: Path) -> Record | None:
    """Without what was measured on weights that have since been replaced."""
    record = read_record(folder)
    if record and changed_weights(folder):
        return replace(record, retrained=True, healing=[], damage=None)
    return record


def read_manifest(folder: Path) -> Manifest | None:
    return _read(Manifest, folder)


def check_teacher(
    folder: Path,
    model: PreTrainedModel,
    name: Source,
    teacher: PreTrainedModel,
    *,
    any_weights: bool = False,
) -> None:
    """Refuses a teacher that the folder's model was not made from."""
    for size in ("vocab_size", "hidden_size", "num_hidden_layers"):
        ours, theirs = (getattr(m.config.get_text_config(), size) for m in (model, teacher))
        if ours != theirs:
            raise ValueError(
                f"{name} is not {folder}'s teacher: its {size} is {theirs}, not {ours}"
            )
    if any_weights:
        return
    record = read_record(folder)
    noted = [entry_of(model.config).get("teacher"), None, None]
    if record:
        noted = [record.teacher, record.teacher_order, record.teacher_ends]
    found = [*fingerprints(teacher), ends_fingerprint(teacher)]
    if any(own not in (None, other) for own, other in zip(noted, found, strict=True)):
        made_from = record.model if record else "another model"
        raise ValueError(f"{folder} was made from {made_from}, and {name} has other weights")
    if not (record and record.teacher_order) and (matrix := unrelated_matrix(model, teacher)):
        raise ValueError(f"{name} is not {folder}'s teacher: it has other weights, as in {matrix}")
