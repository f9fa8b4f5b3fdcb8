"""`hyperexpert shrink`: from a model's name to a model folder."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict, replace
from functools import partial

from ..healing.options import HealOptions
from ..healing.rounds import Rounds
from ..healing.stages import check_memory
from ..models.fingerprint import ends_fingerprint, fingerprint
from ..models.loading import load_config, load_model, skeleton
from ..models.source import Source, find_source
from ..output.record import Record
from ..pipeline.memory import ON_DISK, MemoryPlan
from ..pipeline.options import LEAST_TOKENS
from ..shrinking.memory import plan_shrinking
from ..shrinking.method import shrink_model
from ..shrinking.options import Options
from ..shrinking.rehearsal import check_shrinkable
from . import flags as kinds
from .flags import decimal, named_path, positive
from .heal import healed
from .job import check_out_differs, started

SUMMARY = "write a smaller model, from a model's name"


def add_flags(parser: ArgumentParser) -> None:
    add, size = parser.add_argument, parser.add_mutually_exclusive_group(required=True).add_argument
    add("model", metavar="MODEL", help="a name on the hub, or a folder")
    add("--out", required=True, type=named_path, metavar="DIR", help="the model folder to write")
    size("--keep", type=float, metavar="SHARE", help="of the chosen blocks' parameters")
    size("--max-kl", type=float, metavar="NATS", help="the smallest model within this held-out KL")
    kinds.add_layers(parser, "those to shrink")
    add("--portable", action="store_true", help="a stock checkpoint: even widths, no generator")
    kinds.add_job_flags(parser, "the teacher writes its own")
    add("--own-share", type=float, metavar="SHARE", help="the teacher's text beside --text (0.25)")
    add("--tokens", type=positive, help="to fit on (128 a neuron, up to 65,536 or 131,072)")
    add("--passes", type=float, help="of training over them; 0 only refits (2)")
    add("--heal", type=positive, metavar="TOKENS", help="then heal it on so many (none)")
    add("--generator", type=float, metavar="SHARE", help="of each layer (what it earns)")
    add("--seed", type=decimal, help="for the text and the training (0)")
    add("--overwrite", action="store_true", help="replace a run of other settings")


def run(flags: Namespace) -> None:
    """All that can be refused without the teacher's weights is refused before they are fetched."""
    flags.layers = kinds.layers_of(flags)
    options = kinds.options_from(Options, flags)
    if flags.heal and flags.heal < LEAST_TOKENS:
        raise ValueError(f"--heal must be at least {LEAST_TOKENS}, but is {flags.heal}")
    source = find_source(flags.model, flags.revision)
    options = replace(options, layers=options.chosen_layers(load_config(source)))
    check_out_differs(flags, teacher=source)
    settings, tokens = (
        asdict(options) | {"heal": flags.heal},
        max(flags.tokens or 0, flags.heal or 0),
    )
    with started(flags, source, settings, tokens) as job:
        model = job.load(job.ranks.from_first(partial(_plan, flags, source, options)))
        if not (space := job.begin(teacher=fingerprint(model))):
            return
        healing = HealOptions(flags.heal or LEAST_TOKENS, options.own_share, seed=options.seed)
        if (
            flags.heal and job.documents and not options.own_share
        ):  # Is that enough text to heal on?
            Rounds(model, job.tokenizer, job.documents, healing, 0).held_out()
        before = model.num_parameters()
        done = shrink_model(model, job.tokenizer, job.documents, options, space, job.compute_dtype)
        record = Record(
            **vars(done),
            model=source.name if source.commit else source.folder.resolve().name,  # Not its path.
            on_hub=source.commit is not None,
            commit=source.commit,
            teacher_ends=ends_fingerprint(model),
            teacher_parameters=before,
            parameters=model.num_parameters(),
        )
        if flags.heal and record.parameters < before:
            record = healed(job, space, model, load_model(source, job.device), record, healing)
        job.finish(model, record)


def _plan(flags: Namespace, source: Source, options: Options) -> MemoryPlan:
    shapes, itemsize = skeleton(source), kinds.bytes_per_weight(flags)
    check_shrinkable(shapes, options)
    plan = plan_shrinking(shapes, options, itemsize, flags.max_memory, flags.out)
    if flags.heal and plan.on_disk:
        raise ValueError(f"{ON_DISK}, but `heal` needs it whole: shrink it without")
    if flags.heal:
        check_memory(shapes, options.layers or (), options.keep or 1, itemsize, flags.max_memory)
    return plan
