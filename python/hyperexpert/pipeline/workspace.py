"""Where a job keeps what it makes, which processes share it, and how it says what it does."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from ..calibration.writing import Tensors
from .activations import ActivationStore
from .pieces import Noted, load_piece, save_piece
from .progress import Progress
from .ranks import ALONE, Ranks
from .user_cache import UserCache


@dataclass(frozen=True)
class Workspace:
    progress: Progress = field(default_factory=Progress)
    store: ActivationStore = field(default_factory=ActivationStore)
    ranks: Ranks = ALONE
    checkpoints: Path | None = None  # The first rank's folder for finished pieces of work.
    user_cache: UserCache | None = None
    writing_room: int | None = None  # The most bytes of keys and values while a model writes.

    def stage(self, name: str, total: float) -> AbstractContextManager[Callable[[float], object]]:
        return self.progress.stage(name, total)

    def cached(self, name: str, make: Callable[[], Tensors], key: object = None) -> Tensors:
        """What make() returned, now or in an earlier run that was interrupted. With a `key`, which
        is all that it depends on beside the teacher, any earlier run may have made it."""
        return self.cached_with_note(name, lambda: (self._reused(name, make, key), ""))[0]

    def _reused(self, name: str, make: Callable[[], Tensors], key: object) -> Tensors:
        if (cache := self.user_cache) is None or key is None:
            return make()
        if found := self.ranks.from_first(lambda: cache.load(key)):
            self.progress.say(f"{name.replace('_', ' ')}: taken from the cache")
            return found
        tensors = make()
        try:
            if self.ranks.is_first:
                cache.store(key, tensors)
        except OSError as error:
            self.progress.say(f"{name.replace('_', ' ')}: not cached, because of {error}")
        return tensors

    def cached_with_note(self, name: str, make: Callable[[], Noted]) -> Noted:
        if self.checkpoints is None:
            return make()
        path = self.checkpoints / f"{name}.safetensors"
        if found := self.ranks.from_first(lambda: load_piece(path)):
            return {name: tensor.clone() for name, tensor in found[0].items()}, found[1]
        tensors, note = make()
        if self.ranks.is_first:
            save_piece(path, tensors, note)
        return tensors, note

    def by_rows(self, make: Callable[[slice], Tensor]) -> Tensor:
        """Each rank makes its share of the rows, and gets all of them."""
        shares = self.ranks.from_each(make(self.ranks.share))
        whole = shares[0].new_empty(sum(map(len, shares)), *shares[0].shape[1:])
        for rank, share in enumerate(shares):
            whole[rank :: self.ranks.count] = share
        return whole
