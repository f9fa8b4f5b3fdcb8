"""Keeps `output_router_logits=True` working. transformers records only routers of its own class."""

from itertools import islice
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from .families import family_of
from .layers import find

FLAG = "output_router_logits"


def report_router_logits(model: PreTrainedModel) -> None:
    model.register_forward_pre_hook(_start_recording, with_kwargs=True)
    model.get_decoder().register_forward_hook(_add_recorded, always_call=True)


def _routers(decoder: Any) -> list[Any]:
    """In the layers' order: each of ours, or None for one that transformers records itself."""
    family, found = family_of(decoder.config), list[Any]()
    for layer in getattr(decoder, family.layers):
        last = layer.get_submodule(family.last)
        ours = find(last, "router") or find(last, "change.router")
        if hasattr(ours, "recorded"):
            found.append(ours)
        elif find(layer, f"{family.experts}.gate_up_proj") is not None:
            found.append(None)
    return found


def _start_recording(model: Any, _arguments: object, keywords: dict[str, Any]) -> None:
    asked = keywords.get(FLAG)
    if getattr(model.config.get_text_config(), FLAG, False) if asked is None else asked:
        routers = _routers(model.get_decoder())
        keywords[FLAG] = bool(routers)  # The balance loss fails where no router is left.
        for router in filter(None, routers):
            router.recorded = []


def _add_recorded(decoder: nn.Module, _arguments: object, output: Any) -> None:
    routers = _routers(decoder)
    if all(router is None or router.recorded is None for router in routers):
        return
    stock, logits = iter(getattr(output, "router_logits", None) or ()), list[Tensor]()
    for router in routers:
        logits += islice(stock, 1) if router is None else router.recorded
        if router is not None:
            router.recorded = None
    if hasattr(output, "router_logits"):  # Not after an error.
        output["router_logits"] = tuple(logits)
