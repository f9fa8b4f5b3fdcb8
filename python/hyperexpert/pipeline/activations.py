"""Keeps activations on the model's GPU while they fit, then in memory up to a stated size, and past
it on disk."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import load, save
from torch import Tensor

from .. import _engine
from ..engine.fitting import CPU, engine_for

Place = torch.device | Path  # Memory, or a folder.
DEFAULT_BYTES = 3 << 29  # Held in memory, unless the user gives a limit.
SHARE_OF_GPU = 1 / 3  # Of what is free once the model is there. Fitting needs the rest.


class ActivationStore:
    """`folder` is where files go; by default, the system's place for temporary ones."""

    def __init__(
        self, size: int = DEFAULT_BYTES, folder: Path | None = None, on_gpu: int | None = None
    ) -> None:
        self.free, self.folder, self.on_gpu = {CPU: size}, folder, on_gpu

    @contextmanager
    def place(self, size: int, near: torch.device = CPU) -> Iterator[Place]:
        """Takes `size` bytes on that device or the CPU or, if they are not left, a new folder."""
        if near.type == "cuda" and near not in self.free:
            share = int(SHARE_OF_GPU * torch.cuda.mem_get_info(near)[0])
            self.free[near] = share if self.on_gpu is None else min(share, self.on_gpu)
        device = next((own for own in (near, CPU) if size <= self.free.get(own, -1)), None)
        if device is None:
            with TemporaryDirectory(prefix="activations-", dir=self.folder) as folder:
                yield Path(folder)
            return
        self.free[device] -= size
        try:
            yield device
        finally:
            self.free[device] += size


class Activations:
    """A tensor for each batch, by its number, in memory or in a folder."""

    def __init__(self, place: Place) -> None:
        self.place, self.held = place, dict[int, Tensor]()

    def __setitem__(self, number: int, tensor: Tensor) -> None:
        tensor = tensor.detach().contiguous()
        if isinstance(self.place, Path):
            (self.place / str(number)).write_bytes(save({"": tensor}))
        elif number in self.held:
            self.held[number].copy_(tensor)  # New memory at each layer would fragment the heap.
        else:
            self.held[number] = tensor.to(self.place, copy=True)

    def __getitem__(self, number: int) -> Tensor:
        if isinstance(self.place, Path):
            return load((self.place / str(number)).read_bytes())[""]
        return self.held[number]


class Pairs:
    """A block's X and Y, filled batch by batch, as a cache for the engine."""

    def __init__(self, rows: int, width: int, place: Place) -> None:
        self.folder = place if isinstance(place, Path) else None
        device = CPU if isinstance(place, Path) else place
        self.x, self.y = torch.empty(2, 0 if self.folder else rows, width, device=device)
        self.rewind()

    def rewind(self) -> None:
        for shard in self.folder.iterdir() if self.folder else ():
            shard.unlink()
        self.rows, self.shards = 0, count()

    def add(self, x: Tensor, y: Tensor) -> None:
        x, y = (side.flatten(0, -2).to(self.x) for side in (x, y))
        first, self.rows = self.rows, self.rows + len(x)
        if self.folder:
            shard = self.folder / f"shard_{next(self.shards):07}.safetensors"
            shard.write_bytes(save({"x": x, "y": y}))
        else:
            self.x[first : self.rows], self.y[first : self.rows] = x, y

    def cache(self) -> _engine.Cache:
        if self.folder:
            return _engine.open_cache(self.folder)
        return engine_for(self.x.device).cache_of(self.x[: self.rows], self.y[: self.rows])
