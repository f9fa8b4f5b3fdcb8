"""Replaces a model folder's files all at once, so that it is always the old model or the new.

A rename changes one name. So each name first becomes a link to its old file by way of one link,
`current`. One rename then turns `current` to the new files, and those take their links' places.
"""

import errno
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from .hyper_expert import sync

STAGE = ".hyperexpert-saving"  # It holds old/, new/ and current.
CONFIG, RECORD, CARD, REPORT = "config.json", "shrink.json", "README.md", "report.html"
NO_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EXDEV, errno.EINVAL)


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Yields an empty folder for the new files. They are dropped unless `switch` is called."""
    is_new = not folder.exists()
    settle(folder)
    try:
        (staged := folder / STAGE / "new").mkdir(parents=True)
        yield staged
    finally:
        settle(folder)
        if is_new and folder.exists() and not any(folder.iterdir()):
            folder.rmdir()


def switch(folder: Path, obsolete: Iterable[str]) -> None:
    """Inside `staging`. The staged files enter the folder, and the obsolete ones leave it."""
    stage, root = folder / STAGE, folder.resolve()
    new = files_in(stage / "new")
    gone = {name for name in obsolete if (folder / name).parent.resolve().is_relative_to(root)}
    names = sorted({*new, *(name for name in gone if (folder / name).is_file())})
    for name in new:
        sync(stage / "new" / name)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    try:
        for name in names:
            (stage / "old" / name).parent.mkdir(parents=True, exist_ok=True)
            if (folder / name).is_file():
                (stage / "old" / name).hardlink_to((folder / name).resolve())
        _point(stage, stage / "current", "old")
    except OSError as error:
        if error.errno not in NO_LINKS:
            raise
        _switch_without_links(folder, names)
        return
    for name in names:
        place = (folder / name).parent.resolve()
        _point(stage, folder / name, os.path.relpath(root / STAGE / "current" / name, place))
    for path in (stage / "old", stage / "new", folder):
        sync(path)
    _point(stage, stage / "current", "new")
    sync(stage)


def _point(stage: Path, link: Path, target: str) -> None:
    (stage / "link").symlink_to(target)
    (stage / "link").replace(link)


def _switch_without_links(folder: Path, names: list[str]) -> None:
    """As on FAT. For the time of a few renames the folder has no config, and so does not load."""
    if CONFIG in names:
        (folder / CONFIG).unlink(missing_ok=True)
    for name in sorted(names, key=CONFIG.__eq__):
        _take(folder / STAGE / "new" / name, folder / name)


def _take(source: Path, target: Path) -> None:
    if source.exists():
        source.replace(target)
    else:
        target.unlink(missing_ok=True)


def settle(folder: Path) -> None:
    """Ends a switch, also one that was killed, with the files that the folder shows."""
    if not (stage := folder / STAGE).exists():
        return
    for name in sorted({*files_in(stage / "old"), *files_in(stage / "new")}):
        if (folder / name).is_symlink() and STAGE in (folder / name).readlink().parts:
            _take(stage / "current" / name, folder / name)
    sync(folder)
    shutil.rmtree(stage)


def files_in(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_as_written(folder: Path, name: str, manifest: dict[str, Any]) -> bool:
    """By the folder's record. Before release 0.3 that had only the files' sizes."""
    path, noted = folder / name, manifest.get("hashes", {}).get(name)
    same_size = path.is_file() and path.stat().st_size == manifest.get("files", {}).get(name)
    return same_size and (noted is None or noted == file_hash(path))


def keep_edited(folder: Path, names: Iterable[str], staged: Path) -> dict[str, str]:
    """Of these files that are about to go, those which hold the user's own work are staged under
    other names. Returns those names, by the old ones."""
    manifest, kept = json.loads((folder / RECORD).read_bytes()), {}
    for name in names:
        path, successor = folder / name, staged / name
        if not path.is_file() or is_as_written(folder, name, manifest):
            continue
        if successor.is_file() and file_hash(successor) == file_hash(path):
            continue
        others = (f"edited_{f'{n}_' * (n > 1)}{path.name}" for n in count(1))
        kept[name] = next(o for o in others if not any((f / o).exists() for f in (folder, staged)))
        shutil.copy(path, staged / kept[name])
    return kept
