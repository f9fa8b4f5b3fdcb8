"""The KL to expect at a size.

The survey's predicted KL ranks sizes well, but is too low: it adds up errors as if they did not
meet, on the very tokens that it fitted. So it is corrected by models that were really made.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..calibration.data import Calibration
from ..calibration.examples import count_tokens
from .budget import Surveys, least_keep, predicted_kl, total_size, widths_for
from .fitting import Fitted

TRIAL_BATCHES = 4
GROWING = ("running layers", "measuring neurons", "training")  # The work that is for each token.
GAIN_FROM_TOKENS = 0.13  # The KL falls roughly as the tokens to this power.


@dataclass(frozen=True)
class Measured:
    keep: float
    predicted: float
    kl: float
    seconds: float = 0.0

    @staticmethod
    def of(fitted: Fitted) -> "Measured":
        students = fitted.students
        return Measured(students.keep, predicted_kl(students.surveys, students.widths), fitted.kl)


def trial(fit: Callable[[Calibration], Fitted], data: Calibration) -> Measured:
    """The whole method on a little of the data, and from that the KL and the time with all."""
    little = Calibration(data.training[:TRIAL_BATCHES], data.held_out, data.user_batches)
    start, fitted = time.perf_counter(), fit(little)
    seconds, times = time.perf_counter() - start, fitted.students.space.progress.seconds
    growth, found = count_tokens(data.training) / count_tokens(little.training), Measured.of(fitted)
    seconds += (growth - 1) * sum(times[work] for work in GROWING)
    return Measured(found.keep, found.predicted, found.kl / growth**GAIN_FROM_TOKENS, seconds)


def seconds_at(keep: float, trials: Sequence[Measured]) -> float:
    """On the line through the first and the last."""
    first, last = trials[0], trials[-1]
    slope = (last.seconds - first.seconds) / (last.keep - first.keep) if first != last else 0
    return first.seconds + max(slope, 0) * (keep - first.keep)


class Forecast:
    """Between the measured sizes, the correction is interpolated."""

    def __init__(self, surveys: Surveys, measured: Sequence[Measured], *, even: bool) -> None:
        self.surveys, self.even = surveys, even
        points = sorted((m.predicted, m.kl / m.predicted) for m in measured if m.predicted > 0)
        self.logs = [math.log(predicted) for predicted, _ in points] or [0.0]
        self.factors = [factor for _, factor in points] or [1.0]

    def kl(self, keep: float) -> float:
        predicted = predicted_kl(self.surveys, widths_for(self.surveys, keep, even=self.even))
        return predicted * float(np.interp(math.log(predicted or 1), self.logs, self.factors))

    def keep_for(self, kl: float) -> float:
        """The least share within this KL."""
        low, high = least_keep(self.surveys, even=self.even), 1.0
        for _ in range(16):
            middle = (low + high) / 2
            low, high = (low, middle) if self.kl(middle) <= kl else (middle, high)
        return high

    def curve(self) -> list[tuple[float, float]]:
        """The share of the parameters and the KL, from the least size to nearly all."""
        surveys, least = self.surveys, least_keep(self.surveys, even=self.even)
        total = sum(found.parameters for found in surveys.values())
        return [
            (total_size(surveys, widths_for(surveys, keep, even=self.even)) / total, self.kl(keep))
            for keep in (least + (0.95 - least) * step / 12 for step in range(13))
            if keep >= least
        ]
