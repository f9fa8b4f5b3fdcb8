"""Keys and values, held as two jobs need them: writing many rows, and sharing a prefix."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache, DynamicLayer

from .examples import Batch, Prefix

Pair = tuple[Tensor, Tensor]  # Keys and values, each [rows, heads, time, head width].


def kv_bytes(model: PreTrainedModel, length: int) -> int:
    """About the size of one sequence's keys and values. Gemma 4's layers differ in their heads."""
    values = 0
    for layer in model.config.get_text_config().per_layer_config:
        heads = layer.num_attention_heads
        width = max(getattr(layer, "head_dim", None) or 0, layer.hidden_size // heads)
        values += 2 * width * (getattr(layer, "num_key_value_heads", None) or heads)
    return int(values * length * model.dtype.itemsize)


def shares_prefixes(model: PreTrainedModel) -> bool:
    """Linear attention and convolutions keep states of their own, which rows cannot share."""
    layers = DynamicCache(config=model.config).layers
    return all(isinstance(layer, DynamicLayer) for layer in layers)


def cache_of(model: PreTrainedModel, layer: Callable[[int], DynamicLayer]) -> DynamicCache:
    cache = DynamicCache(config=model.config)
    cache.layers = [layer(i) for i in range(model.config.get_text_config().num_hidden_layers)]
    return cache


def with_cache(model: PreTrainedModel, cache: DynamicCache) -> dict[str, Any]:
    """Keywords for the model's forward."""
    renamed = "cache" in inspect.signature(type(model).forward).parameters  # Within transformers 5.
    return {"cache" if renamed else "past_key_values": cache, "use_cache": True}


class ReservedLayer(DynamicLayer):
    """In memory reserved once. The stock layer copies all of it at each token.

    An update of one row goes to all rows.
    """

    def __init__(self, rows: int, length: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.rows, self.length, self.used = rows, length, 0

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Pair:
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

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Keeps those rows."""
        if self.is_initialized:
            for room in self.room:
                room[: len(beam_idx), :, : self.used] = room[beam_idx, :, : self.used]
            self.room = [room[: len(beam_idx)] for room in self.room]


class _PrefixLayer(DynamicLayer):
    """With a `length` of 0 it notes a prefix's keys and values. Otherwise it puts those before each
    row's own, and keeps nothing, so that a layer can run any number of times."""

    def __init__(self, noted: dict[int, Pair], index: int, length: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.noted, self.index, self.length = noted, index, length

    def get_seq_length(self) -> int:
        return self.length

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Pair:
        if not self.length:
            self.noted[self.index] = key_states, value_states
            return key_states, value_states
        keys, values = (t.expand(len(key_states), -1, -1, -1) for t in self.noted[self.index])
        return torch.cat([keys, key_states], 2), torch.cat([values, value_states], 2)


class PrefixCaches:
    """Lets batches continue their prefix, which has to pass each layer before they do."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self.noted = model, defaultdict[tuple[int, ...], dict[int, Pair]](dict)

    def cut(self) -> list[Pair]:
        """Makes the prefixes' keys and values leaves of the graph. Returns each with its leaf."""
        cuts = list[Pair]()
        for noted in self.noted.values():
            for index, pair in noted.items():
                keys, values = (t.detach().requires_grad_(t.requires_grad) for t in pair)
                noted[index] = keys, values
                cuts += zip(pair, noted[index], strict=True)
        return cuts

    def keywords(self, batch: Batch) -> dict[str, Any]:
        """For the model's forward."""
        prefix = tuple(batch.examples[0].ids) if isinstance(batch, Prefix) else batch.prefix
        if not prefix:
            return {"use_cache": False}
        noted, length = self.noted[prefix], len(batch.prefix)
        return with_cache(
            self.model, cache_of(self.model, lambda i: _PrefixLayer(noted, i, length))
        )
