"""`hyperexpert heal`: from a model folder to a better one."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict, fields, replace

from transformers import PreTrainedModel

from ..healing.options import JOB_TOKENS_FACTOR, HealOptions, job_rate
from ..healing.rounds import Rounds
from ..healing.stages import check_memory, heal_in_stages
from ..models.fingerprint import fingerprint
from ..models.loading import load_config, load_model, skeleton
from ..models.source import find_source
from ..output.assembled import assembled_record
from ..output.record import RECORD, Manifest, Record, check_teacher, current_record, read_json
from ..pipeline.memory import MemoryPlan
from ..pipeline.workspace import Workspace
from ..prompts.answering import JobData
from ..runtime.layers import replacements
from . import flags as kinds
from .flags import decimal, named_path, positive
from .inputs import short_hash, weights_hash
from .run import Run, check_out_differs

SUMMARY = "train a shrunk model towards its teacher"


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=named_path, metavar="DIR", help="a shrunk or distilled model")
    add("--teacher", required=True, metavar="MODEL", help="the model that it came from")
    add("--tokens", type=positive, help="of text to train on; only --prompts has a default")
    add("--out", required=True, type=named_path, metavar="DIR2", help="the model folder to write")
    kinds.add_job_flags(parser, "the teacher writes its own")
    add("--own-share", type=float, metavar="SHARE", help="the teacher's text beside --text (0.25)")
    add("--passes", type=positive, help="over each round of the text (1)")
    add("--lr", type=float, help="the peak rate over each tensor's RMS (0.001; a job's varies)")
    add("--batch", type=positive, help="tokens in a step, over all processes (1024)")
    add("--seed", type=decimal, help="for the text and its order (0)")
    kinds.add_folder_flags(parser)


def run(flags: Namespace) -> None:
    folder = flags.folder
    load_config(source := find_source(folder))
    origin = kinds.teacher_source(flags, record := current_record(folder))
    if not (record := record or assembled_record(source, origin)):
        raise ValueError(f"{folder} has no {RECORD}, and no block that differs from {origin}'s")
    options = _options(flags, record)
    check_out_differs(flags, model=source, teacher=origin)
    stored, manifest = read_json(folder / RECORD), [field.name for field in fields(Manifest)]
    given = json.dumps({key: value for key, value in stored.items() if key not in manifest})
    with Run(flags, source, asdict(options) | {"input": short_hash([given])}) as work:
        work.read_inputs(options.tokens, record)
        layers, hardware = [x.layer for x in record.layers], kinds.hardware_of(flags, origin)
        spare = check_memory(skeleton(origin), layers, record.kept(), hardware)
        model = work.load(MemoryPlan(on_disk=False, activations=0, writing=spare))
        teacher = load_model(origin, work.device)
        check_teacher(folder, model, origin, teacher)
        if space := work.begin(weights=fingerprint(model), teachers_weights=weights_hash(teacher)):
            job = work.ask_teacher(teacher, space)
            command = kinds.command_line(flags, "DIR", teacher=record.model)
            record = replace(record, commands=[*record.commands, command])
            if job:
                record = replace(record, job=job.record)
            work.finish(model, healed(work, space, model, teacher, record, options, job))


def _options(flags: Namespace, record: Record) -> HealOptions:
    if flags.prompts:
        tokens = flags.tokens or JOB_TOKENS_FACTOR * min(record.tokens or 1 << 15, 1 << 15)
        rate = job_rate(tokens) if flags.lr is None else flags.lr
        return kinds.options_from(HealOptions, flags, tokens=tokens, lr=rate)
    if record.job:
        raise ValueError(
            f"{flags.folder} is for one job, which other text would undo: give --prompts"
        )
    if not flags.tokens:
        raise ValueError("give --tokens, to say how much text to train on")
    return kinds.options_from(HealOptions, flags)


def healed(
    work: Run,
    space: Workspace,
    model: PreTrainedModel,
    teacher: PreTrainedModel,
    record: Record,
    options: HealOptions,
    job: JobData | None,
) -> Record:
    """Heals the model, and returns the record with that added."""
    inputs = work.inputs
    rounds = Rounds(
        teacher,
        inputs.tokenizer,
        inputs.documents,
        options,
        len(record.healing),
        job,
        space.writing_room,
    )
    # A portable model's blocks are stock, so only its record knows which were shrunk.
    layers = list(replacements(model)) or [x.layer for x in record.layers if x.student != x.teacher]
    healing = heal_in_stages(model, layers, rounds, space, work.compute_dtype)
    return replace(record, healing=[*record.healing, healing])
