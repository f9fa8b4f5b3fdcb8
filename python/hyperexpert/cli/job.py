"""What `shrink` and `heal` share: a resumable job that ends in a model folder."""

import hashlib
import json
import shutil
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import PreTrainedModel

from ..models.fingerprint import checksums
from ..models.loading import load_model, load_tokenizer, usable_device
from ..models.source import Source
from ..output.card import summary
from ..output.folder import KEPT, Output
from ..output.read_back import behaviour_of, check_read_back, release_memory
from ..output.record import Record, Settings, read_record
from ..output.saving import write_folder
from ..pipeline.activations import ActivationStore
from ..pipeline.memory import ON_DISK, MemoryPlan
from ..pipeline.progress import Progress
from ..pipeline.ranks import all_ranks, process_group
from ..pipeline.workspace import Workspace
from .flags import DTYPES, text_of

# How the names begin of the files that say how a model reads, computes and generates.
DESCRIBING = ("config.", "generation_config", "tokenizer", "vocab", "merges", "chat_template")


def short_hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


class Job:
    """`source` is the model that it starts from, whose other files the output gets. Under torchrun
    every process makes the same calls, and the first alone writes and prints."""

    def __init__(
        self, flags: Namespace, source: Source, settings: Settings, tokens: int, stack: ExitStack
    ) -> None:
        self.device: torch.device = stack.enter_context(process_group(usable_device(flags.device)))
        self.source, self.stack, self.ranks = source, stack, all_ranks()
        self.compute_dtype = DTYPES.get(flags.compute_dtype)
        self.output = Output(flags.out, self.ranks, overwrite=flags.overwrite)
        self.progress = Progress(quiet=not self.ranks.is_first)
        self.settings = settings | {"compute_dtype": self.compute_dtype and str(self.compute_dtype)}
        self.output.check(self.settings)
        self.tokenizer = load_tokenizer(source)
        text = self.ranks.from_first(lambda: text_of(flags, self.tokenizer, tokens))
        self.documents, self.settings["text"] = text.documents(), text.digest
        self.output.check(self.settings)
        self.other_files = source.other_files(without=flags.out)
        # All are read now, so that one which cannot be copied is known before the work.
        sums = {path: _checksum(source.folder / path) for path in self.other_files}
        own = [found for path, found in sums.items() if str(path).startswith(DESCRIBING)]
        self.settings["tokenizer_and_config"] = short_hash(own)

    def load(self, plan: MemoryPlan) -> PreTrainedModel:
        """Takes the output folder, where an offloaded model's files go."""
        self.plan, self.scratch = plan, self.output.work
        if self.ranks.is_first:
            self.stack.enter_context(self.output.locked())
        else:
            self.scratch = Path(self.stack.enter_context(TemporaryDirectory()))
        if plan.on_disk:
            self.progress.say(ON_DISK)
        model = self._load(self.source)
        self.settings["checksum"] = short_hash(sorted(checksums(model).values()))
        return model

    def _load(self, name: Source | Path) -> PreTrainedModel:
        offload = self.scratch / "weights" if self.plan.on_disk else None
        if offload:
            shutil.rmtree(offload, ignore_errors=True)
        return load_model(name, self.device, offload=offload)

    def begin(self, **settings: object) -> Workspace | None:
        """With the settings that only the weights tell. None if the folder is finished."""
        self.settings |= settings
        if self.output.check(self.settings):
            self.progress.say(f"{self.output.folder} was finished earlier")
            self._report()
            return None
        if self.output.begin(self.settings):
            self.progress.say(f"resuming the run in {self.output.folder}")
        store = ActivationStore(self.plan.activations, self.scratch)
        return Workspace(self.progress, store, self.ranks, self.output.work / KEPT)

    def finish(self, model: PreTrainedModel, record: Record) -> None:
        """Writes the model, reads it back in the memory that it held, and only then publishes."""
        if not self.ranks.is_first:
            return
        staged, measured = self.scratch / "model", behaviour_of(model, self.compute_dtype)
        staged.mkdir()
        write_folder(model, record, self.source, self.other_files, staged)
        release_memory(model)
        check_read_back(staged, measured, self._load, self.compute_dtype)
        self.output.publish(staged, record)
        self._report()

    def _report(self) -> None:
        if self.ranks.is_first and (record := read_record(self.output.folder)):
            print(*summary(record), f"Report: {self.output.folder / 'report.html'}", sep="\n")


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def started(flags: Namespace, source: Source, settings: Settings, tokens: int) -> Iterator[Job]:
    """`tokens` is the most that it will take of the user's text."""
    with ExitStack() as stack:
        yield Job(flags, source, settings, tokens, stack)


def check_out_differs(flags: Namespace, **sources: Source) -> None:
    for whose, source in sources.items():
        if flags.out.resolve() == source.folder.resolve():
            raise ValueError(f"--out is the {whose}'s own folder, {flags.out}: choose another")
