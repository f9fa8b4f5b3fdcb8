"""`hyperexpert evaluate`: a model folder, or a folder of experts, beside its teacher."""

import json
import math
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import AutoTokenizer

from ..calibration.documents import read_documents, split_last_tenth
from ..calibration.windows import count_tokens
from ..calibration.writing import Writer
from ..distilling import check, splicing
from ..distilling.runs import EXPERT, read_result
from ..evaluation import comparison
from ..evaluation.comparison import Evaluation
from ..evaluation.variants import as_it_is, measure
from ..files import free_bytes, layer_folders, save_text
from ..models.check import check_family
from ..models.fingerprint import teacher_of
from ..models.loading import load_config, load_model, skeleton
from ..models.running import cast_parameters, running
from ..output.record import Record, check_teacher, read_record
from ..output.report import EVALUATION_HEADER, evaluation_rows, report_page
from ..pipeline.activations import ActivationStore
from ..pipeline.memory import ON_DISK
from ..pipeline.workspace import Workspace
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
    kinds.add_layers(parser, "the experts to use")
    add = parser.add_argument_group("for a folder of experts").add_argument
    add("--whole-text", action="store_true", help="not only the last tenth, which capture leaves")
    add("--any-teacher", action="store_true", help="accept experts made from another model")
    add("--tolerance", type=non_negative_real, default=1e-3, help="for --cache; for bf16, 0.05")
    add("--uint16-is-bf16", action="store_true", help="read 16-bit integers in .npy files as bf16")


def run(flags: Namespace) -> None:
    if flags.cache:
        _check_reported_errors(flags)
        return
    record, page = read_record(flags.folder), flags.report
    if page is None and flags.baselines and record:
        page = flags.folder / "report.html"
    if page:
        free_bytes(page.parent)
    with TemporaryDirectory(prefix="weights-") as scratch:
        evaluation = _evaluate(flags, record, Path(scratch))
    if flags.json:
        teacher, own, *baselines = map(asdict, evaluation.rows)
        about = {"tokens": evaluation.tokens, "text": evaluation.text}
        print(json.dumps(own | about | {"teacher": teacher, "baselines": baselines}, indent=2))
    else:
        print(f"In nats, over {evaluation.tokens:,} tokens of {evaluation.text}:")
        _print_table([list(EVALUATION_HEADER), *evaluation_rows(evaluation)])
    if page:
        page.parent.mkdir(parents=True, exist_ok=True)
        save_text(page, report_page(record, evaluation))


def _evaluate(flags: Namespace, record: Record | None, scratch: Path) -> Evaluation:
    experts = _chosen_experts(flags)
    names = [flags.teacher] if experts else [flags.teacher, flags.folder]
    tokenizer = AutoTokenizer.from_pretrained(flags.teacher)
    documents = read_documents(flags.text, tokenizer)
    source = ", ".join(path.name for path in flags.text) or "the teacher's own text"
    if experts and documents and not flags.whole_text:
        documents, source = split_last_tenth(documents)[1] or [""], f"the last tenth of {source}"
    written = max(0 if documents else flags.tokens, comparison.BASELINE_TOKENS * flags.baselines)
    sizes = kinds.bytes_per_weight(flags), flags.max_memory, flags.context, written
    plan = comparison.plan_evaluation([*map(skeleton, names)], *sizes, baselines=flags.baselines)
    space, dtype = (
        Workspace(store=ActivationStore(plan.activations)),
        DTYPES.get(flags.compute_dtype),
    )
    if plan.on_disk:
        space.progress.say(ON_DISK)
    folders = [scratch / part if plan.on_disk else None for part in ("teacher", "shrunk")]
    models = [load_model(n, flags.device, offload=f) for n, f in zip(names, folders, strict=False)]
    teacher, model = models[0], models[-1]

    variants, layers = (
        [as_it_is("teacher", teacher)],
        [x.layer for x in record.layers] if record else [*experts],
    )
    changes = {index: splicing.load_change(teacher, index, path) for index, path in experts.items()}
    if experts:
        splicing.check_teacher(experts, None if flags.any_teacher else teacher_of(teacher))
        variants += comparison.spliced(variants[0], changes)
    else:
        check_teacher(flags.folder, model, flags.teacher, teacher)
        variants.append(as_it_is("shrunk", model))
    writer = partial(Writer, teacher, tokenizer, job=space)
    with running(teacher, dtype), running(model, dtype):
        batches = comparison.text_batches(
            documents, writer(comparison.TEXT_SEED), flags.tokens, flags.context
        )
        if experts:
            check_family(teacher, batches[0], experts, weights=False)
        for change in changes.values():
            cast_parameters(change, expert_dtype(teacher.dtype))
        if flags.baselines:
            own = writer(comparison.BASELINE_SEED)
            variants += comparison.alternatives(variants[0], variants[1], layers, own, space)
        rows = measure(variants, batches, space)
    if not (plan.on_disk or experts):  # From disk, the rates would be the disk's.
        with running(teacher, dtype, stock=True), running(model, dtype, stock=True):
            rates = comparison.generation_rates(models, batches[0][:1, :4])
        rows[0].tokens_per_second, rows[1].tokens_per_second = rates
    return Evaluation(rows, count_tokens(batches), source)


def _chosen_experts(flags: Namespace) -> dict[int, Path]:
    """Their files by layer, and none for a model folder."""
    if not layer_folders(flags.folder):
        load_config(flags.folder)
        load_config(flags.teacher)
        if flags.layers or flags.any_teacher:
            raise ValueError(
                f"--layers and --any-teacher are for experts, and {flags.folder} has none"
            )
        return {}
    experts = splicing.find_experts(load_config(flags.teacher), flags.folder)
    chosen = kinds.layers_of(flags) or list(experts)
    if missing := set(chosen) - experts.keys():
        raise ValueError(f"{flags.folder} has no expert for layer {min(missing)}")
    return {index: experts[index] for index in chosen}


def _check_reported_errors(flags: Namespace) -> None:
    rows, differing = [["expert", "figure", "distill", "PyTorch"]], []
    for out, cache in check.runs_and_caches(flags.folder, flags.cache):
        result = read_result(out)
        given = cache, out / EXPERT, result["held_out_rows"]
        for name, value in check.measure(*given, uint16_is_bf16=flags.uint16_is_bf16).items():
            reported = result["expert"][name]
            if reported is None or not (math.isfinite(value) and math.isfinite(reported)):
                raise ValueError(f"the {name} error of {out} is not finite")
            rows.append([out.name, name, f"{reported:.6g}", f"{value:.6g}"])
            if not math.isclose(value, reported, rel_tol=flags.tolerance):
                differing.append(f"{name} of {out}")
    _print_table(rows)
    if differing:
        raise ValueError(f"PyTorch differs by more than {flags.tolerance}: {', '.join(differing)}")


def _print_table(rows: list[list[str]]) -> None:
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        print(name.ljust(first), *(c.rjust(w + 1) for c, w in zip(cells, others, strict=True)))
