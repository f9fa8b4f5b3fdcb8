"""What is remembered of a job, so that a model is never measured on a prompt that it has seen.

A prompt's marks would let anyone test whether it was used. So they stay in the user's own folder,
and the model's says only what holds of any prompt: those whose hash is low enough were held out.
"""

import hashlib
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from ..files import save_text


@dataclass(frozen=True)
class Ending:
    """An answer ends at the model's own stop, or earlier at one of these."""

    answer_tokens: int = 128
    stop: str | None = None


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    answer: list[int] | None  # The user's own.
    marks: tuple[str, ...]  # A few digits of the hashes of its text and, for a chat, of its turns.
    place: float  # The hash of its text, from 0 to 1.


@dataclass(frozen=True)
class JobRecord:
    """A model's folder has `beginning` and `seen` only if the user asks, and never a record."""

    beginning: str  # What all the prompts begin with.
    are_chats: bool
    ending: Ending
    prompts: int
    seen: str  # The marks of the prompts that it may have been fitted on, with spaces between.
    seen_file: str | None = None  # The name under which the user's folder has those.
    unseen_below: float = 0.0  # No prompt of a lower `place` was fitted on.


@dataclass(frozen=True)
class Seen:
    """The prompts that a model was fitted on. Without `marks`, all count that may have been."""

    marks: frozenset[str] | None = frozenset()
    below: float = 1.0
    prompts: int = 0

    def __contains__(self, prompt: Prompt) -> bool:
        if self.marks is None:
            return prompt.place >= self.below
        return not self.marks.isdisjoint(prompt.marks)

    def job_record(
        self,
        fitted: Sequence[Prompt],
        held_out: Sequence[Prompt],
        beginning: str,
        are_chats: bool,
        ending: Ending,
    ) -> JobRecord:
        """Of the model, once it is fitted on these too."""
        own = (mark for prompt in fitted for mark in prompt.marks)
        marks = "" if self.marks is None else " ".join(sorted(self.marks.union(own)))
        total = self.prompts + sum(prompt not in self for prompt in fitted)
        below = min(self.below, _boundary(fitted, held_out))
        return JobRecord(beginning, are_chats, ending, total, marks, _name_of(marks), below)


def _boundary(fitted: Sequence[Prompt], held_out: Sequence[Prompt]) -> float:
    """With as few digits as part the two, so that it is no prompt's hash."""
    high = min(prompt.place for prompt in fitted)
    low = max((prompt.place for prompt in held_out if prompt.place < high), default=0.0)
    rounded = (math.floor(high * 10**digits) / 10**digits for digits in count(1))
    return float(next(place for place in rounded if place > low))


def _name_of(marks: str) -> str | None:
    return hashlib.sha256(marks.encode()).hexdigest()[:32] if marks else None


def marks_folder() -> Path:
    home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(home) / "hyperexpert" / "jobs"


def keep_marks(job: JobRecord) -> None:
    if job.seen_file:
        marks_folder().mkdir(0o700, parents=True, exist_ok=True)
        save_text(marks_folder() / job.seen_file, job.seen)


def seen_by(job: JobRecord | None) -> Seen:
    if job is None:
        return Seen()
    marks = job.seen
    if not marks and job.seen_file and (path := marks_folder() / job.seen_file).is_file():
        stored = path.read_text("utf-8", "replace")
        marks = stored if _name_of(stored) == job.seen_file else ""
    return Seen(frozenset(marks.split()) or None, job.unseen_below, job.prompts)
