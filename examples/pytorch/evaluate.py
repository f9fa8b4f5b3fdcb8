"""Prints what replacing a Hugging Face model's blocks by experts costs, on held-out text.

Cross-entropy is in nats per token, over the last tenth of the text. Parameter counts are the
language model's; those per token leave out the routed experts that a token does not visit.
"""

from collections.abc import Iterator
from pathlib import Path

import torch
from families import decoder_layers, family_of
from program import positive, run, teacher_parser
from splice import block_replaced, find_experts, load_change, replace_block
from teacher import load_config, load_model, text_batches
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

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
    language_model = nn.ModuleList([model.get_decoder(), model.get_submodule("lm_head")])
    stored = sum(parameter.numel() for parameter in language_model.parameters())
    unvisited = 0
    for name, parameter in decoder_layers(model).named_parameters():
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
    parser.add_argument("--experts", type=Path, metavar="OUT", help="the folder that distill wrote")
    parser.add_argument("--tokens", type=positive, help="the most tokens to read (all)")
    flags = parser.parse_args(argv)

    config = load_config(flags.model)
    experts = find_experts(config, flags.experts) if flags.experts else {}
    batches = text_batches(flags, config, held_out=True)
    model = load_model(flags.model, flags.device)

    part = "all" if flags.whole_text else "the last tenth"
    print(f"{sum(batch.numel() for batch in batches):,} tokens from {part} of {flags.text}")
    print(
        ROW.format("model", "cross-entropy", "change", "stored parameters", "parameters per token")
    )
    losses = []
    for name in variants(model, experts):
        losses.append(cross_entropy(model, batches))
        counts = (f"{count:,}" for count in parameter_counts(model))
        change = f"{losses[-1] - losses[0]:+.4f}"
        print(ROW.format(name, f"{losses[-1]:.4f}", change, *counts), flush=True)


if __name__ == "__main__":
    run(main)
