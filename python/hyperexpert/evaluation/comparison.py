"""What is compared with the teacher, on which text, and the memory for that."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..calibration.data import default_tokens, gather, own_text
from ..calibration.examples import Batch, batched, plain_examples
from ..calibration.windows import context_for, text_start, token_sequences
from ..calibration.writing import Writer
from ..models.weights import count_values, read_block
from ..pipeline import memory
from ..pipeline.options import LEAST_TOKENS
from ..pipeline.workspace import Workspace
from ..prompts.answering import JobData
from ..runtime.families import decoder_layers
from ..runtime.layers import replacements
from .baselines import NoChange, make_baselines
from .damage import Damage
from .variants import Row, Variant, with_blocks, with_rounding

DEFAULT_TOKENS, BASELINE_TOKENS, GENERATED_TOKENS = 16_384, 32_768, 32
MOST_BASELINES = 13
# Past those that shrink accepts, and far from small ones in the 32 bits that PyTorch keeps.
TEXT_SEED, BASELINE_SEED = (1 << 62) + (1 << 30), (1 << 62) + (1 << 31)


@dataclass(frozen=True)
class Evaluation:
    rows: list[Row]  # The teacher's, the model's, and the baselines'.
    tokens: int
    text: str
    damage: Damage | None = None
    prompts: int = 0


def text_batches(documents: Sequence[str], writer: Writer, tokens: int) -> list[Batch]:
    if not documents:
        tokens = max(tokens, LEAST_TOKENS)
        return [batch for kind in own_text(writer, tokens, tokens) for batch in batched(kind)]
    config, tokenizer = writer.model.config, writer.tokenizer
    windows, rest = token_sequences(
        documents, tokenizer, config, writer.context, tokens, spread=True
    )
    if windows.numel() + len(rest) < 2 + len(text_start(tokenizer, config)):
        raise ValueError("too little text: evaluating needs at least 2 tokens")
    return batched(plain_examples(windows)) + batched(plain_examples(rest[None]))


def spliced(teacher: Variant, experts: Mapping[int, nn.Module]) -> list[Variant]:
    """With all the experts, with each alone, and with no block in their layers."""
    rows = {"all replaced": experts} | {f"layer {i} replaced": {i: e} for i, e in experts.items()}
    rows["blocks removed"] = dict.fromkeys(experts, NoChange())
    return [with_blocks(name, teacher, blocks) for name, blocks in rows.items()]


def baseline_batches(writer: Writer, job: JobData | None) -> list[Batch]:
    """What the baselines are calibrated on: a job's prompts, or else the teacher's own text."""
    tokens = min(BASELINE_TOKENS, default_tokens(writer.model))
    return (
        job.calibration(writer, [], tokens, 0) if job else gather(writer, [], tokens, 1)
    ).training


def alternatives(
    teacher: Variant,
    shrunk: Variant,
    layers: Sequence[int],
    calibration: Sequence[Batch],
    space: Workspace,
) -> list[Variant]:
    """At the shrunk model's size, in the same layers."""
    model = teacher.model
    layers = layers or list(replacements(shrunk.model)) or range(len(decoder_layers(model)))
    in_blocks = sum(count_values(read_block(model, index)) for index in layers)
    keep = 1 - (teacher.parameters - shrunk.parameters) / in_blocks
    made = make_baselines(model, calibration, layers, min(keep, 1), space)
    same_size = [with_blocks(name, teacher, blocks) for name, blocks in made.items()]
    bases = [teacher] if shrunk.model is model else [teacher, shrunk]
    return same_size + [with_rounding(base, bits) for base in bases for bits in (8, 4)]


def generation_rates(models: Sequence[PreTrainedModel], prompt: Tensor) -> list[float]:
    """Tokens a second from transformers' generate, for one sequence: the best of three turns."""
    count = min(GENERATED_TOKENS, context_for(models[0].config, None) // 2)
    lengths = {"min_new_tokens": count, "max_new_tokens": count}

    def rate(model: PreTrainedModel) -> float:
        ids, start = prompt.to(model.device), time.perf_counter()
        generate: Callable[..., Tensor] = model.generate  # type: ignore[assignment]
        mask = torch.ones_like(ids)
        generate(ids, attention_mask=mask, do_sample=False, pad_token_id=0, **lengths).tolist()
        return float(count / (time.perf_counter() - start))

    turns = [[rate(model) for model in models] for _ in range(3)]
    return [max(rates) for rates in zip(*turns, strict=True)]


def plan_evaluation(
    skeletons: Sequence[PreTrainedModel],
    hardware: memory.Hardware,
    context: int | None,
    written_tokens: int,
    *,
    baselines: bool,
) -> memory.MemoryPlan:
    """The teacher's skeleton is the first."""
    teacher, count, itemsize = skeletons[0], memory.count_parameters, hardware.itemsize
    layers = decoder_layers(teacher)
    ends, layer = count(teacher) - count(layers), max(map(count, layers))

    def needs(on_disk: bool) -> memory.Needs:
        held = [memory.values_held(model, on_disk) for model in skeletons]
        weights = max(held) + ends if on_disk else sum(held)  # On disk, the models take turns.
        working = memory.BATCH_BYTES + memory.logits_bytes(teacher, context)
        if baselines:  # Four rounded embeddings, a layer's training, and the blocks that it made.
            made = 0 if on_disk else 2 * count(decoder_layers(skeletons[-1]))
            working += itemsize * (4 * ends + made) + 16 * layer
        writing = memory.writing_bytes(teacher, written_tokens, on_disk)
        return memory.Needs(itemsize * weights, working, writing)

    return memory.plan_memory(needs, hardware)
