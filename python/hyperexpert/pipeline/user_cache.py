"""The user's cache folder, where the teacher's text and the survey outlive a run."""

import hashlib
import json
import os
from dataclasses import dataclass
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

from .. import _engine
from ..calibration.writing import Tensors
from ..runtime.staging import file_hash
from .pieces import load_piece, save_piece


@cache
def own_version() -> str:
    """The package's number and a hash of its code, which also changes between releases."""
    code = [*sorted(Path(__file__).parents[1].rglob("*.py")), Path(_engine.__file__)]
    numbers = [installed.version for installed in distributions(name="hyperexpert")]
    return digest([numbers[:1], *map(file_hash, code)])


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(home) / "hyperexpert" / "calibration"


def digest(value: object) -> str:
    """Of JSON."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


@dataclass(frozen=True)
class UserCache:
    """An entry's name is the hash of all that it was made from, so none is ever out of date."""

    circumstances: str  # The teacher, and whatever else decides the bits.

    def _path(self, key: object) -> Path:
        return cache_folder() / f"{digest([self.circumstances, key])[:32]}.safetensors"

    def load(self, key: object) -> Tensors | None:
        """None also if the entry is damaged, so that it is made again."""
        found = load_piece(self._path(key))
        if not found or found[1] != self._path(key).stem:
            return None
        return {name: tensor.clone() for name, tensor in found[0].items()}

    def store(self, key: object, tensors: Tensors) -> None:
        cache_folder().mkdir(0o700, parents=True, exist_ok=True)  # Answers tell of their prompts.
        save_piece(self._path(key), tensors, self._path(key).stem)
