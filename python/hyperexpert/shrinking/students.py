"""Makes each layer's student. Held-out KL decides whether it gets parts that the teacher lacks."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from pydantic import TypeAdapter
from torch import Tensor
from transformers import PreTrainedModel

from .. import _engine
from ..engine.fitting import engine_for
from ..models.running import cast_parameters
from ..models.weights import read_block
from ..pipeline.activations import Pairs
from ..pipeline.pieces import Noted
from ..pipeline.workspace import Workspace
from ..runtime.block import Block
from .budget import Surveys, Widths, multiple_for
from .options import Options
from .record import Mix, Trial

DEFAULT_MIXES = (Mix(), Mix(generator=0.03), Mix(base=0.03))
GENERATOR_RANK = 1
WINS_TO_SETTLE = 2
LEAST_CUT = 0.1  # A layer that loses less of its parameters says nothing about mixes.
TRIALS = TypeAdapter(list[Trial])


@dataclass
class Students:
    """Those of one size. Layers try every mix until one has won twice, and the rest take that."""

    model: PreTrainedModel
    surveys: Surveys
    keep: float
    widths: Widths
    mixes: Sequence[Mix] | None  # None: the widths are final.
    options: Options
    stored_dtype: torch.dtype
    space: Workspace
    neurons: Mapping[str, float] = field(default_factory=dict)  # Of hx::NeuronOptions.
    made: dict[int, Block] = field(default_factory=dict)
    trials: dict[int, list[Trial]] = field(default_factory=dict)

    @property
    def layers(self) -> list[int]:
        """Those that lose any neurons."""
        return [i for i, found in self.surveys.items() if self.widths[i] != found.full_widths()]

    def make(
        self, index: int, capture: Callable[[], Pairs], advance: Callable[[float], object]
    ) -> Block:
        """capture() is called only if no earlier run has left this student."""
        teacher = read_block(self.model, index)

        def fit() -> Noted:
            pairs = capture()
            with engine_for(self.model.device).turn():
                return self.space.ranks.from_first(
                    partial(self._fit, index, teacher, pairs, advance)
                )

        # A portable model's widths must be even, so a student of another width is fitted again.
        widths = f"_widths_{max(self.widths[index])}" if self.mixes is None else ""
        state, note = self.space.cached_with_note(f"keep_{self.keep}{widths}_layer_{index}", fit)
        self.trials[index] = TRIALS.validate_json(note) if note else _version_1_trials(state)
        student = self.made[index] = Block(teacher.form, state).requires_grad_(False)
        cast_parameters(student, self.stored_dtype)  # Later layers must meet the rounding too.
        return student

    def _fit(
        self, index: int, teacher: Block, pairs: Pairs, advance: Callable[[float], object]
    ) -> Noted:
        mixes, timing = self._candidates(index, teacher), self.space.progress.timing
        passes = self.options.passes_over(pairs.rows, routed=teacher.router is not None)
        options = _engine.RefineOptions(passes=passes, seed=self.options.seed + index)
        with timing("measuring neurons"):
            engine, fisher = engine_for(self.model.device), self.surveys[index].fisher
            layer = engine.layer(teacher, pairs.cache(), fisher, **self.neurons)
        trials, best = list[Trial](), dict[str, Tensor]()
        for mix in mixes:
            with timing("choosing neurons"):
                student = self._start(index, layer, mix)
            with timing("training"):
                kl = layer.refine(student, options, lambda _, n: advance(1 / (n * len(mixes))))
            if all(kl.after < trial.after for trial in trials):
                best = student
            trials.append(Trial(mix, kl.before, kl.after))
        return {name: t.cpu() for name, t in best.items()}, TRIALS.dump_json(trials).decode()

    def _start(self, index: int, layer: _engine.Layer, mix: Mix) -> dict[str, Tensor]:
        if self.mixes is None:
            return layer.narrowed(self.widths[index])
        size = _engine.StudentSize(
            parameters=self.surveys[index].size(self.widths[index]),
            multiple=multiple_for(self.surveys),
            generator_share=mix.generator,
            rank=GENERATOR_RANK,
            base_share=mix.base,
            seed=self.options.seed + index,
        )
        return layer.within_budget(size)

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


def _version_1_trials(state: dict[str, Tensor]) -> list[Trial]:
    """A run that release 0.1 began has them among the student's tensors."""
    return [Trial(Mix(*row[:2]), *row[2:]) for row in state.pop("predicted_kl").tolist()]
