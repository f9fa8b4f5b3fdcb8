"""The page in a model folder. The engine draws it, and keeps all text as text."""

from collections.abc import Sequence

from . import _engine
from .card import Record, summary, total

EVALUATION_HEADER = ("model", "KL", "top-1", "cross-entropy", "parameters", "bytes", "tokens/s")


def evaluation_rows(evaluation: Record) -> list[list[str]]:
    return [
        [
            row["name"],
            f"{row['kl']:.4f}",
            f"{row['top1_agreement']:.1%}",
            f"{row['cross_entropy']:.4f}",
            f"{row['parameters']:,}",
            f"{row['bytes']:,}",
            f"{row['tokens_per_second']:.1f}" if row["tokens_per_second"] else "",
        ]
        for row in (evaluation["teacher"], evaluation, *evaluation["baselines"])
    ]


def report_page(record: Record, evaluation: Record | None = None) -> str:
    """Of a shrunk model's record, which may be empty, and of an evaluation of it."""
    report = _engine.Report(f"{record['model']}, shrunk" if record else "A model and its teacher")
    for sentence in summary(record) if record else ():
        report.paragraph(sentence)
    if evaluation:
        _add_evaluation(report, evaluation)
    if record:
        for healing in record.get("healing", ()):
            _add_healing(report, healing)
        _add_layers(report, record)
        report.heading("Settings")
        options = record["options"] | {"tokens": record["tokens"]}
        report.table(
            ["setting", "value"], [[k, str(v)] for k, v in options.items() if v is not None]
        )
    return report.html()


def _add_evaluation(report: _engine.Report, evaluation: Record) -> None:
    report.heading("Beside the alternatives")
    report.paragraph(f"In nats, over {evaluation['tokens']:,} tokens of {evaluation['text']}.")
    report.table(EVALUATION_HEADER, evaluation_rows(evaluation))
    kinds: dict[str, list[tuple[float, float]]] = {}
    for row in (evaluation, *evaluation["baselines"]):
        kind = (
            "the teacher" if row["name"].startswith("teacher") else row["name"].partition(" at ")[0]
        )
        kinds.setdefault(kind, []).append((row["bytes"] / 1e6, row["kl"]))
    report.chart("KL against size", "megabytes", "nats", list(kinds.items()), True)


def _add_healing(report: _engine.Report, healing: Record) -> None:
    report.heading("Healing")
    curve = [(tokens, kl) for tokens, kl in healing["curve"]]
    report.chart("KL while healing", "tokens trained on", "nats", [("held out", curve)], False)
    report.table(["setting", "value"], [[k, str(v)] for k, v in healing["options"].items()])


def _add_layers(report: _engine.Report, record: Record) -> None:
    layers = record["layers"]
    kept = total(record, "student", "parameters") / total(record, "teacher", "parameters")
    measured = "before healing" if "healing" in record else "this model"
    lines = [
        ("predicted, before training", [(share, kl) for share, kl in record["predicted"]]),
        (f"{measured}, held out", [(kept, record["held_out"]["kl"])]),
    ]
    shares = [(x["layer"], x["student"]["parameters"] / x["teacher"]["parameters"]) for x in layers]
    report.heading("The budget")
    report.chart("KL against size", "share of the blocks' parameters", "nats", lines, True)
    report.chart("What each layer keeps", "layer", "share", [("parameters", shares)], False)
    report.paragraph(
        "Each mix's figures are the predicted KL of the layer's output on held-out tokens, before "
        "and after training. They include what earlier layers lost. The best mix is kept."
    )
    header = ["layer", "teacher", "student", "parameters", "a token reads", "mixes tried"]
    report.table(header, [_layer_row(layer) for layer in layers])


def _layer_row(layer: Record) -> list[str]:
    student = layer["student"]
    trials = (
        f"{_mix_name(t['mix'])} {t['before']:.4f} → {t['after']:.4f}" for t in layer["trials"]
    )
    shapes = [_shape(layer[whose]["widths"]) for whose in ("teacher", "student")]
    counts = [f"{student[count]:,}" for count in ("parameters", "per_token")]
    return [str(layer["layer"]), *shapes, *counts, "; ".join(trials) or "left as it was"]


def _mix_name(mix: Record) -> str:
    return " and ".join(f"{share:.0%} {part}" for part, share in mix.items() if share) or "neurons"


def _shape(widths: Sequence[int]) -> str:
    base, experts = widths[0], [width for width in widths[1:] if width]
    parts = [f"width {base}"] if base else []
    if experts:
        span = "\N{EN DASH}".join(map(str, sorted({min(experts), max(experts)})))
        parts.append(f"{len(experts)} experts of {span}")
    return ", ".join(parts) or "no neurons"
