"""What a user can choose about shrinking."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

LEAST_TOKENS = 256


@dataclass(frozen=True)
class Options:
    keep: float | None = None  # The share of the chosen blocks' parameters that stays.
    max_kl: float | None = None  # In place of keep: the smallest model within this held-out KL.
    layers: Sequence[int] | None = None  # All.
    portable: bool = False  # Even widths and no generator: a stock checkpoint.
    tokens: int | None = None  # To fit on; by default as `default_tokens` says.
    own_share: float = 0.25  # Of the tokens, written by the teacher beside the user's text.
    passes: float = 2.0  # Of training, over those tokens. With 0, students are only refitted.
    generator: float | None = None  # Its share of each layer; by default, what it earns.
    seed: int = 0

    def __post_init__(self) -> None:
        if (self.keep is None) == (self.max_kl is None):
            raise ValueError("give either `keep` or `max_kl`")
        limits = {
            "keep": (self.keep is None or 0 < self.keep < 1, "between 0 and 1, such as 0.75"),
            "max_kl": (self.max_kl is None or 0 < self.max_kl < math.inf, "finite and above 0"),
            "tokens": (
                self.tokens is None or self.tokens >= LEAST_TOKENS,
                f"at least {LEAST_TOKENS}",
            ),
            "own_share": (0 <= self.own_share < 1, "from 0 to less than 1"),
            "passes": (0 <= self.passes <= 1000, "from 0 to 1000"),
            "generator": (self.generator is None or 0 <= self.generator <= 0.5, "from 0 to 0.5"),
            "seed": (0 <= self.seed < 2**62, "from 0 to less than 2^62"),
            "layers": (self.layers is None or len(self.layers) > 0, "at least one layer"),
        }
        _check(self, limits)
        if self.portable and self.generator:
            raise ValueError("a `portable` model has no `generator`")


@dataclass(frozen=True)
class HealOptions:
    tokens: int = 1 << 20  # Of text, each of which is trained on `passes` times.
    own_share: float = Options.own_share
    passes: int = 1
    lr: float = 0.001  # The peak rate, relative to each tensor's RMS.
    batch: int = 1024  # Tokens in a step, over all processes, and at least one window.
    seed: int = 0

    def __post_init__(self) -> None:
        Options(0.5, tokens=self.tokens, own_share=self.own_share, seed=self.seed)
        limits = {
            "passes": (1 <= self.passes <= 1000, "from 1 to 1000"),
            "lr": (0 < self.lr < math.inf, "finite and above 0"),
            "batch": (self.batch > 0, "above 0"),
        }
        _check(self, limits)


def _check(options: object, limits: dict[str, tuple[bool, str]]) -> None:
    for name, (holds, rule) in limits.items():
        if not holds:
            raise ValueError(f"`{name}` must be {rule}, but is {getattr(options, name)}")
