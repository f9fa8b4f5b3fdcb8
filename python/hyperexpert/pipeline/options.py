"""What the options of every method have in common."""

LEAST_TOKENS = 256
OWN_SHARE = 0.25  # By default, of the tokens: the teacher's own, beside the user's text.

Limit = tuple[bool, str]  # Whether it holds, and the rule in words.


def text_limits(tokens: int | None, own_share: float, seed: int) -> dict[str, Limit]:
    return {
        "tokens": (tokens is None or tokens >= LEAST_TOKENS, f"at least {LEAST_TOKENS}"),
        "own_share": (0 <= own_share < 1, "from 0 to less than 1"),
        "seed": (0 <= seed < 2**62, "from 0 to less than 2^62"),
    }


def check_options(options: object, **limits: Limit) -> None:
    for name, (holds, rule) in limits.items():
        if not holds:
            raise ValueError(f"`{name}` must be {rule}, but is {getattr(options, name)}")
