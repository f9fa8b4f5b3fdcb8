"""Model folders, ours or stock. `model.save_pretrained` writes one after `make_saveable`."""

from pathlib import Path

import torch
from transformers import AutoConfig, PreTrainedModel

from .modeling_hyperexpert import ShrunkForCausalLM, make_saveable, saved_config, write_code
from .teacher import load_model

__all__ = ["empty_model", "load_folder", "make_saveable", "save_description"]


def load_folder(
    path: str | Path, device: str | torch.device = "cpu", dtype: torch.dtype | str = "auto"
) -> PreTrainedModel:
    """Loads with the installed code, never the folder's."""
    return load_model(Path(path), device, dtype)


def empty_model(path: str | Path) -> PreTrainedModel:
    """A shrunk folder's model on the meta device, for a caller that reads the weights itself."""
    with torch.device("meta"):
        model: PreTrainedModel = ShrunkForCausalLM._from_config(AutoConfig.from_pretrained(path))
    return model


def save_description(model: PreTrainedModel, folder: Path) -> None:
    """Writes config.json and the code, for a caller that writes the weights itself."""
    write_code(folder)
    saved_config(model).save_pretrained(folder)
