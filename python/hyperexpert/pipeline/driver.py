"""The driver takes batches through a model a layer at a time, for every method that needs that."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from math import ceil

from torch import Tensor, nn
from transformers import PreTrainedModel

from ..calibration.examples import Batch, count_tokens, prefixes_of
from ..engine.fitting import engine_for
from ..models.offloading import loaded, offload, offload_folder
from ..runtime.families import decoder_layers
from .activations import Activations, Pairs
from .rows import prefix_copies, rows_to_fit
from .stream import Ends, Stream
from .workspace import Workspace

Pass = Callable[[int], object]  # Called with each layer's index, while its weights are in memory.


class Driver(ExitStack):
    """It owns offloading, ranks and progress. Its streams last as long as its `with` statement."""

    def __init__(self, model: PreTrainedModel, batches: Sequence[Batch], space: Workspace) -> None:
        super().__init__()
        if len(batches) < space.ranks.count:
            raise ValueError(
                f"{len(batches)} batches of text are too few for {space.ranks.count} processes: "
                "give more `tokens`"
            )
        self.model, self.batches, self.space = model, batches, space
        self.layers, self.folder = range(len(decoder_layers(model))), offload_folder(model)
        self.width: int = model.config.get_text_config().hidden_size
        self.prefixes = prefixes_of(batches)
        self.own = [*self.prefixes, *batches[space.ranks.share]]
        self.pairs_device = engine_for(model.device).device
        self._pairs: Pairs | None = None
        self._show: Callable[[float], object] = lambda _amount: None
        self._cost = self._left = 0.0  # Of the present layer.

    def run(self, title: str, visit: Pass, costs: Mapping[int, float] | None = None) -> None:
        """Visits all layers, or those in `costs` in its order. The costs pace the progress bar."""
        costs = dict.fromkeys(self.layers, 1.0) if costs is None else costs
        with self.space.stage(title, sum(costs.values())) as self._show:
            for index, cost in costs.items():
                self._cost, self._left = cost, 1.0
                with loaded(decoder_layers(self.model)[index]):
                    visit(index)
                self.advance(self._left)

    def advance(self, share: float) -> None:
        """For a long pass, which has done so much more of the present layer."""
        self._left -= share
        self._show(share * self._cost)

    def stream(self, batches: Sequence[Batch] | None = None, ends: Ends = nullcontext) -> Stream:
        """Of this rank's share of the driver's batches, or of all of those given."""
        batches = self.own if batches is None else [*prefixes_of(batches), *batches]
        return Stream(self.model, batches, self.activations(batches), ends)

    def activations(self, batches: Sequence[Batch]) -> Activations:
        """Room for the batches' hidden states at one layer."""
        size = sum(batch.ids.numel() for batch in batches) * self.width * self.model.dtype.itemsize
        return Activations(self.enter_context(self.space.store.place(size, self.model.device)))

    def collect(self, pair: Callable[[int], Sequence[Tensor]], prompt_weight: float = 1) -> Pairs:
        """A block's X and Y, from pair(number) for each of a rank's batches. The first rank gets
        them all, in the order in which it would make them alone. They last until the next call."""
        ranks, first = self.space.ranks, len(self.prefixes)
        if self._pairs is None:
            rows = count_tokens(self.batches)
            rows += sum(p.tokens * prefix_copies(p, self.batches, 1) for p in self.prefixes)
            rows *= ranks.is_first
            place = self.space.store.place(8 * rows * self.width, self.pairs_device)
            self._pairs = Pairs(rows, self.width, self.enter_context(place))
        self._pairs.rewind()
        for number, prefix in enumerate(self.prefixes):
            x, y = pair(number)
            for _ in range(prefix_copies(prefix, self.batches, prompt_weight) * ranks.is_first):
                self._pairs.add(x, y)
        for number in range(first, first + ceil(len(self.batches) / ranks.count)):
            made = []
            if number < len(self.own):
                made = rows_to_fit(self.own[number], pair(number), prompt_weight)
            sent = [side if ranks.count == 1 else side.cpu() for side in made]
            for x, y in filter(None, ranks.to_first(sent)):
                self._pairs.add(x, y)
        return self._pairs

    def set_aside(self, module: nn.Module) -> None:
        """What a pass has made goes to disk, if that is where the model's layers are."""
        offload(module, self.folder)
