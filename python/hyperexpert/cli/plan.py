"""`hyperexpert plan`: what each size would cost, beside quantizing, before any is made."""

import json
import time
from argparse import ArgumentParser, Namespace
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import PreTrainedModel

from ..engine.kernels import bf16_products
from ..evaluation.variants import Row, Variant, as_it_is, measure, with_rounding
from ..models.loading import load_config, load_model, skeleton, stored_itemsize
from ..models.running import working
from ..models.source import find_source
from ..pipeline.memory import ON_DISK
from ..pipeline.workspace import Workspace
from ..shrinking.budget import least_keep
from ..shrinking.duration import Effort, duration_text, product_rate
from ..shrinking.forecast import Forecast, Measured, seconds_at
from ..shrinking.memory import plan_shrinking
from ..shrinking.method import Method
from ..shrinking.options import Options
from ..shrinking.rehearsal import check_shrinkable, parameters_after
from . import flags as kinds
from .inputs import Inputs
from .shrink import add_method_flags, tokens_of

SUMMARY = "say what each size would cost, before shrinking"
KEEPS, TRIED = (0.9, 0.75, 0.5, 0.33, 0.25), (0.75, 0.33)
LOADS = 4  # Loading, comparing, saving and reading back take about as long as so many loads.


@dataclass(frozen=True)
class Size:
    keep: float
    parameters: int
    megabytes: float
    kl: float
    portable_kl: float | None  # None where no portable model can be made.
    seconds: float
    memory_megabytes: float


@dataclass(frozen=True)
class Plan:
    sizes: list[Size]
    quantized: list[Row]  # The teacher as it is, and rounded.
    advice: str
    note: str


def add_flags(parser: ArgumentParser) -> None:
    add_method_flags(parser)
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")


def run(flags: Namespace) -> None:
    with TemporaryDirectory(prefix="plan-") as scratch:
        plan = _plan(flags, Path(scratch))
    if flags.json:
        print(json.dumps(asdict(plan), indent=2))
    else:
        kinds.print_table(_table(plan))
        print("", plan.note, plan.advice, sep="\n")


def _plan(flags: Namespace, scratch: Path) -> Plan:
    options = kinds.options_from(Options, flags, layers=kinds.layers_of(flags), keep=KEEPS[0])
    source = find_source(flags.model, flags.revision)
    options = replace(options, layers=options.chosen_layers(load_config(source)))
    shapes, hardware = skeleton(source), kinds.hardware_of(flags, source)
    check_shrinkable(shapes, options)
    _, heal = tokens_of(flags, shapes, options)
    inputs = Inputs(flags, source, flags.tokens or 0)
    plans = {
        keep: plan_shrinking(
            shapes, replace(options, keep=keep), hardware, scratch, stored_itemsize(source)
        )
        for keep in KEEPS
    }
    memory, start = plans[KEEPS[0]], time.perf_counter()
    model = load_model(
        source, flags.device, offload=scratch / "weights" if memory.on_disk else None
    )
    inputs.note_weights(model)
    loading, teacher, dtype = time.perf_counter() - start, as_it_is("teacher", model), model.dtype
    space = Workspace(store=memory.store(scratch), writing_room=memory.writing)
    space = replace(space, user_cache=None if flags.no_cache else inputs.user_cache(model))
    if memory.on_disk:
        space.progress.say(ON_DISK)

    with working(model, inputs.compute_dtype):
        job = inputs.job_data(model, space)
        method = Method(model, inputs.tokenizer, inputs.documents, job, options, space, dtype)
        fixed = LOADS * loading + flags.no_cache * (time.perf_counter() - start - loading)
        least = least_keep(method.surveys, even=False)
        trials = [method.trial(keep) for keep in sorted({max(keep, least) for keep in TRIED})]
        healing = Effort(shapes, options).duration(product_rate(model), 0.5, 0, 0, heal).healing
        with bf16_products(False):
            variants = [teacher, *(with_rounding(teacher, bits) for bits in (8, 4))]
            quantized = measure(variants, method.data.held_out, space)

    sizes = [
        _size(keep, method, trials, teacher, fixed + healing, plans[keep].peak)
        for keep in KEEPS
        if keep >= least
    ]
    return Plan(sizes, quantized, _advice(sizes, quantized, for_job=bool(job)), _note(flags, heal))


def _size(
    keep: float, method: Method, trials: list[Measured], teacher: Variant, others: float, peak: int
) -> Size:
    """`others` is the seconds that are not the fitting's."""
    model, options = method.model, method.options
    parameters = parameters_after(model, options, keep)
    kl, portable_kl = (Forecast(method.surveys, trials, even=even).kl for even in (False, True))
    return Size(
        keep,
        parameters,
        teacher.bytes * parameters / teacher.parameters / 1e6,
        kl(keep),
        portable_kl(keep) if _can_be_portable(model, options, keep) else None,
        others + seconds_at(keep, trials),
        peak / 1e6,
    )


def _can_be_portable(model: PreTrainedModel, options: Options, keep: float) -> bool:
    try:
        check_shrinkable(model, replace(options, keep=keep, portable=True))
    except ValueError:
        return False
    return True


def _advice(sizes: list[Size], quantized: list[Row], *, for_job: bool) -> str:
    if for_job:
        return "For one job, shrink with --keep 0.25 --portable, check it, and then quantize it."

    def beaten(size: Size) -> bool:
        return any(row.bytes / 1e6 <= size.megabytes and row.kl <= size.kl for row in quantized)

    if better := [size for size in sizes if not beaten(size)]:
        size = better[0]
        return (
            f"Shrinking pays at --keep {size.keep}: no rounding of the teacher is both as small "
            f"as its {size.megabytes:,.1f} MB and as close as its KL of {size.kl:.3f}."
        )
    return (
        "Quantize: for every size here a rounded teacher is both smaller and closer, so shrink "
        "only for fewer multiplications, or for one job with --prompts."
    )


def _note(flags: Namespace, heal: int) -> str:
    when = "before healing, on" if heal else "on"
    kept = "include the text and the survey" if flags.no_cache else "use the cached text and survey"
    return (
        f"KLs are in nats, {when} held-out text of the kind that is fitted on. Times {kept}. "
        "The rounding is plain: llama.cpp's does better."
    )


def _table(plan: Plan) -> list[list[str]]:
    rows = [["", "parameters", "MB", "KL", "KL, --portable", "time", "memory, MB"]]
    for size in plan.sizes:
        portable = "" if size.portable_kl is None else f"{size.portable_kl:.3f}"
        figures = f"{size.parameters:,}", f"{size.megabytes:,.1f}", f"{size.kl:.3f}", portable
        costs = duration_text(size.seconds), f"{size.memory_megabytes:,.0f}"
        rows.append([f"--keep {size.keep}", *figures, *costs])
    for row in plan.quantized:
        figures = f"{row.parameters:,}", f"{row.bytes / 1e6:,.1f}", f"{row.kl:.3f}", ""
        rows.append([row.name, *figures, "", ""])
    return rows
