"""Refuses at the start a job that the memory or the disk cannot hold."""

from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from . import _engine
from .corpus import BATCH_TOKENS, KV_BYTES, SAMPLE_LENGTH, kv_bytes
from .files import check_room, size_text
from .options import Options
from .shrinking import ACTIVATION_BYTES, SURVEY_BATCHES, chosen_layers
from .survey import count_values, widths_of
from .text import context_for
from .weights import read_block

RUNTIME_BYTES = 700 << 20  # Python, PyTorch, and the engine's buffers.


@dataclass(frozen=True)
class Needs:
    """In bytes."""

    weights: int
    working: int  # Students, and the largest of the stages' own needs.
    activations: int  # Which may lie on disk.
    files: int


def skeleton(name: str) -> PreTrainedModel:
    """The model's shapes, with no weight fetched."""
    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    with torch.device("meta"):
        model: PreTrainedModel = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    return model


def needs_of(model: PreTrainedModel, options: Options, itemsize: int) -> Needs:
    config = model.config.get_text_config()
    blocks = [read_block(model, index) for index in chosen_layers(model.config, options)]
    keep, width = options.keep or 1, config.hidden_size
    tokens, parameters = options.tokens_for(width), sum(p.numel() for p in model.parameters())
    students = int(4 * keep * sum(map(count_values, blocks)))
    grams = max(8 * sum(w * w for w in widths_of(block)) for block in blocks)
    # Weights, gradients, two moments, the start, and the best of the mixes so far.
    fitting = grams + int(24 * keep * max(map(count_values, blocks)))
    logits = 16 * context_for(config, None) * config.vocab_size
    sampling = min(KV_BYTES, kv_bytes(model, SAMPLE_LENGTH) * min(tokens // SAMPLE_LENGTH, 256))
    surveyed = min(tokens, SURVEY_BATCHES * BATCH_TOKENS) * (config.num_hidden_layers + 3)
    surveys = 4 * width * width * len(blocks)
    return Needs(
        weights=itemsize * parameters,
        working=RUNTIME_BYTES + surveys + max(students + max(fitting, logits), sampling),
        activations=4 * width * max(4 * tokens, surveyed),
        files=4 * parameters + (3 if options.max_kl else 1) * students + surveys,
    )


def activation_room(needs: Needs, max_memory: int | None, out: Path) -> int:
    """The bytes of activations to hold in memory, once the rest is known to fit."""
    limit = min(max_memory or _engine.total_memory(), _engine.total_memory())
    if (spare := limit - needs.weights - needs.working) < 0:
        raise ValueError(
            f"the job needs {size_text(needs.weights + needs.working)} of memory, of which "
            f"{size_text(needs.weights)} is the teacher, but there is {size_text(limit)}"
        )
    room = spare if max_memory else min(spare, ACTIVATION_BYTES)
    spilled = needs.activations if needs.activations > room else 0
    check_room(out, needs.files + spilled, "the job", "Free some, or choose fewer --tokens")
    return room
