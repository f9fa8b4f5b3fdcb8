"""Drops repeated text, which would otherwise be both fitted on and held out."""

from collections.abc import Sequence

from torch import Tensor

SPAN = 128  # Characters: a repeat within a document goes if it is about this long or longer.
GRAM, LEAST_NEW = 13, 0.1  # A window stays if this share of its runs of so many tokens is new.


def without_duplicates(documents: Sequence[str]) -> list[str]:
    """Each document once, and without what it repeats of itself. What documents share with each
    other, such as a system prompt, stays."""
    return list(dict.fromkeys(map(_without_repeats, documents)))


def _without_repeats(text: str) -> str:
    """As rsync does, it notes spans end to end, and looks for them at every position."""
    spans, kept, at, begin = dict[str, int](), [], 0, 0
    while at + SPAN <= len(text):
        earlier = spans.get(span := text[at : at + SPAN], at)
        if earlier == at:
            if at % SPAN == 0:
                spans[span] = at
            at += 1
            continue
        kept.append(text[begin:at])
        while at < len(text) and text[at] == text[earlier]:
            at, earlier = at + 1, earlier + 1
        begin = at
    return "".join([*kept, text[begin:]])


def distinct_windows(groups: Sequence[Tensor]) -> tuple[list[Tensor], int]:
    """Without windows that earlier ones all but hold, and about how many of the tokens are new."""
    seen, kept, new_tokens = set[tuple[int, ...]](), [], 0.0
    size = max(min(GRAM, *(windows.shape[1] - 1 for windows in groups)), 1)
    for windows in groups:
        rows = []
        for row, ids in enumerate(windows.tolist()):
            grams = [tuple(ids[at : at + size]) for at in range(1, len(ids) - size + 1)]  # No BOS.
            if (share := len({*grams} - seen) / max(len(grams), 1)) >= LEAST_NEW:
                rows.append(row)
                seen.update(grams)
                new_tokens += share * len(ids)
        kept.append(windows[rows])
    return kept, round(new_tokens)
