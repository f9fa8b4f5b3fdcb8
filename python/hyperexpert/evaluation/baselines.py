"""Simpler ways to a model of the same size. None sees the text that it is measured on.

Pruning weighs a neuron by its activations, as Wanda does a weight (Sun and others, 2023). Experts
are dropped by frequency, by the sum of their outputs' sizes, or by the mean of those, as in
REAP (Lasby and others, 2025).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import ceil

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .. import _engine
from ..calibration.examples import Batch, Role, count_tokens
from ..engine.fitting import CPU, train_expert
from ..models.weights import count_values, read_block, with_neurons
from ..pipeline.driver import Driver
from ..pipeline.workspace import Workspace
from ..runtime.block import Block, Mlp
from ..runtime.modeling_hyperexpert import ExpertChange

SCRATCH_PASSES, SCRATCH_BATCH = 4, 512
CLOSED = -1e4  # A selection bias that no score makes up for.


class NoChange(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.zeros_like(x)


@dataclass
class Usage:
    """What the tokens did in one block. Sums are by MLP, as "base" or "experts.3"."""

    energies: dict[str, Tensor] = field(default_factory=dict)  # Of each neuron.
    visits: dict[str, int] = field(default_factory=dict)
    sizes: dict[str, float] = field(default_factory=dict)  # Of the router-weighted output.
    influence: float = 0.0  # |Y - X|^2 / |Y|^2

    def add(self, block: Block, x: Tensor, y: Tensor) -> None:
        self.influence += float(((y - x).square().sum(-1) / (y.square().sum(-1) + 1e-30)).sum())
        for name, mlp, rows, weights in _inputs(block, x):
            neurons = mlp.hidden(rows)
            energy = (neurons * weights[:, None]).float().square().sum(0)
            self.energies[name] = self.energies.get(name, 0) + energy
            self.visits[name] = self.visits.get(name, 0) + len(rows)
            if name != "base":
                size = float((mlp.down(neurons).norm(dim=1) * weights).sum())
                self.sizes[name] = self.sizes.get(name, 0) + size


def _inputs(block: Block, x: Tensor) -> Iterator[tuple[str, Mlp, Tensor, Tensor]]:
    u = block.part("norm", x)
    if block.base is not None:
        yield "base", block.base, u, u.new_ones(len(u))
    if block.router is not None:
        read, weights, chosen = block.route(x, u)
        for number, expert in block.experts.items():
            assert isinstance(expert, Mlp)
            tokens, slots = (chosen == int(number)).nonzero(as_tuple=True)
            yield f"experts.{number}", expert, read[tokens], weights[tokens, slots]


def _mlp_values(block: Block, prefix: str | tuple[str, ...]) -> int:
    return sum(t.numel() for name, t in block.state_dict().items() if name.startswith(prefix))


def pruned(block: Block, usage: Usage, size: int) -> Block:
    """Each MLP keeps the same share of its neurons: those with the largest output. No refit."""
    in_mlps = _mlp_values(block, ("base.", "experts."))
    share = 1 - (count_values(block) - size) / in_mlps
    state, kept = block.state_dict(), {}
    for name, energy in usage.energies.items():
        merits = energy * state[f"{name}.down.weight"].float().square().sum(0)
        kept[name] = merits.topk(max(int(share * len(energy)), 1)).indices.sort().values
    return with_neurons(block, kept)


def experts_dropped(block: Block, merits: Sequence[float], size: int, *, reroute: bool) -> Block:
    """The best experts stay, as many as come nearest to the size."""
    each = _mlp_values(block, "experts.0.")
    count = max(round(len(merits) - (count_values(block) - size) / each), 1)
    dropped = sorted(range(len(merits)), key=lambda number: -merits[number])[count:]
    gone = tuple(f"experts.{number}." for number in dropped)
    state = {name: t for name, t in block.state_dict().items() if not name.startswith(gone)}
    if reroute:
        bias = state.get("router.selection_bias", state["router.weight"].new_zeros(len(merits)))
        closed = torch.tensor(dropped, dtype=torch.long, device=bias.device)
        state["router.selection_bias"] = bias.index_fill(0, closed, CLOSED)
    return Block(block.form, state)


def _dropping(block: Block, usage: Usage, size: int) -> dict[str, nn.Module]:
    names = [f"experts.{number}" for number in range(len(block.widths()) - 1)]
    merits = {
        "frequency": [float(usage.visits[name]) for name in names],
        "total output": [usage.sizes[name] for name in names],
        "REAP": [usage.sizes[name] / max(usage.visits[name], 1) for name in names],
    }
    return {
        f"experts dropped by {by}{', rerouted' if reroute else ''}": experts_dropped(
            block, merit, size, reroute=reroute
        )
        for by, merit in merits.items()
        for reroute in (False, True)
    }


def _from_scratch(cache: _engine.Cache, size: int, rows: int) -> nn.Module:
    batch = min(SCRATCH_BATCH, ceil(rows / 16))
    steps = ceil(SCRATCH_PASSES * rows / batch)
    options = _engine.DistillOptions(r=[4], steps=steps, batch=batch, normalize=True)
    return ExpertChange(train_expert(cache, options, size, lambda *_: None))


@torch.no_grad()
def make_baselines(
    model: PreTrainedModel,
    batches: Sequence[Batch],
    layers: Sequence[int],
    keep: float,
    space: Workspace,
    *,
    from_scratch: bool = True,
) -> dict[str, dict[int, nn.Module]]:
    """For each baseline, what takes the place of each block. A new one is an entry in `own`."""
    made: dict[str, dict[int, nn.Module]] = {}
    influences, sizes = dict[int, float](), dict[int, int]()

    def visit(index: int) -> None:
        if index not in layers:
            stream.step(index)
            return
        block, usage = read_block(model, index), Usage()

        def pair(number: int) -> tuple[Tensor, Tensor]:
            x, y = stream.step_tapped(index, number)
            real = (stream.batches[number].roles != Role.PADDING).to(x.device)
            usage.add(block, x[real].to(model.dtype), y[real])
            return x, y

        pairs = driver.collect(pair)
        influences[index], sizes[index] = usage.influence, count_values(block)
        size = int(keep * sizes[index])
        own: dict[str, nn.Module] = {"activation-aware pruning": pruned(block, usage, size)}
        if block.experts:
            own |= _dropping(block, usage, size)
        if from_scratch:
            scratch = _from_scratch(pairs.cache(), size, count_tokens(batches))
            own["expert from scratch"] = scratch.to(model.device)
        for name, module in own.items():
            made.setdefault(name, {})[index] = module
            driver.set_aside(module)

    with Driver(model, batches, space) as driver:
        stream, driver.pairs_device = driver.stream(), CPU  # An expert from scratch trains there.
        driver.run("making baselines", visit, dict.fromkeys(range(max(layers) + 1), 1))

    removed, excess = dict[int, nn.Module](), (1 - keep) * sum(sizes.values())
    for index in sorted(layers, key=influences.__getitem__):
        if excess > sizes[index] / 2 or not removed:
            removed[index], excess = NoChange(), excess - sizes[index]
    return made | {"whole blocks removed": removed}
