"""Decides whether a model's layers stay on disk, and refuses at the start a job that the memory or
the disk cannot hold even so."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import nn
from transformers import PreTrainedModel

from . import _engine
from .corpus import (
    BATCH_TOKENS,
    CHAT_LENGTH,
    SAMPLE_LENGTH,
    default_tokens,
    kv_bytes,
    sequences_at_once,
)
from .families import decoder_layers
from .files import check_room, size_text
from .options import Options
from .shrinking import ACTIVATION_BYTES, SURVEY_BATCHES, chosen_layers
from .survey import count_values
from .text import context_for
from .weights import read_block

RUNTIME_BYTES = 500 << 20  # Python and PyTorch.
BATCH_BYTES = 200 << 20  # The engine's buffers, and what a batch makes inside a layer.
UNEVENNESS = 1.75  # About the largest share that a layer keeps, over the mean share.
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
class Room:
    on_disk: bool  # Whether the decoder layers stay there.
    activations: int  # The bytes of them to hold in memory.


def room_to_shrink(
    model: PreTrainedModel, options: Options, itemsize: int, max_memory: int | None, out: Path
) -> Room:
    """The model is a skeleton, and `itemsize` is 0 if its weights go to a GPU."""
    config = model.config.get_text_config()
    blocks = [read_block(model, index) for index in chosen_layers(model.config, options)]
    keep, width = options.keep or 1, config.hidden_size
    tokens = options.tokens or default_tokens(model)
    students = int(4 * keep * sum(map(count_values, blocks)))
    grams = max(8 * sum(w * w for w in block.widths()) for block in blocks)
    largest_share = keep if options.portable else min(UNEVENNESS * keep, 1)
    # Weights, gradients, two moments, the start, and the best of the mixes so far.
    fitting = grams + int(24 * largest_share * max(map(count_values, blocks)))
    surveys = 4 * width * width * len(blocks)
    stages = BATCH_BYTES + surveys + max(fitting, _logits_bytes(model, None))

    def needs(on_disk: bool) -> Needs:
        weights = itemsize * _values_held(model, on_disk)
        working = stages + (0 if on_disk else students)
        return Needs(weights, working, _writing_bytes(model, tokens, on_disk))

    room = _room(needs, max_memory)
    surveyed = min(tokens, SURVEY_BATCHES * BATCH_TOKENS) * (config.num_hidden_layers + 3)
    activations = 4 * width * max(4 * tokens, surveyed)
    files = 4 * _count(model) + (3 if options.max_kl else 1) * students
    # On disk, what transformers converts and the students are written once more.
    files = (2 if room.on_disk else 1) * files + surveys
    spilled = activations if activations > room.activations else 0
    check_room(out, files + spilled, "the job", "Free some, or choose fewer --tokens")
    return room


def room_to_evaluate(
    teacher: PreTrainedModel,
    shrunk: PreTrainedModel,
    itemsize: int,
    max_memory: int | None,
    context: int | None,
    written_tokens: int,
    *,
    baselines: bool,
) -> Room:
    layers = decoder_layers(teacher)
    ends, layer = _count(teacher) - _count(layers), max(map(_count, layers))

    def needs(on_disk: bool) -> Needs:
        held = [_values_held(model, on_disk) for model in (teacher, shrunk)]
        weights = max(held) + ends if on_disk else sum(held)  # On disk, the models take turns.
        working = BATCH_BYTES + _logits_bytes(teacher, context)
        if baselines:  # Four rounded embeddings, a layer's training, and the blocks that it made.
            made = 0 if on_disk else 2 * _count(decoder_layers(shrunk))
            working += itemsize * (4 * ends + made) + 16 * layer
        return Needs(itemsize * weights, working, _writing_bytes(teacher, written_tokens, on_disk))

    return _room(needs, max_memory)


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _values_held(model: PreTrainedModel, on_disk: bool) -> int:
    """On disk: all but the layers, one of them, and the weight that is being read."""
    if not on_disk:
        return _count(model)
    layers = decoder_layers(model)
    largest = max(parameter.numel() for parameter in layers.parameters())
    return _count(model) - _count(layers) + max(map(_count, layers)) + largest // 2


def _logits_bytes(model: PreTrainedModel, context: int | None) -> int:
    config = model.config.get_text_config()
    return int(16 * context_for(config, context) * config.vocab_size)


def _writing_bytes(model: PreTrainedModel, tokens: int, on_disk: bool) -> int:
    return max(
        kv_bytes(model, n) * min(tokens // n, sequences_at_once(model, n, on_disk=on_disk))
        for n in (SAMPLE_LENGTH, CHAT_LENGTH)
    )


def _room(needs_if: Callable[[bool], Needs], max_memory: int | None) -> Room:
    """needs_if(on_disk). Layers stay on disk only if they have to."""
    limit = min(max_memory or _engine.total_memory(), _engine.total_memory())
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
    return Room(on_disk, spare if max_memory else min(spare, ACTIVATION_BYTES))
