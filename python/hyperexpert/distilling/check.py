"""Recomputes in PyTorch, from a saved expert, the held-out errors that distill reported.

rel_mse = sum |y' - y|^2 / sum |y|^2, pooled = sum |y' - y|^2 / sum |y - x|^2, and median is the
median over tokens of that ratio.
"""

from pathlib import Path

import numpy as np
import torch

from .. import _engine
from ..files import layer_folders
from ..runtime.hyper_expert import load_expert
from .runs import finished_layers

ROWS_AT_ONCE = 1024


@torch.inference_mode()
def measure(
    cache: Path, expert_file: Path, ranges: list[list[int]], *, uint16_is_bf16: bool = False
) -> dict[str, float]:
    """On the cache's rows in each [begin, end)."""
    expert, rows = load_expert(expert_file).float(), _engine.open_cache(cache, uint16_is_bf16)
    chosen = torch.cat([torch.arange(*ends) for ends in ranges])
    pairs = (rows.read(some.tolist()) for some in torch.split(chosen, ROWS_AT_ONCE))
    squares = [torch.stack([expert(x) - y, y, y - x]).double().square().sum(2) for x, y in pairs]
    error, target, change = torch.cat(squares, 1)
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
