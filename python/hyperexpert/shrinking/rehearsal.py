"""Tries on a model's shapes what could otherwise fail only after the fitting."""

from transformers import PreTrainedModel

from ..models.loading import check_plain_weights
from ..models.portable import portable_twin
from ..models.weights import read_block, with_neurons
from ..runtime.layers import replacements
from .budget import check_keep, least_keep, total_size, widths_for
from .options import Options
from .survey import outline, with_units


def check_shrinkable(model: PreTrainedModel, options: Options) -> None:
    """The model may be on the meta device."""
    check_plain_weights(model)
    if replacements(model):
        raise ValueError("this model has been shrunk already: start again from its teacher")
    blocks = {index: read_block(model, index) for index in options.chosen_layers(model.config)}
    outlines = with_units(model, {index: outline(block) for index, block in blocks.items()})
    check_keep(outlines, options.keep or 1, even=options.portable)
    if options.portable:
        keep = options.keep or least_keep(outlines, even=True)
        for index, (base, *experts) in widths_for(outlines, keep, even=True).items():
            kept = {f"experts.{number}": slice(width) for number, width in enumerate(experts)}
            blocks[index] = with_neurons(blocks[index], kept | {"base": slice(base)})
        portable_twin(model, blocks)


def parameters_after(model: PreTrainedModel, options: Options, keep: float) -> int:
    """Of the whole model. Uneven widths come within a few neurons of this."""
    layers = options.chosen_layers(model.config)
    outlines = with_units(model, {index: outline(read_block(model, index)) for index in layers})
    removed = sum(found.parameters for found in outlines.values())
    widths = widths_for(outlines, keep, even=options.portable)
    return model.num_parameters() - removed + total_size(outlines, widths)
