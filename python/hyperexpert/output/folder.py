"""The folder that a command writes a model to. It is the earlier model, if any, or the new one.

A run works in DIR/.work, where it keeps each finished piece, so the same command resumes it. An
earlier model in DIR stays whole until the new one is.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..files import UNFINISHED, check_utf8, folder_lock, free_bytes, save_text, visible
from ..pipeline.ranks import Ranks
from ..runtime.staging import REPORT, file_hash, files_in, keep_edited, settle, switch
from .record import RECORD, Manifest, Record, Settings, changed_weights, read_json, read_manifest

WORK = ".work"
MARK, SETTINGS, KEPT = "made_by_hyperexpert", "settings.json", "kept"  # Within it.
LOADED_FIRST = ("model.safetensors", "model.safetensors.index.json", "adapter_config.json")
# Settings that the runs of older releases did not save.
ADDED_LATER = {"checksum", "tokenizer_and_config", "named_weights", "teachers_weights"}
ADDED_LATER |= {"model_files", "family", "date"}


class Output:
    """Only the first rank touches the folder. All of them call `check` and `begin`."""

    def __init__(self, folder: Path, ranks: Ranks, *, overwrite: bool) -> None:
        self.folder, self.work, self.ranks, self.overwrite = folder, folder / WORK, ranks, overwrite

    def check(self, settings: Settings) -> bool:
        """Refuses what is not ours, or is of other settings, of those given. True if it is done."""
        return self.ranks.from_first(lambda: self._check(settings))

    def _check(self, settings: Settings) -> bool:
        check_utf8(self.folder)
        free_bytes(self.folder)
        if not self._work_is_ours():
            raise ValueError(f"{self.work} is not a run's own: move it, or choose another --out")
        finished, begun = read_manifest(self.folder), self._begun()
        for name in {*LOADED_FIRST}.difference(finished.files if finished else LOADED_FIRST):
            if (self.folder / name).exists():
                raise ValueError(
                    f"{self.folder / name} is not ours, and would hide our model: move it"
                )
        if self.folder.is_dir() and not (finished or begun) and (found := visible(self.folder)):
            raise ValueError(
                f"{self.folder} holds something else, such as {found[0].name}: choose a new or "
                "empty --out"
            )
        saved = begun or (finished.settings if finished else settings)
        changed = _changes(saved, settings)
        if changed and not self.overwrite:
            raise ValueError(
                f"{self.folder} holds a run with other settings: {'; '.join(changed)}. Pass "
                "--overwrite to replace it, or choose another --out"
            )
        if not finished or begun or self.overwrite:
            return False
        missing = [name for name in finished.files if not (self.folder / name).is_file()]
        for name in missing or changed_weights(self.folder):
            raise ValueError(
                f"{self.folder / name} is missing or changed: pass --overwrite to make it again"
            )
        return True

    def _begun(self) -> Settings:
        """Those of an unfinished run, unless it failed before it made anything."""
        has_work = any((self.work / KEPT).glob("*.safetensors"))
        return read_json(self.work / SETTINGS) if has_work else {}

    def earlier(self, name: str, settings: Settings) -> Any:
        """A setting of the run that these would go on with, or find finished."""

        def find() -> Any:
            finished = None if self.overwrite else read_manifest(self.folder)
            saved = self._begun() or (finished.settings if finished else {})
            return None if _changes(saved, settings) else saved.get(name)

        return self.ranks.from_first(find)

    def _work_is_ours(self) -> bool:
        if not self.work.is_dir():
            return not self.work.exists()
        if (self.work / MARK).exists() or not any(self.work.iterdir()):
            return True
        # Release 0.1 left no mark.
        return (self.work / KEPT).is_dir() and "compute_dtype" in read_json(self.work / SETTINGS)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Makes the work folder, whose subfolders but KEPT are scratch that lasts no longer than
        this. A run that fails before it has begun leaves nothing that it made."""
        is_new = not self.folder.exists()
        with folder_lock(self.folder):
            settle(self.folder)
            self.work.mkdir(exist_ok=True)
            (self.work / MARK).touch()
            self._clear_scratch()
            try:
                yield
            finally:
                self._clear_scratch()
                if not (self.work / SETTINGS).exists():
                    shutil.rmtree(self.work / KEPT, ignore_errors=True)
                    shutil.rmtree(self.work)
                if is_new and not any(self.folder.iterdir()):
                    self.folder.rmdir()

    def _clear_scratch(self) -> None:
        for path in self.work.iterdir():
            if path.is_dir() and path.name != KEPT:
                shutil.rmtree(path)

    def begin(self, settings: Settings) -> bool:
        """True if it resumes. Work of the same settings is kept, also with `overwrite`."""
        return self.ranks.from_first(lambda: self._begin(settings))

    def _begin(self, settings: Settings) -> bool:
        self.settings, begun = settings, read_json(self.work / SETTINGS)
        resumes = bool(begun) and not _changes(begun, settings)
        if not resumes:
            shutil.rmtree(self.work / KEPT, ignore_errors=True)
        save_text(self.work / SETTINGS, json.dumps(settings))
        (self.work / KEPT).mkdir(exist_ok=True)
        if not (self.folder / "config.json").exists():
            (self.folder / UNFINISHED).touch()
        return resumes

    def publish(self, staged: Path, record: Record) -> dict[str, str]:
        """Inside `staging`. Returns the new names of the files that the user had edited."""
        manifest = read_manifest(self.folder)
        old = list(manifest.files) if manifest else []
        for name in {path.name for path in self.folder.glob(".*")}.difference(old):
            (staged / name).unlink(missing_ok=True)  # The user's own, as .gitattributes may be.
        new = files_in(staged)
        sizes = {name: (staged / name).stat().st_size for name in new}
        hashes = {name: file_hash(staged / name) for name in new}
        head = asdict(Manifest(settings=self.settings, files=sizes, hashes=hashes))
        save_text(staged / RECORD, json.dumps(head | asdict(record), allow_nan=False) + "\n")
        editable = [n for n in sorted({*old, *new}) if n != REPORT and ".safetensors" not in n]
        edited = keep_edited(self.folder, editable, staged) if manifest else {}
        switch(self.folder, [*old, UNFINISHED])
        (self.work / SETTINGS).unlink()
        return edited


def _upgraded(saved: Settings, settings: Settings) -> Settings:
    """What an older release did not save, or left at its default, counts as it is now."""
    upgraded = {name: settings[name] for name in ADDED_LATER if name in settings} | saved
    if "checksum" not in saved and saved.get("passes") == 2 and settings.get("passes") is None:
        upgraded["passes"] = None
    return upgraded


def _changes(saved: Settings, settings: Settings) -> list[str]:
    """In words."""
    settings = json.loads(json.dumps(settings))
    saved = _upgraded(saved, settings)
    return [
        f"{name} was {saved.get(name)}, but is now {value}"
        for name, value in settings.items()
        if saved.get(name) != value
    ]
