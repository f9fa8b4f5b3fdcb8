"""Says which model this is, so that what was made from one teacher is not used with another."""

import hashlib

from transformers import PreTrainedModel

from ..runtime.families import decoder_layers, entry_of
from ..runtime.layers import replacements
from .offloading import values_of

SIGNS_PER_MATRIX = 1 << 16


def fingerprint(model: PreTrainedModel) -> str:
    """Names the decoder layers' weights, whatever the model's path, name or dtype: a hash of the
    matrices' shapes and of a sample of their signs, which no rounding changes."""
    digests = []
    for tensor in (values_of(p) for p in decoder_layers(model).parameters() if p.dim() > 1):
        sample = tensor.detach().flatten()[:: tensor.numel() // SIGNS_PER_MATRIX | 1]
        signs = sample.float().signbit().cpu().numpy().tobytes()
        digests.append(hashlib.sha256(str(list(tensor.shape)).encode() + signs).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]


def teacher_of(model: PreTrainedModel) -> str | None:
    """The fingerprint from before any block was replaced, or None if nobody noted it then."""
    return entry_of(model.config).get("teacher") if replacements(model) else fingerprint(model)
