"""Plain weight quantization, as a baseline: each group of 32 shares one 16-bit scale."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional

GROUP = 32


def rounded(weights: Tensor, bits: int) -> Tensor:
    """To the nearest of 2^bits even steps, with each group's extreme value on the outermost."""
    width, half = weights.shape[-1], 1 << (bits - 1)
    groups = torch.unflatten(functional.pad(weights.float(), (0, -width % GROUP)), -1, (-1, GROUP))
    extremes = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
    steps = (extremes / -half).half().float()
    levels = (groups / steps).nan_to_num_(0, 0, 0).round_().clamp_(-half, half - 1)
    return levels.mul_(steps).flatten(-2)[..., :width].to(weights.dtype).contiguous()


def stored_bytes(parameters: Iterable[Tensor], itemsize: int, bits: int) -> int:
    """Vectors stay as they are."""
    return sum(
        p.numel() * (bits * GROUP + 16) // (8 * GROUP) if p.dim() > 1 else p.numel() * itemsize
        for p in parameters
    )


class Rounding:
    """Calling it gives a context in which these matrices are rounded."""

    def __init__(self, parameters: Iterable[nn.Parameter], bits: int) -> None:
        with torch.no_grad():
            self.others = [(p, rounded(p, bits)) for p in parameters if p.dim() > 1]

    @contextmanager
    def __call__(self) -> Iterator[None]:
        own = [parameter.data for parameter, _ in self.others]
        for parameter, other in self.others:
            parameter.data = other
        try:
            yield
        finally:
            for (parameter, _), data in zip(self.others, own, strict=True):
                parameter.data = data
