"""Runs the hyperexpert command in this process, and reads what it leaves."""

import json
from xml.etree import ElementTree

from hyperexpert.cli.main import main
from hyperexpert.pipeline import memory
from published import save_published
from tiny import save_teacher, tiny_model

QUICK = ("--tokens", 256, "--passes", 0)
TEMPLATE = (
    "{% for m in messages %}<bos>{{ m.role }}\n{{ m.content }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}<bos>assistant\n{% endif %}"
)


def teacher_in(folder, name="llama", scale=1, dtype=None):
    model = tiny_model(name).to(dtype)
    for parameter in model.parameters():
        parameter.data *= scale
    save_teacher(model, folder, save_published)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return str(folder)


def shrink(teacher, out, *flags):
    size = [] if {"--keep", "--max-kl"} & set(flags) else ["--keep", "0.5"]
    main(["shrink", teacher, "--out", str(out), "--tokens", "1024", *size, *map(str, flags)])


def force_to_disk(monkeypatch):
    """A tiny model needs about as much memory either way, so no limit would send it there."""
    monkeypatch.setattr(memory, "plan_memory", lambda *_: memory.MemoryPlan(True, activations=0))


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def evaluate(capsys, folder, teacher, *flags):
    capsys.readouterr()
    main(["evaluate", str(folder), "--teacher", teacher, "--json", *map(str, flags)])
    return json.loads(capsys.readouterr().out)


def page_text(folder):
    return "".join(ElementTree.parse(folder / "report.html").getroot().itertext())


class Killed(BaseException):
    pass
