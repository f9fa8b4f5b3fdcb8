"""Reads a cache of a block's inputs and outputs, by the rules of the C++ library's Cache."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .files import visible


def read_shards(cache: Path, *, uint16_is_bf16: bool = False) -> Iterator[tuple[Tensor, Tensor]]:
    """x and y as [rows, d], a shard at a time in name order."""
    files = [path for path in visible(cache) if not path.is_dir()]
    arrays = {path.name.lower(): path for path in files if path.name[1:] == ".npy"}
    paired = arrays.keys() >= {"x.npy", "y.npy"}
    found = False
    for path in (path for path in files if path.name.endswith(".safetensors")):
        if shard := _read_shard(path):
            if paired:
                raise ValueError(f"{cache} holds both shards and x.npy and y.npy: keep one kind")
            found = True
            yield _as_rows(path, *shard)
    if paired:
        x, y = (_read_array(arrays[name], uint16_is_bf16) for name in ("x.npy", "y.npy"))
        yield _as_rows(cache, x, y)
    elif not found:
        raise ValueError(
            f"{cache} holds no cache: it needs .safetensors shards with tensors x and y, or x.npy "
            "and y.npy"
        )


def _read_shard(path: Path) -> list[Tensor]:
    """x and y, or nothing from a file that has neither."""
    try:
        with safe_open(path, "pt") as file:
            names = sorted({*file.keys()} & {*"xXyY"}, key=str.lower)
            if "".join(names).lower() not in ("", "xy"):
                raise ValueError(f"{path} needs tensors x and y, but has {', '.join(file.keys())}")
            return [file.get_tensor(name) for name in names]
    except SafetensorError as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def _read_array(path: Path, uint16_is_bf16: bool) -> Tensor:
    try:
        array = np.load(path, mmap_mode="c")
    except (ValueError, EOFError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    if array.itemsize != 2 or array.dtype.kind == "f":
        return torch.from_numpy(array)
    if array.dtype.kind != "V" and not uint16_is_bf16:  # NumPy has no bf16, and saves it as V2.
        raise ValueError(f"{path} holds {array.dtype}: if those are bf16, pass --uint16-is-bf16")
    return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)


def _as_rows(source: Path, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    flattened = x.dim() != y.dim() and (x.numel(), x.shape[-1:]) == (y.numel(), y.shape[-1:])
    if not ((x.shape == y.shape or flattened) and x.dim() and x.shape[-1]):
        shapes = f"x has shape {list(x.shape)} and y {list(y.shape)}"
        raise ValueError(f"{source}: {shapes}, but they must have one shape [..., d]")
    return x.reshape(-1, x.shape[-1]), y.reshape(-1, y.shape[-1])
