"""The folder that a command writes a model to. It is whole and of one run, or has no config.json.

A run works in DIR/.work, where it keeps each finished piece, so the same command resumes it. An
earlier model in DIR stays whole until the new one is.
"""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from .files import UNFINISHED, folder_lock, free_bytes, save_tensors, save_text, sync, visible
from .ranks import Team

RECORD, WORK, SETTINGS = "shrink.json", ".work", "settings.json"
RECORD_VERSION = 1


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        found = json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    if not isinstance(found, dict):
        raise ValueError(f"{path} is damaged: it is not a JSON object")
    return found


def read_record(folder: Path) -> dict[str, Any]:
    record = read_json(folder / RECORD)
    if (version := record.get("format_version", RECORD_VERSION)) != RECORD_VERSION:
        raise ValueError(f"{folder / RECORD} has format_version {version}: upgrade hyperexpert")
    return record


class Output:
    """All of the team make each call, and only the first touches the folder."""

    def __init__(self, folder: Path, team: Team, *, overwrite: bool) -> None:
        self.folder, self.work, self.team, self.overwrite = folder, folder / WORK, team, overwrite

    def check(self, settings: dict[str, Any]) -> bool:
        """Refuses what is not ours, or is of other settings, of those given. True if it is done."""
        return self.team.from_first(lambda: self._check(settings))

    def _check(self, settings: dict[str, Any]) -> bool:
        free_bytes(self.folder)
        record, begun = read_record(self.folder), read_json(self.work / SETTINGS)
        if self.folder.is_dir() and not (record or begun) and (found := visible(self.folder)):
            raise ValueError(
                f"{self.folder} holds something else, such as {found[0].name}: choose a new or "
                "empty --out"
            )
        saved = begun or record.get("settings", settings)
        changed = [
            f"{name} was {saved.get(name)}, but is now {value}"
            for name, value in json.loads(json.dumps(settings)).items()
            if saved.get(name) != value
        ]
        if changed and not self.overwrite:
            raise ValueError(
                f"{self.folder} holds a run with other settings: {'; '.join(changed)}. Pass "
                "--overwrite to replace it, or choose another --out"
            )
        if not record or begun or self.overwrite:
            return False
        for name, size in record["files"].items():
            path = self.folder / name
            if not path.is_file() or (
                path.suffix == ".safetensors" and path.stat().st_size != size
            ):
                raise ValueError(f"{path} is missing or changed: pass --overwrite to make it again")
        return True

    @contextmanager
    def locked(self) -> Iterator[None]:
        """A run that fails before it has begun leaves no folder that it made."""
        if not self.team.is_first:
            yield
            return
        is_new = not self.folder.exists()
        with folder_lock(self.folder):
            try:
                yield
            finally:
                if is_new and not any(self.folder.iterdir()):
                    self.folder.rmdir()

    def begin(self, settings: dict[str, Any]) -> bool:
        """True if it resumes. Work of the same settings is kept, also with `overwrite`."""
        return self.team.from_first(lambda: self._begin(settings))

    def _begin(self, settings: dict[str, Any]) -> bool:
        self.settings: dict[str, Any] = json.loads(json.dumps(settings))
        resumes: bool = read_json(self.work / SETTINGS) == self.settings
        self.work.mkdir(exist_ok=True)
        for path in self.work.iterdir():
            if path.is_dir() and path.name != "kept":
                shutil.rmtree(path)
        if not resumes:
            shutil.rmtree(self.work / "kept", ignore_errors=True)
            save_text(self.work / SETTINGS, json.dumps(self.settings))
        (self.work / "kept").mkdir(exist_ok=True)
        if not (self.folder / "config.json").exists():
            (self.folder / UNFINISHED).touch()
        return resumes

    def remember(self, name: str, make: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        path = self.work / "kept" / f"{name}.safetensors"
        if self.team.from_first(path.exists):
            return self.team.from_first(lambda: {k: t.clone() for k, t in load_file(path).items()})
        made = make()
        if self.team.is_first:
            save_tensors(path, made, {"format": "pt"})
        return made

    def finish(self, write: Callable[[Path], object], record: dict[str, Any]) -> None:
        """write(folder) makes the new files, which then take the old ones' place."""
        if not self.team.is_first:
            return
        staged = self.work / "model"
        staged.mkdir()
        write(staged)
        new = sorted(
            (p for p in staged.rglob("*") if p.is_file()), key=lambda p: p.name == "config.json"
        )
        sizes = {str(path.relative_to(staged)): path.stat().st_size for path in new}
        (self.folder / UNFINISHED).touch()
        for name in ("config.json", *read_record(self.folder).get("files", ())):
            if (self.folder / name).parent.resolve().is_relative_to(self.folder.resolve()):
                (self.folder / name).unlink(missing_ok=True)
        head = {"format_version": RECORD_VERSION, "settings": self.settings, "files": sizes}
        save_text(self.folder / RECORD, json.dumps(head | record, allow_nan=False) + "\n")
        for name in sizes:
            sync(staged / name)
            (self.folder / name).parent.mkdir(exist_ok=True)
            (staged / name).replace(self.folder / name)
        (self.folder / UNFINISHED).unlink()
        sync(self.folder)
        shutil.rmtree(self.work / "kept")
        shutil.rmtree(self.work)
