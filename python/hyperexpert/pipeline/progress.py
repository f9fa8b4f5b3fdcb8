"""Shows how far each stage is and the time left: a bar on a terminal, and plain lines in a log."""

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from ..files import readable

LAYOUT = "{desc}: {percentage:3.0f}% |{bar:20}| {elapsed} gone, {remaining} left"


class _Lines:
    """A file that turns a bar's rewrites into lines."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)

    def flush(self) -> None:
        """Each line was."""


class Progress:
    def __init__(self, *, quiet: bool = False) -> None:
        self.quiet = quiet
        self.seconds: dict[str, float] = defaultdict(float)  # By kind of work.

    @contextmanager
    def stage(self, name: str, total: float) -> Iterator[Callable[[float], object]]:
        """Yields advance(amount)."""
        live = sys.stderr.isatty() or "ipykernel" in sys.modules
        with tqdm(
            desc=name,
            total=total,
            disable=self.quiet or not total,
            bar_format=LAYOUT,
            smoothing=0.02,
            miniters=0,
            mininterval=0.2 if live else 30,
            maxinterval=60,
            file=sys.stderr if live else _Lines(),
        ) as bar:
            yield lambda amount: bar.update(min(amount, total - bar.n))
            bar.update(total - bar.n)

    @contextmanager
    def timing(self, work: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[work] += time.perf_counter() - start

    def say(self, text: str) -> None:
        if not self.quiet:
            tqdm.write(readable(text), file=sys.stderr)
