"""One pass there and back over a sample of the text: what each block's errors cost the model's
predictions, and what narrowing its MLPs would."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from .. import _engine
from ..calibration.sampling import draw
from ..engine.fitting import dense, engine_for
from ..models.portable import portable_units
from ..models.running import blocks_on_engine
from ..models.weights import count_values, read_block
from ..pipeline.activations import Activations
from ..pipeline.driver import Driver
from ..pipeline.stream import Stream
from ..pipeline.workspace import Workspace
from ..runtime.block import Block
from ..runtime.layers import tap

SURVEY_BATCHES = 16


@dataclass(frozen=True)
class Survey:
    """Of one block."""

    fisher: Tensor  # M = E[g g^T] of the gradients at Y: an error e in Y costs e^T M e / 2 nats.
    costs: list[_engine.WidthCosts]  # Of its base, and then of each expert.
    parameters: int
    units: Sequence[int] = ()  # For a portable model: see portable_units.

    def size(self, widths: Sequence[int]) -> int:
        pairs = zip(self.costs, widths, strict=True)
        return self.parameters - sum((len(c.kl) - 1 - w) * c.per_neuron for c, w in pairs)

    def full_widths(self) -> list[int]:
        return [len(costs.kl) - 1 for costs in self.costs]

    def narrowest(self, multiple: int) -> list[int]:
        return [0 if c.removable else min(multiple, len(c.kl) - 1) for c in self.costs]

    def kl(self, widths: Sequence[int]) -> float:
        return sum(costs.kl[width] for costs, width in zip(self.costs, widths, strict=True))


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


def with_units(model: PreTrainedModel, surveys: dict[int, Survey]) -> dict[int, Survey]:
    return {i: replace(found, units=portable_units(model, i)) for i, found in surveys.items()}


def pack(surveys: dict[int, Survey]) -> dict[str, Tensor]:
    """As tensors, for a file."""
    packed = {}
    for index, found in surveys.items():
        packed[f"{index}.sensitivity"] = found.fisher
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
    seed: int,
    space: Workspace,
) -> dict[int, Survey]:
    """In one process."""
    found, inputs = dict[int, Survey](), dict[int, Activations]()
    engine = engine_for(model.device)

    def forward(index: int) -> None:
        if index >= min(layers):
            inputs[index] = driver.activations(batches)
            for number in stream.numbers:
                inputs[index][number] = stream.hidden[number]
        with blocks_on_engine(model, [index]):
            stream.step(index)

    def backward(index: int) -> None:
        gradients = engine.gram(driver.width)
        with tap(model, index, None, lambda rows: gradients.add(dense(rows, engine.device))):
            pairs = driver.collect(partial(_step_back, stream, index, inputs.pop(index)))
        if index in layers:
            block, fisher = read_block(model, index), gradients.mean()
            costs = engine.layer(block, pairs.cache(), fisher).costs()
            found[index] = Survey(fisher, costs, count_values(block))

    with Driver(model, batches, space) as driver:
        stream = driver.stream()
        driver.run("surveying, forward", forward)
        _start_gradients(stream, seed)
        driver.run("surveying, backward", backward, dict.fromkeys(reversed(inputs), 1))
    return found


@torch.enable_grad()
def _start_gradients(stream: Stream, seed: int) -> None:
    """Replaces the last hidden states by the gradient of a loss on the model's own guesses."""
    draws = torch.Generator().manual_seed(seed)
    for number in stream.numbers:
        hidden = stream.hidden[number].to(stream.model.device).clone().requires_grad_()
        for row in range(len(hidden)):
            logits = stream.logits(number, row, hidden[row])
            targets = draw(logits.detach(), draws)
            torch.autograd.backward(functional.cross_entropy(logits, targets, reduction="sum"))
        assert hidden.grad is not None
        stream.hidden[number] = hidden.grad


@torch.enable_grad()
def _step_back(
    stream: Stream, index: int, inputs: Activations, number: int
) -> tuple[Tensor, Tensor]:
    """Takes one batch's gradient back through the layer, and returns the block's X and Y."""
    hidden, seen = inputs[number].to(stream.model.device).detach().requires_grad_(), []
    with tap(stream.model, index, lambda x, y: seen.append((x, y))):
        out = stream.output(index, number, hidden)
    (stream.hidden[number],) = torch.autograd.grad(
        out, hidden, stream.hidden[number].to(out.device)
    )
    return seen[0]
