"""Hands tensors to the C++ engine, and takes them back. fp32 tensors on the CPU are not copied."""

import json
from collections.abc import Callable, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from . import _engine
from .block import Block, Form
from .hyper_expert import GemmaHyperExpert

Array = NDArray[np.float32]


def array(tensor: Tensor) -> Array:
    return tensor.detach().to("cpu", torch.float32).contiguous().numpy()


def arrays(block: Block) -> dict[str, Array]:
    return {name: array(tensor) for name, tensor in block.state_dict().items()}


def tensors(named: Mapping[str, Array]) -> dict[str, Tensor]:
    return {name: torch.from_numpy(values) for name, values in named.items()}


def block_of(form: Form, named: Mapping[str, Array]) -> Block:
    return Block(form, tensors(named))


def distill(
    x: Tensor | Array,
    y: Tensor | Array,
    *,
    c: int | None = None,
    r: int = 4,
    b: int | None = None,
    parameters: int | None = None,
    steps: int = 1500,
    batch: int = 512,
    lr: float | None = None,
    seed: int = 0,
    normalize: bool = False,
    on_step: Callable[[int, int], object] = lambda _step, _steps: None,
) -> GemmaHyperExpert:
    """Trains an expert from scratch on a block's inputs and outputs [..., d], as `distill` does.

    `parameters` chooses the sizes that are not given. The result's `errors` are the held-out ones.
    """
    cache = _engine.Cache(array(torch.as_tensor(x)), array(torch.as_tensor(y)))
    _engine.set_threads(torch.get_num_threads())
    named, errors = _engine.distill(
        cache, c, r, b, parameters, steps, batch, lr, seed, normalize, on_step
    )
    expert = expert_of(named)
    vars(expert)["errors"] = json.loads(errors)
    return expert


def expert_of(named: Mapping[str, Array]) -> GemmaHyperExpert:
    c, d = named["enc.weight"].shape
    r, b = len(named["g_u.weight"]) // d, len(named["b_fc.weight"])
    with torch.device("meta"):
        expert = GemmaHyperExpert(d, c, r, b, normalize="input_scale" in named)
    expert.load_state_dict(tensors(named), assign=True)
    return expert
