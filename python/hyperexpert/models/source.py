"""Where a model's files are: in a folder, or at one commit of a repository on the hub."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from .. import _engine
from ..files import check_finished, check_utf8

SUFFIXES = "safetensors index.json pt pth ckpt gguf h5 msgpack npz onnx onnx?data ot tflite mlmodel"
WEIGHTS = [f"*.{suffix}" for suffix in SUFFIXES.split()] + ["*.mlpackage/*"]
WEIGHTS += ["*model*.bin", "*optimizer*.bin"]  # But not training_args.bin.
ADAPTER_CONFIG = "adapter_config.json"
MERGE = "merge it first, with PEFT's merge_and_unload(), and use the merged model"


@dataclass(frozen=True)
class Source:
    name: str  # As the user gave it.
    folder: Path  # It has all files but, for a model on the hub, perhaps the weights.
    commit: str | None = None
    is_partial: bool = False  # The hub is out of reach, and its cache lacks some of the files.

    def __str__(self) -> str:
        return self.name

    def safetensors(self) -> list[Path]:
        """The files that transformers would load. Older ones may lie beside them."""
        if self.commit:
            _snapshot(self.name, self.commit, allow_patterns="model*.safetensors*")
        single, index = self.folder / SAFE_WEIGHTS_NAME, self.folder / SAFE_WEIGHTS_INDEX_NAME
        if single.exists() or not index.exists():
            return [single] if single.exists() else []
        shards = json.loads(index.read_bytes())["weight_map"].values()
        return [self.folder / name for name in sorted(set(shards))]

    def other_files(self) -> tuple[list[Path], list[Path]]:
        """Beside the weights: those that belong to the model, and the rest. They are relative."""
        return _engine.model_files(self.folder)


def _snapshot(name: str, revision: str | None, **patterns: Any) -> Source:
    """Offline, what transformers has fetched is enough, which includes no card and no licence."""
    try:
        folder = Path(snapshot_download(name, revision=revision, **patterns))
    except (LocalEntryNotFoundError, OfflineModeIsEnabled):
        folder = Path(hf_hub_download(name, "config.json", revision=revision)).parent
        return Source(name, folder, folder.name, is_partial=True)
    return Source(name, folder, folder.name)


def find_source(
    name: str | Path | Source, revision: str | None = None, *, takes_adapter: bool = False
) -> Source:
    """It fetches no weights. A Path is never a name on the hub."""
    if isinstance(name, Source):
        return name
    if name and Path(name).is_dir():
        if revision:
            raise ValueError(f"`revision` is for a model on the hub, but {name} is a folder")
        check_utf8(Path(name))
        source = Source(str(name), Path(name))
    elif not name or isinstance(name, Path) or name.startswith(("/", ".")) or Path(name).exists():
        raise ValueError(f"there is no model folder {name or 'with an empty name'}")
    else:
        source = _snapshot(name, revision, ignore_patterns=WEIGHTS)
    check_finished(source.folder)
    if not takes_adapter and (source.folder / ADAPTER_CONFIG).exists():
        raise ValueError(f"{name} holds an adapter, such as a LoRA: {MERGE}")
    return source
