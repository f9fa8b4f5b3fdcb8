"""Reads the folders that the distill and finetune programs write, and refuses unfinished ones."""

import json
from pathlib import Path
from typing import Any

from ..files import check_finished, layer_folders

EXPERT, METRICS = "expert.safetensors", "metrics.jsonl"


def finished_layers(out: Path) -> dict[int, Path]:
    """The layer_N folders by N, each known to hold the expert of a run that ended."""
    check_finished(out)
    runs = layer_folders(out)
    for run in runs.values():
        check_finished(run)
        if not (run / EXPERT).is_file():
            raise ValueError(f"{run / EXPERT} is missing: train that layer, or remove its folder")
        if (run / METRICS).exists():
            read_result(run)
    return runs


def read_result(out: Path) -> dict[str, Any]:
    """The last line of a run's metrics."""
    path = out / METRICS
    try:
        result = json.loads(path.read_text(encoding="utf-8-sig").strip().rpartition("\n")[2])
    except json.JSONDecodeError:  # A killed run may leave half a line.
        result = None
    if not isinstance(result, dict) or result.get("event") != "result":
        raise ValueError(f"{path} does not end with a result: distill did not finish")
    return result
