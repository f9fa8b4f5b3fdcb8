"""All of a model's blocks replaced, by several means at one size, as a Markdown table.

Each is fitted on the first nine tenths of the text, or on a part of that, and measured on the last
tenth. Finished runs in --work are not repeated.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import torch
from hyperexpert import load_folder
from hyperexpert.calibration.windows import token_sequences
from hyperexpert.distilling.splicing import splice
from hyperexpert.models.loading import load_config, load_tokenizer
from hyperexpert.models.running import running
from hyperexpert.models.source import find_source
from torch import Tensor
from transformers import PreTrainedModel

PROGRAM = Path(__file__).resolve().parents[1] / "build/release/examples/distill"
COMMAND = [sys.executable, "-m", "hyperexpert"]
ROWS = ("walk", "caches", "quarter", "sixteenth", "shrink")
WINDOW = 512


def timed(work: Path, name: str, *commands: list[object]) -> float:
    """The minutes that the commands took, when they first ran to their end."""
    if not (note := work / f"{name}.minutes").exists():
        start = time.perf_counter()
        for command in commands:
            subprocess.run([*map(str, command)], check=True, stdout=sys.stderr)
        note.write_text(str((time.perf_counter() - start) / 60))
    return float(note.read_text())


@torch.no_grad()
def divergence(teacher: PreTrainedModel, model: PreTrainedModel, windows: Tensor) -> float:
    total = 0.0
    with running(teacher, torch.float32), running(model, torch.float32):
        for ids in windows[:, None]:
            p, q = (own(ids).logits.log_softmax(-1) for own in (teacher, model))
            total += float((p.exp() * (p - q)).sum(-1).mean())
    return total / len(windows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model")
    add("--text", type=Path, required=True)
    add("--work", type=Path, required=True)
    add("--keep", default="0.3")
    add("--rows", nargs="+", choices=ROWS, default=ROWS, help="caches needs walk before it")
    add("--windows", type=int, default=16, help="to measure on, from all over the last tenth")
    add("--program", type=Path, default=PROGRAM, help="the C++ distill")
    flags = parser.parse_args()
    work, source, text = flags.work, find_source(flags.model), flags.text.read_text("utf-8")
    work.mkdir(parents=True, exist_ok=True)
    cut, first = len(text) * 9 // 10, work / "first.txt"
    first.write_text(text[:cut], "utf-8")
    reading = load_tokenizer(source), load_config(source), WINDOW
    tokens = token_sequences([text[:cut]], *reading)[0].numel()
    windows = token_sequences([text[cut:]], *reading, flags.windows * WINDOW, spread=True)[0]
    source.safetensors()
    teacher = load_folder(source.folder)

    print("| Blocks | Tokens | Steps a layer | Parameters | Minutes | KL |\n" + "|---" * 6 + "|")
    for row in flags.rows:
        out, given = work / row, [flags.model, "--keep", flags.keep, "--text", first]
        used = tokens // {"quarter": 4, "sixteenth": 16}.get(row, 1)
        if row == "shrink":
            name, steps = "`shrink`", ""
            minutes = timed(work, row, [*COMMAND, "shrink", *given, "--own-share", 0, "--out", out])
            used = json.loads((out / "shrink.json").read_text())["tokens"]
        elif row == "caches":
            name, (steps, sizes) = "experts from caches", like(work / "walk")
            capture = [*COMMAND, "capture", "--model", flags.model, "--text", first, "--whole-text"]
            capture += ["--tokens", used, "--dtype", "bf16", "--compute-dtype", "fp32"]
            train = [flags.program, "--cache", work / "cache", "--out", out, "--resume", *sizes]
            minutes = timed(work, "capture", [*capture, "--out", work / "cache"])
            minutes += timed(work, row, [*train, "--steps", steps])
        else:
            name = "`distill`"
            minutes = timed(
                work, row, [*COMMAND, "distill", *given, "--tokens", used, "--out", out]
            )
            steps = like(out)[0]
        model = splice(load_folder(source.folder), out) if row == "caches" else load_folder(out)
        cells = name, f"{used:,}", steps, f"{model.num_parameters():,}", f"{minutes:.1f}"
        print(f"| {' | '.join(cells)} | {divergence(teacher, model, windows):.3f} |", flush=True)


def like(folder: Path) -> tuple[str, list[object]]:
    """The steps of a run of `distill`, and the flags that give its experts' sizes."""
    config = json.loads((folder / "config.json").read_text())
    expert = config.get("text_config", config)["hyperexpert"]["blocks"]["0"]["expert"]
    sizes = [word for name in "crb" for word in (f"--{name}", expert[name])]
    steps = json.loads((folder / "result.json").read_text())["settings"]["--steps"]
    return steps, [*sizes, "--form", "gated", "--normalize"]


if __name__ == "__main__":
    main()
