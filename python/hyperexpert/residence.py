"""Holds one decoder layer's weights in memory, in a model whose layers lie on disk.

A parameter on disk is on the meta device, where it still says its shape and the dtype to compute
in, and it carries a function that reads its values. In any other model, nothing here does anything.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from .families import decoder_layers

READ, FOLDER = "read_from_disk", "folder_for_weights"  # Attributes of a parameter, and of a model.

Spare = dict[tuple[str, torch.Size, torch.dtype], Tensor]  # Memory to fill again.


def is_on_disk(model: PreTrainedModel) -> bool:
    return FOLDER in vars(model)


def placeholder(like: Tensor, read: Callable[[], Tensor]) -> nn.Parameter:
    parameter = nn.Parameter(torch.empty_like(like, device="meta"), requires_grad=False)
    vars(parameter)[READ] = read
    return parameter


def values_of(parameter: Tensor) -> Tensor:
    """Wherever they lie. From disk, they map their file for as long as they live."""
    values: Tensor = vars(parameter)[READ]() if READ in vars(parameter) else parameter
    return values


@contextmanager
def _filled(module: nn.Module, spare: Spare) -> Iterator[None]:
    """Takes what memory it can from `spare`, and leaves there what it used."""
    absent = {name: p for name, p in module.named_parameters() if READ in vars(p)}
    keys = {name: (name, p.shape, p.dtype) for name, p in absent.items()}
    for key in spare.keys() - keys.values():
        del spare[key]
    with ExitStack() as stack:
        for name, parameter in absent.items():
            if keys[name] not in spare:
                spare[keys[name]] = torch.empty_like(parameter, device="cpu")
            spare[keys[name]].copy_(values_of(parameter))
            path, _, own = name.rpartition(".")
            owner = module.get_submodule(path)
            stack.callback(setattr, owner, own, parameter)
            setattr(owner, own, nn.Parameter(spare[keys[name]], requires_grad=False))
        yield


def set_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    path, _, own = name.rpartition(".")
    setattr(module.get_submodule(path), own, parameter)


def _trim_heap() -> None:
    """glibc keeps freed memory that lies below memory in use."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


@contextmanager
def held(module: nn.Module) -> Iterator[None]:
    """The module with all its parameters in memory."""
    with ExitStack() as stack:
        if any(READ in vars(parameter) for parameter in module.parameters()):
            _trim_heap()
            stack.callback(_trim_heap)
            stack.enter_context(_filled(module, {}))
        yield


def resident(model: PreTrainedModel, index: int) -> AbstractContextManager[None]:
    return held(decoder_layers(model)[index])


def set_aside(model: PreTrainedModel, module: nn.Module) -> None:
    """Moves a module's parameters to disk, if that is where the model's layers are."""
    if not is_on_disk(model):
        return
    path = vars(model)[FOLDER] / f"{uuid4().hex}.safetensors"
    present = {name: p for name, p in module.named_parameters() if not p.is_meta}
    save_file({name: p.detach().contiguous() for name, p in present.items()}, path)
    for name, parameter in present.items():
        set_parameter(module, name, placeholder(parameter, partial(_read, path, name)))


def _read(path: Path, name: str) -> Tensor:
    with safe_open(path, "pt") as file:
        values: Tensor = file.get_tensor(name)
    return values


class _Turns:
    """Fetches each layer as a whole model's forward pass reaches it.

    A layer stays until the next one runs, so hooks on it see its weights. The next then takes over
    its memory, because the system takes longer to supply new pages than we take to fill them.
    """

    def __init__(self) -> None:
        self.layer: nn.Module | None = None
        self.stack = ExitStack()
        self.spare: Spare = {}

    def run(self, layer: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        if layer is not self.layer and any(READ in vars(p) for p in layer.parameters()):
            self.stack.close()
            self.layer = layer
            self.stack.enter_context(_filled(layer, {} if torch.is_grad_enabled() else self.spare))
        return type(layer).forward(layer, *arguments, **keywords)

    def end(self, *_: object) -> None:
        self.stack.close()
        self.layer, self.spare = None, {}


def run_from_disk(model: PreTrainedModel, folder: Path) -> None:
    """For a model whose layers hold placeholders. What is set aside goes to the folder."""
    vars(model)[FOLDER], turns = folder, _Turns()
    for layer in decoder_layers(model):
        vars(layer)["forward"] = partial(turns.run, layer)
    model.register_forward_hook(turns.end, always_call=True)
