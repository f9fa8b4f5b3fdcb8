"""What shrinking did, as shrink.json and `model.shrink_record` tell it."""

from dataclasses import dataclass

from ..models.weights import count_values
from ..pipeline.agreement import Agreement
from ..runtime.block import Block
from .options import Options


@dataclass(frozen=True)
class Mix:
    """Shares of a layer's parameters for fresh parts. The teacher's neurons get the rest."""

    generator: float = 0.0
    base: float = 0.0  # A dense MLP, where an MoE block has no shared expert.


@dataclass(frozen=True)
class Trial:
    """A mix's predicted KL on held-out tokens, before and after training."""

    mix: Mix
    before: float
    after: float


@dataclass(frozen=True)
class Sizes:
    parameters: int
    per_token: int
    widths: list[int]

    @staticmethod
    def of(block: Block) -> "Sizes":
        return Sizes(count_values(block), block.parameters_per_token(), block.widths())


@dataclass(frozen=True)
class LayerRecord:
    layer: int
    teacher: Sizes
    student: Sizes
    generator_parameters: int
    trials: list[Trial]


@dataclass(frozen=True, kw_only=True)
class ShrinkRecord:
    options: Options | None  # This and `held_out` are None where other means made the blocks.
    tokens: int
    held_out: Agreement | None
    held_out_text: Agreement | None = None  # On the part of that which is the user's text.
    layers: list[LayerRecord]
    predicted: list[tuple[float, float]]  # The KL at several shares of the blocks' parameters.
    teacher: str | None  # Its fingerprint.
    seconds: dict[str, float]

    def totals(self, count: str = "parameters") -> tuple[int, int]:
        """Of the teacher's chosen blocks, and of the students."""
        teacher = sum(getattr(layer.teacher, count) for layer in self.layers)
        return teacher, sum(getattr(layer.student, count) for layer in self.layers)

    def kept(self) -> float:
        teacher, student = self.totals()
        return student / teacher
