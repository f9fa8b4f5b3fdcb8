"""Recomputes in PyTorch, from the saved expert, the held-out errors that distill reported.

rel_mse = sum |y' - y|^2 / sum |y|^2, pooled = sum |y' - y|^2 / sum |y - x|^2, and median is the
median over tokens of that ratio. It fails if a figure differs by more than the tolerance.
"""

import json
import math
from argparse import ArgumentParser
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from hyper_expert import load_expert
from program import run
from safetensors.torch import load_file
from torch import Tensor

ROWS_AT_ONCE = 1024
ROW = "{:<10} {:<8} {:>12} {:>12}"


def read_shards(cache: Path) -> Iterator[tuple[Tensor, Tensor]]:
    """x and y as [rows, d], a shard at a time in name order."""
    paths = sorted(cache.glob("*.safetensors"))
    for path in paths:
        shard = load_file(path)
        if not {"x", "y"} <= shard.keys():
            raise ValueError(f"{path} needs tensors x and y, but has {', '.join(shard)}")
        yield shard["x"].flatten(0, -2), shard["y"].flatten(0, -2)
    if not paths:
        x, y = (np.load(cache / name).astype(np.float32) for name in ("x.npy", "y.npy"))
        yield torch.from_numpy(x).flatten(0, -2), torch.from_numpy(y).flatten(0, -2)


def read_rows(cache: Path, ranges: list[list[int]]) -> Iterator[tuple[Tensor, Tensor]]:
    """x and y in fp32 for the rows in each [begin, end), counted over all the shards."""
    first = 0
    for x, y in read_shards(cache):
        for begin, end in ranges:
            stop = min(end - first, len(x))
            for at in range(max(begin - first, 0), stop, ROWS_AT_ONCE):
                rows = slice(at, min(at + ROWS_AT_ONCE, stop))
                yield x[rows].float(), y[rows].float()
        first += len(x)
    needed = max(end for _, end in ranges)
    if first < needed:
        raise ValueError(f"{cache} has {first} rows, but the held-out ones reach {needed}")


@torch.inference_mode()
def measure(cache: Path, expert_file: Path, ranges: list[list[int]]) -> dict[str, float]:
    expert = load_expert(expert_file).float()
    squared_norms = [
        torch.stack([expert(x) - y, y, y - x]).double().square().sum(2)
        for x, y in read_rows(cache, ranges)
    ]
    error, target, change = torch.cat(squared_norms, 1)
    return {
        "rel_mse": float(error.sum() / target.sum()),
        "pooled": float(error.sum() / change.sum()),
        "median": float(np.median((error / change)[change > 0].numpy())),
    }


def read_result(out: Path) -> dict[str, Any]:
    path = out / "metrics.jsonl"
    lines = path.read_text(encoding="utf-8").strip().splitlines()
    result: dict[str, Any] = json.loads(lines[-1]) if lines else {}
    if result.get("event") != "result":
        raise ValueError(f"{path} does not end with a result: distill did not finish")
    return result


def main(argv: list[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--cache", required=True, type=Path, metavar="DIR", help="the folder that distill read")
    add("--out", required=True, type=Path, help="the folder that distill wrote")
    add("--tolerance", type=float, default=1e-3, help="relative; try 0.05 for bf16 (%(default)s)")
    flags = parser.parse_args(argv)

    layers = sorted((path.name for path in flags.out.glob("layer_*")), key=lambda n: (len(n), n))
    differing = []
    print(ROW.format("expert", "figure", "distill", "PyTorch"))
    for layer in layers or ["."]:
        out = flags.out / layer
        result = read_result(out)
        figures = measure(flags.cache / layer, out / "expert.safetensors", result["held_out_rows"])
        for name, value in figures.items():
            reported = result["expert"][name]
            print(ROW.format(out.name, name, f"{reported:.6g}", f"{value:.6g}"))
            if not math.isclose(value, reported, rel_tol=flags.tolerance):
                differing.append(f"{name} of {out}")
    if differing:
        raise ValueError(f"PyTorch differs by more than {flags.tolerance}: {', '.join(differing)}")


if __name__ == "__main__":
    run(main)
