"""A student's KL to its teacher and its gradient, with only one chunk of logits at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from math import ceil
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from ..calibration.examples import Batch, Prefix
from ..calibration.kv_caches import PrefixCaches
from ..models.check import EndOfPass, hidden_of
from ..pipeline.stream import head_logits, rows_in_chunk
from ..runtime.families import decoder_layers


def _last_hidden(caches: PrefixCaches, batch: Batch) -> Tensor:
    """The last layer's output at the scored positions, as [tokens, d]."""
    model, seen = caches.model, list[Tensor]()
    if batch.prefix and batch.prefix not in caches.noted:
        _last_hidden(caches, Prefix(batch.prefix))

    def stop(_layer: object, _arguments: object, output: Any) -> None:
        seen.append(hidden_of(output))
        raise EndOfPass

    with decoder_layers(model)[-1].register_forward_hook(stop), suppress(EndOfPass):
        model(batch.ids.to(model.device), **caches.keywords(batch))
    return seen.pop()[batch.scored.to(model.device)]


class _ExpertsUnbound(TorchFunctionMode):
    """For one pass. transformers stacks an MoE block's experts in one parameter, and the gradient
    of each `stack[expert]` would be as large as the stack. Unbound once, they share one."""

    def __init__(self) -> None:
        super().__init__()
        self.experts = dict[Tensor, Sequence[Tensor]]()

    def __torch_function__(
        self,
        function: Callable[..., Any],
        _types: Sequence[type],
        arguments: Sequence[Any] = (),
        keywords: dict[str, Any] | None = None,
    ) -> Any:
        if function is Tensor.__getitem__ and isinstance(stack := arguments[0], nn.Parameter):
            index = arguments[1]
            if isinstance(index, int) or (isinstance(index, Tensor) and index.dim() == 0):
                if stack not in self.experts:
                    self.experts[stack] = stack.unbind()
                return self.experts[stack][int(index)]
        return function(*arguments, **(keywords or {}))


class Divergence:
    """Summed over the batches' scored positions. The teacher reads each prefix once for all."""

    def __init__(self, student: PreTrainedModel, teacher: PreTrainedModel) -> None:
        self.student, self.teacher, self.teachers_caches = student, teacher, PrefixCaches(teacher)

    @torch.no_grad()
    def with_targets(self, batch: Batch) -> Batch:
        """The same, but the teacher never has to read it again."""
        hidden = _last_hidden(self.teachers_caches, batch)
        targets = torch.split(hidden, batch.scored.sum(1).tolist())
        return Batch([replace(e, hidden=t) for e, t in zip(batch.examples, targets, strict=True)])

    @torch.no_grad()
    def value(self, *batches: Batch) -> float:
        sums, caches = list[float](), PrefixCaches(self.student)
        for batch in batches:
            for _, logits, targets in self._chunks(batch, _last_hidden(caches, batch)):
                wanted = targets.log_softmax(-1)
                sums.append(float((wanted - logits.log_softmax(-1)).mul_(wanted.exp_()).sum()))
        return sum(sums)  # On the host: MPS has no float64.

    @torch.enable_grad()
    def add_gradient(self, *batches: Batch) -> None:
        """To the parameters that require one. At the logits, it is softmax minus softmax. The
        student reads a prefix once, and its gradient is summed at the keys and values."""
        for prefix, own in groupby(batches, lambda batch: batch.prefix):
            caches = PrefixCaches(self.student)
            if prefix:
                with _ExpertsUnbound():
                    _last_hidden(caches, Prefix(prefix))
            cuts = caches.cut()
            for batch in own:
                self._add_gradient(caches, batch)
            if reached := [(tensor, leaf.grad) for tensor, leaf in cuts if leaf.grad is not None]:
                tensors, gradients = zip(*reached, strict=True)
                torch.autograd.backward(tensors, gradients)

    def _add_gradient(self, caches: PrefixCaches, batch: Batch) -> None:
        with _ExpertsUnbound():
            hidden, gradients = _last_hidden(caches, batch), list[Tensor]()
        for own, logits, targets in self._chunks(batch, hidden):
            difference = logits.detach().softmax(-1).sub_(targets.softmax(-1))
            gradients += torch.autograd.grad(logits, own, difference)
        torch.autograd.backward(hidden, torch.cat(gradients))

    def _chunks(self, batch: Batch, hidden: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """A part of the student's hidden states, its logits, and the teacher's."""
        kept = [example.hidden for example in batch.examples if example.hidden is not None]
        with torch.no_grad():
            targets = torch.cat(kept) if kept else _last_hidden(self.teachers_caches, batch)
        count = ceil(len(hidden) / rows_in_chunk(self.student))
        parts = (tensor.tensor_split(count) for tensor in (hidden.detach(), targets))
        for own, target in zip(*parts, strict=True):
            logits = head_logits(self.student, own.requires_grad_(hidden.requires_grad))
            yield own, logits, head_logits(self.teacher, target)
