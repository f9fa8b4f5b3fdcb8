"""How long a run takes: its multiplications, over the speed of this machine's products."""

import time
from dataclasses import dataclass

import torch
from torch.nn import functional
from transformers import PreTrainedModel

from ..calibration.examples import BATCH_TOKENS
from ..models.weights import count_values, is_routed, read_blocks
from ..pipeline.memory import count_parameters
from ..runtime.families import decoder_layers
from .options import Options
from .survey import SURVEY_BATCHES

# The share of a large product's speed that each kind of work roughly reaches.
WRITING, LAYERS, TRAINING = 0.45, 0.72, 0.85


@dataclass(frozen=True)
class Duration:
    """In seconds."""

    preparing: float  # The text and the survey.
    fitting: float
    healing: float


class Effort:
    """The multiply-adds for one token in each layer. The model may be on the meta device."""

    def __init__(self, model: PreTrainedModel, options: Options) -> None:
        config, self.options = model.config.get_text_config(), options
        self.chosen, self.blocks, self.others = options.chosen_layers(model.config), [], []
        blocks = read_blocks(model)
        for layer, block in zip(decoder_layers(model), blocks, strict=True):
            self.blocks.append(block.parameters_per_token())
            self.others.append(count_parameters(layer) - count_values(block))
        self.head: int = config.vocab_size * config.hidden_size
        self.routed = is_routed(blocks)

    def duration(
        self, rate: float, keep: float, tokens: int, written: int, healed: int
    ) -> Duration:
        """`written` of the tokens are the teacher's, and then it heals on `healed` more."""
        first, end = self.chosen[0], self.chosen[-1] + 1
        teacher, blocks = self._layers(), sum(self.blocks[index] for index in self.chosen)
        student, surveyed = (
            teacher - (1 - keep) * blocks,
            min(tokens, SURVEY_BATCHES * BATCH_TOKENS),
        )
        writing = (teacher + self.head) / WRITING
        survey = (teacher + 2 * self._layers(first) + 2 * self.head + 1.2 * blocks) / LAYERS
        streams = self._layers(0, end) + self._layers(first, end) - (1 - keep) * blocks
        fitting = (streams + 1.2 * blocks) / LAYERS
        passes = self.options.passes_over(tokens, routed=self.routed)
        fitting += 3 * passes * keep * blocks / TRAINING
        healing = (teacher + 2 * student + keep * blocks + 3 * self.head) / LAYERS
        preparing = written * writing + surveyed * survey
        return Duration(preparing / rate, tokens * fitting / rate, healed * healing / rate)

    def _layers(self, first: int = 0, end: int | None = None) -> int:
        return sum(self.blocks[first:end]) + sum(self.others[first:end])


def product_rate(model: PreTrainedModel) -> float:
    """Multiply-adds a second, inside `working`."""
    rows, width = BATCH_TOKENS, 1024
    x, weight = (
        torch.ones(n, width, dtype=model.dtype, device=model.device) for n in (rows, width)
    )

    def seconds() -> float:
        start = time.perf_counter()
        functional.linear(x, weight)[0, 0].item()
        return time.perf_counter() - start

    return rows * width * width / min(seconds() for _ in range(5))


def duration_text(seconds: float) -> str:
    if seconds < 90:
        return f"{max(round(seconds, -1), 5):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
