"""What a user can choose about healing, and what a healing records."""

import math
from dataclasses import dataclass

from ..pipeline.options import MOST_TOKENS, OWN_SHARE, check_options, text_limits

JOB_TOKENS_FACTOR = 4  # With prompts, the default tokens are so many times those fitted on.
JOB_RATE, TOKENS_FOR_JOB_RATE = 0.005, 1 << 17


def job_rate(tokens: int) -> float:
    """The default with prompts. A short run would end before it had undone its own first steps."""
    return JOB_RATE * min(max(tokens / TOKENS_FOR_JOB_RATE, 1 / 8), 1)


@dataclass(frozen=True)
class HealOptions:
    tokens: int = 1 << 20  # Of text, each of which is trained on `passes` times.
    own_share: float = OWN_SHARE
    passes: int = 1
    lr: float = 0.001  # The peak rate, relative to each tensor's RMS.
    batch: int = 1024  # Tokens in a step, over all processes, and at least one window.
    seed: int = 0

    def __post_init__(self) -> None:
        check_options(
            self,
            passes=(1 <= self.passes <= 1000, "from 1 to 1000"),
            lr=(0 < self.lr < math.inf, "finite and above 0"),
            batch=(self.batch > 0, "above 0"),
            **text_limits(self.tokens, self.own_share, self.seed),
        )
        most = MOST_TOKENS // self.tokens
        check_options(self, passes=(self.passes <= most, f"at most {most} for so many tokens"))


@dataclass(frozen=True)
class HealRecord:
    before: float  # The held-out KL.
    after: float
    options: HealOptions
    tokens: int
    held_out_tokens: int
    curve: list[tuple[int, float]]  # The tokens trained on so far, and the held-out KL.
