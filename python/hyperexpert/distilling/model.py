"""Has the engine turn a model's blocks into hyper-experts, from its folder to a new one."""

import json
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .. import _engine
from ..engine.fitting import engine_for
from ..pipeline.progress import Progress
from ..runtime import modeling_hyperexpert as modeling

Result = dict[str, Any]  # An hx::ModelResult, with its `summary`.


@dataclass
class Watcher:
    """What the engine calls as it goes."""

    shown: Progress
    card: Callable[[Result], dict[str, str]]
    stack: ExitStack
    advance: Callable[[float], object] | None = None
    done: float = 0
    is_stopped: bool = False

    def note(self, text: str) -> None:
        self.shown.say(text)

    def progress(self, _stage: str, share: float) -> None:
        if share > self.done:
            self.advance = self.advance or self.stack.enter_context(
                self.shown.stage("distilling", 1)
            )
            self.advance(share - self.done)
            self.done = share

    def should_stop(self) -> bool:
        return self.is_stopped

    def config(self) -> str:
        guard = modeling.STOCK_CLASS_GUARD
        return json.dumps({"auto_map": modeling.AUTO_MAP, "transformers_weights": guard})

    def files(self, result: str) -> dict[str, str]:
        code = {n: Path(modeling.__file__).with_name(n).read_text("utf-8") for n in modeling.CODE}
        return code | self.card(json.loads(result))


@contextmanager
def _stopped_by_signals(watcher: Watcher) -> Iterator[None]:
    """The engine then saves a checkpoint, which an exception would leave it no time for."""

    def stop(*_: object) -> None:
        watcher.is_stopped = True

    before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def distill_model(
    folder: Path,
    ids: NDArray[np.int32],
    out: Path,
    options: _engine.DistillModelOptions,
    device: torch.device,
    dtype: str | None,
    card: Callable[[Result], dict[str, str]],
) -> Result:
    """card(result) gives the texts of more files. The dtype is by default the device's own."""
    if why_not := engine_for(device).why_not:
        raise ValueError(f"{why_not}: use the CPU")
    is_cpu = device.type == "cpu"
    engine: Any = _engine if is_cpu else import_module(f"hyperexpert._engine_{device.type}")
    in_bf16 = dtype == "bf16" if dtype else not is_cpu
    with ExitStack() as stack:
        watcher = Watcher(Progress(), card, stack)
        stack.enter_context(_stopped_by_signals(watcher))
        result: Result = json.loads(
            engine.distill_model(folder, ids, out, options, in_bf16, watcher)
        )
    return result
