"""The rows of an evaluation: a model as it is, with other blocks, or with rounded weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

from torch import nn
from transformers import PreTrainedModel

from ..calibration.examples import Batch
from ..models.offloading import loaded
from ..pipeline.agreement import compare
from ..pipeline.driver import Driver
from ..pipeline.stream import Ends, Stream
from ..pipeline.workspace import Workspace
from ..runtime.families import decoder_layers
from ..runtime.layers import block_replaced
from .quantization import Rounding, stored_bytes


@dataclass
class Row:
    name: str
    kl: float
    top1_agreement: float
    cross_entropy: float
    parameters: int
    bytes: int
    same_answers: float | None = None  # Of prompts: the share that gets the teacher's very answer.
    tokens_per_second: float | None = None


@dataclass(frozen=True)
class Variant:
    """A model, as it is inside `layer(index)` and `ends()`."""

    name: str
    model: PreTrainedModel
    parameters: int
    bytes: int
    layer: Callable[[int], AbstractContextManager[object]] = lambda _index: nullcontext()
    ends: Ends = nullcontext


def as_it_is(name: str, model: PreTrainedModel) -> Variant:
    size = sum(parameter.nbytes for parameter in model.parameters())
    return Variant(name, model, model.num_parameters(), size)


def with_blocks(name: str, base: Variant, blocks: Mapping[int, nn.Module]) -> Variant:
    @contextmanager
    def replaced(index: int) -> Iterator[None]:
        with loaded(blocks[index]), block_replaced(base.model, index, blocks[index]):
            yield

    def layer(index: int) -> AbstractContextManager[object]:
        return replaced(index) if index in blocks else nullcontext()

    with ExitStack() as stack:
        for index, block in blocks.items():
            stack.enter_context(block_replaced(base.model, index, block))
        parameters = base.model.num_parameters()
    return Variant(name, base.model, parameters, base.bytes * parameters // base.parameters, layer)


def with_rounding(base: Variant, bits: int) -> Variant:
    model, layers = base.model, decoder_layers(base.model)
    inner = set(layers.parameters())
    return Variant(
        f"{base.name} at {bits} bits",
        model,
        base.parameters,
        stored_bytes(model.parameters(), round(base.bytes / base.parameters), bits),
        lambda index: Rounding(layers[index].parameters(), bits)(),
        Rounding((p for p in model.parameters() if p not in inner), bits),
    )


def measure(variants: Sequence[Variant], batches: Sequence[Batch], space: Workspace) -> list[Row]:
    """The first variant is the teacher."""

    def visit(variant: Variant, stream: Stream, index: int) -> None:
        with variant.layer(index):
            stream.step(index)

    with ExitStack() as stack:
        streams = []
        for variant in variants:
            driver = stack.enter_context(Driver(variant.model, batches, space))
            streams.append(driver.stream(ends=variant.ends))
            driver.run(f"evaluating {variant.name}", partial(visit, variant, streams[-1]))
        found = compare(streams[0], streams[1:])
    own_loss, same = found[0].teacher_cross_entropy, None if found[0].same_answers is None else 1.0
    itself = replace(found[0], kl=0.0, top1=1.0, cross_entropy=own_loss, same_answers=same)
    return [
        Row(v.name, own.kl, own.top1, own.cross_entropy, v.parameters, v.bytes, own.same_answers)
        for v, own in zip(variants, [itself, *found], strict=True)
    ]
