"""What a shrunk model's record says, in sentences and as a model card."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from transformers import PreTrainedModel

from ..evaluation.damage import Damage, Sample
from ..files import readable, size_text
from ..healing.options import HealRecord
from ..models.source import Source
from ..prompts.record import JobRecord
from ..runtime.layers import replacements
from .record import RECORD, Record

STOCK = (
    "It is a stock checkpoint with narrower MLPs, so transformers loads it with no other code. "
    "Another tool can load it if that tool reads the MLPs' width from `config.json`."
)
OWN_CODE = "The code in this folder builds its blocks, and needs only torch and transformers."
GPT2 = " llama.cpp's converter does not do that for GPT-2."
RETRAINED = "Its weights were changed after it was shrunk, so what was measured then is left out."


def summary(record: Record) -> list[str]:
    def change(count: str) -> str:
        old, new = record.totals(count)
        return f"{new:,} of {old:,} parameters ({new / old:.1%})"

    size = (
        f" Its weights take {size_text(record.bytes)}, and its teacher's {size_text(teachers)}."
        if record.bytes and (teachers := record.teacher_bytes)
        else ""
    )
    return [
        *([_purpose(record.job)] if record.job else []),
        f"The {len(record.layers)} chosen blocks keep {change('parameters')}, and a token reads "
        f"at most {change('per_token')} in them. The whole model has {record.parameters:,}, "
        f"and its teacher {record.teacher_parameters:,}.{size}",
        *([RETRAINED] if record.retrained else _measured(record)),
        *map(_healing, record.healing),
        *(damage_in_words(record.damage) if record.damage else []),
        _generator(record),
    ]


def _measured(record: Record) -> list[str]:
    if not (held_out := record.held_out):
        return []
    yours = (
        f" On the {own.tokens:,} of them that are the user's text, the KL is {own.kl:.4f}."
        if (own := record.held_out_text)
        else ""
    )
    when = "Before healing, on" if record.healing else "On"
    return [
        f"{when} {held_out.tokens:,} held-out tokens of the kind that it was fitted on, its KL "
        f"to the teacher is {held_out.kl:.4f} nats, and both choose the same next token "
        f"{held_out.top1:.1%} of the time.{yours} Text of other kinds costs more."
    ]


def _purpose(job: JobRecord) -> str:
    form = "through the chat template" if job.are_chats else "as plain text, with no chat template"
    return (
        f"This model is for one job, and for nothing else: to answer prompts like the "
        f"{job.prompts:,} that it was made from as its teacher does. Give it those {form}, and "
        "decode greedily."
    )


def damage_in_words(damage: Damage) -> list[str]:
    kinds = ", ".join(f"{kind} {kl:.3f}" for kind, kl in damage.kl_by_kind.items())
    sentences = [
        f"Its KL by kind of text, on a small sample of each: {kinds}.",
        f"In greedy answers to everyday requests, {damage.repeats:.1%} of its word triples repeat, "
        f"and {damage.teacher_repeats:.1%} of its teacher's.",
    ]
    if damage.same_answers is None:
        return sentences
    same = f"{damage.same_answers:.1%} of {damage.job_prompts} held-out prompts"
    return [f"It gives the teacher's very answer to {same}.", *sentences]


def sample_lines(sample: Sample) -> list[str]:
    """Without the control characters that a terminal would obey."""
    texts = {"request": sample.request, "teacher": sample.teacher, "model": sample.model}
    return [f"{whose + ':':<9}{_one_line(text)}" for whose, text in texts.items()]


def _one_line(text: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())


def _verbatim(lines: Iterable[str]) -> str:
    """Markdown reads no markup in indented lines."""
    return "\n".join(f"    {line}" for line in lines)


def _sections(record: Record) -> list[str]:
    found = []
    if record.job and (beginning := record.job.beginning.strip()):
        found += ["Its prompts begin:", _verbatim(beginning.splitlines())]
    if record.damage:
        found += ["Some greedy answers, cut off where they are long:"]
        found += [_verbatim(sample_lines(sample)) for sample in record.damage.samples]
    if record.commands:
        found += ["It was made by:", _verbatim(map(_one_line, record.commands))]
    return found


def _healing(healing: HealRecord) -> str:
    effect = (
        f"fell from {healing.before:.4f} to {healing.after:.4f} nats"
        if healing.after < healing.before
        else f"did not fall below {healing.before:.4f} nats, so the weights were left as they were"
    )
    return (
        f"Healing trained the blocks on {healing.tokens:,} tokens. The KL on "
        f"{healing.held_out_tokens:,} others {effect}."
    )


def _generator(record: Record) -> str:
    sizes = [layer.generator_parameters for layer in record.layers]
    if any(sizes):
        share = sum(sizes) / record.totals()[1]
        return f"The generator has {share:.1%} of the budget, in {sum(map(bool, sizes))} layers."
    tried = sum(any(trial.mix.generator for trial in layer.trials) for layer in record.layers)
    why = f"the teacher's own neurons did better in the {tried} layers that tried both"
    return f"The generator has none of the budget: {why if tried else 'no layer tried it'}."


def _licence(card: Path) -> str:
    """The lines of a card's front matter that give its licence."""
    text = card.read_text("utf-8-sig", "replace") if card.is_file() else ""
    front = re.match(r"\s*---\n(.*?\n)---", text, re.DOTALL)
    return "".join(re.findall(r"^license\w*:.*\n(?:[ -].*\n)*", front[1] if front else "", re.M))


