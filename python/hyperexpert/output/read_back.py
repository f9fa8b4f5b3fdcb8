"""Reads a written folder as its user will, and compares it with the model that was measured."""

import filecmp
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import PreTrainedModel

from ..calibration.windows import context_for
from ..models.fingerprint import checksums
from ..models.loading import load_tokenizer
from ..models.running import running
from ..models.source import find_source
from ..runtime import modeling_hyperexpert as modeling
from ..runtime.layers import replacements

SEQUENCES, TOKENS = 4, 16
TOLERANCES = {4: 1e-3, 2: 0.05}  # Of the logits' median error, by the bytes of the compute dtype.


@dataclass(frozen=True)
class Behaviour:
    """Enough of a model to know it again, once its memory has been given back."""

    checksums: dict[str, int]
    logits: Tensor


@torch.no_grad()
def behaviour_of(model: PreTrainedModel, compute_dtype: torch.dtype | None) -> Behaviour:
    shape = SEQUENCES, min(TOKENS, context_for(model.config, None))
    vocabulary, draws = model.config.get_text_config().vocab_size, torch.Generator().manual_seed(0)
    ids = torch.randint(vocabulary, shape, generator=draws).to(model.device)
    with running(model, compute_dtype):
        logits = model(ids, use_cache=False).logits.cpu()
    return Behaviour(checksums(model), logits)


def release_memory(model: PreTrainedModel) -> None:
    """The model is of no use afterwards, whoever still refers to it."""
    for parameter in model.parameters():
        parameter.data = parameter.new_empty(0)


def check_read_back(
    folder: Path,
    expected: Behaviour,
    load: Callable[[Path], PreTrainedModel],
    compute_dtype: torch.dtype | None,
) -> None:
    try:
        load_tokenizer(find_source(folder))
        _compare(behaviour_of(model := load(folder), compute_dtype), expected)
        # That ran the installed code, and users will run the folder's copy of it.
        code = modeling.CODE if replacements(model) else []
        if filecmp.cmpfiles(folder, Path(modeling.__file__).parent, code, shallow=False)[0] != code:
            raise ValueError("its code is not the package's")
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise ValueError(
            f"the folder that was written does not read back as the model that was measured: "
            f"{error}. No earlier output was touched, and the work is kept for the next run"
        ) from error


def _compare(found: Behaviour, expected: Behaviour) -> None:
    if differing := sorted(dict(found.checksums.items() ^ expected.checksums.items())):
        raise ValueError(f"{len(differing)} of its tensors differ, such as {differing[0]}")
    given, wanted = found.logits.float(), expected.logits.float()
    error = float(((given - wanted).norm(dim=2) / wanted.norm(dim=2)).median())
    if not error <= TOLERANCES[min(expected.logits.itemsize, 4)]:
        raise ValueError(f"its logits are off by {error:.2%}")
