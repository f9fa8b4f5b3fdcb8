"""Opens a model folder. `model.save_pretrained` writes one, after `make_saveable`."""

from pathlib import Path

import torch
from transformers import PreTrainedModel

from .models.loading import load_model
from .runtime.modeling_hyperexpert import make_saveable

__all__ = ["load_folder", "make_saveable"]


def load_folder(
    path: str | Path, device: str | torch.device = "cpu", dtype: torch.dtype | str = "auto"
) -> PreTrainedModel:
    """Loads with the installed code, never the folder's. The path is never a name on the hub."""
    return load_model(Path(path), device, dtype)
