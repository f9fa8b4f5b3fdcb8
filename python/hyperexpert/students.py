"""Makes each layer's student, and lets held-out KL say what it is made of."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from . import _engine
from .activations import Pairs
from .block import Block
from .budget import multiple_for
from .corpus import Remember
from .engine import engine_for
from .options import Options
from .progress import Progress
from .ranks import ALONE, Team
from .running import cast_parameters
from .survey import Survey
from .weights import read_block

FIGURES = "predicted_kl"  # Beside a remembered student's tensors.
GENERATOR_RANK = 1
WINS_TO_SETTLE = 2
LEAST_CUT = 0.1  # A layer that loses less of its parameters says nothing about mixes.


@dataclass(frozen=True)
class Mix:
    """Shares of a layer's parameters for fresh parts. The teacher's neurons get the rest."""

    generator: float = 0.0
    base: float = 0.0  # A dense MLP, where an MoE block has no shared expert.


DEFAULT_MIXES = (Mix(), Mix(generator=0.03), Mix(base=0.03))


@dataclass(frozen=True)
class Trial:
    """Predicted KL on held-out tokens."""

    mix: Mix
    before: float  # Training.
    after: float


class Students:
    """A MakeStudent. Layers try every mix until one has won twice, and the rest take that one."""

    def __init__(
        self,
        model: PreTrainedModel,
        surveys: dict[int, Survey],
        widths: dict[int, list[int]],
        mixes: Sequence[Mix] | None,  # None: the widths are final.
        options: Options,
        stored_dtype: torch.dtype,
        progress: Progress,
        remember: Remember,
        team: Team = ALONE,
    ) -> None:
        self.model, self.surveys, self.widths, self.mixes = model, surveys, widths, mixes
        self.passes, self.seed, self.stored_dtype = options.passes, options.seed, stored_dtype
        self.progress, self.remember, self.team = progress, remember, team
        self.made: dict[int, Block] = {}
        self.trials: dict[int, list[Trial]] = {}

    def __call__(
        self, index: int, capture: Callable[[], Pairs], on_step: Callable[[int, int], object]
    ) -> Block:
        teacher = read_block(self.model, index)

        def make() -> dict[str, Tensor]:
            pairs = capture()
            return self.team.from_first(lambda: self._fit(index, teacher, pairs.cache(), on_step))

        state = self.remember(f"layer_{index}", make)
        rows = state.pop(FIGURES).tolist()
        self.trials[index] = [Trial(Mix(*row[:2]), *row[2:]) for row in rows]
        student = self.made[index] = Block(teacher.form, state).requires_grad_(False)
        cast_parameters(student, self.stored_dtype)  # Later layers must meet the rounding too.
        return student

    def _fit(
        self,
        index: int,
        teacher: Block,
        cache: _engine.Cache,
        on_step: Callable[[int, int], object],
    ) -> dict[str, Tensor]:
        survey, mixes = self.surveys[index], self._candidates(index, teacher)
        with self.progress.timing("measuring neurons"):
            layer = engine_for(self.model.device).layer(teacher, cache, survey.sensitivity)
        figures, best = list[list[float]](), dict[str, Tensor]()
        for mix in mixes:
            with self.progress.timing("choosing neurons"):
                student = self._start(index, layer, mix)
            with self.progress.timing("training"):
                report = partial(_share_of, on_step, len(mixes))
                _, before, after = layer.refine(student, self.passes, self.seed + index, report)
            if all(after < row[-1] for row in figures):
                best = student
            figures.append([mix.generator, mix.base, before, after])
        stored = {name: tensor.cpu() for name, tensor in best.items()}
        return stored | {FIGURES: torch.tensor(figures, dtype=torch.float64)}

    def _start(self, index: int, layer: _engine.Layer, mix: Mix) -> dict[str, Tensor]:
        if self.mixes is None:
            return layer.narrowed(self.widths[index])
        size, multiple = self.surveys[index].size(self.widths[index]), multiple_for(self.surveys)
        seed = self.seed + index
        return layer.within_budget(size, multiple, mix.generator, GENERATOR_RANK, mix.base, seed)

    def _candidates(self, index: int, teacher: Block) -> list[Mix]:
        mixes = [mix for mix in self.mixes or () if not mix.base or teacher.base is None] or [Mix()]
        survey, widths = self.surveys[index], self.widths[index]
        size = survey.size(widths)
        room = size - survey.size(survey.narrowest(multiple_for(self.surveys)))
        mixes = [mix for mix in mixes if (mix.generator + mix.base) * size <= room] or [Mix()]
        if len(mixes) > 1 and size > (1 - LEAST_CUT) * survey.parameters:
            return [Mix()]
        races = (trials for trials in self.trials.values() if len(trials) > 1)
        wins = Counter(min(trials, key=lambda trial: trial.after).mix for trials in races)
        return [mix for mix in mixes if wins[mix] >= WINS_TO_SETTLE][:1] or mixes


def _share_of(on_step: Callable[[int, int], object], parts: int, step: int, steps: int) -> None:
    on_step(step, steps * parts)
