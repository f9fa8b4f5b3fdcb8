"""Memory plans: whether a job needs offloading, and whether it fits even so.

A plan is an estimate from a model's shapes, so a job is refused before any weight is fetched.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedModel

from .. import _engine
from ..calibration.windows import context_for
from ..calibration.writing import CHAT_LENGTH, SAMPLE_LENGTH, kv_bytes, sequences_at_once
from ..files import size_text
from ..runtime.families import decoder_layers
from .activations import DEFAULT_BYTES

RUNTIME_BYTES = 500 << 20  # Python and PyTorch.
BATCH_BYTES = 200 << 20  # The engine's buffers, and what a batch makes inside a layer.
ON_DISK = "the model does not fit in memory, so its layers stay on disk"


@dataclass(frozen=True)
class Needs:
    """In bytes."""

    weights: int
    working: int  # Beside the activations: students, and the largest of the stages' own needs.
    writing: int  # While the teacher writes, when none of that is held.

    def memory(self) -> int:
        return RUNTIME_BYTES + self.weights + max(self.working, self.writing)


@dataclass(frozen=True)
class MemoryPlan:
    on_disk: bool  # Whether the decoder layers stay there.
    activations: int  # The bytes of them to hold in memory.


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def values_held(model: PreTrainedModel, on_disk: bool) -> int:
    """On disk: all but the layers, one of them, and the weight that is being read."""
    if not on_disk:
        return count_parameters(model)
    layers = decoder_layers(model)
    largest = max(parameter.numel() for parameter in layers.parameters())
    return (
        count_parameters(model)
        - count_parameters(layers)
        + max(map(count_parameters, layers))
        + largest // 2
    )


def logits_bytes(model: PreTrainedModel, context: int | None) -> int:
    config = model.config.get_text_config()
    return int(16 * context_for(config, context) * config.vocab_size)


def writing_bytes(model: PreTrainedModel, tokens: int, on_disk: bool) -> int:
    return max(
        kv_bytes(model, n) * min(tokens // n, sequences_at_once(model, n, on_disk=on_disk))
        for n in (SAMPLE_LENGTH, CHAT_LENGTH)
    )


def memory_limit(max_memory: int | None) -> int:
    return min(max_memory or _engine.total_memory(), _engine.total_memory())


def plan_memory(needs_if: Callable[[bool], Needs], max_memory: int | None) -> MemoryPlan:
    """needs_if(on_disk). Layers stay on disk only if they have to."""
    limit = memory_limit(max_memory)
    whole = needs_if(False)
    on_disk = whole.memory() > limit and whole.weights > 0
    needs = needs_if(on_disk)
    if needs.memory() > limit:
        how = " with one layer held at a time" if on_disk else ""
        raise ValueError(
            f"the job needs {size_text(needs.memory())} of memory{how}, of which "
            f"{size_text(needs.weights)} is weights, but there is {size_text(limit)}"
        )
    spare = limit - RUNTIME_BYTES - needs.weights - needs.working
    return MemoryPlan(on_disk, spare if max_memory else min(spare, DEFAULT_BYTES))
