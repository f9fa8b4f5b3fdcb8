"""Runs a PyTorch model's fp32 products, causal attention and blocks on the engine's CPU kernels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .. import _engine
from ..ops import array, linear, suits_engine
from ..runtime.block import Block
from .attention import attention
from .fitting import weights_of


class EngineKernels(TorchFunctionMode):
    """A context in which the engine takes the calls that it can, with gradients. It shares
    PyTorch's threads."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        _types: Sequence[type],
        arguments: Sequence[Any] = (),
        keywords: dict[str, Any] | None = None,
    ) -> Any:
        own = _STAND_INS.get(function)
        result = own(*arguments, **(keywords or {})) if own else None
        return function(*arguments, **(keywords or {})) if result is None else result

    def __enter__(self) -> "EngineKernels":
        _engine.set_threads(torch.get_num_threads())
        super().__enter__()  # type: ignore[no-untyped-call]
        return self


@contextmanager
def bf16_products(wanted: bool = True) -> Iterator[None]:
    """The engine's large products round their factors to 16 bits, on a CPU that is faster so. All
    tensors stay in fp32. What is reported or checked runs with False."""
    before = _engine.use_bf16_products(wanted)
    try:
        yield
    finally:
        _engine.use_bf16_products(before)


class EngineBlock(nn.Module):
    """A Block in one call, with no gradient. It shares the weights that are contiguous."""

    def __init__(self, block: Block) -> None:
        super().__init__()
        self.block = _engine.Block(block.form, weights_of(block))

    def forward(self, x: Tensor) -> Tensor:
        out = x.new_empty(x.shape)
        self.block.change(array(x), out.numpy())
        return out


def on_engine(block: Block) -> nn.Module:
    return EngineBlock(block) if suits_engine(*block.parameters()) else block


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return linear(input, weight, bias)


def _addmm(bias: Tensor, a: Tensor, b: Tensor, **options: object) -> Tensor | None:
    return None if options or bias.shape != b.shape[1:] else linear(a, b.T, bias)


_STAND_INS: dict[Callable[..., Any], Callable[..., Tensor | None]] = {
    functional.linear: _linear,
    torch.addmm: _addmm,
    functional.scaled_dot_product_attention: attention,
}
