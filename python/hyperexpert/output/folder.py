"""The folder that a command writes a model to. It is whole and of one run, or has no config.json.

A run works in DIR/.work, where it keeps each finished piece, so the same command resumes it. An
earlier model in DIR stays whole until the new one is.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from ..files import UNFINISHED, folder_lock, free_bytes, save_text, visible
from ..pipeline.ranks import Ranks
from ..runtime.hyper_expert import sync
from .record import RECORD, Manifest, Record, Settings, read_json, read_manifest

WORK = ".work"
MARK, SETTINGS, KEPT = "made_by_hyperexpert", "settings.json", "kept"  # Within it.
LOADED_FIRST = ("model.safetensors", "model.safetensors.index.json", "adapter_config.json")
SINCE_0_2 = ("checksum", "tokenizer_and_config")  # Settings that older runs did not save.


class Output:
    """Only the first rank touches the folder. All of them call `check` and `begin`."""

    def __init__(self, folder: Path, ranks: Ranks, *, overwrite: bool) -> None:
        self.folder, self.work, self.ranks, self.overwrite = folder, folder / WORK, ranks, overwrite

    def check(self, settings: Settings) -> bool:
        """Refuses what is not ours, or is of other settings, of those given. True if it is done."""
        return self.ranks.from_first(lambda: self._check(settings))

    def _check(self, settings: Settings) -> bool:
        free_bytes(self.folder)
        if not self._work_is_ours():
            raise ValueError(f"{self.work} is not a run's own: move it, or choose another --out")
        finished, begun = read_manifest(self.folder), read_json(self.work / SETTINGS)
        if not any((self.work / KEPT).glob("*.safetensors")):  # It failed before it made anything.
            begun = {}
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
        for name, size in finished.files.items():
            path = self.folder / name
            if not path.is_file() or (
                path.suffix == ".safetensors" and path.stat().st_size != size
            ):
                raise ValueError(f"{path} is missing or changed: pass --overwrite to make it again")
        return True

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

    def publish(self, staged: Path, record: Record) -> None:
        """The files in that folder take the old ones' place, config.json last."""
        manifest = read_manifest(self.folder)
        old = ["config.json", *(manifest.files if manifest else ())]
        new = [str(path.relative_to(staged)) for path in staged.rglob("*") if path.is_file()]
        users = {path.name for path in self.folder.glob(".*")}.difference(old)  # As .gitattributes.
        new = sorted(set(new) - users, key=lambda name: (name == "config.json", name))
        sizes = {name: (staged / name).stat().st_size for name in new}
        (self.folder / UNFINISHED).touch()
        for name in old:
            if (self.folder / name).parent.resolve().is_relative_to(self.folder.resolve()):
                (self.folder / name).unlink(missing_ok=True)
        head = asdict(Manifest(settings=self.settings, files=sizes))
        save_text(self.folder / RECORD, json.dumps(head | asdict(record), allow_nan=False) + "\n")
        for name in new:
            sync(staged / name)
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (staged / name).replace(self.folder / name)
        (self.folder / UNFINISHED).unlink()
        sync(self.folder)
        (self.work / SETTINGS).unlink()


def _upgraded(saved: Settings, settings: Settings) -> Settings:
    """What release 0.1 did not save, or left at its default, counts as it is now."""
    upgraded = {name: settings[name] for name in SINCE_0_2 if name in settings} | saved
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
