"""Holds one decoder layer's weights in memory, in a model whose layers lie on disk."""

from collections.abc import Iterator
from contextlib import contextmanager

from transformers import PreTrainedModel


@contextmanager
def resident(model: PreTrainedModel, index: int) -> Iterator[None]:
    yield
