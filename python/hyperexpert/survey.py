"""One pass there and back over a sample of the text: what each block's errors cost the model's
predictions, and what narrowing its MLPs would."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from . import _engine
from .activations import Shelf, Store, start_pairs
from .block import Block
from .engine import dense, engine_for
from .families import decoder_layers
from .kernels import blocks_on_engine
from .layers import tap
from .progress import Progress
from .residence import resident
from .sampling import draw
from .walk import Walk, hidden_bytes, start_walk
from .weights import read_block


@dataclass(frozen=True)
class Survey:
    """Of one block."""

    sensitivity: Tensor  # [d, d]: an error e in Y costs about e^T M e / 2 nats.
    costs: list[_engine.WidthCosts]  # Of its base, and then of each expert.
    parameters: int

    def size(self, widths: Sequence[int]) -> int:
        pairs = zip(self.costs, widths, strict=True)
        return self.parameters - sum((len(c.kl) - 1 - w) * c.per_neuron for c, w in pairs)

    def full_widths(self) -> list[int]:
        return [len(costs.kl) - 1 for costs in self.costs]

    def narrowest(self, multiple: int) -> list[int]:
        return [0 if c.removable else min(multiple, len(c.kl) - 1) for c in self.costs]

    def kl(self, widths: Sequence[int]) -> float:
        return sum(costs.kl[width] for costs, width in zip(self.costs, widths, strict=True))


def count_values(block: torch.nn.Module) -> int:
    return sum(tensor.numel() for tensor in block.state_dict().values())


def outline(block: Block) -> Survey:
    """What the block's shapes alone say: its sizes, and no costs."""
    state = block.state_dict()
    costs = []
    for number, width in enumerate(block.widths()):
        prefix = f"experts.{number - 1}." if number else "base."
        own = (t for n, t in state.items() if n.startswith(prefix) and not n.endswith("down.bias"))
        per_neuron = sum(tensor.numel() for tensor in own) // max(width, 1)
        costs.append(_engine.WidthCosts([0.0] * (width + 1), per_neuron, number > 0))
    return Survey(torch.empty(0), costs, count_values(block))


def pack(surveys: dict[int, Survey]) -> dict[str, Tensor]:
    """As tensors, for a file."""
    packed = {}
    for index, found in surveys.items():
        packed[f"{index}.sensitivity"] = found.sensitivity
        packed[f"{index}.sizes"] = torch.tensor(
            [found.parameters, *(c.per_neuron for c in found.costs)]
        )
        for number, costs in enumerate(found.costs):
            packed[f"{index}.kl.{number}"] = torch.tensor(costs.kl, dtype=torch.float64)
    return packed


def unpack(packed: dict[str, Tensor], index: int) -> Survey:
    parameters, *per_neuron = packed[f"{index}.sizes"].tolist()
    costs = [
        _engine.WidthCosts(packed[f"{index}.kl.{number}"].tolist(), each, number > 0)
        for number, each in enumerate(per_neuron)
    ]
    return Survey(packed[f"{index}.sensitivity"], costs, parameters)


def survey(
    model: PreTrainedModel,
    batches: Sequence[Tensor],
    layers: Sequence[int],
    store: Store,
    seed: int,
    progress: Progress,
) -> dict[int, Survey]:
    depth, width = len(decoder_layers(model)), model.config.get_text_config().hidden_size
    rows, size = sum(map(torch.numel, batches)), hidden_bytes(model, batches)
    back = range(depth - 1, min(layers) - 1, -1)
    found, engine = {}, engine_for(model.device)
    with ExitStack() as stack, progress.stage("surveying", depth + 4 * len(back)) as advance:
        pairs = start_pairs(rows, width, store, stack, model.device)
        walk, inputs = start_walk(model, batches, store, stack), {}
        for index in range(depth):
            if index in back:
                inputs[index] = Shelf(stack.enter_context(store.place(size, model.device)))
                for number in range(len(batches)):
                    inputs[index][number] = walk.hidden[number]
            with resident(model, index), blocks_on_engine(model, [index]):
                walk.step_all(index)
            advance(1)
        _start_gradients(walk, seed)
        for index in back:
            with resident(model, index):
                gradients = engine.gram(width)
                pairs.rewind()
                with tap(model, index, pairs.add, partial(_add_rows, gradients, engine.device)):
                    _step_back(walk, index, inputs.pop(index))
                if index in layers:
                    block, sensitivity = read_block(model, index), gradients.mean()
                    layer = engine.layer(block, pairs.cache(), sensitivity)
                    found[index] = Survey(sensitivity, layer.costs(), count_values(block))
                    del block, layer  # They would keep this layer's weights beside the next's.
            advance(4)
    return found


def _add_rows(gram: _engine.Gram, device: torch.device, rows: Tensor) -> None:
    gram.add(dense(rows, device))


@torch.enable_grad()
def _start_gradients(walk: Walk, seed: int) -> None:
    """Replaces the last hidden states by the gradient of a loss on the model's own guesses."""
    draws = torch.Generator().manual_seed(seed)
    for number in range(len(walk.batches)):
        hidden = walk.hidden[number].to(walk.model.device).clone().requires_grad_()
        for row in range(len(hidden)):
            logits = walk.logits(number, row, hidden[row])
            targets = draw(logits.detach(), draws)
            torch.autograd.backward(functional.cross_entropy(logits, targets, reduction="sum"))
        assert hidden.grad is not None
        walk.hidden[number] = hidden.grad


@torch.enable_grad()
def _step_back(walk: Walk, index: int, inputs: Shelf) -> None:
    for number in range(len(walk.batches)):
        hidden = inputs[number].to(walk.model.device).detach().requires_grad_()
        out = walk.output(index, number, hidden)
        (walk.hidden[number],) = torch.autograd.grad(
            out, hidden, walk.hidden[number].to(out.device)
        )
