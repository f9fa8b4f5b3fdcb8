"""Recomputes in PyTorch, from the saved expert, the held-out errors that distill reported.

rel_mse = sum |y' - y|^2 / sum |y|^2, pooled = sum |y' - y|^2 / sum |y - x|^2, and median is the
median over tokens of that ratio. It fails if a figure differs by more than the tolerance.
"""

import math
from argparse import ArgumentParser
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..cache import read_shards
from ..files import layer_folders
from ..hyper_expert import load_expert
from ..runs import EXPERT, finished_layers, read_result
from .program import named_path, non_negative_real

ROWS_AT_ONCE = 1024
ROW = "{:<10} {:<8} {:>12} {:>12}"


def read_rows(
    cache: Path, ranges: list[list[int]], *, uint16_is_bf16: bool = False
) -> Iterator[tuple[Tensor, Tensor]]:
    """x and y in fp32 for the rows in each [begin, end), counted over all the shards."""
    first = 0
    for x, y in read_shards(cache, uint16_is_bf16=uint16_is_bf16):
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
def measure(
    cache: Path, expert_file: Path, ranges: list[list[int]], *, uint16_is_bf16: bool = False
) -> dict[str, float]:
    expert = load_expert(expert_file).float()
    squared_norms = [
        torch.stack([expert(x) - y, y, y - x]).double().square().sum(2)
        for x, y in read_rows(cache, ranges, uint16_is_bf16=uint16_is_bf16)
    ]
    error, target, change = torch.cat(squared_norms, 1)
    return {
        "rel_mse": float(error.sum() / target.sum()),
        "pooled": float(error.sum() / change.sum()),
        "median": float(np.median((error / change)[change > 0].numpy())),
    }


def runs_and_caches(out: Path, cache: Path) -> list[tuple[Path, Path]]:
    runs, caches = finished_layers(out), layer_folders(cache)
    if missing := runs.keys() - caches.keys():
        raise ValueError(f"{out} has layer {min(missing)}, but {cache} has no folder for it")
    return [(run, caches[layer]) for layer, run in runs.items()] or [(out, cache)]


def main(argv: list[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--cache",
        required=True,
        type=named_path,
        metavar="DIR",
        help="the folder that distill read",
    )
    add("--out", required=True, type=named_path, help="the folder that distill wrote")
    add(
        "--tolerance",
        type=non_negative_real,
        default=1e-3,
        help="relative; for bf16, 0.05 (%(default)s)",
    )
    add("--uint16-is-bf16", action="store_true", help="read 16-bit integers in .npy files as bf16")
    flags = parser.parse_args(argv)

    differing = []
    print(ROW.format("expert", "figure", "distill", "PyTorch"))
    for out, cache in runs_and_caches(flags.out, flags.cache):
        result = read_result(out)
        rows = result["held_out_rows"]
        figures = measure(cache, out / EXPERT, rows, uint16_is_bf16=flags.uint16_is_bf16)
        for name, value in figures.items():
            reported = result["expert"][name]
            if reported is None or not (math.isfinite(value) and math.isfinite(reported)):
                raise ValueError(f"the {name} error of {out} is not finite")
            print(ROW.format(out.name, name, f"{reported:.6g}", f"{value:.6g}"))
            if not math.isclose(value, reported, rel_tol=flags.tolerance):
                differing.append(f"{name} of {out}")
    if differing:
        raise ValueError(f"PyTorch differs by more than {flags.tolerance}: {', '.join(differing)}")
