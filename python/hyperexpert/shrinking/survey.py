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
from ..calibration.examples import BATCH_TOKENS, Batch, Role
from ..calibration.sampling import draw
from ..engine.fitting import dense, engine_for
from ..models.portable import portable_units
from ..models.running import blocks_on_engine
from ..models.weights import count_values, read_block
from ..pipeline.activations import Activations
from ..pipeline.driver import Driver
from ..pipeline.stream import Stream, rows_in_chunk
from ..pipeline.workspace import Workspace
from ..runtime.block import Block
from ..runtime.layers import tap

SURVEY_BATCHES = _engine.ShrinkDefaults.survey_tokens // BATCH_TOKENS
LEAST_PROMPT_WEIGHT = 0.05


@dataclass(frozen=True)
class Survey:
    """Of one block."""

    fisher: Tensor  # M = E[g g^T] of the gradients at Y: an error e in Y costs e^T M e / 2 nats.
    costs: list[_engine.WidthCosts]  # Of its base, and then of each expert.
    parameters: int
    prompt_weight: float = 1  # What an error costs at a prompt's token, against a scored one.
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
        packed[f"{index}.prompt_weight"] = torch.tensor(found.prompt_weight)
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
    prompt_weight = float(packed.get(f"{index}.prompt_weight", 1))
    return Survey(packed[f"{index}.sensitivity"], costs, parameters, prompt_weight)


def survey(
    model: PreTrainedModel,
    batches: Sequence[Batch],
    layers: Sequence[int],
    seed: int,
    space: Workspace,
    **neurons: float,
) -> dict[int, Survey]:
    """In one process. The keywords are those of hx::NeuronOptions."""
    found, inputs = dict[int, Survey](), dict[int, Activations]()
    engine = engine_for(model.device)

    def forward(index: int) -> None:
        if index >= min(layers):
            inputs[index] = driver.activations(stream.batches)
            for number in stream.numbers:
                inputs[index][number] = stream.hidden[number]
        with blocks_on_engine(model, [index]):
            stream.step(index)

    def backward(index: int) -> None:
        step_back = partial(_step_back, stream, index, own := inputs.pop(index))
        if index not in layers:
            for number in stream.numbers:
                step_back(number)
            return
        gradients, weight = engine.gram(driver.width), _prompt_weight(stream, own)
        with tap(model, index, None, lambda rows: gradients.add(dense(rows, engine.device))):
            pairs = driver.collect(step_back, weight)
        positions = sum(batch.ids.numel() for batch in stream.batches)
        scored = sum(int(batch.scored.sum()) for batch in batches)
        block, fisher = read_block(model, index), gradients.mean() * (positions / scored)
        with engine.turn():
            costs = engine.layer(block, pairs.cache(), fisher, **neurons).costs()
        found[index] = Survey(fisher, costs, count_values(block), weight)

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
    for number, batch in enumerate(stream.batches):
        gradient, chunks = torch.zeros_like(stream.hidden[number]), list[Tensor]()
        for hidden in torch.split(stream.scored(number), rows_in_chunk(stream.model)):
            if len(hidden):
                logits = stream.logits(own := hidden.detach().requires_grad_())
                loss = functional.cross_entropy(
                    logits, draw(logits.detach(), draws), reduction="sum"
                )
                chunks += torch.autograd.grad(loss, own)
        if chunks:
            gradient[batch.scored.to(gradient.device)] = torch.cat(chunks)
        stream.hidden[number] = gradient


def _prompt_weight(stream: Stream, inputs: Activations) -> float:
    """From the mean of |g|^2 |x|^2 in each role, since errors count relative to x."""
    sums, counts = torch.zeros(2, len(Role), dtype=torch.float64)
    for number, batch in enumerate(stream.batches):
        if (batch.roles == Role.PROMPT).any():
            gradient, size = (t[number].float().norm(dim=2).cpu() for t in (stream.hidden, inputs))
            roles = batch.roles.flatten().long()
            sums.index_add_(0, roles, (gradient * size).flatten().double().square())
            counts += roles.bincount(minlength=len(Role))
    means = sums / counts
    return float(
        (means[Role.PROMPT] / means[Role.SCORED]).nan_to_num(1).clamp(LEAST_PROMPT_WEIGHT, 1)
    )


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
