"""Which tokens a block is fitted on. A token's weight is its chance of being among them.

Every scored token is. A prompt's tokens matter only as far as the answer reads them, which the
survey measures for each layer as the `prompt_weight`, from 0 to 1.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..calibration.examples import Batch, Prefix, Role

PREFIX_SHARE = 0.05  # The most of the rows that are copies of a prefix.


def rows_to_fit(batch: Batch, sides: Sequence[Tensor], prompt_weight: float) -> list[Tensor]:
    """Of tensors [examples, time, d]. The choice depends on the batch alone."""
    if batch.scored.all():
        return list(sides)
    draws = torch.rand(batch.ids.shape, generator=torch.Generator().manual_seed(batch.tokens))
    chosen = batch.scored | (batch.roles == Role.PROMPT) & (draws < prompt_weight)
    return [side[chosen.to(side.device)] for side in sides]


def prefix_copies(prefix: Prefix, batches: Sequence[Batch], prompt_weight: float) -> int:
    """All examples read it, but it has few different tokens, which soon fit."""
    readers = [batch for batch in batches if list(batch.prefix) == prefix.examples[0].ids]
    rows = sum(
        int(b.scored.sum()) * (1 - prompt_weight) + b.tokens * prompt_weight for b in readers
    )
    examples = sum(len(batch.examples) for batch in readers)
    return max(int(min(prompt_weight * examples, PREFIX_SHARE * rows / prefix.tokens)), 1)
