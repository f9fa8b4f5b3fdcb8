"""The processes that share a job, such as those that torchrun started."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from .. import _engine

T = TypeVar("T")

PATIENCE = timedelta(days=7)  # The others wait while the first one surveys or fits.


@dataclass(frozen=True)
class Ranks:
    """Every process makes the same calls, in the same order. Alone, they send nothing."""

    rank: int = 0
    count: int = 1

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def share(self) -> slice:
        """This process's part of a sequence."""
        return slice(self.rank, None, self.count)

    def add_up(self, tensors: Iterable[Tensor]) -> None:
        """In place, over all processes."""
        for tensor in tensors if self.count > 1 else ():
            distributed.all_reduce(tensor)

    def copy_from_first(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.count > 1 else ():
            distributed.broadcast(tensor, 0)

    def from_each(self, own: T) -> list[T]:
        found = [own] * self.count
        if self.count > 1:
            distributed.all_gather_object(found, own)
        return found

    def to_first(self, own: T) -> list[T]:
        """Each one's value in the first process, and nothing in the others."""
        found = [own] * self.count if self.is_first else []
        if self.count > 1:
            distributed.gather_object(own, found or None)
        return found

    def from_first(self, make: Callable[[], T]) -> T:
        """Only the first process calls make(). If that fails, they all do, with its message."""
        if self.count == 1:
            return make()
        outcome: list[Any] = [None, None]  # The result, and what went wrong.
        if self.is_first:
            try:
                with _threads_of_all_local_ranks():
                    outcome[0] = make()
            except Exception as error:
                distributed.broadcast_object_list([None, str(error) or type(error).__name__])
                raise
        distributed.broadcast_object_list(outcome)
        if outcome[1]:
            raise RuntimeError(f"the first process failed: {outcome[1]}")
        made: T = outcome[0]
        return made


@contextmanager
def _threads_of_all_local_ranks() -> Iterator[None]:
    """While the others on this machine wait, their cores are free."""
    own = torch.get_num_threads()
    try:
        _set_threads(own * int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        yield
    finally:
        _set_threads(own)


def _set_threads(count: int) -> None:
    torch.set_num_threads(count)
    _engine.set_threads(count)


ALONE = Ranks()


def all_ranks() -> Ranks:
    if not distributed.is_initialized():
        return ALONE
    return Ranks(distributed.get_rank(), distributed.get_world_size())


@contextmanager
def process_group(device: torch.device) -> Iterator[torch.device]:
    """Yields this process's own device of that kind."""
    if distributed.is_initialized() or not distributed.is_torchelastic_launched():
        yield device
        return
    if device.type != "cpu":
        device = torch.device(device.type, int(os.environ["LOCAL_RANK"]))
        torch.accelerator.set_device_index(device)
    backends = {"cpu": "gloo", device.type: distributed.get_default_backend_for_device(device)}
    distributed.init_process_group(",".join(map(":".join, backends.items())), timeout=PATIENCE)
    yield device
    # Not after an error: it would wait for the others. torchrun ends them once this one exits.
    distributed.destroy_process_group()
