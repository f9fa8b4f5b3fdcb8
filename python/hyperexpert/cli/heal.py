"""`hyperexpert heal`: from a model folder to a better one."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict, fields, replace

from transformers import PreTrainedModel

from ..healing.options import HealOptions
from ..healing.rounds import Rounds
from ..healing.stages import check_memory, heal_in_stages
from ..models.fingerprint import fingerprint
from ..models.loading import load_config, load_model, skeleton
from ..models.source import find_source
from ..output.record import RECORD, Manifest, Record, check_teacher, read_json, read_record
from ..pipeline.memory import MemoryPlan
from ..pipeline.workspace import Workspace
from ..runtime.layers import replacements
from . import flags as kinds
from .flags import decimal, named_path, positive
from .job import Job, check_out_differs, short_hash, started

SUMMARY = "train a shrunk model towards its teacher"


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=named_path, metavar="DIR", help="a folder that shrink or heal wrote")
    add("--teacher", required=True, metavar="MODEL", help="the model that it came from")
    add("--tokens", required=True, type=positive, help="of text to train on")
    add("--out", required=True, type=named_path, metavar="DIR2", help="the model folder to write")
    kinds.add_job_flags(parser, "the teacher writes its own")
    add("--own-share", type=float, metavar="SHARE", help="the teacher's text beside --text (0.25)")
    add("--passes", type=positive, help="over each round of the text (%(default)s)")
    add("--lr", type=float, help="the peak rate, relative to each tensor's RMS (%(default)s)")
    add("--batch", type=positive, help="tokens in a step, over all processes (%(default)s)")
    add("--seed", type=decimal, help="for the text and its order (%(default)s)")
    add("--overwrite", action="store_true", help="replace a run of other settings")
    parser.set_defaults(**asdict(HealOptions()))


def run(flags: Namespace) -> None:
    folder, options = flags.folder, kinds.options_from(HealOptions, flags)
    load_config(source := find_source(folder))
    if not (record := read_record(folder)):
        raise ValueError(f"{folder} was not written by hyperexpert shrink: it has no {RECORD}")
    origin = kinds.teacher_source(flags, record)
    check_out_differs(flags, model=source, teacher=origin)
    stored, manifest = read_json(folder / RECORD), [field.name for field in fields(Manifest)]
    given = json.dumps({key: value for key, value in stored.items() if key not in manifest})
    settings = asdict(options) | {"input": short_hash([given])}
    with started(flags, source, settings, options.tokens) as job:
        layers, itemsize = [x.layer for x in record.layers], kinds.bytes_per_weight(flags)
        check_memory(skeleton(origin), layers, record.kept(), itemsize, flags.max_memory)
        model = job.load(MemoryPlan(on_disk=False, activations=0))
        teacher = load_model(origin, job.device)
        check_teacher(folder, model, origin, teacher)
        if space := job.begin(weights=fingerprint(model)):
            job.finish(model, healed(job, space, model, teacher, record, options))


def healed(
    job: Job,
    space: Workspace,
    model: PreTrainedModel,
    teacher: PreTrainedModel,
    record: Record,
    options: HealOptions,
) -> Record:
    """Heals the model, and returns the record with that added."""
    rounds = Rounds(teacher, job.tokenizer, job.documents, options, len(record.healing))
    # A portable model's blocks are stock, so only its record knows which were shrunk.
    layers = list(replacements(model)) or [x.layer for x in record.layers if x.student != x.teacher]
    healing = heal_in_stages(model, layers, rounds, space, job.compute_dtype)
    return replace(record, healing=[*record.healing, healing])
