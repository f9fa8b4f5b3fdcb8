"""Offloading: a model's decoder layers stay on disk, and are read into memory one at a time.

accelerate would read a weight again at each call of its module. We pass many batches through a
layer, and so hold all of it until we are done. For a model in memory, nothing here does anything.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from uuid import uuid4

import torch
from accelerate.utils import align_module_device
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..runtime.families import decoder_layers, layers_path
from ..runtime.layers import set_attributes
from ..runtime.modeling_hyperexpert import stored_names
from .checkpoint import Stored

Spare = dict[tuple[str, torch.Size, torch.dtype], Tensor]  # Memory to fill again.


class Offloaded(nn.Parameter):
    """A parameter on the meta device, which still says its shape and the dtype to compute in."""

    read: Callable[[], Tensor]  # The values. They map their file for as long as they live.
    folder: Path  # For whatever else of this model is offloaded.
    place: torch.device  # Where it runs.


def _placeholder(
    like: Tensor, read: Callable[[], Tensor], folder: Path, place: torch.device
) -> Offloaded:
    parameter = Offloaded(like.new_empty(like.shape, device="meta"), requires_grad=False)
    parameter.read, parameter.folder, parameter.place = read, folder, place
    return parameter


def _offloaded(module: nn.Module) -> dict[str, Offloaded]:
    return {name: p for name, p in module.named_parameters() if isinstance(p, Offloaded)}


def offload_folder(model: PreTrainedModel) -> Path | None:
    """None for a model in memory."""
    return next((p.folder for p in model.parameters() if isinstance(p, Offloaded)), None)


def values_of(tensor: Tensor) -> Tensor:
    return tensor.read() if isinstance(tensor, Offloaded) else tensor


def offload(module: nn.Module, folder: Path | None) -> None:
    """Moves the module's parameters to a file in the folder, if there is one."""
    if folder is None:
        return
    path = folder / f"{uuid4().hex}.safetensors"
    present = {name: p for name, p in module.named_parameters() if not p.is_meta}
    save_file({name: p.detach().cpu().contiguous() for name, p in present.items()}, path)
    for name, parameter in present.items():
        read = partial(lambda name: load_file(path)[name], name)
        set_attributes(module, {name: _placeholder(parameter, read, folder, parameter.device)})


@contextmanager
def loaded(module: nn.Module) -> Iterator[None]:
    """The module with all its parameters in memory."""
    with ExitStack() as stack:
        if _offloaded(module):
            _trim_heap()
            stack.callback(_trim_heap)
            stack.callback(set_attributes, module, _fill(module, {}))
        yield


def _fill(module: nn.Module, spare: Spare) -> dict[str, object]:
    """Returns the placeholders. It takes memory from `spare`, and leaves there what it used."""
    absent = {(name, p.shape, p.dtype): p for name, p in _offloaded(module).items()}
    for key in spare.keys() - absent.keys():
        del spare[key]
    for key, parameter in absent.items():
        if key not in spare:
            spare[key] = torch.empty_like(parameter, device=parameter.place)
        spare[key].copy_(parameter.read())
    return set_attributes(module, {key[0]: nn.Parameter(spare[key], False) for key in absent})


def _trim_heap() -> None:
    """glibc keeps freed memory that lies below memory in use."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class _LayerInUse:
    """Reads each layer as a whole model's forward pass reaches it.

    A layer stays until the next one runs, so hooks on it see its weights. The next then takes over
    its memory, because the system takes longer to supply new pages than we take to fill them.
    """

    def __init__(self) -> None:
        self.stack = ExitStack()
        self.spare: Spare = {}

    def before_layer(self, layer: nn.Module, _arguments: object) -> None:
        if _offloaded(layer):
            self.stack.close()
            placeholders = _fill(layer, {} if torch.is_grad_enabled() else self.spare)
            self.stack.callback(set_attributes, layer, placeholders)

    def after_model(self, *_: object) -> None:
        self.stack.close()
        self.spare = {}


def device_map(model: PreTrainedModel, device: torch.device) -> dict[str, str | torch.device]:
    """accelerate wants entries that do not overlap: the layers, and all that branches off above."""
    path = layers_path(model)
    steps, places = path.split("."), dict[str, str | torch.device]({path: "disk"})
    place = "cpu" if device.type == "cpu" else device
    for depth, step in enumerate(steps):
        owner = model.get_submodule(".".join(steps[:depth]))
        own = (*owner.named_parameters(recurse=False), *owner.named_buffers(recurse=False))
        others = (name for name, _ in (*owner.named_children(), *own) if name != step)
        places |= {".".join([*steps[:depth], name]): place for name in others}
    return places


def take_over_layers(
    model: PreTrainedModel, skeleton: PreTrainedModel, folder: Path, device: torch.device
) -> None:
    """For a model loaded with that device map. It gets the skeleton's layers, which read their
    weights through those that accelerate manages."""
    managed, layers = decoder_layers(model), decoder_layers(skeleton)
    for name, like in managed.named_parameters():
        read = partial(_read_managed, managed, name)
        set_attributes(layers, {name: _placeholder(like, read, folder, device)})
    set_attributes(layers, {name: buffer.to(device) for name, buffer in managed.named_buffers()})
    for module in layers.modules():
        if getattr(module, "config", None) is skeleton.config.get_text_config():
            set_attributes(module, {"config": model.config.get_text_config()})
    set_attributes(model, {layers_path(model): layers})
    _read_on_demand(model)


def leave_layers_stored(
    model: PreTrainedModel, weights: dict[str, Stored], folder: Path, device: torch.device
) -> None:
    """The layers' parameters are dropped, and from now on read from where they lie."""
    with stored_names(model):
        for name, like in list(decoder_layers(model).named_parameters(layers_path(model))):
            read = partial(weights[name].read, like.dtype)
            set_attributes(model, {name: _placeholder(like, read, folder, device)})
    for parameter in model.parameters():
        if not isinstance(parameter, Offloaded):
            parameter.data = parameter.data.to(device)
    set_attributes(model, {name: buffer.to(device) for name, buffer in model.named_buffers()})
    _read_on_demand(model)


def _read_on_demand(model: PreTrainedModel) -> None:
    in_use = _LayerInUse()
    for layer in decoder_layers(model):
        layer.register_forward_pre_hook(in_use.before_layer)
    model.register_forward_hook(in_use.after_model, always_call=True)


def _read_managed(layers: nn.Module, name: str) -> Tensor:
    try:
        with align_module_device(layers.get_submodule(name.rpartition(".")[0])):
            return layers.get_parameter(name).detach()
    except ValueError as error:  # Only now is its shape compared with the config's.
        raise ValueError(f"cannot read the weight {name} of the layers: {error}") from error
