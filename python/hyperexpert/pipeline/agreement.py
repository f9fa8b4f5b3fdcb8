"""How far a model's predictions are from its teacher's."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ..calibration.examples import NO_TOKEN
from ..engine.kernels import bf16_products
from .stream import Stream, rows_in_chunk


@dataclass(frozen=True)
class Agreement:
    """Means over the predictions that count, in nats. A text's last one has no cross-entropy."""

    kl: float
    top1: float  # The share of tokens for which both models' likeliest next token is the same.
    cross_entropy: float
    teacher_cross_entropy: float
    tokens: int
    # The share of examples in which that holds throughout. Along the teacher's greedy answer, that
    # is the share for which the model would generate the very same. None if any is plain text.
    same_answers: float | None = None


@torch.no_grad()
@bf16_products(False)
def compare(
    teacher: Stream, students: list[Stream], numbers: Iterable[int] | None = None
) -> list[Agreement]:
    """Of streams of the same batches, after the last layer: over those batches, or all."""
    chosen = teacher.numbers if numbers is None else numbers
    batches = {n: teacher.batches[n] for n in chosen if teacher.batches[n].scored.any()}
    figures = torch.cat([_by_token(teacher, students, number) for number in batches], 2).double()
    if not figures.isfinite().all():
        raise ValueError("the predictions are not finite, so there is no result")
    lengths = [size for batch in batches.values() for size in batch.scored.sum(1).tolist()]
    predicted = sum(int((b.following[b.scored] != NO_TOKEN).sum()) for b in batches.values())
    are_answers = all(example.answer for b in batches.values() for example in b.examples)
    found = []
    for kl, same, loss, own_loss in figures:
        whole = [bool(answer.all()) for answer in torch.split(same, lengths)]
        means = max(float(kl.mean()), 0.0), float(same.mean())
        losses = float(loss.sum()) / predicted, float(own_loss.sum()) / predicted
        share = sum(whole) / len(whole) if are_answers else None
        found.append(Agreement(*means, *losses, len(kl), share))
    return found


def _by_token(teacher: Stream, students: list[Stream], number: int) -> Tensor:
    """[students, 4, tokens]: the KL, whether the choices agree, and both cross-entropies."""
    batch, rows = teacher.batches[number], rows_in_chunk(teacher.model)
    columns = (batch.following[batch.scored], *(s.scored(number) for s in (teacher, *students)))
    chunks = []
    for following, target, *hidden in zip(*(torch.split(c, rows) for c in columns), strict=True):
        wanted = teacher.logits(target).log_softmax(-1)
        odds, best, following = wanted.exp(), wanted.argmax(-1), following.to(wanted.device)
        own_loss, figures = functional.nll_loss(wanted, following, reduction="none"), []
        for student, own in zip(students, hidden, strict=True):
            given = student.logits(own).log_softmax(-1)
            same = (given.argmax(-1) == best).float()
            loss = functional.nll_loss(given, following, reduction="none")
            kl = -given.sub_(wanted).mul_(odds).sum(-1)
            figures.append(torch.stack([kl, same, loss, own_loss]))
        chunks.append(torch.stack(figures).cpu())
    return torch.cat(chunks, 2)
