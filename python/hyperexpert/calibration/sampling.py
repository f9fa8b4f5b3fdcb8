"""Has a model continue many openings at once.

All rows advance one token at a time, and a row that is still inside its opening is fed from it. So
nothing is padded or masked. What all openings begin with, such as a system prompt, is read once.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache, DynamicLayer

CACHED_LOGITS = 1 << 18  # As many as a CPU's cache holds through a softmax.


class _ReservedLayer(DynamicLayer):
    """Keys and values in memory reserved once. The stock layer copies them all at each token.

    An update of one row goes to all rows.
    """

    def __init__(self, rows: int, length: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.rows, self.length, self.used = rows, length, 0

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        keys, values = key_states, value_states
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
            self.room = [
                t.new_empty(self.rows, t.shape[1], self.length, t.shape[3]) for t in (keys, values)
            ]
        first, self.used = self.used, self.used + keys.shape[2]
        for room, new in zip(self.room, (keys, values), strict=True):
            room[:, :, first : self.used] = new
        self.keys, self.values = (room[: len(keys), :, : self.used] for room in self.room)
        return self.keys, self.values


def draw(logits: Tensor, random: torch.Generator) -> Tensor:
    """A token for each row. torch.multinomial would draw a random number for every logit."""
    return _draw_at(logits, torch.rand(len(logits), 1, generator=random))


def _draw_at(logits: Tensor, places: Tensor) -> Tensor:
    """At places [rows, 1] in [0, 1) along each row's cumulative distribution."""
    places = places.to(logits.device)
    rows = max(CACHED_LOGITS // logits.shape[1], 1) if logits.is_cpu else len(logits)
    return torch.cat([*map(_tokens_at, torch.split(logits, rows), torch.split(places, rows))])


def _tokens_at(logits: Tensor, places: Tensor) -> Tensor:
    totals = logits.float().softmax(-1).cumsum_(-1)
    if not totals[:, -1].isfinite().all():
        raise ValueError(f"the model's predictions are not finite in {logits.dtype}")
    found = torch.searchsorted(totals, places * totals[:, -1:])
    return found[:, 0].clamp_(max=totals.shape[1] - 1)


@torch.no_grad()
def continuations(
    model: PreTrainedModel,
    openings: Sequence[Sequence[int]],
    length: int,
    temperatures: Tensor,
    banned: Sequence[int],
    random: torch.Generator,
    on_step: Callable[[], object] = lambda: None,
    share: slice = slice(None),
) -> Tensor:
    """[openings, length]: each opening, and what the model writes after it. A share of the rows
    gets the draws that it would among all."""
    ids = torch.full((len(openings), length), -1)
    for row, opening in zip(ids, openings, strict=True):
        row[: len(opening)] = torch.tensor(opening[:length])
    common = int(((ids == ids[:1]) & (ids >= 0)).all(0).cumprod(0).sum())
    places = torch.rand(length - 1, len(openings), 1, generator=random)[:, share]
    ids, temperatures = ids[share].to(model.device), temperatures[share].to(model.device)
    if not len(ids):
        return ids.cpu()
    cache = DynamicCache(config=model.config)
    if all(isinstance(layer, DynamicLayer) for layer in cache.layers):
        depth = model.config.get_text_config().num_hidden_layers
        cache.layers = [_ReservedLayer(len(ids), length) for _ in range(depth)]
    else:  # Linear attention and convolutions keep states of their own, which rows cannot share.
        common = 0
    renamed = "cache" in inspect.signature(type(model).forward).parameters  # Within transformers 5.
    options = {"cache" if renamed else "past_key_values": cache, "use_cache": True}
    if common > 1:
        model(ids[:1, : common - 1], logits_to_keep=1, **options)
    for time in range(1, length):
        if time >= common:
            logits = model(ids[:, time - 1 : time], **options).logits[:, 0]
            logits[:, list(banned)] = -torch.inf
            drawn = _draw_at(logits.div_(temperatures[:, None]), places[time - 1])
            ids[:, time] = drawn.where(ids[:, time] < 0, ids[:, time])
        on_step()
    return ids.cpu()
