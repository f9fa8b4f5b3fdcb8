"""A record for a model whose blocks other means have made, such as `distill` or the C++ library."""

from typing import Any

from transformers import PreTrainedModel

from ..models.loading import skeleton
from ..models.source import Source
from ..models.weights import placed_expert, read_block
from ..runtime.families import decoder_layers, entry_of
from ..runtime.layers import replacements
from ..shrinking.record import LayerRecord, Sizes
from .record import Record


def _layer(model: PreTrainedModel, teacher: PreTrainedModel, index: int) -> LayerRecord:
    before = Sizes.of(read_block(teacher, index))
    expert: Any = placed_expert(model, index)
    if expert is None:
        return LayerRecord(index, before, Sizes.of(read_block(model, index)), 0, [])
    sizes = {name: parameter.numel() for name, parameter in expert.named_parameters()}
    total, base = sum(sizes.values()), sum(n for k, n in sizes.items() if k.startswith("b_"))
    after = Sizes(total, expert.parameters_per_token(), [expert.b])
    return LayerRecord(index, before, after, total - base, [])


def assembled_record(source: Source, origin: Source) -> Record | None:
    """From the shapes alone. None if the model's blocks are like its teacher's."""
    model, teacher = skeleton(source), skeleton(origin)
    depth = min(len(decoder_layers(own)) for own in (model, teacher))
    layers = [_layer(model, teacher, index) for index in range(depth)]
    layers = [x for x in layers if x.student != x.teacher or x.layer in replacements(model)]
    if not layers:
        return None
    return Record(
        options=None,
        tokens=0,
        held_out=None,
        layers=layers,
        predicted=[],
        teacher=entry_of(model.config).get("teacher"),
        seconds={},
        model=origin.name if origin.commit else origin.folder.resolve().name,
        on_hub=origin.commit is not None,
        commit=origin.commit,
        teacher_parameters=teacher.num_parameters(),
        parameters=model.num_parameters(),
    )
