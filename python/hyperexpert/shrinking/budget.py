"""Turns a share of the parameters into the width of every MLP."""

from collections.abc import Callable
from itertools import chain

from .. import _engine
from .survey import Survey

Surveys = dict[int, Survey]
Widths = dict[int, list[int]]  # By layer: of the base, and then of each expert.


def multiple_for(surveys: Surveys, *, even: bool = False) -> int:
    """What all narrowed widths are multiples of."""
    return _engine.width_step(_each(surveys, Survey.full_widths), even)


def total_size(surveys: Surveys, widths: Widths) -> int:
    return sum(found.size(widths[index]) for index, found in surveys.items())


def predicted_kl(surveys: Surveys, widths: Widths) -> float:
    return sum(found.kl(widths[index]) for index, found in surveys.items())


def _each(surveys: Surveys, widths_of: Callable[[Survey], list[int]]) -> Widths:
    return {index: widths_of(found) for index, found in surveys.items()}


def _in_neurons(surveys: Surveys, widths: Widths) -> int:
    """The parameters that `keep` is a share of. Norms and routers cannot shrink."""
    pairs = (zip(found.costs, widths[index], strict=True) for index, found in surveys.items())
    return sum(costs.per_neuron * width for costs, width in chain.from_iterable(pairs))


def least_keep(surveys: Surveys, *, even: bool) -> float:
    multiple = multiple_for(surveys, even=even)
    if even:
        return min(multiple / min(u for found in surveys.values() for u in found.units if u), 1)
    least = _each(surveys, lambda found: found.narrowest(multiple))
    return _in_neurons(surveys, least) / _in_neurons(surveys, _each(surveys, Survey.full_widths))


def check_keep(surveys: Surveys, keep: float, *, even: bool) -> None:
    if keep < (least := least_keep(surveys, even=even)):
        raise ValueError(f"`keep` is {keep}, but the narrowest blocks need {least + 5e-5:.4f}")


def widths_for(surveys: Surveys, keep: float, *, even: bool) -> Widths:
    """Those with the least predicted KL or, as a stock config needs, the same share of each MLP."""
    check_keep(surveys, keep, even=even)
    full, multiple = _each(surveys, Survey.full_widths), multiple_for(surveys, even=even)
    mlps = [costs for found in surveys.values() for costs in found.costs]
    total = _in_neurons(surveys, full)
    if (1 - keep) * total < min(costs.per_neuron for costs in mlps if costs.per_neuron) / 2:
        return full
    if even:
        units = _each(surveys, lambda found: list(found.units))
        narrow = _engine.even_widths(units, keep)
        each = {i: zip(full[i], units[i], narrow[i], strict=True) for i in surveys}
        return {i: [w and w // unit * new for w, unit, new in each[i]] for i in surveys}
    shared = iter(_engine.share_widths(mlps, int(keep * total + 1e-6), multiple))
    return _each(surveys, lambda found: [next(shared) for _ in found.costs])
