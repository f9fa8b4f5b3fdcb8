"""Runs a teacher and its portable folders in llama.cpp at 16, 8 and 4 bits, and draws the chart.

llama.cpp's programs must be on PATH. The work folder keeps the GGUF files, for the next run.
"""

import math
import re
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import dataclass
from pathlib import Path

import matplotlib
import torch
from huggingface_hub import snapshot_download
from hyperexpert.calibration.windows import start_tokens, tokenize
from hyperexpert.cli.flags import positive
from hyperexpert.cli.main import run
from hyperexpert.models.loading import load_model
from hyperexpert.models.running import running
from matplotlib.figure import Figure
from torch.nn import functional
from transformers import AutoTokenizer

FORMATS = ("F16", "Q8_0", "Q4_K_M")
WINDOW = 512


@dataclass(frozen=True)
class Point:
    megabytes: float
    kl: float  # To the teacher at 16 bits.
    own_kl: float  # To the same model at 16 bits.


def output(*command: object) -> str:
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, check=False)
    if done.returncode:
        raise ValueError(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


def convert(flags: Namespace, name: str, folder: Path) -> list[Path]:
    files = [flags.work / f"{name}.{kind}.gguf" for kind in FORMATS]
    if not files[0].exists():
        output(sys.executable, flags.converter, folder, "--outtype", "f16", "--outfile", files[0])
    for file, kind in zip(files, FORMATS, strict=True):
        if not file.exists():
            output("llama-quantize", files[0], file, kind, flags.threads)
    return files


def score(flags: Namespace, file: Path, pattern: str, *options: object) -> float:
    text = ("-f", flags.text, "--no-escape", "-c", WINDOW, "--chunks", flags.windows)
    said = output("llama-perplexity", "-m", file, "-t", flags.threads, *text, *options)
    return float(re.findall(pattern + r"\s*(-?[\d.]+)", said)[-1])


def perplexity(flags: Namespace, file: Path) -> float:
    """It leaves the predictions beside the file, for `kl`."""
    return score(flags, file, "PPL =", "--kl-divergence-base", file.with_suffix(".logits"))


def kl(flags: Namespace, file: Path, base: Path) -> float:
    options = ("--kl-divergence", "--kl-divergence-base", base.with_suffix(".logits"))
    return 0.0 if file == base else score(flags, file, r"Mean\s+KLD:", *options)


@torch.no_grad()
def perplexity_in_transformers(flags: Namespace, folder: Path) -> float:
    """As llama.cpp measures it: on the second half of each window, which starts with any BOS."""
    model, tokenizer = load_model(folder), AutoTokenizer.from_pretrained(folder)
    start, half = start_tokens(tokenizer, model.config), WINDOW // 2
    ids = start + tokenize(tokenizer, flags.text.read_text(encoding="utf-8"), None)
    windows = torch.tensor(ids[: flags.windows * WINDOW]).view(-1, WINDOW)
    windows[:, : len(start)] = torch.tensor(start, dtype=torch.long)
    with running(model):
        logits = (model(window[None], logits_to_keep=half).logits[0, :-1] for window in windows)
        losses = [*map(functional.cross_entropy, logits, windows[:, half + 1 :])]
    return math.exp(torch.stack(losses).mean())


def draw(points: dict[str, list[Point]], path: Path) -> None:
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "hyperexpert"})
    figure = Figure(figsize=(5.5, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel="MB", ylabel="KL to the teacher, nats")
    for name, line in points.items():
        xs, ys = [point.megabytes for point in line], [point.kl for point in line]
        axes.plot(xs, ys, "o-", label=name)
        for kind, x, y in zip(FORMATS, xs, ys, strict=True):
            axes.annotate(kind, (x, y), (0, 6), textcoords="offset points", ha="center")
    axes.margins(0.12)
    axes.legend()
    figure.savefig(path, metadata={"Date": None})


def main(argv: list[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folders", nargs="+", type=Path)
    add("--teacher", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub")
    add("--converter", required=True, type=Path, help="llama.cpp's convert_hf_to_gguf.py")
    add("--text", required=True, type=Path)
    add("--windows", type=positive, default=8, help="from the text's start (%(default)s)")
    add("--threads", type=positive, default=torch.get_num_threads())
    add("--work", type=Path, default=Path("runs/stacking"))
    flags = parser.parse_args(argv)

    flags.work.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(flags.threads)
    teacher = snapshot_download(flags.teacher, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    folders = {Path(flags.teacher).name: Path(teacher)} | {f.name: f for f in flags.folders}
    files = {name: convert(flags, name, folder) for name, folder in folders.items()}
    base, points = next(iter(files.values()))[0], dict[str, list[Point]]()
    for name, own in files.items():
        print(f"{name}: MB, KL to the teacher, and to its own 16 bits", flush=True)
        both = perplexity(flags, own[0]), perplexity_in_transformers(flags, folders[name])
        for kind, file in zip(FORMATS, own, strict=True):
            found = [kl(flags, file, other) for other in dict.fromkeys((base, own[0]))]
            point = Point(file.stat().st_size / 1e6, found[0], found[-1])
            points.setdefault(name, []).append(point)
            print(f"  {kind:<7}", *(f"{value:9.4f}" for value in vars(point).values()), flush=True)
        print("  perplexity at 16 bits: {:.3f}, and {:.3f} in transformers".format(*both))
    draw(points, flags.work / "stacking.svg")


if __name__ == "__main__":
    run(main)
