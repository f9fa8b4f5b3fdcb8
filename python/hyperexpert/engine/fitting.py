"""Hands tensors to the C++ engine, which does not copy fp32 ones that are on its device."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import _engine
from ..runtime.block import Block
from ..runtime.hyper_expert import GemmaHyperExpert, check_generator, expert_of

Array = NDArray[np.float32]
CPU = torch.device("cpu")


def dense(tensor: Tensor, device: torch.device = CPU) -> Tensor:
    return tensor.detach().to(device, torch.float32).contiguous()


def weights_of(block: Block, device: torch.device = CPU) -> dict[str, Tensor]:
    return {name: dense(tensor, device) for name, tensor in block.state_dict().items()}


@dataclass(frozen=True)
class Engine:
    """The part of the engine that fits students, and the device of the tensors that it takes."""

    device: torch.device = CPU
    gram: type[_engine.Gram] = _engine.Gram
    cache_of: Callable[[Tensor, Tensor], _engine.Cache] = _engine.cache_of
    layer_type: type[_engine.Layer] = _engine.Layer
    why_not: str = ""  # Why this is not the engine of the device that was asked for.
    release_memory: Callable[[], None] | None = None  # Of a GPU's.

    @contextmanager
    def turn(self) -> Iterator[None]:
        """On a GPU, PyTorch and the engine each keep the memory that they have freed."""
        if self.release_memory is None:
            yield
            return
        torch.cuda.empty_cache()
        try:
            yield
        finally:
            self.release_memory()

    def layer(
        self, teacher: Block, pairs: _engine.Cache, fisher: Tensor, **options: float
    ) -> _engine.Layer:
        """The options are those of hx::NeuronOptions."""
        weights, chosen = weights_of(teacher, self.device), _engine.NeuronOptions(**options)
        return self.layer_type(teacher.form, weights, pairs, dense(fisher), chosen)


@cache
def engine_for(device: torch.device) -> Engine:
    """The CPU's, unless the device is a GPU on which this install's engine works."""
    name = f"hyperexpert._engine_{device.type}"
    if device == CPU:
        return Engine()
    if not find_spec(name):
        return Engine(why_not=f"this install has no engine for {device}")
    try:  # It may lack code for this GPU, or need a newer driver.
        module = import_module(name)
        module.use_device(device.index)
        module.set_threads(torch.get_num_threads())
        trial = module.Gram(8)
        trial.add(torch.ones(8, 8).to(device))
        trial.mean()
    except (ImportError, ValueError) as error:
        return Engine(why_not=f"the engine does not run on {device} ({error})")
    return Engine(device, module.Gram, module.cache_of, module.Layer, "", module.release_memory)


@torch.inference_mode(False)
def distill(
    x: Tensor | Array,
    y: Tensor | Array,
    *,
    c: int | None = None,
    r: int | None = None,
    b: int | None = None,
    parameters: int | None = None,
    steps: int = 1500,
    batch: int = 512,
    lr: float | None = None,
    seed: int = 0,
    normalize: bool = False,
    form: str = "reference",
    top_k: int | None = None,
    on_step: Callable[[int, int], object] = lambda _step, _steps: None,
) -> GemmaHyperExpert:
    """Trains an expert from scratch on a block's inputs and outputs [..., d], as `distill` does.

    `parameters` chooses the sizes that are not given. The result's `errors` are the held-out ones.
    """
    check_generator(form, c, top_k)
    pairs = _engine.cache_of(dense(torch.as_tensor(x)), dense(torch.as_tensor(y)))
    options = _engine.DistillOptions(
        c=[] if c is None else [c],
        r=[] if r is None else [r],
        b=[] if b is None else [b],
        steps=steps,
        batch=batch,
        lr=lr,
        seed=seed,
        normalize=normalize,
        form=_engine.GeneratorForm[form],
        top_k=top_k or 0,
    )
    return train_expert(pairs, options, parameters, on_step)


def train_expert(
    pairs: _engine.Cache,
    options: _engine.DistillOptions,
    parameters: int | None,
    on_step: Callable[[int, int], object],
) -> GemmaHyperExpert:
    _engine.set_threads(torch.get_num_threads())
    named, errors = _engine.distill(pairs, options, parameters, on_step)
    expert = expert_of(named)
    expert.errors = json.loads(errors)
    return expert
