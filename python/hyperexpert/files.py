"""Writes files so that a crash, a full disk or a second run loses nothing."""

import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .runtime.hyper_expert import atomic_path

UNFINISHED = ".unfinished"  # Lies at the top of a folder while its files are of two runs.


def save_text(path: Path, text: str) -> None:
    """As UTF-8, and atomically."""
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="\n")


@contextmanager
def folder_lock(folder: Path) -> Iterator[None]:
    """Makes the folder and keeps other writers out. The lock dies with the process."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # Any other means a file system with no locks.
            if isinstance(error, BlockingIOError):
                advice = "wait for it, or choose another --out"
                raise OSError(f"another run is writing to {folder}: {advice}") from None
        yield
    finally:
        os.close(descriptor)


def check_finished(folder: Path) -> None:
    if (folder / UNFINISHED).exists():
        raise ValueError(f"{folder} is unfinished: the run that writes it has not ended. Resume it")


def free_bytes(out: Path) -> int:
    """On the disk of a folder that may not exist yet, and that must be writable."""
    existing = next(path for path in (out, *out.resolve().parents) if path.exists())
    if not existing.is_dir():
        raise ValueError(f"{existing} is not a folder")
    if not os.access(existing, os.W_OK):
        raise OSError(f"cannot write to {existing}")
    return shutil.disk_usage(existing).free


def check_room(out: Path, needed: int, what: str = "the run", advice: str = "") -> None:
    if needed > (free := free_bytes(out)):
        sizes = f"needs {size_text(needed)} and {size_text(free)} is free"
        raise OSError(f"no room in {out}: {what} {sizes}. {advice}".strip())


def readable(name: object) -> str:
    """A file's name may have bytes that are not UTF-8, which no text can hold."""
    return os.fsencode(str(name)).decode(errors="backslashreplace")


def check_utf8(folder: Path) -> None:
    """The libraries that read tokenizers and weights take no other path."""
    if readable(folder) != str(folder):
        raise ValueError(f"the path {readable(folder)} is not UTF-8: rename it")


def size_text(size: float) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e9 else f"{size / 1e6:.2f} MB"


def visible(folder: Path) -> list[Path]:
    """In name order, without hidden entries such as .DS_Store and ._shard.safetensors."""
    paths = (path for path in folder.iterdir() if not path.name.startswith("."))
    return sorted(paths, key=os.fsencode)


def layer_folders(folder: Path) -> dict[int, Path]:
    """A folder's layer_N folders in order of N, which may have leading zeros."""
    found: dict[int, Path] = {}
    for path in visible(folder) if folder.is_dir() else []:
        if (name := re.fullmatch(r"layer_([0-9]+)", path.name)) and path.is_dir():
            first = found.setdefault(int(name[1]), path)
            if first != path:
                raise ValueError(f"{folder} holds both {first.name} and {path.name}: keep one")
    return dict(sorted(found.items()))
