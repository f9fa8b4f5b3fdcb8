"""What a user can choose about shrinking."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedConfig

from .. import _engine
from ..pipeline.options import OWN_SHARE, check_options, layer_numbers, plain, text_limits
from ..runtime.families import check_layer


@dataclass(frozen=True)
class Options:
    keep: float | None = None  # The share of the chosen blocks' parameters that stays.
    max_kl: float | None = None  # In place of keep: the smallest model within this held-out KL.
    layers: Sequence[int] | None = None  # All.
    portable: bool = False  # Even widths and no generator: a stock checkpoint.
    tokens: int | None = None  # To fit on; by default as `tokens_for` says.
    own_share: float = OWN_SHARE  # Of the tokens, written by the teacher beside the user's text.
    passes: float | None = None  # Of training, as `passes_over` says. 0 only refits the students.
    generator: float | None = None  # Its share of each layer; by default, what it earns.
    seed: int = 0

    def __post_init__(self) -> None:
        vars(self).update({name: plain(value) for name, value in vars(self).items()})
        if self.layers is not None:
            vars(self)["layers"] = layer_numbers(self.layers)
        if (self.keep is None) == (self.max_kl is None):
            raise ValueError("give either `keep` or `max_kl`")
        check_options(
            self,
            keep=(self.keep is None or 0 < self.keep < 1, "between 0 and 1, such as 0.75"),
            max_kl=(self.max_kl is None or 0 < self.max_kl < math.inf, "finite and above 0"),
            passes=(self.passes is None or 0 <= self.passes <= 1000, "from 0 to 1000"),
            generator=(self.generator is None or 0 <= self.generator <= 0.5, "from 0 to 0.5"),
            layers=(self.layers is None or len(self.layers) > 0, "at least one layer"),
            **text_limits(self.tokens, self.own_share, self.seed),
        )
        if self.portable and self.generator:
            raise ValueError("a `portable` model has no `generator`")

    def passes_over(self, tokens: int, *, routed: bool) -> float:
        """By default two, but down to one where a dense block has much text. A routed expert sees
        only a part of it."""
        if self.passes is not None:
            return self.passes
        return _engine.ShrinkDefaults.passes(tokens, routed)

    def chosen_layers(self, config: PreTrainedConfig) -> list[int]:
        depth = config.get_text_config().num_hidden_layers
        layers = sorted(set(self.layers or range(depth)))
        for layer in layers:
            check_layer(config, layer)
        if self.portable and len(layers) < depth:
            raise ValueError("a `portable` model has one width throughout, so it takes no `layers`")
        return layers
