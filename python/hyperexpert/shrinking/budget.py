"""Turns a share of the parameters into the width of every MLP."""

from collections.abc import Callable

from .. import _engine
from .survey import Survey

Surveys = dict[int, Survey]
Widths = dict[int, list[int]]  # By layer: of the base, and then of each expert.


def multiple_for(surveys: Surveys, *, even: bool = False) -> int:
    """32 suits tensor cores and llama.cpp's blocks. Narrow MLPs need finer steps."""
    narrowest = min(w for found in surveys.values() for w in found.full_widths() if w)
    step = narrowest // 8
    if even and any(found.costs[1:] for found in surveys.values()):
        step = max(step, min(narrowest // 2, 8))  # Stock grouped products want rows of 16 bytes.
    return min(32, 1 << max(step.bit_length() - 1, 0))


def total_size(surveys: Surveys, widths: Widths) -> int:
    return sum(found.size(widths[index]) for index, found in surveys.items())


def predicted_kl(surveys: Surveys, widths: Widths) -> float:
    return sum(found.kl(widths[index]) for index, found in surveys.items())


def predicted_curve(surveys: Surveys, *, even: bool) -> list[tuple[float, float]]:
    """The share of the parameters and the predicted KL, from the least size to nearly all."""
    least, total = least_keep(surveys, even=even), sum(s.parameters for s in surveys.values())
    shares = [least + (0.95 - least) * step / 12 for step in range(13)]
    curve = [widths_for(surveys, share, even=even) for share in shares if share >= least]
    return [(total_size(surveys, w) / total, predicted_kl(surveys, w)) for w in curve]


def _each(surveys: Surveys, widths_of: Callable[[Survey], list[int]]) -> Widths:
    return {index: widths_of(found) for index, found in surveys.items()}


def least_keep(surveys: Surveys, *, even: bool) -> float:
    multiple, full = multiple_for(surveys, even=even), _each(surveys, Survey.full_widths)
    if even:
        share = max(min(multiple / w, 1) for widths in full.values() for w in _units(widths) if w)
        fixed = total_size(surveys, _each(surveys, lambda found: [0] * len(found.costs)))
        return share + (1 - share) * fixed / total_size(surveys, full)
    least = _each(surveys, lambda found: found.narrowest(multiple))
    return total_size(surveys, least) / total_size(surveys, full)


def check_keep(surveys: Surveys, keep: float, *, even: bool) -> None:
    if keep < (least := least_keep(surveys, even=even)):
        raise ValueError(f"`keep` is {keep}, but the narrowest blocks need {least + 5e-5:.4f}")


def widths_for(surveys: Surveys, keep: float, *, even: bool) -> Widths:
    """Those with the least predicted KL or, as a stock config needs, the same share of each MLP."""
    check_keep(surveys, keep, even=even)
    full, multiple = _each(surveys, Survey.full_widths), multiple_for(surveys, even=even)
    mlps = [costs for found in surveys.values() for costs in found.costs]
    total = total_size(surveys, full)
    if (1 - keep) * total < min(costs.per_neuron for costs in mlps if costs.per_neuron) / 2:
        return full
    fixed = total_size(surveys, _each(surveys, lambda found: [0] * len(found.costs)))
    room = int(keep * total + 1e-6) - fixed
    if even:
        share = (keep * total - fixed) / (total - fixed)
        return {index: _even(widths, share, multiple) for index, widths in full.items()}
    shared = iter(_engine.share_widths(mlps, room, multiple))
    return _each(surveys, lambda found: [next(shared) for _ in found.costs])


def _units(full: list[int]) -> list[int]:
    """Some families count their shared expert in widths of a routed one."""
    return [full[1] if full[1:] and width % full[1] == 0 else width for width in full]


def _even(full: list[int], share: float, multiple: int) -> list[int]:
    pairs = zip(full, _units(full), strict=True)
    return [w // unit * (int(share * unit + 1e-6) // multiple * multiple) for w, unit in pairs]


def keep_for(surveys: Surveys, kl: float, *, even: bool) -> float:
    """The least share whose predicted KL is at most this."""
    low, high = least_keep(surveys, even=even), 1.0
    for _ in range(16):
        middle = (low + high) / 2
        fits = predicted_kl(surveys, widths_for(surveys, middle, even=even)) <= kl
        low, high = (low, middle) if fits else (middle, high)
    return high
