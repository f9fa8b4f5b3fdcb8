"""Keeps activations in memory up to a stated size, and past it on disk."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import load, save
from torch import Tensor

from . import _engine
from .engine import array


class Store:
    """`folder` is where files go; by default, the system's place for temporary ones."""

    def __init__(self, room: int, folder: Path | None = None) -> None:
        self.room, self.folder = room, folder

    @contextmanager
    def place(self, size: int) -> Iterator[Path | None]:
        """Takes `size` bytes of the room and yields None or, if they are not left, a new folder."""
        if size > self.room:
            with TemporaryDirectory(prefix="activations-", dir=self.folder) as folder:
                yield Path(folder)
            return
        self.room -= size
        try:
            yield None
        finally:
            self.room += size


class Shelf:
    """Tensors by number, in memory or in a folder."""

    def __init__(self, folder: Path | None) -> None:
        self.folder, self.held = folder, dict[int, Tensor]()

    def __setitem__(self, number: int, tensor: Tensor) -> None:
        tensor = tensor.detach().cpu().contiguous()
        if self.folder:
            (self.folder / str(number)).write_bytes(save({"": tensor}))
        elif number in self.held:
            self.held[number].copy_(tensor)  # New memory at each layer would fragment the heap.
        else:
            self.held[number] = tensor.clone()

    def __getitem__(self, number: int) -> Tensor:
        return (
            load((self.folder / str(number)).read_bytes())[""] if self.folder else self.held[number]
        )


class Pairs:
    """A block's X and Y, filled batch by batch, as a cache for the engine."""

    def __init__(self, rows: int, width: int, folder: Path | None) -> None:
        self.folder = folder
        self.x, self.y = (torch.empty(0 if folder else rows, width) for _ in range(2))
        self.rewind()

    def rewind(self) -> None:
        self.rows, self.shards = 0, count()

    def add(self, x: Tensor, y: Tensor) -> None:
        x, y = (side.flatten(0, -2).to("cpu", torch.float32) for side in (x, y))
        first, self.rows = self.rows, self.rows + len(x)
        if self.folder:
            shard = self.folder / f"shard_{next(self.shards):07}.safetensors"
            shard.write_bytes(save({"x": x, "y": y}))
        else:
            self.x[first : self.rows], self.y[first : self.rows] = x, y

    def cache(self) -> _engine.Cache:
        if self.folder:
            return _engine.Cache(self.folder)
        return _engine.Cache(array(self.x), array(self.y))
