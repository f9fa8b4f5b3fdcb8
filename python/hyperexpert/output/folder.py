"""The folder that a command writes a model to. It is whole and of one run, or has no config.json.

A run works in DIR/.work, where it keeps each finished piece, so the same command resumes it. An
earlier model in DIR stays whole until the new one is.
"""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from ..files import UNFINISHED, folder_lock, free_bytes, save_text, visible
from ..pipeline.ranks import Ranks
from ..runtime.hyper_expert import sync
from .record import RECORD, Manifest, Record, Settings, read_json, read_manifest

WORK, SETTINGS = ".work", "settings.json"


class Output:
    """All ranks make each call, and only the first touches the folder."""

    def __init__(self, folder: Path, ranks: Ranks, *, overwrite: bool) -> None:
        self.folder, self.work, self.ranks, self.overwrite = folder, folder / WORK, ranks, overwrite

    def check(self, settings: Settings) -> bool:
        """Refuses what is not ours, or is of other settings, of those given. True if it is done."""
        return self.ranks.from_first(lambda: self._check(settings))

    def _check(self, settings: Settings) -> bool:
        free_bytes(self.folder)
        finished, begun = read_manifest(self.folder), read_json(self.work / SETTINGS)
        if self.folder.is_dir() and not (finished or begun) and (found := visible(self.folder)):
            raise ValueError(
                f"{self.folder} holds something else, such as {found[0].name}: choose a new or "
                "empty --out"
            )
        saved = begun or (finished.settings if finished else settings)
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
        if not finished or begun or self.overwrite:
            return False
        for name, size in finished.files.items():
            path = self.folder / name
            if not path.is_file() or (
                path.suffix == ".safetensors" and path.stat().st_size != size
            ):
                raise ValueError(f"{path} is missing or changed: pass --overwrite to make it again")
        return True

    @contextmanager
    def locked(self) -> Iterator[None]:
        """A run that fails before it has begun leaves no folder that it made."""
        if not self.ranks.is_first:
            yield
            return
        is_new = not self.folder.exists()
        with folder_lock(self.folder):
            try:
                yield
            finally:
                if is_new and not any(self.folder.iterdir()):
                    self.folder.rmdir()

    def begin(self, settings: Settings) -> bool:
        """True if it resumes. Work of the same settings is kept, also with `overwrite`."""
        return self.ranks.from_first(lambda: self._begin(settings))

    def _begin(self, settings: Settings) -> bool:
        self.settings: Settings = json.loads(json.dumps(settings))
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

    def finish(self, write: Callable[[Path], object], record: Record) -> None:
        """write(folder) makes the new files, which then take the old ones' place."""
        if not self.ranks.is_first:
            return
        staged = self.work / "model"
        staged.mkdir()
        write(staged)
        new = sorted(
            (p for p in staged.rglob("*") if p.is_file()), key=lambda p: p.name == "config.json"
        )
        sizes = {str(path.relative_to(staged)): path.stat().st_size for path in new}
        (self.folder / UNFINISHED).touch()
        old = read_manifest(self.folder)
        for name in ("config.json", *(old.files if old else ())):
            if (self.folder / name).parent.resolve().is_relative_to(self.folder.resolve()):
                (self.folder / name).unlink(missing_ok=True)
        head = asdict(Manifest(settings=self.settings, files=sizes))
        save_text(self.folder / RECORD, json.dumps(head | asdict(record), allow_nan=False) + "\n")
        for name in sizes:
            sync(staged / name)
            (self.folder / name).parent.mkdir(exist_ok=True)
            (staged / name).replace(self.folder / name)
        (self.folder / UNFINISHED).unlink()
        sync(self.folder)
        shutil.rmtree(self.work / "kept")
        shutil.rmtree(self.work)
