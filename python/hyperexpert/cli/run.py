"""What `shrink` and `heal` share: a resumable run that ends in a model folder."""

import shutil
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import PreTrainedModel

from ..evaluation.damage import Probe
from ..models.loading import load_model, usable_device
from ..models.running import running, working
from ..models.source import Source
from ..output.card import summary
from ..output.folder import KEPT, Output
from ..output.read_back import behaviour_of, check_read_back, release_memory
from ..output.record import Record, Settings, read_record
from ..output.saving import write_folder
from ..pipeline.memory import ON_DISK, MemoryPlan
from ..pipeline.progress import Progress
from ..pipeline.ranks import ALONE, all_ranks, process_group
from ..pipeline.workspace import Workspace
from ..prompts.answering import JobData
from .flags import DTYPES
from .inputs import Inputs


class Run(ExitStack):
    """`source` is the model that it starts from, whose other files the output gets. Under torchrun
    every process makes the same calls, and the first alone writes and prints."""

    def __init__(self, flags: Namespace, source: Source, settings: Settings) -> None:
        super().__init__()
        self.flags, self.source, self.compute_dtype = flags, source, DTYPES.get(flags.compute_dtype)
        self.settings = settings | {"compute_dtype": self.compute_dtype and str(self.compute_dtype)}
        self.probe: Probe | None = None

    def read_inputs(self, tokens: int, record: Record | None = None) -> Inputs:
        flags = self.flags
        self.device: torch.device = self.enter_context(process_group(usable_device(flags.device)))
        self.ranks = all_ranks()
        self.output = Output(flags.out, self.ranks, overwrite=flags.overwrite)
        self.progress = Progress(quiet=not self.ranks.is_first)
        self.output.check(self.settings)
        self.inputs = Inputs(flags, self.source, tokens, record)
        self.output.check(self.settings | self.inputs.settings)
        return self.inputs

    def load(self, plan: MemoryPlan) -> PreTrainedModel:
        """Takes the output folder, where an offloaded model's files go."""
        self.plan, self.scratch = plan, self.output.work
        if self.ranks.is_first:
            self.enter_context(self.output.locked())
        else:
            self.scratch = Path(self.enter_context(TemporaryDirectory()))
        if plan.on_disk:
            self.progress.say(ON_DISK)
        model = self._load(self.source)
        self.inputs.note_weights(model)
        return model

    def _load(self, name: Source | Path) -> PreTrainedModel:
        offload = self.scratch / "weights" if self.plan.on_disk else None
        if offload:
            shutil.rmtree(offload, ignore_errors=True)
        return load_model(name, self.device, offload=offload)

    def begin(self, **settings: object) -> Workspace | None:
        """With the settings that only the weights tell. None if the folder is finished."""
        self.settings |= self.inputs.settings | settings
        if self.output.check(self.settings):
            self.progress.say(f"{self.output.folder} was finished earlier")
            self._report()
            return None
        if self.output.begin(self.settings):
            self.progress.say(f"resuming the run in {self.output.folder}")
        store = self.plan.store(self.scratch)
        return Workspace(self.progress, store, self.ranks, self.output.work / KEPT)

    def ask_teacher(self, teacher: PreTrainedModel, space: Workspace) -> JobData | None:
        """For a job's answers, and for what the result will be compared with. From disk, the
        comparison would take as long as writing the text."""
        with working(teacher, self.compute_dtype):
            job = self.inputs.job_data(teacher, space)
            if self.ranks.is_first and not self.plan.on_disk:
                alone, held_out = replace(space, ranks=ALONE), job.held_out if job else ()
                self.probe = Probe(teacher, self.inputs.tokenizer, alone, held_out)
        return job

    def finish(self, model: PreTrainedModel, record: Record) -> None:
        """Writes the model, reads it back in the memory that it held, and only then publishes."""
        if not self.ranks.is_first:
            return
        if probe := self.probe:
            with (
                running(model, self.compute_dtype),
                running(probe.teacher.model, self.compute_dtype),
            ):
                record = replace(record, damage=probe.damage(model))
        record = replace(record, bytes=sum(parameter.nbytes for parameter in model.parameters()))
        staged, measured = self.scratch / "model", behaviour_of(model, self.compute_dtype)
        staged.mkdir()
        write_folder(model, record, self.source, self.inputs.other_files, staged)
        release_memory(model)
        check_read_back(staged, measured, self._load, self.compute_dtype)
        self.output.publish(staged, record)
        self._report()

    def _report(self) -> None:
        if self.ranks.is_first and (record := read_record(self.output.folder)):
            print(*summary(record), f"Report: {self.output.folder / 'report.html'}", sep="\n")


def check_out_differs(flags: Namespace, **sources: Source) -> None:
    for whose, source in sources.items():
        if flags.out.resolve() == source.folder.resolve():
            raise ValueError(f"--out is the {whose}'s own folder, {flags.out}: choose another")
