"""Memory plans: whether a job needs offloading, and whether it fits even so.

A plan is an estimate from a model's shapes, so a job is refused before any weight is fetched.
"""

import ctypes
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import nn
from transformers import PreTrainedModel

from .. import _engine
from ..calibration.kv_caches import kv_bytes
from ..calibration.windows import context_for
from ..calibration.writing import CHAT_LENGTH, SAMPLE_LENGTH, sequences_at_once
from ..files import size_text
from ..runtime.families import decoder_layers
from .activations import DEFAULT_BYTES, ActivationStore

RUNTIME_BYTES = 500 << 20  # Python and PyTorch.
BATCH_BYTES = 200 << 20  # The engine's buffers, and what a batch makes inside a layer.
LEAST_WRITING_BYTES = 32 << 20
ON_DISK = "the model does not fit in memory, so its layers stay on disk"


@dataclass(frozen=True)
class Hardware:
    itemsize: int  # Of a weight, as the models run.
    max_memory: int | None = None  # The user's limit for the host.
    gpu: int | None = None  # The free bytes of the GPU that they run on, if they do.

    @property
    def host(self) -> int:
        return min(self.max_memory or _engine.total_memory(), _engine.total_memory())

    @property
    def limit(self) -> int:
        """Where the models run."""
        return self.host if self.gpu is None else self.gpu

    @property
    def name(self) -> str:
        return "memory" if self.gpu is None else "the GPU's memory"


@dataclass(frozen=True)
class Needs:
    """In bytes."""

    weights: int
    working: int  # Beside the activations: students, and the largest of the stages' own needs.
    writing: int  # While the teacher writes, when none of that is held.
    gpu_only: int = 0  # The part of `working` that the host is spared if there is a GPU.

    def memory(self) -> int:
        return RUNTIME_BYTES + self.weights + max(self.working, self.writing)


@dataclass(frozen=True)
class MemoryPlan:
    on_disk: bool  # Whether the decoder layers stay there.
    activations: int  # The bytes of them to hold in memory.
    peak: int = 0  # About the most that the job holds.
    on_gpu: int = 0  # The bytes of activations to hold there first.
    writing: int | None = None  # The most bytes of keys and values while a model writes.
    disk: int = 0  # What the job will write.

    def store(self, folder: Path) -> ActivationStore:
        return ActivationStore(self.activations, folder, self.on_gpu)


def keep_freed_memory() -> None:
    """For a process with memory to spare. glibc would return each step's temporaries to the system,
    which takes longer to supply new pages than we take to fill them."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        trim_threshold, mmap_threshold = -1, -3
        mallopt(trim_threshold, (1 << 31) - 1)
        mallopt(mmap_threshold, 32 << 20)


def use_huge_pages() -> None:
    """For a process with memory to spare, before PyTorch has made a tensor. Writing text reads all
    the weights for each token, in far more small pages than the TLB holds."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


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


def writing_room(hardware: Hardware, held: int) -> int:
    """For keys and values, beside so many bytes."""
    return max(hardware.limit - RUNTIME_BYTES - BATCH_BYTES - held, LEAST_WRITING_BYTES)


def plan_memory(needs_if: Callable[[bool], Needs], hardware: Hardware) -> MemoryPlan:
    """needs_if(on_disk). Layers stay on disk only if they have to."""
    on_disk = needs_if(False).memory() > hardware.limit
    needs = needs_if(on_disk)
    if needs.memory() > hardware.limit:
        raise ValueError(
            f"the job needs {size_text(needs.memory())} of {hardware.name} with one layer held at "
            f"a time, of which {size_text(needs.weights)} is weights, but there is "
            f"{size_text(hardware.limit)}"
        )
    spare, on_gpu = hardware.limit - RUNTIME_BYTES - needs.weights - needs.working, 0
    if hardware.gpu is not None:  # The host only chooses neurons, and holds what spills.
        on_host = needs_if(True).working - needs.gpu_only
        spare, on_gpu = hardware.host - RUNTIME_BYTES - on_host, spare
    if spare < 0:
        sizes = size_text(hardware.host - spare), size_text(hardware.host)
        raise ValueError("the job needs {} of the host's memory, but there is {}".format(*sizes))
    spare = spare if hardware.max_memory else min(spare, DEFAULT_BYTES)
    writing = max(writing_room(hardware, needs.weights), needs.writing)
    return MemoryPlan(on_disk, spare, needs.memory(), on_gpu, writing)
