"""The page in a model folder. The engine draws it, and keeps all text as text."""

from collections.abc import Sequence
from dataclasses import asdict

from .. import _engine
from ..evaluation.comparison import Evaluation
from ..evaluation.damage import Damage
from ..evaluation.variants import Row
from ..shrinking.record import LayerRecord, Mix
from .card import sample_lines, summary
from .record import Record


def evaluation_table(evaluation: Evaluation) -> list[list[str]]:
    """With its header."""

    def cells(row: Row) -> dict[str, str]:
        answers = {"same answer": f"{row.same_answers:.1%}"} if evaluation.prompts else {}
        return {
            "model": row.name,
            **answers,
            "KL": f"{row.kl:.4f}",
            "top-1": f"{row.top1_agreement:.1%}",
            "cross-entropy": f"{row.cross_entropy:.4f}",
            "parameters": f"{row.parameters:,}",
            "bytes": f"{row.bytes:,}",
            "tokens/s": f"{row.tokens_per_second:.1f}" if row.tokens_per_second else "",
        }

    rows = [*map(cells, evaluation.rows)]
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def report_page(record: Record | None, evaluation: Evaluation | None = None) -> str:
    report = _engine.Report(f"{record.model}, shrunk" if record else "A model and its teacher")
    for sentence in summary(record) if record else ():
        report.paragraph(sentence)
    if evaluation:
        _add_evaluation(report, evaluation)
    if damage := (evaluation and evaluation.damage) or (record and record.damage):
        _add_damage(report, damage)
    if record:
        for healing in record.healing:
            report.heading("Healing")
            curves = [("held out", healing.curve)]
            report.chart("KL while healing", "tokens trained on", "nats", curves, False)
            _add_settings(report, asdict(healing.options))
        if record.held_out and not record.retrained:
            _add_layers(report, record, record.held_out.kl)
    if record and record.options:
        report.heading("Settings")
        _add_settings(report, asdict(record.options) | {"tokens": record.tokens})
    return report.html()


def _add_settings(report: _engine.Report, settings: dict[str, object]) -> None:
    report.table(["setting", "value"], [[k, str(v)] for k, v in settings.items() if v is not None])


def _add_evaluation(report: _engine.Report, evaluation: Evaluation) -> None:
    report.heading("Beside the alternatives")
    report.paragraph(f"In nats, over {evaluation.tokens:,} tokens of {evaluation.text}.")
    header, *rows = evaluation_table(evaluation)
    report.table(header, rows)
    kinds: dict[str, list[tuple[float, float]]] = {}
    for row in evaluation.rows[1:]:
        kind = "the teacher" if row.name.startswith("teacher") else row.name.partition(" at ")[0]
        kinds.setdefault(kind, []).append((row.bytes / 1e6, row.kl))
    report.chart("KL against size", "megabytes", "nats", list(kinds.items()), True)


def _add_damage(report: _engine.Report, damage: Damage) -> None:
    report.heading("The damage")
    report.table(["kind of text", "KL"], [[k, f"{kl:.4f}"] for k, kl in damage.kl_by_kind.items()])
    shares = {"teacher": damage.teacher_repeats, "model": damage.repeats}
    report.table(["", "word triples that repeat"], [[k, f"{v:.1%}"] for k, v in shares.items()])
    for sample in damage.samples:
        for line in sample_lines(sample):
            report.paragraph(line)


def _add_layers(report: _engine.Report, record: Record, kl: float) -> None:
    measured = "before healing" if record.healing else "this model"
    lines = [
        ("expected", record.predicted),
        (f"{measured}, held out", [(record.kept(), kl)]),
    ]
    shares = [(x.layer, x.student.parameters / x.teacher.parameters) for x in record.layers]
    report.heading("The budget")
    report.chart("KL against size", "share of the blocks' parameters", "nats", lines, True)
    report.chart("What each layer keeps", "layer", "share", [("parameters", shares)], False)
    report.paragraph(
        "Each mix's figures are the predicted KL of the layer's output on held-out tokens, before "
        "and after training. They include what earlier layers lost. The best mix is kept."
    )
    header = ["layer", "teacher", "student", "parameters", "a token reads", "mixes tried"]
    report.table(header, [_layer_row(layer) for layer in record.layers])


def _layer_row(layer: LayerRecord) -> list[str]:
    trials = (f"{_mix_name(t.mix)} {t.before:.4f} → {t.after:.4f}" for t in layer.trials)
    shapes = [_shape(layer.teacher.widths), _shape(layer.student.widths)]
    counts = [f"{layer.student.parameters:,}", f"{layer.student.per_token:,}"]
    return [str(layer.layer), *shapes, *counts, "; ".join(trials) or "left as it was"]


def _mix_name(mix: Mix) -> str:
    parts = (f"{share:.0%} {part}" for part, share in asdict(mix).items() if share)
    return " and ".join(parts) or "neurons"


def _shape(widths: Sequence[int]) -> str:
    base, experts = widths[0], [width for width in widths[1:] if width]
    parts = [f"width {base}"] if base else []
    if experts:
        span = "\N{EN DASH}".join(map(str, sorted({min(experts), max(experts)})))
        parts.append(f"{len(experts)} experts of {span}")
    return ", ".join(parts) or "no neurons"
