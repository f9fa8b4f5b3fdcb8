"""Trains a shrunk model's blocks together, on the KL to its teacher, and keeps the best state."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..calibration.examples import Batch, Example, batched, count_scored, plain_examples
from ..engine.kernels import bf16_products
from ..models.loading import check_not_inference
from ..models.offloading import offload_folder
from ..models.running import compute_dtype_for, running
from ..models.weights import placed_expert, read_block
from ..pipeline.options import layer_numbers
from ..pipeline.progress import Progress
from ..pipeline.ranks import all_ranks
from ..runtime.families import decoder_layers
from ..runtime.layers import replacements
from .divergence import Divergence
from .options import HealOptions

WARM_UP = 0.05  # Of the run.
BETAS = (0.9, 0.98)
ROUTER_RATE = 0.1  # Its gradient does not see that it also moves tokens to other experts.


@dataclass(frozen=True)
class Healed:
    """The held-out KL, in nats."""

    before: float
    after: float


@torch.inference_mode(False)
def heal(
    student: PreTrainedModel,
    teacher: PreTrainedModel,
    batches: Sequence[Tensor],
    held_out: Sequence[Tensor],
    *,
    layers: Sequence[int] | None = None,
    lr: float = HealOptions.lr,
    reviews: int = 4,
    compute_dtype: torch.dtype | None = None,
    quiet: bool = False,
) -> Healed:
    """Trains the student in place, with a step for each batch of ids [sequences, time].

    It ends in the best of its first state and of `reviews` evenly spaced ones, on `held_out`.
    `layers` are by default the replaced ones; a portable model's must be named. In a process
    group, every process passes the same batches, and takes its share of each one's sequences.
    """
    HealOptions(lr=lr)
    if not len(batches) or reviews < 1:
        raise ValueError(f"healing needs batches and reviews, but has {len(batches)} and {reviews}")
    progress, size = Progress(quiet=quiet), math.ceil(len(batches) / reviews)
    with (
        healing(student, teacher, plain_examples(*held_out), layers, lr, compute_dtype) as healer,
        progress.stage("healing", len(batches)) as advance,
    ):
        for first in range(0, len(batches), size):
            for number, ids in enumerate(batches[first : first + size], first):
                healer.step(plain_examples(ids), (number + 0.5) / len(batches))
                advance(1)
            progress.say(f"held-out KL {healer.review():.4f}, from {healer.result().before:.4f}")
        return healer.result()


def _rms(tensor: Tensor) -> float:
    return float(tensor.detach().float().square().mean().sqrt())


def _trained(model: PreTrainedModel, index: int) -> list[tuple[nn.Parameter, float]]:
    """The block's matrices and biases, each with the unit of its rate: its RMS, unless that is 0.

    read_block gives views, and in any layout one of them begins where the parameter does.
    """
    block = placed_expert(model, index) or read_block(model, index)
    names = {
        view.data_ptr(): name
        for name, view in block.state_dict().items()
        if view.numel() and name.endswith((".weight", ".bias")) and "norm." not in name
    }
    own = [p for p in decoder_layers(model)[index].parameters() if p.data_ptr() in names]
    usual = min((_rms(p) for p in own if p.dim() > 1 and p.any()), default=0.0)
    return [
        (p, (_rms(p) or usual) * (ROUTER_RATE if names[p.data_ptr()].startswith("router.") else 1))
        for p in own
    ]


class Healer:
    """Adam on fp32 copies of the parameters, and their best values so far, as they are stored."""

    def __init__(
        self,
        kl: Divergence,
        held_out: Sequence[Example],
        peak_rates: dict[nn.Parameter, float],
        best: list[Tensor],
    ) -> None:
        self.kl, self.best, self.held_out_tokens = kl, best, count_scored(held_out)
        with bf16_products(False):
            self.held_out = [kl.with_targets(batch) for batch in self._share(held_out)]
        self.parameters, self.peak_rates = list(peak_rates), list(peak_rates.values())
        self.masters = [tensor.to(torch.float32, copy=True).contiguous() for tensor in best]
        self.adam = torch.optim.Adam(
            [{"params": [master]} for master in self.masters], betas=BETAS, fused=True
        )
        for master in self.masters:  # Now, so that state() has the same tensors at all times.
            moments = {name: torch.zeros_like(master) for name in ("exp_avg", "exp_avg_sq")}
            self.adam.state[master] = moments | {"step": master.new_zeros(())}
        if not math.isfinite(before := self._measure(best)):
            raise ValueError("the predictions are not finite, so there is nothing to heal")
        self.scores = torch.tensor([before, before], dtype=torch.float64)  # First and best.

    def step(self, examples: Sequence[Example], done: float) -> None:
        """`done` is the share of the run that is over. Gradients are sums, not means, so that a
        token weighs the same in a short batch."""
        self._use(self.masters)
        self.kl.add_gradient(*self._share(examples))
        gradients = [(torch.zeros_like(p) if p.grad is None else p.grad) for p in self.parameters]
        gradients = [gradient.float().contiguous() for gradient in gradients]
        all_ranks().add_up(gradients)
        if torch.stack([gradient.sum() for gradient in gradients]).isfinite().all():
            height = min(done / WARM_UP, (1 - done) / (1 - WARM_UP))
            groups = zip(self.adam.param_groups, self.peak_rates, gradients, strict=True)
            for group, peak, gradient in groups:
                group["lr"], group["params"][0].grad = peak * height, gradient
            self.adam.step()
        for tensor in (*self.parameters, *self.masters):
            tensor.grad = None

    def review(self) -> float:
        """The held-out KL of the present values, once rounded. They are kept if it is the best."""
        pairs = zip(self.masters, self.best, strict=True)
        rounded = [master.to(stored.dtype, copy=True) for master, stored in pairs]
        kl = self._measure(rounded)
        if kl < self.scores[1] and all(tensor.isfinite().all() for tensor in rounded):
            self.best[:], self.scores[1] = rounded, kl
        return kl

    def result(self) -> Healed:
        return Healed(*self.scores.tolist())

    def state(self) -> dict[str, Tensor]:
        """All that a run depends on. Writing into these tensors restores one."""
        found = {"scores": self.scores}
        for number, (master, best) in enumerate(zip(self.masters, self.best, strict=True)):
            own = self.adam.state[master] | {"master": master, "best": best}
            found |= {f"{number}.{name}": tensor for name, tensor in own.items()}
        return found

    def _use(self, values: Sequence[Tensor]) -> None:
        for parameter, value in zip(self.parameters, values, strict=True):
            parameter.data = value.to(parameter.dtype)

    def _share(self, examples: Sequence[Example]) -> list[Batch]:
        return batched(examples[all_ranks().share])

    @bf16_products(False)
    def _measure(self, values: Sequence[Tensor]) -> float:
        self._use(values)
        own = self.kl.value(*self.held_out)
        return max(sum(all_ranks().from_each(own)), 0) / self.held_out_tokens


@contextmanager
def healing(
    student: PreTrainedModel,
    teacher: PreTrainedModel,
    held_out: Sequence[Example],
    layers: Sequence[int] | None,
    lr: float,
    compute_dtype: torch.dtype | None,
) -> Iterator[Healer]:
    """However this ends, the student has its best values, and all else as it was."""
    if offload_folder(student) or offload_folder(teacher):
        raise ValueError("healing needs both models in memory, but one's layers are on disk")
    check_not_inference(student)
    chosen = replacements(student) if layers is None else layer_numbers(layers)
    rates = {p: lr * unit for index in chosen for p, unit in _trained(student, index)}
    if not rates:
        raise ValueError("the model has no replaced blocks to heal: name a portable one's layers")
    if not held_out:
        raise ValueError("healing needs held-out tokens")
    best = [p.detach().clone(memory_format=torch.contiguous_format) for p in rates]
    dtype = compute_dtype_for(student, compute_dtype)
    try:
        with running(teacher, dtype), running(student, dtype), bf16_products(not compute_dtype):
            for parameter in rates:
                parameter.requires_grad_().grad = None
            yield Healer(Divergence(student, teacher), held_out, rates, best)
    finally:
        for parameter, value in zip(rates, best, strict=True):
            parameter.data, parameter.grad = value, None
