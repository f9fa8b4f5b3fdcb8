"""Puts a model in the state in which we run it, and back as it was."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from transformers import PreTrainedModel

from ..engine.kernels import EngineBlock, EngineKernels, bf16_products
from ..ops import suits_engine
from ..runtime.layers import block_replaced
from .weights import placed_expert, read_block


def compute_dtype_for(model: PreTrainedModel, chosen: torch.dtype | None) -> torch.dtype:
    """fp32 on a CPU, where most processors are several times slower in 16 bits."""
    return chosen or (torch.float32 if model.device.type == "cpu" else model.dtype)


def cast_parameters(module: nn.Module, dtype: torch.dtype) -> None:
    """Not its buffers, such as rotary frequencies, which stay in fp32 for a reason."""
    for parameter in module.parameters():
        if parameter.is_floating_point():
            _cast(parameter, dtype)


@contextmanager
def running(
    model: PreTrainedModel, dtype: torch.dtype | None = None, *, stock: bool = False
) -> Iterator[None]:
    """Frozen, without dropout, in the compute dtype, and unless `stock` on the engine's kernels."""
    dtype = compute_dtype_for(model, dtype)
    with ExitStack() as stack:
        stack.callback(model.train, model.training)
        model.eval()
        for parameter in model.parameters():
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
            if torch.promote_types(parameter.dtype, dtype) == dtype:
                stack.callback(_cast, parameter, parameter.dtype)
            else:  # Casting back would not undo the rounding.
                stack.callback(setattr, parameter, "data", parameter.data)
        cast_parameters(model.requires_grad_(False), dtype)
        if stock:
            yield
            return
        config = model.config.get_text_config()
        # transformers' grouped products pass by the engine's kernels, and its plain loop does not.
        plain = {"_experts_implementation": "eager"} if model.device.type == "cpu" else {}
        for name, value in (plain | {"output_router_logits": False}).items():
            if hasattr(config, name):
                stack.callback(setattr, config, name, getattr(config, name))
                setattr(config, name, value)
        with EngineKernels():
            yield


@contextmanager
def working(model: PreTrainedModel, dtype: torch.dtype | None) -> Iterator[None]:
    """`running`, for the bulk of a job: with bf16 products, unless the user has named a dtype."""
    with running(model, dtype), bf16_products(dtype is None):
        yield


@contextmanager
def blocks_on_engine(model: PreTrainedModel, layers: Iterable[int]) -> Iterator[None]:
    """For passes with no gradient, once the family is checked. No weight is copied."""
    with ExitStack() as stack:
        for index in (own for own in layers if placed_expert(model, own) is None):
            block = read_block(model, index)
            if all(suits_engine(p) and p.is_contiguous() for p in block.parameters()):
                stack.enter_context(block_replaced(model, index, EngineBlock(block)))
        yield


def _cast(parameter: nn.Parameter, dtype: torch.dtype) -> None:
    parameter.data = parameter.data.to(dtype)
