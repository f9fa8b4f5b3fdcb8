"""The processes that torchrun started. Without it there is one, and these calls do nothing."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

T = TypeVar("T")


@contextmanager
def joined(device: torch.device) -> Iterator[torch.device]:
    """Yields this process's own device of that kind."""
    if distributed.is_initialized() or not distributed.is_torchelastic_launched():
        yield device
        return
    if device.type != "cpu":
        device = torch.device(device.type, int(os.environ["LOCAL_RANK"]))
        torch.accelerator.set_device_index(device)
    distributed.init_process_group(distributed.get_default_backend_for_device(device))
    try:
        yield device
    finally:
        distributed.destroy_process_group()


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def count() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def add_up(tensors: Iterable[Tensor]) -> None:
    """In place, over all processes."""
    for tensor in tensors if count() > 1 else ():
        distributed.all_reduce(tensor)


def copy_from_first(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors if count() > 1 else ():
        distributed.broadcast(tensor, 0)


def from_each(own: T) -> list[T]:
    found: list[Any] = [own] * count()
    if count() > 1:
        distributed.all_gather_object(found, own)
    return found


def from_first(make: Callable[[], T]) -> T:
    """Only the first process calls make()."""
    own: Any = None if rank() else make()
    first: T = from_each(own)[0]
    return first
