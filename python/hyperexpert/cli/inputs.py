"""What `plan`, `shrink` and `heal` read before any weight, and what tells one run from another."""

from argparse import Namespace
from dataclasses import asdict
from datetime import datetime

import torch
import transformers
from transformers import PreTrainedModel

from .. import _engine
from ..calibration.records import pin_date
from ..calibration.writing import Writer
from ..models.fingerprint import checksums
from ..models.loading import load_config, load_tokenizer
from ..models.source import Source
from ..output.record import Record, Settings
from ..pipeline.ranks import all_ranks
from ..pipeline.user_cache import UserCache, digest, own_version
from ..pipeline.workspace import Workspace
from ..prompts.answering import JobData
from ..runtime.families import family_of
from ..runtime.staging import file_hash
from .flags import DTYPES, ending_of, prompts_of, say_how_text_is_set, text_of

# How the names begin of the files that say how a model reads, computes and generates.
DESCRIBING = ("config.", "generation_config", "tokenizer", "vocab", "merges", "chat_template")
PROSE = ("README", "teacher_README", "LICEN", "NOTICE", ".git")  # Those that no model reads.


def short_hash(value: object) -> str:
    return digest(value)[:16]


def weights_hash(model: PreTrainedModel, found: dict[str, int] | None = None) -> str:
    """Of its checksums, each with its tensor's name."""
    return short_hash([sorted((found or checksums(model)).items()), str(model.dtype)])


class Inputs:
    """`tokens` is the most that the run will take of the user's text. `date` is that of an
    earlier run, which this one goes on with."""

    def __init__(
        self,
        flags: Namespace,
        source: Source,
        tokens: int,
        record: Record | None = None,
        date: str | None = None,
    ) -> None:
        self.tokenizer, self.ending = load_tokenizer(source), ending_of(flags, record)
        self.compute_dtype = DTYPES.get(flags.compute_dtype)
        today = all_ranks().from_first(lambda: datetime.now().isoformat(timespec="seconds"))
        is_dated = pin_date(self.tokenizer, datetime.fromisoformat(date or today))
        text = all_ranks().from_first(lambda: text_of(flags, self.tokenizer, tokens))
        self.prompts = all_ranks().from_first(
            lambda: prompts_of(flags, self.tokenizer, source, record)
        )
        self.documents = text.documents()
        say_how_text_is_set(self.tokenizer, load_config(source))
        self.other_files, self.left_behind = source.other_files()
        # All are read now, so that one which cannot be copied is known before the work.
        sums = {str(path): file_hash(source.folder / path) for path in self.other_files}
        self.settings: Settings = {
            "text": text.digest,
            "tokenizer_and_config": short_hash([sums[n] for n in sums if n.startswith(DESCRIBING)]),
            "model_files": short_hash({n: sums[n] for n in sums if not n.startswith(PROSE)}),
            "family": short_hash(asdict(family_of(load_config(source)))),
            "date": date or today if is_dated else None,
        }
        self.settings["prompts"] = self.prompts and [self.prompts.digest, asdict(self.ending)]
        if self.prompts:
            self.prompts.split()

    def note_weights(self, model: PreTrainedModel) -> None:
        found = checksums(model)
        self.settings["checksum"] = short_hash(sorted(found.values()))  # All that 0.2's runs noted.
        self.settings["named_weights"] = weights_hash(model, found)

    def user_cache(self, model: PreTrainedModel) -> UserCache:
        teacher = [self.settings[name] for name in ("named_weights", "model_files", "family")]
        software = [own_version(), torch.__version__, transformers.__version__]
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
