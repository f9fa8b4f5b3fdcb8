"""Compares the generator's forms with dense MLPs of their size, on blocks of real models.

Everything is fitted on the first nine tenths of the text, and the errors are measured on the rest.
Whatever is chosen (a rate, the kind of dense MLP) is chosen on the rows that `distill` holds out of
the fitting text. Finished runs are kept in --work, so the same command goes on after a stop.
"""

import json
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import Any

import matplotlib
import torch
from matplotlib.figure import Figure
from safetensors.torch import load_file

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "examples/pytorch"))
from hyper_expert import load_expert  # noqa: E402

MODELS = {
    "granite": ("ibm-granite/granite-3.1-1b-a400m-instruct", (1, 3), (1_050_000, 2_100_000)),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", (4,), (660_000, 1_320_000)),
}
TOKENS = {"fit": 131_072, "test": 8192}
KINDS = ("reference", "dense", "gated", "top-k", "dense, reading as much")
# Times its default. The others' defaults were tuned on the fitting text of two of these blocks.
REFERENCE_RATES = (1, 2)

Errors = dict[tuple[str, int], dict[str, list[tuple[float, int]]]]


def capture(flags: Namespace) -> None:
    text, last_tenth = flags.text.read_text(), flags.work / "last_tenth.txt"
    last_tenth.write_text(text[len(text) - len(text) // 10 :])
    sources = {"fit": [flags.text], "test": [last_tenth, "--whole-text"]}
    for name, (model, layers, _) in MODELS.items():
        for part, tokens in TOKENS.items():
            if (out := flags.work / "caches" / name / part).exists():
                continue
            partial = out.with_suffix(".partial")
            command = f"-m hyperexpert capture --model {model} --tokens {tokens} --dtype bf16"
            given = ["--compute-dtype", "fp32", "--text", *sources[part], "--layers", *layers]
            arguments = [sys.executable, *command.split(), *given, "--out", partial]
            subprocess.run([*map(str, arguments)], check=True)
            partial.rename(out)


def result_of(run: Path) -> dict[str, Any]:
    result: dict[str, Any] = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    return result


def train(flags: Namespace, cache: Path, size: int, seed: int) -> Iterator[tuple[str, Path]]:
    """Each kind of model and its folder. The three experts have the sizes that --budget chooses."""
    folder = flags.work / "runs" / cache.parents[1].name / cache.name

    def distill(name: str, options: str, size: int = size, seed: int = seed) -> Path:
        out: Path = folder / f"{size}-{name}-{seed}"
        options += f" --seed {seed} --steps {flags.steps} --dtype bf16 --normalize --resume"
        command = [flags.distill, "--cache", cache, "--out", out, *options.split()]
        if not (out / "report.html").exists():
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return out

    gated = distill("gated", f"--form gated --budget {size} --baseline")
    yield from (("gated", gated), ("dense", gated / "dense"))
    d, expert = result_of(gated)["d"], result_of(gated)["expert"]
    sizes = " ".join(f"--{name} {expert[name]}" for name in "crb")
    sparse = distill("top-k", f"{sizes} --form gated --top-k {expert['c'] // 8}")
    yield "top-k", sparse

    def reference(times: int, seed: int) -> Path:
        rate = times * 0.005 * (128 / d) ** 0.5
        return distill(f"reference-x{times}", f"{sizes} --lr {rate:.3g}", seed=seed)

    times = min(REFERENCE_RATES, key=lambda n: result_of(reference(n, 0))["expert"]["median"])
    yield "reference", reference(times, seed)
    if seed == 0:
        read = result_of(sparse)["expert"]["parameters_per_token"]
        yield KINDS[-1], distill("small", f"--form gated --budget {read} --baseline") / "dense"


@torch.inference_mode()
def measure(run: Path, cache: Path) -> tuple[float, int]:
    """The median of |y' - y|^2 / |y - x|^2, and the parameters that a token reads."""
    expert = load_expert(run / "expert.safetensors").float()
    ratios = []
    for shard in map(load_file, sorted(cache.glob("*.safetensors"))):
        x, y = shard["x"].float(), shard["y"].float()
        ratios.append((expert(x) - y).square().sum(1) / (y - x).square().sum(1))
    return float(torch.cat(ratios).nanquantile(0.5)), expert.parameters_per_token()


def print_table(errors: Errors) -> None:
    print("| Block | Size |", " | ".join(KINDS), "| against dense | against reference |")
    for (block, size), kinds in errors.items():
        found = {kind: [error for error, _ in kinds[kind]] for kind in KINDS}
        cells = [f"{mean(all_):.3f} ±{(max(all_) - min(all_)) / 2:.3f}" for all_ in found.values()]
        cells += [f"{mean(found['gated']) / mean(found[k]) - 1:+.1%}" for k in KINDS[1::-1]]
        print(f"| {block} | {size / 1e6:.2f} M |", " | ".join(cells), "|")


def draw(errors: Errors, path: Path) -> None:
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "hyperexpert"})
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    blocks = list(dict.fromkeys(block for block, _ in errors))
    for place, block in enumerate(blocks, start=1):
        axes, lines = figure.add_subplot(1, len(blocks), place), defaultdict(list)
        for kinds in (kinds for (name, _), kinds in errors.items() if name == block):
            for kind, seeds in kinds.items():
                point = (seeds[0][1] / 1e6, mean(error for error, _ in seeds))
                lines[kind.partition(",")[0]].append(point)
        for kind, points in lines.items():
            axes.plot(*zip(*sorted(points), strict=True), "o-", label=kind)
        axes.set(title=block, xlabel="parameters read by a token, in millions", xlim=(0, None))
    figure.axes[0].set(ylabel="median error")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--text", type=Path, required=True)
    add("--work", type=Path, default=Path("runs/generators"))
    add("--distill", type=Path, default=ROOT / "build/release/examples/distill")
    add("--steps", type=int, default=500)
    add("--seeds", type=int, default=3)
    flags = parser.parse_args()
    flags.work.mkdir(parents=True, exist_ok=True)
    capture(flags)

    errors: Errors = defaultdict(lambda: defaultdict(list))
    for seed in range(flags.seeds):
        for name, (_, layers, sizes) in MODELS.items():
            for layer, size in ((layer, size) for layer in layers for size in sizes):
                fit, test = (flags.work / f"caches/{name}/{part}/layer_{layer}" for part in TOKENS)
                for kind, run in train(flags, fit, size, seed):
                    errors[f"{name}, layer {layer}", size][kind].append(measure(run, test))
        print_table(errors)
    draw(errors, flags.work / "generators.svg")


if __name__ == "__main__":
    main()
