"""A stream is the hidden states of many batches, at some depth of a model.

The model's own forward prepares masks, positions and the rest, and makes logits at the end, so a
stream knows nothing of any family.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..calibration.examples import Batch
from ..calibration.kv_caches import PrefixCaches
from ..models.check import EndOfPass, hidden_of
from ..runtime.families import decoder_layers, family_of
from ..runtime.layers import layer_of, set_attributes, tap
from .activations import Activations

CHUNK_LOGITS = 8_000_000  # From 32 MiB on, glibc asks the system for new pages each time.

Call = tuple[tuple[Any, ...], dict[str, Any]]  # What a layer is given beside its hidden states.
Ends = Callable[[], AbstractContextManager[object]]  # Around each run of the embedding or the head.


class _StandIn(nn.Module):
    """Has a decoder layer's attributes, which some models read, and another forward."""

    def __init__(self, layer: nn.Module, forward: Callable[..., Tensor]) -> None:
        super().__init__()
        self.attribute, self.forward = partial(getattr, layer), forward

    def __getattr__(self, name: str) -> Any:
        return self.attribute(name)


@contextmanager
def layers_bypassed(model: PreTrainedModel, forward: Callable[..., Tensor]) -> Iterator[None]:
    """forward(hidden, ...) runs in place of every decoder layer."""
    layers = decoder_layers(model)
    own = set_attributes(layers, {n: _StandIn(x, forward) for n, x in layers.named_children()})
    try:
        yield
    finally:
        set_attributes(layers, own)


class Stream:
    """It starts before the first layer. A `number` is a batch's, and an `index` a layer's.

    The batches begin with their prefixes, and go through a layer in order.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        batches: Sequence[Batch],
        hidden: Activations,
        ends: Ends = nullcontext,
    ) -> None:
        self.model, self.batches, self.hidden, self.ends = model, batches, hidden, ends
        self.numbers = range(len(batches))
        self.calls: list[list[Call]] = [[] for _ in batches]
        prefixes = PrefixCaches(model)
        for number, batch in enumerate(batches):
            with torch.no_grad(), ends(), layers_bypassed(model, partial(self._record, number)):
                model(batch.ids.to(model.device), logits_to_keep=1, **prefixes.keywords(batch))

    def _record(self, number: int, hidden: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        if not self.calls[number]:
            self.hidden[number] = hidden
        self.calls[number].append((arguments, keywords))
        return hidden

    def output(self, index: int, number: int, hidden: Tensor | None = None) -> Tensor:
        """What the layer makes of the batch, or of other hidden states in its place."""
        arguments, keywords = self.calls[number][index]
        hidden = self.hidden[number].to(self.model.device) if hidden is None else hidden
        return hidden_of(decoder_layers(self.model)[index](hidden, *arguments, **keywords))

    @torch.no_grad()
    def step(self, index: int, numbers: Sequence[int] | None = None) -> None:
        """Takes those batches, or all, through the layer."""
        for number in self.numbers if numbers is None else numbers:
            self.hidden[number] = self.output(index, number)

    def step_tapped(self, index: int, number: int) -> tuple[Tensor, Tensor]:
        """One batch's step, which also gives the block's X and Y."""
        seen: list[tuple[Tensor, Tensor]] = []
        with tap(self.model, index, lambda x, y: seen.append((x, y))):
            self.step(index, [number])
        return seen[0]

    def block_input(self, index: int, number: int) -> Tensor:
        """Runs the layer only as far as X. The stream stays where it is."""
        seen = []

        def stop(_module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            seen.append(arguments[0])
            raise EndOfPass

        first = layer_of(self.model, index).get_submodule(family_of(self.model.config).first)
        with first.register_forward_pre_hook(stop), suppress(EndOfPass):
            self.output(index, number)
        return seen[0]

    def scored(self, number: int) -> Tensor:
        """[n, d]: the batch's hidden states where its predictions count."""
        hidden = self.hidden[number]
        return hidden[self.batches[number].scored.to(hidden.device)]

    def logits(self, hidden: Tensor) -> Tensor:
        with self.ends():
            return head_logits(self.model, hidden)


def rows_in_chunk(model: PreTrainedModel) -> int:
    """Of logits."""
    return int(max(CHUNK_LOGITS // model.config.get_text_config().vocab_size, 1))


def head_logits(model: PreTrainedModel, hidden: Tensor) -> Tensor:
    """Of the last layer's output [n, d]. The model's forward knows its last norm, and any scale."""
    ids = torch.ones(len(hidden), 1, dtype=torch.long, device=model.device)
    with layers_bypassed(model, lambda *_, **__: hidden[:, None].to(model.device)):
        logits: Tensor = model(ids, use_cache=False).logits
    return logits.squeeze(1).float()
