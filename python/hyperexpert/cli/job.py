"""What `shrink` and `heal` share: a resumable job that ends in a model folder."""

import hashlib
import json
import shutil
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoTokenizer, PreTrainedModel

from ..calibration.documents import read_documents
from ..models.loading import load_model, usable_device
from ..output.card import summary
from ..output.folder import Output
from ..output.record import Record, Settings, read_record
from ..output.saving import write_model
from ..pipeline.activations import ActivationStore
from ..pipeline.memory import ON_DISK, MemoryPlan
from ..pipeline.progress import Progress
from ..pipeline.ranks import all_ranks, process_group
from ..pipeline.workspace import Workspace
from .flags import DTYPES


def short_hash(texts: list[str]) -> str | None:
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:16] if texts else None


class Job:
    """Under torchrun every process makes the same calls, and the first alone writes and prints."""

    def __init__(
        self, flags: Namespace, teacher: str, settings: Settings, stack: ExitStack
    ) -> None:
        self.device: torch.device = stack.enter_context(process_group(usable_device(flags.device)))
        self.stack, self.ranks = stack, all_ranks()
        self.compute_dtype = DTYPES.get(flags.compute_dtype)
        self.output = Output(flags.out, self.ranks, overwrite=flags.overwrite)
        self.progress = Progress(quiet=not self.ranks.is_first)
        self.settings = settings | {"compute_dtype": self.compute_dtype and str(self.compute_dtype)}
        self.output.check(self.settings)
        self.tokenizer = AutoTokenizer.from_pretrained(teacher)
        self.documents = read_documents(flags.text, self.tokenizer)
        self.settings["text"] = short_hash(self.documents)
        self.output.check(self.settings)

    def load(self, name: str | Path, plan: MemoryPlan) -> PreTrainedModel:
        """Takes the output folder, where an offloaded model's files go."""
        self.plan, self.own = plan, self.output.folder
        self.stack.enter_context(self.output.locked())
        if not self.ranks.is_first:
            self.own = Path(self.stack.enter_context(TemporaryDirectory()))
        offload = self.own / ".weights"  # The next run removes what a killed one left.
        shutil.rmtree(offload, ignore_errors=True)
        self.stack.callback(shutil.rmtree, offload, ignore_errors=True)
        if plan.on_disk:
            self.progress.say(ON_DISK)
        return load_model(name, self.device, offload=offload if plan.on_disk else None)

    def begin(self, **settings: object) -> Workspace | None:
        """With the settings that only the weights tell. None if the folder is finished."""
        self.settings |= settings
        if self.output.check(self.settings):
            self.progress.say(f"{self.output.folder} was finished earlier")
            self._report()
            return None
        if self.output.begin(self.settings):
            self.progress.say(f"resuming the run in {self.output.folder}")
        spill = self.output.work if self.ranks.is_first else self.own
        store = ActivationStore(self.plan.activations, spill)
        return Workspace(self.progress, store, self.ranks, self.output.work / "kept")

    def finish(self, model: PreTrainedModel, record: Record) -> None:
        self.output.finish(partial(write_model, model, self.tokenizer, record), record)
        self._report()

    def _report(self) -> None:
        if self.ranks.is_first and (record := read_record(self.output.folder)):
            print(*summary(record), f"Report: {self.output.folder / 'report.html'}", sep="\n")


@contextmanager
def started(flags: Namespace, teacher: str, settings: Settings) -> Iterator[Job]:
    if flags.out.resolve() == Path(teacher).resolve():
        raise ValueError(f"--out is the teacher's own folder, {flags.out}: choose another")
    with ExitStack() as stack:
        yield Job(flags, teacher, settings, stack)
