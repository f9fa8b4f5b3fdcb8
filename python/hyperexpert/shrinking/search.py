"""Finds the smallest size within `max_kl`."""

from collections.abc import Callable

from .budget import Surveys, keep_for, predicted_kl
from .fitting import Fitted
from .options import Options

CLOSE_ENOUGH, MOST_ROUNDS = 0.9, 4  # Once a round has met the limit.


def smallest_within(options: Options, fit: Callable[[float], Fitted], surveys: Surveys) -> Fitted:
    """The predicted KL only guides the search. Each round is fit(keep), which corrects it."""
    assert options.max_kl is not None
    limit = options.max_kl
    best, aim, failed, rounds = None, limit, 0.0, 0
    while best is None or (best.kl < CLOSE_ENOUGH * limit and rounds < MOST_ROUNDS):
        keep = keep_for(surveys, aim, even=options.portable)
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
        predicted = predicted_kl(surveys, found.students.widths)
        aim = predicted * (1 + CLOSE_ENOUGH) / 2 * limit / max(found.kl, 1e-12)
    return best
