"""The user's cache folder, where the teacher's text and the survey outlive a run."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load

from ..calibration.writing import Tensors
from ..runtime.hyper_expert import save_tensors

REVISION = 1  # Raise it when the same inputs would give other text or another survey.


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
        return cache_folder() / f"{digest([REVISION, self.circumstances, key])[:32]}.safetensors"

    def load(self, key: object) -> Tensors | None:
        """None also if the entry is damaged, so that it is made again."""
        try:
            return load(self._path(key).read_bytes())
        except (OSError, SafetensorError):
            return None

    def store(self, key: object, tensors: Tensors) -> None:
        cache_folder().mkdir(0o700, parents=True, exist_ok=True)  # Answers tell of their prompts.
        save_tensors(self._path(key), tensors, {"format": "pt"})
