"""Sets a text as files really have it. A model writes tidy paragraphs, but reads all of these."""

import random
import re
import textwrap
from collections.abc import Callable


def wrapped(text: str, pick: random.Random) -> str:
    """Hard line breaks, as in mail, licences and old books."""
    indent = " " * pick.choice((0, 0, 2, 4))
    wrapper = textwrap.TextWrapper(pick.randint(50, 79), indent, pick.choice(("", indent)))
    return "\n".join(wrapper.fill(line) for line in text.split("\n"))


def tokenized(text: str, _pick: random.Random) -> str:
    """Spaces around punctuation, as in corpora that a word tokenizer has been over."""
    return re.sub(" +", " ", re.sub(r"('s\b|[^\w\s'])", r" \1 ", text))


def lower_case(text: str, _pick: random.Random) -> str:
    return text.lower()


def shouted(text: str, pick: random.Random) -> str:
    """Some of the sentences in capitals, as in headlines and disclaimers."""
    return "".join(s.upper() if pick.random() < 0.3 else s for s in re.split(r"([.\n])", text))


def run_on(text: str, _pick: random.Random) -> str:
    """No line breaks, as in text scraped from pages."""
    return " ".join(text.split())


LAYOUTS: dict[Callable[[str, random.Random], str], float] = {
    run_on: 0.1,
    lower_case: 0.04,
    shouted: 0.06,
    tokenized: 0.15,
    wrapped: 0.15,
}


def laid_out(text: str, pick: random.Random) -> str:
    """Each layout applies with its own probability, so most texts get one or none."""
    for layout, probability in LAYOUTS.items():
        if pick.random() < probability:
            text = layout(text, pick)
    return text
