"""Says which model this is, so that what was made from one teacher is not used with another."""

import hashlib
import zlib
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..runtime.families import decoder_layers, entry_of
from ..runtime.hyper_expert import check_finite
from ..runtime.layers import replacements
from .offloading import values_of

SIGNS_PER_MATRIX, VALUES_AT_ONCE = 1 << 16, 1 << 20
LEAST_COSINE = 0.5  # Between a matrix and the one that it was trained from. Others have about 0.


def _sample(parameter: Tensor) -> Tensor:
    values = values_of(parameter).detach().flatten()
    return values[:: len(values) // SIGNS_PER_MATRIX | 1].float().cpu()


def _signs(parameters: Iterable[Tensor]) -> list[bytes]:
    """For each matrix, a hash of its shape and a sample of its signs, which no rounding changes."""
    return [
        hashlib.sha256(
            str(list(p.shape)).encode() + _sample(p).signbit().numpy().tobytes()
        ).digest()
        for p in parameters
        if p.dim() > 1
    ]


def _joined(digests: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]


def fingerprint(model: PreTrainedModel) -> str:
    """Names the decoder layers' weights, whatever the model's path, name or dtype."""
    return fingerprints(model)[0]


def fingerprints(model: PreTrainedModel) -> tuple[str, str]:
    """That one, and one that also changes if two of the matrices change places."""
    signs = _signs(decoder_layers(model).parameters())
    return _joined(sorted(signs)), _joined(signs)


def ends_fingerprint(model: PreTrainedModel) -> str:
    """The same for its embedding and its head."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    return _joined(sorted(_signs(end.get_parameter("weight") for end in ends)))


def teacher_of(model: PreTrainedModel) -> str | None:
    """The fingerprint from before any block was replaced, or None if nobody noted it then."""
    return entry_of(model.config).get("teacher") if replacements(model) else fingerprint(model)


def unrelated_matrix(model: PreTrainedModel, teacher: PreTrainedModel) -> str | None:
    """One that both have outside the replaced blocks, and that training cannot have changed so."""
    theirs = dict(teacher.named_parameters())
    replaced = {p for block in replacements(model).values() for p in block.parameters()}
    for name, own in model.named_parameters():
        other = theirs.get(name)
        if own.dim() > 1 and own not in replaced and other is not None and other.shape == own.shape:
            first, second = _sample(own), _sample(other)
            if first @ second < LEAST_COSINE * first.norm() * second.norm():
                return name
    return None


def checksums(model: PreTrainedModel) -> dict[str, int]:
    """Of each tensor's exact values, one at a time. It refuses weights that are not finite."""
    found = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        found[name] = 0
        for piece in torch.split(values_of(tensor).detach().flatten(), VALUES_AT_ONCE):
            values = piece.float().cpu().contiguous()
            check_finite({name: values} if isinstance(tensor, nn.Parameter) else {}, "the model")
            found[name] = zlib.crc32(values.numpy().data, found[name])
    return found
