"""Where a model's files are: in a folder, or at one commit of a repository on the hub."""

import json
import os
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import snapshot_download
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ..files import check_finished

SUFFIXES = "safetensors index.json pt pth ckpt gguf h5 msgpack npz onnx onnx?data ot tflite mlmodel"
WEIGHTS = [f"*.{suffix}" for suffix in SUFFIXES.split()] + ["*.mlpackage/*"]
WEIGHTS += ["*model*.bin", "*optimizer*.bin"]  # But not training_args.bin.
MERGE = "merge it first, with PEFT's merge_and_unload(), and use the merged model"


@dataclass(frozen=True)
class Source:
    name: str  # As the user gave it.
    folder: Path  # It has all files but, for a model on the hub, perhaps the weights.
    commit: str | None = None

    def __str__(self) -> str:
        return self.name

    def safetensors(self) -> list[Path]:
        """The files that transformers would load. Older ones may lie beside them."""
        if self.commit:
            snapshot_download(self.name, revision=self.commit, allow_patterns="model*.safetensors*")
        single, index = self.folder / SAFE_WEIGHTS_NAME, self.folder / SAFE_WEIGHTS_INDEX_NAME
        if single.exists() or not index.exists():
            return [single] if single.exists() else []
        shards = json.loads(index.read_bytes())["weight_map"].values()
        return [self.folder / name for name in set(shards)]

    def other_files(self, without: Path | None) -> list[Path]:
        """All that are not weights, relative to the folder. It skips hidden subfolders, and those
        that hold a trainer's checkpoint or an output of ours."""
        found, seen = [], {without.resolve()} if without else set()
        for root, folders, names in os.walk(self.folder, followlinks=True):
            here = Path(root)
            foreign = here.name.startswith((".", "checkpoint-")) or "shrink.json" in names
            if here != self.folder and (foreign or here.resolve() in seen):
                folders.clear()
                continue
            seen.add(here.resolve())
            own = (here / name for name in names if name != ".git")
            found += [path.relative_to(self.folder) for path in own if path.is_file()]
        return sorted(path for path in found if not any(fnmatch(str(path), w) for w in WEIGHTS))


def find_source(name: str | Path | Source, revision: str | None = None) -> Source:
    """It fetches no weights. A Path is never a name on the hub."""
    if isinstance(name, Source):
        return name
    if name and Path(name).is_dir():
        if revision:
            raise ValueError(f"`revision` is for a model on the hub, but {name} is a folder")
        source = Source(str(name), Path(name))
    elif not name or isinstance(name, Path) or name.startswith(("/", ".")) or Path(name).exists():
        raise ValueError(f"there is no model folder {name or 'with an empty name'}")
    else:
        folder = Path(snapshot_download(name, revision=revision, ignore_patterns=WEIGHTS))
        source = Source(name, folder, commit=folder.name)
    check_finished(source.folder)
    if (source.folder / "adapter_config.json").exists():
        raise ValueError(f"{name} holds an adapter, such as a LoRA: {MERGE}")
    return source
