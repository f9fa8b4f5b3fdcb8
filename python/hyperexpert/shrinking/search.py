"""Finds the smallest size within `max_kl`."""

from collections.abc import Callable
from typing import TypeVar

from ..pipeline.progress import Progress
from .budget import Surveys, keep_for, predicted_kl, widths_for

T = TypeVar("T")

CLOSE_ENOUGH, MOST_ROUNDS = 0.9, 4  # Once a round has met the limit.


def smallest_within(
    limit: float,
    fit: Callable[[float], tuple[T, float]],
    surveys: Surveys,
    progress: Progress,
    *,
    even: bool,
) -> T:
    """fit(keep) gives a result and its measured KL. The predicted KL only guides the search, and
    each round corrects it."""
    best: T | None = None
    best_keep, best_kl, aim, failed, rounds = 1.0, 0.0, limit, 0.0, 0
    while best is None or (best_kl < CLOSE_ENOUGH * limit and rounds < MOST_ROUNDS):
        keep = keep_for(surveys, aim, even=even)
        if best is None and keep <= failed:
            keep = min(failed + max((1 - failed) / 4, 0.01), 1.0)
        if best is not None and not failed < keep < best_keep:
            break
        (result, kl), rounds = fit(keep), rounds + 1
        progress.say(f"keeping {keep:.1%} gives a held-out KL of {kl:.4f}")
        if kl <= limit or keep == 1:
            best, best_keep, best_kl = result, keep, kl
        else:
            failed = keep
        predicted = predicted_kl(surveys, widths_for(surveys, keep, even=even))
        aim = predicted * (1 + CLOSE_ENOUGH) / 2 * limit / max(kl, 1e-12)
    return best
