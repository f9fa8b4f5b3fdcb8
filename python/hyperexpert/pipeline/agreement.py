"""How far a model's predictions are from its teacher's."""

import math
from dataclasses import dataclass

import torch
from torch.nn import functional

from .stream import Stream


@dataclass(frozen=True)
class Agreement:
    """Means over tokens, in nats. Cross-entropies leave out each window's first token."""

    kl: float
    top1: float  # The share of tokens for which both models' likeliest next token is the same.
    cross_entropy: float
    teacher_cross_entropy: float
    tokens: int


@torch.no_grad()
def compare(teacher: Stream, students: list[Stream], batches: int | None = None) -> list[Agreement]:
    """Of streams of the same batches, or of the first so many, after the last layer."""
    sums = torch.zeros(len(students), 4, dtype=torch.float64)
    tokens = predicted = 0
    for number, row in (
        (n, row) for n in teacher.numbers[:batches] for row in range(len(teacher.batches[n]))
    ):
        wanted = teacher.logits(number, row).log_softmax(-1)
        odds, best = wanted.exp(), wanted.argmax(-1)
        following = teacher.batches[number][row, 1:].to(wanted.device)
        own_loss = functional.nll_loss(wanted[:-1], following, reduction="sum")
        tokens, predicted = tokens + len(wanted), predicted + len(following)
        for total, student in zip(sums, students, strict=True):
            given = student.logits(number, row).log_softmax(-1)
            same = (given.argmax(-1) == best).sum()
            loss = functional.nll_loss(given[:-1], following, reduction="sum")
            kl = -given.sub_(wanted).mul_(odds).sum()
            total += torch.tensor([float(value) for value in (kl, same, loss, own_loss)])
    means = (sums / torch.tensor([tokens, tokens, predicted, predicted])).tolist()
    if not all(math.isfinite(value) for row in means for value in row):
        raise ValueError("the predictions are not finite, so there is no result")
    return [Agreement(max(kl, 0.0), top1, loss, own, tokens) for kl, top1, loss, own in means]
