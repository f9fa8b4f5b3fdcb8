"""Has a model continue many openings at once.

All rows advance together, and a row that is still inside its opening is fed from it. So nothing is
padded or masked. What all openings begin with, such as a system prompt, is read once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache

from ..models.check import hidden_of
from ..runtime.families import decoder_layers
from .examples import common_length
from .kv_caches import ReservedLayer, cache_of, shares_prefixes, with_cache

UNWRITTEN = -1
CACHED_LOGITS = 1 << 18  # As many as a CPU's cache holds through a softmax.
READ_AT_ONCE = 2048  # Tokens of the openings.
LEAST_BUSY = 0.8  # Finished rows are dropped once fewer than this share are at work.


@dataclass(frozen=True)
class Style:
    """How to continue. A row ends at `length` tokens in all, or at `most` new ones, or a stop."""

    length: int
    most: int | None = None
    temperatures: tuple[float, float] = (0, 0)  # Each row gets one between these. 0 is greedy.
    banned: Sequence[int] = ()
    stops: Sequence[int] = ()
    stop_text: str | None = None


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
    _check_finite(totals[:, -1], logits.dtype)
    found = torch.searchsorted(totals, places * totals[:, -1:])
    return found[:, 0].clamp_(max=totals.shape[1] - 1)


def _likeliest(logits: Tensor) -> Tensor:
    largest, tokens = logits.max(-1)
    _check_finite(largest, logits.dtype)
    return tokens


def _check_finite(values: Tensor, dtype: torch.dtype) -> None:
    if not values.isfinite().all():
        raise ValueError(f"the model's predictions are not finite in {dtype}")


class Continuations:
    """`ids` [openings, time] has each opening and what follows it, and then UNWRITTEN.

    A `share` of the rows gets the draws that it would among all.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        openings: Sequence[Sequence[int]],
        style: Style,
        seed: int = 0,
        share: slice = slice(None),
    ) -> None:
        self.model, self.style = model, style
        starts = torch.tensor([min(len(opening), style.length) for opening in openings])
        ends = (starts + (style.most or style.length)).clamp(max=style.length)
        ids = torch.full((len(openings), int(ends.max())), UNWRITTEN)
        for row, opening, start in zip(ids, openings, starts, strict=True):
            row[:start] = torch.tensor(opening[:start])
        draws, (low, high) = torch.Generator().manual_seed(seed), style.temperatures
        heat, self.places = torch.rand(ids.shape, generator=draws)[share].tensor_split([1], 1)
        self.temperatures = low + (high - low) * heat
        self.ids, self.starts, self.ends = ids[share], starts[share], ends[share]
        self.hidden: Tensor | None = None
        self.live = torch.arange(len(self.ids))  # The rows in the cache.
        self.time = 0  # The tokens that those have read.
        self.common, self.stride, self.cache = 0, 1, DynamicCache(config=model.config)
        if shares_prefixes(model):
            self.common = common_length([list(opening[: style.length]) for opening in openings])
            self.stride = max(READ_AT_ONCE // len(openings), 1)
            self.cache = cache_of(model, lambda _: ReservedLayer(*self.ids.shape))

    def keep_hidden(self) -> None:
        """`hidden` [openings, time, d] then gets the last layer's outputs."""
        width = self.model.config.get_text_config().hidden_size
        self.hidden = torch.empty(*self.ids.shape, width, dtype=self.model.dtype)

    @torch.no_grad()
    def write(
        self,
        decode: Callable[[list[int]], str] = str,
        on_step: Callable[[float], object] = lambda _share: None,
    ) -> Tensor:
        """`decode` is needed for a `stop_text`. on_step gets the share of the work just done."""
        if not len(self.ids):
            return self.ids
        length, shortest = self.ids.shape[1], int(self.starts.min())
        while self.time < self.common:
            self._read(min(self.time + READ_AT_ONCE, self.common), rows=1)
        while self.time < shortest - 1:
            self._read(min(self.time + self.stride, shortest - 1))
        while (busy := self.ends[self.live] > self.time + 1).any():
            if busy.float().mean() < LEAST_BUSY:
                self.cache.reorder_cache(busy.nonzero()[:, 0].to(self.model.device))  # type: ignore[arg-type]
                self.live = self.live[busy]
            self._add(self._choose(self._read(self.time + 1)), decode)
            on_step(1 / length)
        on_step(1 - (self.time - shortest + 1) / length)
        return self.ids

    def _read(self, end: int, rows: int | None = None) -> Tensor:
        """Takes the live rows, or the first so many, up to there. Returns their last logits."""
        span, self.time = slice(self.time, end), end

        def keep(_layer: object, _arguments: object, output: Any) -> None:
            if self.hidden is not None:
                self.hidden[self.live, span] = hidden_of(output).cpu()

        ids = self.ids[self.live[:rows], span].clamp(min=0).to(self.model.device)
        with decoder_layers(self.model)[-1].register_forward_hook(keep):
            out = self.model(ids, logits_to_keep=1, **with_cache(self.model, self.cache))
        logits: Tensor = out.logits[:, -1]
        return logits

    def _choose(self, logits: Tensor) -> Tensor:
        logits[:, list(self.style.banned)] = -torch.inf
        if not any(self.style.temperatures):
            return _likeliest(logits).cpu()
        logits.div_(self.temperatures[self.live].to(logits))
        return _draw_at(logits, self.places[self.live, self.time - 1, None]).cpu()

    def _add(self, tokens: Tensor, decode: Callable[[list[int]], str]) -> None:
        writing = (self.starts[self.live] <= self.time) & (self.time < self.ends[self.live])
        rows, tokens, end = self.live[writing], tokens[writing], self.time + 1
        self.ids[rows, self.time] = tokens
        self.ends[rows[torch.isin(tokens, torch.tensor(self.style.stops).long())]] = end
        for row in rows.tolist() if self.style.stop_text else ():
            if str(self.style.stop_text) in decode(self.ids[row, self.starts[row] : end].tolist()):
                self.ends[row] = end
