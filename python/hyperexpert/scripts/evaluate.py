"""Prints what replacing a Hugging Face model's blocks by experts costs, on held-out text.

Cross-entropy is in nats per token, over the last tenth of the text. Parameter counts are the
language model's; those per token leave out the routed experts that a token does not visit.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from ..check import check_family
from ..families import decoder_layers, family_of
from ..layers import block_replaced, replace_block, replacements
from ..splicing import check_teacher, find_experts, load_change
from ..teacher import load_model, teacher_of
from .inputs import teacher_config, text_batches
from .program import named_path, positive, teacher_parser

ROW = "{:<18} {:>13} {:>9} {:>18} {:>21}"


class NoChange(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.zeros_like(x)


@torch.inference_mode()
def cross_entropy(model: PreTrainedModel, batches: list[Tensor]) -> float:
    """The mean over every token but the first of each sequence."""
    total, count = 0.0, 0
    for batch in batches:
        ids = batch.to(model.device)
        logits = model(ids, use_cache=False).logits[:, :-1].flatten(0, 1).float()
        total += functional.cross_entropy(logits, ids[:, 1:].flatten(), reduction="sum").item()
        count += len(logits)
    return total / count


def parameter_counts(model: PreTrainedModel) -> tuple[int, int]:
    """Parameters stored, and used for one token. A tied head counts once."""
    language_model = nn.ModuleList([model.get_decoder(), model.get_output_embeddings()])
    stored = sum(parameter.numel() for parameter in language_model.parameters())
    unvisited, replaced = 0, replacements(model)
    for index, layer in enumerate(decoder_layers(model)):
        block: Any = replaced.get(index)
        if hasattr(block, "parameters_per_token"):
            unvisited += sum(p.numel() for p in block.parameters()) - block.parameters_per_token()
            continue
        for name, parameter in layer.named_parameters(prefix="layer"):
            if ".experts." in name:  # One tensor [experts, ...] for all the routed experts.
                top_k = getattr(model.config.get_text_config(), family_of(model.config).top_k)
                unvisited += (len(parameter) - top_k) * parameter[0].numel()
    return stored, stored - unvisited


def variants(model: PreTrainedModel, experts: dict[int, Path]) -> Iterator[str]:
    """Turns the model into each row of the table in turn, and yields the row's name."""
    yield "teacher"
    for layer, path in experts.items():
        with block_replaced(model, layer, load_change(model, layer, path)):
            yield f"layer {layer} replaced"
    for layer, path in experts.items():
        replace_block(model, layer, load_change(model, layer, path))
    if experts:
        yield "all replaced"
    for layer in experts or range(len(decoder_layers(model))):
        replace_block(model, layer, NoChange())
    yield "blocks removed"


def main(argv: list[str] | None = None) -> None:
    parser = teacher_parser(__doc__, batch=1)
    add = parser.add_argument
    add("--experts", type=named_path, metavar="OUT", help="the folder that distill wrote")
    add("--any-teacher", action="store_true", help="accept experts made from another model")
    add("--tokens", type=positive, help="the most tokens to read (all)")
    flags = parser.parse_args(argv)

    config = teacher_config(flags)
    experts = find_experts(config, flags.experts) if flags.experts else {}
    batches = text_batches(flags, config, held_out=True)
    model = load_model(flags.model, flags.device)
    if experts and not flags.any_teacher:
        check_teacher(experts, teacher_of(model))
    check_family(model, batches[0], experts or None, weights=False)

    part = "all" if flags.whole_text else "the last tenth"
    print(f"{sum(batch.numel() for batch in batches):,} tokens from {part} of {flags.text}")
    print(
        ROW.format("model", "cross-entropy", "change", "stored parameters", "parameters per token")
    )
    losses = []
    for name in variants(model, experts):
        losses.append(cross_entropy(model, batches))
        if not math.isfinite(losses[-1]):
            raise ValueError(f"the cross-entropy of '{name}' is not finite in {model.dtype}")
        counts = (f"{count:,}" for count in parameter_counts(model))
        change = f"{losses[-1] - losses[0]:+.4f}"
        print(ROW.format(name, f"{losses[-1]:.4f}", change, *counts), flush=True)
