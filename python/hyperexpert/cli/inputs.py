"""What `plan`, `shrink` and `heal` read before any weight, and what tells one run from another."""

import hashlib
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

import torch
import transformers
from transformers import PreTrainedModel

from .. import _engine
from ..calibration.writing import Writer
from ..models.fingerprint import checksums
from ..models.loading import load_tokenizer
from ..models.source import Source
from ..output.record import Record, Settings
from ..pipeline.ranks import all_ranks
from ..pipeline.user_cache import UserCache, digest
from ..pipeline.workspace import Workspace
from ..prompts.answering import JobData
from ..runtime.families import family_of
from .flags import DTYPES, ending_of, prompts_of, text_of

# How the names begin of the files that say how a model reads, computes and generates.
DESCRIBING = ("config.", "generation_config", "tokenizer", "vocab", "merges", "chat_template")


def short_hash(value: object) -> str:
    return digest(value)[:16]


class Inputs:
    """`tokens` is the most that the run will take of the user's text."""

    def __init__(
        self, flags: Namespace, source: Source, tokens: int, record: Record | None = None
    ) -> None:
        self.tokenizer, self.ending = load_tokenizer(source), ending_of(flags, record)
        self.compute_dtype = DTYPES.get(flags.compute_dtype)
        text = all_ranks().from_first(lambda: text_of(flags, self.tokenizer, tokens))
        self.prompts = all_ranks().from_first(
            lambda: prompts_of(flags, self.tokenizer, source, record)
        )
        self.documents = text.documents()
        self.other_files = source.other_files(without=getattr(flags, "out", None))
        # All are read now, so that one which cannot be copied is known before the work.
        sums = {path: _checksum(source.folder / path) for path in self.other_files}
        own = [found for path, found in sums.items() if str(path).startswith(DESCRIBING)]
        self.settings: Settings = {"text": text.digest, "tokenizer_and_config": short_hash(own)}
        self.settings["prompts"] = self.prompts and [self.prompts.digest, asdict(self.ending)]
        if self.prompts:
            self.prompts.split()

    def note_weights(self, model: PreTrainedModel) -> None:
        self.settings["checksum"] = short_hash(sorted(checksums(model).values()))

    def user_cache(self, model: PreTrainedModel) -> UserCache:
        teacher = [self.settings["checksum"], self.settings["tokenizer_and_config"]]
        software = [torch.__version__, transformers.__version__, family_of(model.config)]
        gpu = torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else None
        hardware = [_engine.instruction_set(), torch.get_num_threads(), model.device.type, gpu]
        return UserCache(repr([teacher, software, hardware, self.compute_dtype, all_ranks().count]))

    def job_data(self, teacher: PreTrainedModel, space: Workspace) -> JobData | None:
        """Inside `working`."""
        if not self.prompts:
            return None
        writer = Writer(teacher, self.tokenizer, 0, space)
        with space.progress.timing("writing text"):
            job = JobData(self.prompts, self.ending, writer)
        if cut := job.unfinished(writer.stops):
            space.progress.say(
                f"{cut} of {len(job.held_out)} held-out answers were cut off at "
                f"{self.ending.answer_tokens} tokens: see --answer-tokens and --stop"
            )
        return job


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
