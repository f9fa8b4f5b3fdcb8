"""A student's KL to its teacher and its gradient, with only one chunk of logits at a time."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..models.check import EndOfPass, hidden_of
from ..pipeline.stream import head_logits
from ..runtime.families import decoder_layers

CHUNK_LOGITS = 1 << 23


def _last_hidden(model: PreTrainedModel, ids: Tensor) -> Tensor:
    """The last layer's output, as [tokens, 1, d]."""
    seen: list[Tensor] = []

    def stop(_layer: object, _arguments: object, output: Any) -> None:
        seen.append(hidden_of(output))
        raise EndOfPass

    with decoder_layers(model)[-1].register_forward_hook(stop), suppress(EndOfPass):
        model(ids, use_cache=False)
    return seen.pop().reshape(ids.numel(), 1, -1)


def summed_kl(student: PreTrainedModel, teacher: PreTrainedModel, ids: Tensor) -> float:
    """Over ids [sequences, time]. The gradient is added to the parameters that require one."""
    ids = ids.to(student.device)
    with torch.no_grad():
        targets = _last_hidden(teacher, ids)
    hidden = _last_hidden(student, ids)
    rows = max(CHUNK_LOGITS // student.config.get_text_config().vocab_size, 1)
    sums, gradients = [], []
    chunks = (torch.split(t, rows) for t in (ids.reshape(-1, 1), targets, hidden.detach()))
    for tokens, target, own in zip(*chunks, strict=True):
        logits = head_logits(student, tokens, own.requires_grad_(hidden.requires_grad))
        with torch.no_grad():
            wanted = head_logits(teacher, tokens, target).log_softmax(-1)
            given = logits.log_softmax(-1)
            sums.append((wanted - given).mul_(wanted.exp_()).sum())
        if hidden.requires_grad:  # dKL / dlogits is the difference of the two distributions.
            gradients += torch.autograd.grad(logits, own, given.exp_().sub_(wanted))
    if gradients:
        torch.autograd.backward(hidden, torch.cat(gradients))
    return float(sum(torch.stack(sums).tolist()))  # On the host: MPS has no float64.
