"""What distilling takes at the sizes of Gemma 4 26B-A4B, as Markdown tables.

It needs two checkpoints of that model's shapes, with six layers and with three, and any weights.
Both commands put the reference's expert in every block, for a few steps. Five copies of the six
layers then make a model of thirty, which generates with 8-bit weights. It runs on Linux.
"""

import argparse
import filecmp
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

BUILD = Path(__file__).resolve().parents[1] / "build/release"
D, BATCH, TOP_K, DEPTH, GIB = 2816, 512, 1216, 30, 2**30
EXPERT = ["--c", "9728", "--r", "4", "--b", "512"]
GENERATED, REAL_TOKENS = 64, 10**7
# A token's multiply-adds: through both streams of a layer, and in a step of training.
WALKING, TRAINING = 66e6 + 2 * 37e6 + 249e6, 3 * 249e6 + D * D


@dataclass
class Watched:
    printed: str
    seconds: float
    peak: int  # Resident bytes.
    work_bytes: int
    step: float  # The median seconds.


def watched(command: list[object], work: Path | None = None) -> Watched:
    """A layer's log gains a line with each step."""
    start, most, lines = time.perf_counter(), 0, dict[Path, dict[int, float]]()
    process = subprocess.Popen([*map(str, command)], stdout=subprocess.PIPE, text=True)
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        with suppress(FileNotFoundError):
            files = [path for path in work.rglob("*") if path.is_file()] if work else []
            most = max(most, sum(path.stat().st_size for path in files))
            for log in (path for path in files if path.name == "metrics.jsonl"):
                count = log.read_bytes().count(b"\n")
                lines.setdefault(log, {}).setdefault(count, time.perf_counter())
        time.sleep(0.02)
    process.returncode = os.waitstatus_to_exitcode(ended[1])
    printed = process.communicate()[0]
    print(printed, file=sys.stderr)
    if process.returncode:
        sys.exit(f"{command} failed")
    times = ([when for count, when in log.items() if count] for log in lines.values())
    steps = [after - before for own in times for before, after in pairwise(own)]
    seconds, peak = time.perf_counter() - start, ended[2].ru_maxrss * 1024
    return Watched(printed, seconds, peak, most, statistics.median(steps or [0]))


def repeated(folder: Path, out: Path) -> None:
    """Its layers again and again, each with a top_k."""
    config = json.loads((folder / "config.json").read_text())
    text, shards = config["text_config"], sorted(folder.glob("model-*.safetensors"))
    depth, blocks = text["num_hidden_layers"], text["hyperexpert"]["blocks"]
    expert = blocks["0"]["expert"] | {"top_k": TOP_K}
    text["hyperexpert"]["blocks"] = {str(layer): {"expert": expert} for layer in range(DEPTH)}
    text |= {"num_hidden_layers": DEPTH, "layer_types": text["layer_types"] * (DEPTH // depth)}
    out.mkdir(exist_ok=True)
    places = dict[str, str]()
    for layer in range(-1, DEPTH):
        tensors = load_file(shards[0 if layer < 0 else 1 + layer % depth])
        if layer >= 0:
            tensors = {
                re.sub(r"layers\.\d+\.", f"layers.{layer}.", k): t for k, t in tensors.items()
            }
            prefix = next(k for k in tensors if k.endswith("enc.weight")).removesuffix("enc.weight")
            tensors[f"{prefix}top_k_{TOP_K}"] = torch.ones(1, dtype=torch.bfloat16)
        name = f"model-{layer + 2:05}-of-{DEPTH + 1:05}.safetensors"
        save_file(tensors, out / name, {"format": "pt"})
        places |= dict.fromkeys(tensors, name)
    (out / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (out / "config.json").write_text(json.dumps(config))


def distilling(flags: argparse.Namespace) -> None:
    ids = flags.work / "ids.npy"
    np.save(ids, np.random.default_rng(0).integers(5, 4096, flags.tokens // BATCH * (BATCH - 1)))
    program, command = [flags.build / "examples/distill", "--model"], [sys.executable, "-m"]
    runs: dict[str, tuple[str, list[object]]] = {
        "six": ("`distill --model`, six layers", [*program, flags.six]),
        "three": ("the same with `--exact`, three layers", [*program, flags.three, "--exact"]),
        "python": ("`hyperexpert distill`, six", [*command, "hyperexpert", "distill", flags.six]),
    }
    print("| Run | Peak GiB | Work files, d bytes a token | Seconds a step | Minutes |")
    print("|---" * 5 + "|")
    found = {}
    for name in flags.runs:
        (title, start), out = runs[name], flags.work / name
        shutil.rmtree(out, ignore_errors=True)
        more = ["--ids", ids, "--steps", flags.steps, "--stream-mib", 0, "--out", out]
        run = found[name] = watched([*start, *EXPERT, *more], out / ".work")
        figures = run.peak / GIB, run.work_bytes / flags.tokens / D, run.step, run.seconds / 60
        print(f"| {title} | {' | '.join(f'{x:.2f}' for x in figures)} |", flush=True)
    bench = [flags.build / "benchmarks/bench", "expert-step", "--d", D, *EXPERT, "--gated"]
    bare = statistics.median(json.loads(watched([*bench, "--seconds", 10]).printed)["seconds"])
    print(f"| a bare step, in exact fp32 | | | {bare:.2f} | |\n")
    if {"six", "python"} <= found.keys():
        shards = (flags.work / "six").glob("*.safetensors")
        same = all(filecmp.cmp(one, flags.work / "python" / one.name, False) for one in shards)
        print(f"The two commands' shards are {'the same' if same else 'NOT the same'}.")
    if "six" in found:
        passes = DEPTH * REAL_TOKENS / BATCH * found["six"].step / 86400
        days = passes * (2 + WALKING / TRAINING)
        print(f"At that pace, two passes over 10 M tokens and the walk take {days:.0f} days.")


def generating(flags: argparse.Namespace) -> None:
    repeated(flags.work / "six", thirty := flags.work / "thirty")
    speed = [flags.build / "benchmarks/decoder_speed", "--model", thirty, "--int8"]
    run = watched([*speed, "--dtype", "bf16", "--tasks", "generate", "--seconds", 1])
    rate = GENERATED / float(run.printed.split()[1])
    print(f"Thirty layers, top_k {TOP_K}, 8 bits: {run.peak / GIB:.2f} GiB, {rate:.2f} tokens/s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, runs = parser.add_argument, ["six", "three", "python"]
    add("--six", type=Path, required=True, help="the checkpoint of six layers")
    add("--three", type=Path, required=True, help="that of three")
    add("--work", type=Path, required=True)
    add("--runs", nargs="*", choices=runs, default=runs, help="generating needs six, at some time")
    add("--no-generating", action="store_true")
    add("--tokens", type=int, default=12 * BATCH)
    add("--steps", type=int, default=4)
    add("--build", type=Path, default=BUILD)
    flags = parser.parse_args()
    flags.work.mkdir(parents=True, exist_ok=True)
    if flags.runs:
        distilling(flags)
    if not flags.no_generating:
        generating(flags)


if __name__ == "__main__":
    main()