def model_card(record: Record, model: PreTrainedModel, earlier_card: Path) -> str:
    loader, needs = "AutoModelForCausalLM", None
    if not replacements(model):
        if model.config.get_text_config() is not model.config:
            loader = type(model).__name__
        needs = STOCK + (GPT2 if model.config.model_type == "gpt2" else "")
    teacher = record.model, record.on_hub, earlier_card
    return _card(*teacher, "shrunk", summary(record) + _sections(record), RECORD, loader, needs)


def distilled_card(teacher: Source, sentences: list[str]) -> dict[str, str]:
    """By their names: the card of a model of hyper-experts, and its teacher's."""
    earlier, on_hub = teacher.folder / "README.md", teacher.commit is not None
    name = teacher.name if on_hub else readable(teacher.folder.resolve().name)
    about = ["Hyper-experts stand in for its teacher's feed-forward blocks.", *sentences]
    cards = {"README.md": _card(name, on_hub, earlier, "distilled", about, "result.json")}
    if earlier.is_file() and not (teacher.folder / "teacher_README.md").exists():
        cards["teacher_README.md"] = earlier.read_text("utf-8", "replace")
    return cards


def _card(
    teacher: str,
    on_hub: bool,
    earlier_card: Path,
    made: str,
    paragraphs: list[str],
    settings_file: str,
    loader: str = "AutoModelForCausalLM",
    stock_note: str | None = None,
) -> str:
    base = f"base_model: {json.dumps(teacher)}\n" if on_hub else ""
    title = re.sub(r"([^\w /.-]|_)", r"\\\1", " ".join(teacher.split()))
    trust = "" if stock_note else ", trust_remote_code=True"
    needs = stock_note or OWN_CODE
    return f"""---
library_name: transformers
pipeline_tag: text-generation
{_licence(earlier_card)}{base}tags:
- hyperexpert
---

# {title}, {made}

{(chr(10) * 2).join(paragraphs)}

```python
from transformers import {loader}, AutoTokenizer

model = {loader}.from_pretrained(folder{trust})
tokenizer = AutoTokenizer.from_pretrained(folder)
```

{needs} `report.html` shows each layer, and `{settings_file}` has the settings.
Its weights come from its teacher's, so the teacher's licence and limits apply.
"""
