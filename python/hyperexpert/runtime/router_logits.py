"""Keeps `output_router_logits=True` working. transformers records only routers of its own class."""

from itertools import islice
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from .families import Family, family_of
from .layers import find

FLAG = "output_router_logits"


def report_router_logits(model: PreTrainedModel) -> None:
    recorder = _Recorder(family_of(model.config))
    model.register_forward_pre_hook(recorder.before_model, with_kwargs=True)
    model.get_decoder().register_forward_hook(recorder.after_decoder, always_call=True)


class _Recorder:
    def __init__(self, family: Family) -> None:
        self.family = family
        # During a call that asks, in the layers' order: ours, or None for one of transformers'.
        self.routers: list[Any] = []

    def before_model(self, model: Any, _arguments: object, keywords: dict[str, Any]) -> None:
        asked = keywords.get(FLAG)
        if not (getattr(model.config.get_text_config(), FLAG, False) if asked is None else asked):
            return
        for layer in getattr(model.get_decoder(), self.family.layers):
            last = layer.get_submodule(self.family.last)
            ours = find(last, "router") or find(last, "change.router")
            if hasattr(ours, "recorded"):
                ours.recorded = []
                self.routers.append(ours)
            elif find(layer, f"{self.family.experts}.gate_up_proj") is not None:
                self.routers.append(None)
        keywords[FLAG] = bool(self.routers)  # The balance loss fails where no router is left.

    def after_decoder(self, _decoder: object, _arguments: object, output: Any) -> None:
        routers, self.routers = self.routers, []
        stock, logits = iter(getattr(output, "router_logits", None) or ()), list[Tensor]()
        for router in routers:
            logits += islice(stock, 1) if router is None else router.recorded
            if router is not None:
                router.recorded = None
        if logits and hasattr(output, "router_logits"):  # There is no output after an error.
            output["router_logits"] = tuple(logits)
