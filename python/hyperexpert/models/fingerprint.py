"""Says which model this is, so that what was made from one teacher is not used with another."""

import hashlib
import zlib
from collections.abc import Iterable

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..runtime.families import decoder_layers, entry_of
from ..runtime.layers import replacements
from .offloading import values_of

SIGNS_PER_MATRIX, VALUES_AT_ONCE = 1 << 16, 1 << 20


def _hash_of_signs(parameters: Iterable[Tensor]) -> str:
    """Of the matrices' shapes and of a sample of their signs, which no rounding changes."""
    digests = []
    for tensor in (values_of(p) for p in parameters if p.dim() > 1):
        sample = tensor.detach().flatten()[:: tensor.numel() // SIGNS_PER_MATRIX | 1]
        signs = sample.float().signbit().cpu().numpy().tobytes()
        digests.append(hashlib.sha256(str(list(tensor.shape)).encode() + signs).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]


def fingerprint(model: PreTrainedModel) -> str:
    """Names the decoder layers' weights, whatever the model's path, name or dtype."""
    return _hash_of_signs(decoder_layers(model).parameters())


def ends_fingerprint(model: PreTrainedModel) -> str:
    """The same for its embedding and its head."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    return _hash_of_signs(end.get_parameter("weight") for end in ends)


def teacher_of(model: PreTrainedModel) -> str | None:
    """The fingerprint from before any block was replaced, or None if nobody noted it then."""
    return entry_of(model.config).get("teacher") if replacements(model) else fingerprint(model)


def checksums(model: PreTrainedModel) -> dict[str, int]:
    """Of each tensor's exact values. It holds one tensor at a time."""
    found = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        found[name] = 0
        for piece in torch.split(values_of(tensor).detach().flatten(), VALUES_AT_ONCE):
            found[name] = zlib.crc32(piece.float().cpu().contiguous().numpy().data, found[name])
    return found
