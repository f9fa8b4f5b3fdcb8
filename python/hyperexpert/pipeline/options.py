"""What the options of every method have in common."""

from collections.abc import Iterable
from typing import Any

LEAST_TOKENS, MOST_TOKENS = 256, 10**12
OWN_SHARE = 0.25  # By default, of the tokens: the teacher's own, beside the user's text.

Limit = tuple[bool, str]  # Whether it holds, and the rule in words.


def text_limits(tokens: int | None, own_share: float, seed: int) -> dict[str, Limit]:
    return {
        "tokens": (
            tokens is None or LEAST_TOKENS <= tokens <= MOST_TOKENS,
            f"at least {LEAST_TOKENS} and at most {MOST_TOKENS:,}",
        ),
        "own_share": (0 <= own_share < 1, "from 0 to less than 1"),
        "seed": (0 <= seed < 2**62, "from 0 to less than 2^62"),
    }


def plain(value: Any) -> Any:
    """NumPy's and PyTorch's numbers and arrays as Python's, whose truth and JSON differ."""
    return value.tolist() if hasattr(value, "tolist") else value


def layer_numbers(layers: Iterable[int]) -> list[int]:
    given = plain(layers)
    found = [*map(plain, given)] if isinstance(given, Iterable) else None
    if found is None or any(type(layer) is not int for layer in found):
        raise ValueError(f"`layers` must be a list of the layers' numbers, but is {layers!r}")
    return found


def check_options(options: object, **limits: Limit) -> None:
    for name, (holds, rule) in limits.items():
        if not holds:
            raise ValueError(f"`{name}` must be {rule}, but is {getattr(options, name)}")
