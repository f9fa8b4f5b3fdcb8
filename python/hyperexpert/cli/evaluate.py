"""`hyperexpert evaluate`: a model folder, or a folder of experts, beside its teacher."""

import json
import math
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory

from torch import nn
from transformers import PreTrainedTokenizerBase

from ..calibration.examples import Example, batched, count_scored, examples_in
from ..calibration.writing import Writer
from ..distilling import check, splicing
from ..distilling.runs import EXPERT, read_result
from ..evaluation import comparison
from ..evaluation.comparison import Evaluation
from ..evaluation.damage import Probe
from ..evaluation.variants import as_it_is, measure
from ..files import check_room, free_bytes, layer_folders, readable, save_text
from ..models.check import check_family
from ..models.fingerprint import teacher_of
from ..models.loading import load_config, load_model, load_tokenizer, skeleton
from ..models.running import cast_parameters, running
from ..models.source import Source, find_source
from ..output.card import damage_in_words, sample_lines
from ..output.record import Record, check_teacher, current_record
from ..output.report import evaluation_table, report_page
from ..pipeline.memory import ON_DISK, MemoryPlan
from ..pipeline.workspace import Workspace
from ..prompts.answering import JobData, teachers_answers
from ..prompts.reading import LEAST_PROMPTS, Prompts
from ..prompts.record import Ending
from ..runtime.modeling_hyperexpert import expert_dtype
from . import flags as kinds
from .flags import DTYPES, named_path, non_negative_real, positive

SUMMARY = "compare a model, or distill's experts, with the teacher"


def add_flags(parser: ArgumentParser) -> None:
    add, one = parser.add_argument, parser.add_mutually_exclusive_group(required=True).add_argument
    add("folder", type=named_path, metavar="DIR", help="a model folder, or one that distill wrote")
    one("--teacher", metavar="MODEL", help="the model that it came from")
    one("--cache", type=named_path, metavar="DIR", help="check the errors that distill reported")
    kinds.add_job_flags(parser, "the teacher writes new text")
    add("--tokens", type=positive, default=comparison.DEFAULT_TOKENS, help="(%(default)s)")
    add("--context", type=positive, help="tokens in a window (512, or the model's limit)")
    add("--baselines", action="store_true", help="add simpler ways to the same size")
    add("--json", action="store_true", help="print JSON in place of a table")
    add("--report", type=named_path, metavar="FILE", help="with --baselines, DIR/report.html")
    add("--any-teacher", action="store_true", help="accept one that DIR was not made from")
    kinds.add_layers(parser, "the experts to use")
    add = parser.add_argument_group("for a folder of experts").add_argument
    add("--whole-text", action="store_true", help="not only the last tenth, which capture leaves")
    add("--tolerance", type=non_negative_real, default=1e-3, help="for --cache; for bf16, 0.05")
    add("--uint16-is-bf16", action="store_true", help="read 16-bit integers in .npy files as bf16")


def run(flags: Namespace) -> None:
    if flags.cache:
        _check_reported_errors(flags)
        return
    record, page = current_record(flags.folder), flags.report
    if page is None and flags.baselines and record:
        page = flags.folder / "report.html"
    if page:
        _check_page(page, [*flags.text, *flags.prompts])
    with TemporaryDirectory(prefix="weights-") as scratch:
        evaluation = _evaluate(flags, record, Path(scratch))
    if flags.json:
        teacher, own, *baselines = map(asdict, evaluation.rows)
        about = {key: value for key, value in asdict(evaluation).items() if key != "rows"}
        print(json.dumps(own | about | {"teacher": teacher, "baselines": baselines}, indent=2))
    else:
        print(f"In nats, over {evaluation.tokens:,} tokens of {evaluation.text}:")
        kinds.print_table(evaluation_table(evaluation))
        if damage := evaluation.damage:
            print("", *damage_in_words(damage), sep="\n")
            for sample in damage.samples:
                print("", *sample_lines(sample), sep="\n")
    if page:
        page.parent.mkdir(parents=True, exist_ok=True)
        save_text(page, report_page(record, evaluation))


def _check_page(page: Path, inputs: list[Path]) -> None:
    free_bytes(page.parent)
    is_page = page.is_file() and page.suffix.lower() in (".html", ".htm")
    if page.exists() and (not is_page or page.resolve() in map(Path.resolve, inputs)):
        raise ValueError(f"the report would replace {page}, which is no report: choose another")


