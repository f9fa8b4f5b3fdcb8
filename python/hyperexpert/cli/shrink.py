"""`hyperexpert shrink`: from a model's name to a model folder."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict, replace
from functools import partial

from transformers import PreTrainedModel

from ..files import check_room, readable, size_text
from ..healing.options import JOB_TOKENS_FACTOR, HealOptions, job_rate
from ..healing.rounds import Rounds
from ..healing.stages import check_memory, checkpoint_bytes
from ..models.fingerprint import ends_fingerprint, fingerprints
from ..models.loading import load_config, load_model, skeleton, stored_itemsize
from ..models.running import working
from ..models.source import Source, find_source
from ..output.record import Record
from ..pipeline.memory import ON_DISK, MemoryPlan
from ..pipeline.options import LEAST_TOKENS, MOST_TOKENS
from ..shrinking.duration import Duration, Effort, duration_text, product_rate
from ..shrinking.memory import plan_shrinking
from ..shrinking.method import shrink_model, tokens_for
from ..shrinking.options import Options
from ..shrinking.rehearsal import check_shrinkable, parameters_after
from . import flags as kinds
from .flags import decimal, named_path, positive
from .heal import healed
from .run import Run, check_out_differs

SUMMARY = "write a smaller model, from a model's name"


def add_flags(parser: ArgumentParser) -> None:
    add, size = parser.add_argument, parser.add_mutually_exclusive_group(required=True).add_argument
    add("--out", required=True, type=named_path, metavar="DIR", help="the model folder to write")
    size("--keep", type=float, metavar="SHARE", help="of the chosen blocks' parameters")
    size("--max-kl", type=float, metavar="NATS", help="the smallest model within this held-out KL")
    add("--portable", action="store_true", help="a stock checkpoint: even widths, no generator")
    add("--generator", type=float, metavar="SHARE", help="of each layer (what it earns)")
    kinds.add_folder_flags(parser)
    add_method_flags(parser)


def add_method_flags(parser: ArgumentParser) -> None:
    """Those that `plan` takes too."""
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the hub, or a folder")
    kinds.add_layers(parser, "those to shrink")
    kinds.add_job_flags(parser, "the teacher writes its own")
    add("--own-share", type=float, metavar="SHARE", help="the teacher's text beside --text (0.25)")
    add("--tokens", type=positive, help="to fit on (128 a neuron, up to 65,536 or 131,072)")
    add("--passes", type=float, help="of training over them; 0 only refits (1 to 2)")
    add(
        "--heal", type=decimal, metavar="TOKENS", help="then heal it (with --prompts, 4 x --tokens)"
    )
    add("--seed", type=decimal, help="for the text and the training (0)")
    add("--no-cache", action="store_true", help="neither reuse nor keep the text and the survey")


def tokens_of(flags: Namespace, shapes: PreTrainedModel, options: Options) -> tuple[int, int]:
    """To fit on, and to heal on."""
    if flags.heal and flags.heal < LEAST_TOKENS:
        raise ValueError(f"--heal must be at least {LEAST_TOKENS}, or 0, but is {flags.heal}")
    if flags.heal and flags.heal > MOST_TOKENS:
        raise ValueError(f"--heal must be at most {MOST_TOKENS:,}, but is {flags.heal:,}")
    tokens = tokens_for(shapes, options, has_text=bool(flags.text), has_job=bool(flags.prompts))
    default = JOB_TOKENS_FACTOR * tokens if flags.prompts else 0
    return tokens, default if flags.heal is None else flags.heal


def run(flags: Namespace) -> None:
    """All that can be refused without the teacher's weights is refused before they are fetched."""
    options = kinds.options_from(Options, flags, layers=kinds.layers_of(flags))
    source = find_source(flags.model, flags.revision)
    options = replace(options, layers=options.chosen_layers(load_config(source)))
    check_out_differs(flags, teacher=source)
    shapes = skeleton(source)
    tokens, heal = tokens_of(flags, shapes, options)
    with Run(flags, source, asdict(options) | {"heal": heal or None}) as work:
        inputs = work.read_inputs(max(flags.tokens or 0, heal))
        model = work.load(
            work.ranks.from_first(partial(_plan, flags, source, shapes, options, heal))
        )
        fingerprint, order = fingerprints(model)
        if not (space := work.begin(teacher=fingerprint)):
            return
        space = replace(space, user_cache=None if flags.no_cache else inputs.user_cache(model))
        rate = job_rate(heal) if flags.prompts else HealOptions.lr
        healing = HealOptions(heal or LEAST_TOKENS, options.own_share, lr=rate, seed=options.seed)
        if heal and inputs.documents and not (options.own_share or flags.prompts):
            Rounds(model, inputs.tokenizer, inputs.documents, healing, 0).held_out()  # Enough text?
        before = model.num_parameters(), _bytes(model)
        with working(model, work.compute_dtype):
            effort, keep = Effort(shapes, options), options.keep or 0.75
            duration = effort.duration(
                product_rate(model), keep, tokens, written_tokens(flags, options, tokens), heal
            )
            work.progress.say(_announcement(model, options, duration, before[1]))
            job = work.ask_teacher(model, space)
        given = inputs.tokenizer, inputs.documents, options, space, work.compute_dtype, job
        done = shrink_model(model, *given)
        name = (
            source.name if source.commit else readable(source.folder.resolve().name)
        )  # Not its path.
        record = Record(
            **vars(done),
            model=name,
            on_hub=source.commit is not None,
            commit=source.commit,
            teacher_ends=ends_fingerprint(model),
            teacher_order=order,
            teacher_parameters=before[0],
            teacher_bytes=before[1],
            parameters=model.num_parameters(),
            job=job.record if job else None,
            commands=[kinds.command_line(flags, name)],
        )
        if heal and record.parameters < record.teacher_parameters:
            teacher = load_model(source, work.device)
            record = healed(work, space, model, teacher, record, healing, job)
        work.finish(model, record)


def written_tokens(flags: Namespace, options: Options, tokens: int) -> int:
    return round(options.own_share * tokens) if flags.text and not flags.prompts else tokens


def _bytes(model: PreTrainedModel) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


def _announcement(model: PreTrainedModel, options: Options, duration: Duration, size: int) -> str:
    fitting = duration_text(duration.fitting)
    healing = f", and {duration_text(duration.healing)} to heal" if duration.healing else ""
    preparing = f"{duration_text(duration.preparing)} for text and survey unless they are cached"
    if not options.keep:
        return f"searching for a size: about {preparing}, {fitting} for each size tried{healing}"
    share = (parameters := parameters_after(model, options, options.keep)) / model.num_parameters()
    return (
        f"making a model of {parameters:,} parameters and {size_text(share * size)}, "
        f"{share:.0%} of the teacher, in about {duration_text(sum(vars(duration).values()))}: "
        f"{preparing}, {fitting} to fit{healing}"
    )


def _plan(
    flags: Namespace, source: Source, shapes: PreTrainedModel, options: Options, heal: int
) -> MemoryPlan:
    hardware = kinds.hardware_of(flags, source)
    check_shrinkable(shapes, options)
    plan = plan_shrinking(shapes, options, hardware, flags.out, stored_itemsize(source))
    if heal and plan.on_disk:
        raise ValueError(f"{ON_DISK}, but healing needs it whole: give --heal 0")
    if heal:
        layers, keep = options.layers or (), options.keep or 1
        spare = check_memory(shapes, layers, keep, hardware)
        check_room(flags.out, plan.disk + checkpoint_bytes(shapes, layers, keep), "the job")
        plan = replace(plan, writing=min(spare, plan.writing or spare))
    return plan
