"""Reads a cache of a block's inputs and outputs, by the rules of the C++ library's Cache."""

import re
from collections.abc import Iterator
from itertools import combinations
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
    shards = _shards_among([path for path in files if path.name.endswith(".safetensors")])
    if shards and paired:
        raise ValueError(f"{cache} holds both shards and x.npy and y.npy: keep one kind")
    for path in shards:
        yield _as_rows(path, *_read_shard(path))
    if paired:
        x, y = (_read_array(arrays[name], uint16_is_bf16) for name in ("x.npy", "y.npy"))
        yield _as_rows(cache, x, y)
    elif not shards:
        raise ValueError(
            f"{cache} holds no cache: it needs .safetensors shards with tensors x and y, or x.npy "
            "and y.npy"
        )


def _shards_among(paths: list[Path]) -> list[Path]:
    """Those with x or y. Another is refused if it was meant as one: its name is a shard's but for
    the digits, or it holds a pair of tensors of one shape, and little else."""
    shapes = {path: _shapes_in(path) for path in paths}
    shards = [path for path in paths if shapes[path].keys() & {*"xXyY"}]
    patterns = [re.sub("[0-9]", "", path.name) for path in shards[-1:]]
    for path in sorted({*paths} - {*shards}):
        own = shapes[path].values()
        has_pair = len(own) <= 3 and any(a == b and len(a) > 1 for a, b in combinations(own, 2))
        if has_pair or re.sub("[0-9]", "", path.name) in patterns:
            raise ValueError(
                f"{path} looks like a shard, but has neither tensor x nor y: it holds "
                f"{', '.join(shapes[path]) or 'nothing'}. Rename them, or move the file away"
            )
    return shards


def _shapes_in(path: Path) -> dict[str, list[int]]:
    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            return {name: file.get_slice(name).get_shape() for name in names}
    except SafetensorError as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def _read_shard(path: Path) -> list[Tensor]:
    with safe_open(path, "pt") as file:
        names = sorted({*file.keys()} & {*"xXyY"}, key=str.lower)
        if "".join(names).lower() != "xy":
            raise ValueError(f"{path} needs tensors x and y, but has {', '.join(file.keys())}")
        return [file.get_tensor(name) for name in names]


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