def _evaluate(flags: Namespace, record: Record | None, scratch: Path) -> Evaluation:
    source, dtype = kinds.teacher_source(flags, record), DTYPES.get(flags.compute_dtype)
    experts = _chosen_experts(flags, source)
    tokenizer = load_tokenizer(source)
    kinds.say_how_text_is_set(tokenizer, load_config(source))
    documents, title = _documents(
        flags, tokenizer, last_tenth=bool(experts) and not flags.whole_text
    )
    if flags.text and flags.prompts:
        raise ValueError("give either --text or --prompts to measure on")
    prompts, ending = (
        kinds.prompts_of(flags, tokenizer, source, record),
        kinds.ending_of(flags, record),
    )
    sources = [source] if experts else [source, find_source(flags.folder)]
    plan = _plan(flags, sources, documents, len(experts), scratch)
    space = Workspace(store=plan.store(scratch), writing_room=plan.writing)
    if plan.on_disk:
        space.progress.say(ON_DISK)
    models = [
        load_model(own, flags.device, offload=scratch / str(number) if plan.on_disk else None)
        for number, own in enumerate(sources)
    ]
    teacher, model = models[0], models[-1]
    changes = {index: splicing.load_change(teacher, index, path) for index, path in experts.items()}
    variants = [as_it_is("teacher", teacher)]
    if experts:
        splicing.check_origin(experts, None if flags.any_teacher else teacher_of(teacher))
        variants += comparison.spliced(variants[0], changes)
    else:
        check_teacher(flags.folder, model, source, teacher, any_weights=flags.any_teacher)
        variants.append(as_it_is("shrunk", model))

    with running(teacher, dtype), running(model, dtype):
        writer = Writer(teacher, tokenizer, comparison.TEXT_SEED, space, flags.context)
        job, answers = _job(flags, prompts, ending, writer) if prompts else (None, [])
        batches = batched(answers) or comparison.text_batches(documents, writer, flags.tokens)
        check_family(teacher, batches[0].ids, experts, weights=False)
        cast_parameters(nn.ModuleList(changes.values()), expert_dtype(teacher.dtype))
        if flags.baselines:
            layers = [layer.layer for layer in record.layers] if record else list(experts)
            writer = Writer(teacher, tokenizer, comparison.BASELINE_SEED, space)
            sample = comparison.baseline_batches(writer, job)
            variants += comparison.alternatives(variants[0], variants[1], layers, sample, space)
        rows, damage = measure(variants, batches, space), None
        if not (plan.on_disk or experts):
            damage = Probe(teacher, tokenizer, space, answers).damage(model)
    if not (plan.on_disk or experts):  # From disk, the rates would be the disk's.
        with running(teacher, dtype, stock=True), running(model, dtype, stock=True):
            rates = comparison.generation_rates(models, batches[0].ids[:1, :4])
        rows[0].tokens_per_second, rows[1].tokens_per_second = rates
    title = f"the teacher's answers to {len(answers)} held-out prompts" if answers else title
    return Evaluation(rows, count_scored(examples_in(batches)), title, damage, len(answers))


def _job(
    flags: Namespace, prompts: Prompts, ending: Ending, writer: Writer
) -> tuple[JobData | None, list[Example]]:
    """What baselines are fitted on, and the examples to measure on, which the model never saw."""
    if flags.baselines and len(prompts.distinct) >= LEAST_PROMPTS:
        job = JobData(prompts, ending, writer)
        return job, job.held_out
    unseen = prompts.unseen()
    shared = writer.shared_length([prompt.ids for prompt in unseen])
    sizes = accumulate(len(prompt.ids) - shared for prompt in unseen)
    count = max(sum(size <= flags.tokens for size in sizes), 1)
    return None, teachers_answers(writer, unseen[:count], ending, shared)


def _chosen_experts(flags: Namespace, teacher: Source) -> dict[int, Path]:
    """Their files by layer, and none for a model folder."""
    if not layer_folders(flags.folder):
        load_config(flags.folder)
        if flags.layers:
            raise ValueError(f"--layers is for experts: {flags.folder} has none")
        return {}
    experts = splicing.find_experts(load_config(teacher), flags.folder)
    chosen = kinds.layers_of(flags) or list(experts)
    if missing := set(chosen) - experts.keys():
        raise ValueError(f"{flags.folder} has no expert for layer {min(missing)}")
    return {index: experts[index] for index in chosen}


def _documents(
    flags: Namespace, tokenizer: PreTrainedTokenizerBase, *, last_tenth: bool
) -> tuple[list[str], str]:
    """And what the table calls them."""
    text = kinds.text_of(flags, tokenizer, flags.tokens * (10 if last_tenth else 1))
    names = ", ".join(readable(path.name) for path in flags.text)
    if names and last_tenth:
        return text.documents(text.last_tenth) or [""], f"the last tenth of {names}"
    return text.documents(), names or "the teacher's own text"


def _plan(
    flags: Namespace, sources: list[Source], documents: list[str], experts: int, scratch: Path
) -> MemoryPlan:
    written = max(0 if documents else flags.tokens, comparison.BASELINE_TOKENS * flags.baselines)
    shapes, hardware = [*map(skeleton, sources)], kinds.hardware_of(flags, sources[0])
    plan = comparison.plan_evaluation(
        shapes, hardware, flags.context, written, baselines=flags.baselines
    )
    tokens = min(flags.tokens, sum(map(len, documents)) or flags.tokens)
    rows = 2 + experts + comparison.MOST_BASELINES * flags.baselines
    spilled = 4 * rows * tokens * shapes[0].config.get_text_config().hidden_size - plan.activations
    check_room(scratch, spilled, f"evaluating {tokens:,} tokens", "Choose fewer --tokens")
    return plan


def _check_reported_errors(flags: Namespace) -> None:
    rows, differing = [["expert", "figure", "distill", "PyTorch"]], []
    for out, cache in check.runs_and_caches(flags.folder, flags.cache):
        result = read_result(out)
        given = cache, out / EXPERT, result["held_out_rows"]
        for name, value in check.measure(*given, uint16_is_bf16=flags.uint16_is_bf16).items():
            reported = result["expert"][name]
            if reported is None or not (math.isfinite(value) and math.isfinite(reported)):
                raise ValueError(f"the {name} error of {out} is not finite")
            rows.append([readable(out.name), name, f"{reported:.6g}", f"{value:.6g}"])
            if not math.isclose(value, reported, rel_tol=flags.tolerance):
                differing.append(f"{name} of {out}")
    kinds.print_table(rows)
    if differing:
        raise ValueError(f"PyTorch differs by more than {flags.tolerance}: {', '.join(differing)}")
