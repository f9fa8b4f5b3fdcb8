"""Takes many batches through a model one decoder layer at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .activations import Shelf, Store
from .corpus import count_tokens
from .families import decoder_layers
from .layers import tap

Call = tuple[tuple[Any, ...], dict[str, Any]]  # What a layer is given beside its hidden states.
Ends = Callable[[], AbstractContextManager[object]]  # Around each run of the embedding or the head.


@contextmanager
def _layers_bypassed(model: PreTrainedModel, stand_in: Callable[..., Tensor]) -> Iterator[None]:
    """stand_in(hidden, ...) runs in place of every decoder layer."""
    layers = decoder_layers(model)
    own = [vars(layer).get("forward") for layer in layers]  # accelerate's hooks set one.
    for layer in layers:
        vars(layer)["forward"] = stand_in
    try:
        yield
    finally:
        for layer, forward in zip(layers, own, strict=True):
            vars(layer).pop("forward")
            if forward:
                vars(layer)["forward"] = forward


def hidden_bytes(model: PreTrainedModel, batches: Sequence[Tensor]) -> int:
    """Of the batches' hidden states at one layer."""
    width: int = model.config.get_text_config().hidden_size
    return count_tokens(batches) * width * model.dtype.itemsize


class Walk:
    """Each batch's hidden states at some depth, starting before the first layer.

    The model's own forward prepares masks, positions and the rest, and makes logits at the end, so
    this knows nothing of any family.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        batches: Sequence[Tensor],
        shelf: Shelf,
        ends: Ends = nullcontext,
    ) -> None:
        self.model, self.batches, self.hidden, self.ends = model, batches, shelf, ends
        self.calls: list[list[Call]] = [[] for _ in batches]
        for number, ids in enumerate(batches):
            with torch.no_grad(), ends(), _layers_bypassed(model, partial(self._record, number)):
                model(ids.to(model.device), use_cache=False, logits_to_keep=1)

    def _record(self, number: int, hidden: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        if not self.calls[number]:
            self.hidden[number] = hidden
        self.calls[number].append((arguments, keywords))
        return hidden

    def output(self, index: int, number: int, hidden: Tensor | None = None) -> Tensor:
        """What layer `index` makes of the batch."""
        arguments, keywords = self.calls[number][index]
        layer: nn.Module = decoder_layers(self.model)[index]
        hidden = self.hidden[number].to(self.model.device) if hidden is None else hidden
        out = layer(hidden, *arguments, **keywords)
        result: Tensor = out[0] if isinstance(out, tuple) else out
        return result

    @torch.no_grad()
    def step(self, index: int, number: int) -> None:
        self.hidden[number] = self.output(index, number)

    def step_all(self, index: int) -> None:
        for number in range(len(self.batches)):
            self.step(index, number)

    def step_tapped(self, index: int, number: int) -> tuple[Tensor, Tensor]:
        """A step that also gives the block's X and Y."""
        seen: list[tuple[Tensor, Tensor]] = []
        with tap(self.model, index, lambda x, y: seen.append((x, y))):
            self.step(index, number)
        return seen[0]

    def logits(self, number: int, row: int, hidden: Tensor | None = None) -> Tensor:
        """[time, vocabulary] for one sequence, once it has passed the last layer."""
        device = self.model.device
        last = (self.hidden[number][row].to(device) if hidden is None else hidden)[None]
        with self.ends(), _layers_bypassed(self.model, lambda *_, **__: last):
            out = self.model(self.batches[number][row, None].to(device), use_cache=False)
        logits: Tensor = out.logits[0].float()
        return logits

    def sequences(self) -> list[tuple[int, int]]:
        """Each one's batch and row."""
        return [(n, row) for n, batch in enumerate(self.batches) for row in range(len(batch))]


def start_walk(
    model: PreTrainedModel,
    batches: Sequence[Tensor],
    store: Store,
    stack: ExitStack,
    ends: Ends = nullcontext,
) -> Walk:
    """Its place in the store lasts as long as the stack."""
    shelf = Shelf(stack.enter_context(store.place(hidden_bytes(model, batches), model.device)))
    return Walk(model, batches, shelf, ends)
