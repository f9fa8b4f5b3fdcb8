"""What a shrunk model's record says, in sentences and as a model card."""

import json
import re
from pathlib import Path

from transformers import PreTrainedModel

from ..healing.options import HealRecord
from ..runtime.layers import replacements
from .record import Record

STOCK = (
    "It is a stock checkpoint with narrower MLPs, so transformers loads it with no other code. "
    "Another tool can load it if that tool reads the MLPs' width from `config.json`."
)
GPT2 = " llama.cpp's converter does not do that for GPT-2."


def summary(record: Record) -> list[str]:
    def change(count: str) -> str:
        old, new = record.totals(count)
        return f"{new:,} of {old:,} parameters ({new / old:.1%})"

    yours = (
        f" On the {own.tokens:,} of them that are the user's text, the KL is {own.kl:.4f}."
        if (own := record.held_out_text)
        else ""
    )
    held_out, when = record.held_out, "Before healing, on" if record.healing else "On"
    return [
        f"The {len(record.layers)} chosen blocks keep {change('parameters')}, and a token reads "
        f"at most {change('per_token')} in them. The whole model has {record.parameters:,}, "
        f"and its teacher {record.teacher_parameters:,}.",
        f"{when} {held_out.tokens:,} held-out tokens of the kind that it was fitted on, its KL "
        f"to the teacher is {held_out.kl:.4f} nats, and both choose the same next token "
        f"{held_out.top1:.1%} of the time.{yours} Text of other kinds costs more.",
        *map(_healing, record.healing),
        _generator(record),
    ]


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
    base = f"base_model: {json.dumps(record.model)}\n" if record.on_hub else ""
    title = re.sub(r"([^\w /.-]|_)", r"\\\1", " ".join(record.model.split()))
    loader, trust = "AutoModelForCausalLM", ", trust_remote_code=True"
    needs = "The code in this folder builds its blocks, and needs only torch and transformers."
    if not replacements(model):
        if model.config.get_text_config() is not model.config:
            loader = type(model).__name__
        trust, needs = "", STOCK + (GPT2 if model.config.model_type == "gpt2" else "")
    return f"""---
library_name: transformers
pipeline_tag: text-generation
{_licence(earlier_card)}{base}tags:
- hyperexpert
---

# {title}, shrunk

{(chr(10) * 2).join(summary(record))}

```python
from transformers import {loader}, AutoTokenizer

model = {loader}.from_pretrained(folder{trust})
tokenizer = AutoTokenizer.from_pretrained(folder)
```

{needs} `report.html` shows each layer, and `shrink.json` has the settings.
Its weights come from its teacher's, so the teacher's licence and limits apply.
"""
