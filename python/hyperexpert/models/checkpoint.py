"""Reads a checkpoint a tensor at a time. Linux refuses to map a shard larger than its memory."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor
from transformers.modeling_utils import str_to_torch_dtype


@dataclass(frozen=True)
class Stored:
    """A tensor in a file. transformers takes it for one of safetensors' slices."""

    path: Path
    start: int
    type_name: str
    shape: torch.Size

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = str_to_torch_dtype[self.type_name]
        return dtype

    def get_dtype(self) -> str:
        return self.type_name

    def read(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values map their own range of the file, for as long as they live."""
        if not (size := self.shape.numel() * self.dtype.itemsize):
            return torch.empty(self.shape, dtype=dtype or self.dtype)
        raw = torch.from_numpy(np.memmap(self.path, np.uint8, "c", self.start, size))
        return raw.view(self.dtype).view(self.shape).to(dtype)

    def __getitem__(self, _all: object) -> Tensor:
        return self.read()


def stored_tensors(shards: Iterable[Path]) -> dict[str, Stored]:
    found = {}
    for path in shards:
        with safe_open(path, "pt", backend="pread") as checked, path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            for name in checked.offset_keys():
                entry = header[name]
                start, shape = file.tell() + entry["data_offsets"][0], torch.Size(entry["shape"])
                found[name] = Stored(path, start, entry["dtype"], shape)
    return found
