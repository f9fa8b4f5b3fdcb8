"""Finds the smallest size within `max_kl`."""

from collections.abc import Callable

from .fitting import Fitted
from .forecast import Forecast, Measured

CLOSE_ENOUGH, MOST_ROUNDS = 0.9, 4  # Once a round has met the limit.


def smallest_within(limit: float, fit: Callable[[float], Fitted], forecast: Forecast) -> Fitted:
    """The forecast only guides the search. Each round is fit(keep), which corrects it."""
    best, failed, rounds = None, 0.0, 0
    while best is None or (best.kl < CLOSE_ENOUGH * limit and rounds < MOST_ROUNDS):
        keep = forecast.keep_for((1 + CLOSE_ENOUGH) / 2 * limit)
        if best is None and keep <= failed:
            keep = min(failed + max((1 - failed) / 4, 0.01), 1.0)
        if best and not failed < keep < best.students.keep:
            break
        found, rounds = fit(keep), rounds + 1
        found.students.space.progress.say(
            f"keeping {keep:.1%} gives a held-out KL of {found.kl:.4f}"
        )
        if found.kl <= limit or keep == 1:
            best = found
        else:
            failed = keep
        forecast = Forecast(forecast.surveys, [Measured.of(found)], even=forecast.even)
    return best
