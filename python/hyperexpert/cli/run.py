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
from ..files import check_room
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
from ..prompts.record import JobRecord, keep_marks
from ..runtime.staging import staging
from .flags import DTYPES
from .inputs import Inputs

MOST_NAMED = 30


class Run(ExitStack):
    """`source` is the model that it starts from, whose other files the output gets. Under torchrun
    every process makes the same calls, and the first alone writes and prints."""

    def __init__(self, flags: Namespace, source: Source, settings: Settings) -> None:
        super().__init__()
        self.flags, self.source, self.compute_dtype = flags, source, DTYPES.get(flags.compute_dtype)
        self.settings = settings | {"compute_dtype": self.compute_dtype and str(self.compute_dtype)}
        self.settings["record_prompts"] = flags.record_prompts or None
        self.probe: Probe | None = None

    def read_inputs(self, tokens: int, record: Record | None = None) -> Inputs:
        flags = self.flags
        self.device: torch.device = self.enter_context(process_group(usable_device(flags.device)))
        self.ranks = all_ranks()
        self.output = Output(flags.out, self.ranks, overwrite=flags.overwrite)
        self.progress = Progress(quiet=not self.ranks.is_first)
        self.output.check(self.settings)
        date = self.output.earlier("date", self.settings)
        self.inputs = Inputs(flags, self.source, tokens, record, date)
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
        if plan.on_disk and self.ranks.is_first:  # Converted layers may have taken the room.
            check_room(self.scratch, plan.disk, "the job")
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
        kept, room = self.output.work / KEPT, self.plan.writing
        return Workspace(self.progress, store, self.ranks, kept, writing_room=room)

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
        measured = behaviour_of(model, self.compute_dtype)
        if record.job:
            record = replace(record, job=self._published(record.job))
        with staging(self.output.folder) as staged:
            write_folder(model, record, self.source, self.inputs.other_files, staged)
            release_memory(model)
            check_read_back(staged, measured, self._load, self.compute_dtype)
            edited = self.output.publish(staged, record)
        for name, kept in edited.items():
            self.progress.say(f"{name} had been edited, so it is kept as {kept}")
        self._name_what_is_not_copied()
        self._report()

    def _published(self, job: JobRecord) -> JobRecord:
        if self.flags.record_prompts:
            return job
        try:
            keep_marks(job)
        except OSError as error:
            self.progress.say(f"cannot note which prompts were fitted on: {error}")
        return replace(job, beginning="", seen="")

    def _name_what_is_not_copied(self) -> None:
        source, out = self.source, self.output.folder.resolve()
        left = [
            str(path)
            for path in self.inputs.left_behind
            if not ((out / path).exists() or (source.folder / path).resolve() == out)
        ]
        if left:
            more = f" and {len(left) - MOST_NAMED:,} more" if len(left) > MOST_NAMED else ""
            names = ", ".join(left[:MOST_NAMED]) + more
            self.progress.say(f"left in {source}, as no part of the model: {names}")
        if source.is_partial:
            self.progress.say(
                f"the hub is out of reach, so files of {source} that are not in its cache, such as "
                "the licence, were not copied"
            )

    def _report(self) -> None:
        if self.ranks.is_first and (record := read_record(self.output.folder)):
            print(*summary(record), f"Report: {self.output.folder / 'report.html'}", sep="\n")


def check_out_differs(flags: Namespace, **sources: Source) -> None:
    for whose, source in sources.items():
        if flags.out.resolve() == source.folder.resolve():
            raise ValueError(f"--out is the {whose}'s own folder, {flags.out}: choose another")
