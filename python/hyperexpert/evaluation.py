"""`hyperexpert evaluate`: a model beside its teacher, and beside simpler ways to its size."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from .activations import Store
from .baselines import make_baselines
from .card import Record
from .corpus import Writer, batches_of, count_tokens, default_tokens, gather
from .families import decoder_layers
from .job import documents_in
from .layers import block_replaced, replacements
from .measures import compare_many
from .output import read_record
from .progress import Progress
from .residence import held, resident
from .room import ON_DISK, room_to_evaluate
from .rounding import Rounding, stored_bytes
from .running import running
from .survey import count_values
from .teacher import fingerprint, load_config, load_model, skeleton, start_tokens, usable_device
from .text import context_for, token_sequences
from .walk import Ends, Walk, start_walk
from .weights import read_block

DEFAULT_TOKENS, BASELINE_TOKENS, GENERATED_TOKENS = 16_384, 32_768, 32
# Past those that shrink accepts, and far from small ones in the 32 bits that PyTorch keeps.
TEXT_SEED, BASELINE_SEED = (1 << 62) + (1 << 30), (1 << 62) + (1 << 31)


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


def with_blocks(name: str, base: Variant, blocks: dict[int, nn.Module]) -> Variant:
    @contextmanager
    def replaced(index: int) -> Iterator[None]:
        with held(blocks[index]), block_replaced(base.model, index, blocks[index]):
            yield

    def layer(index: int) -> AbstractContextManager[object]:
        return replaced(index) if index in blocks else nullcontext()

    saved = sum(
        count_values(read_block(base.model, i)) - count_values(b) for i, b in blocks.items()
    )
    parameters = base.parameters - saved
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


def measure(
    variants: Sequence[Variant], batches: Sequence[Tensor], store: Store, progress: Progress
) -> list[Record]:
    """A row for each variant. The first is the teacher."""
    depth = len(decoder_layers(variants[0].model))
    with ExitStack() as stack, progress.stage("evaluating", 1.3 * depth * len(variants)) as advance:
        walks: list[Walk] = []
        for variant in variants:
            walks.append(start_walk(variant.model, batches, store, stack, variant.ends))
            for index in range(depth):
                with resident(variant.model, index), variant.layer(index):
                    walks[-1].step_all(index)
                advance(1)
        found = compare_many(walks[0], walks[1:])
    figures = [(0.0, 1.0, found[0].teacher_cross_entropy)]
    figures += [(agreement.kl, agreement.top1, agreement.cross_entropy) for agreement in found]
    return [
        {"name": variant.name, "kl": kl, "top1_agreement": top1, "cross_entropy": loss}
        | {"parameters": variant.parameters, "bytes": variant.bytes, "tokens_per_second": None}
        for variant, (kl, top1, loss) in zip(variants, figures, strict=True)
    ]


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


def check_teacher(
    folder: Path, model: PreTrainedModel, name: str, teacher: PreTrainedModel
) -> None:
    noted = read_record(folder).get("teacher") or getattr(model, "teacher_fingerprint", None)
    if noted not in (None, fingerprint(teacher)):
        made_from = read_record(folder).get("model", "another model")
        raise ValueError(f"{folder} was made from {made_from}, and {name} has other weights")
    for size in ("vocab_size", "hidden_size", "num_hidden_layers"):
        ours, theirs = (getattr(m.config.get_text_config(), size) for m in (model, teacher))
        if ours != theirs:
            raise ValueError(
                f"{name} is not {folder}'s teacher: its {size} is {theirs}, not {ours}"
            )


def text_batches(
    documents: Sequence[str], writer: Writer, tokens: int, context: int | None
) -> list[Tensor]:
    if not documents:
        corpus = gather(writer, [], max(tokens, 256), 1)
        return corpus.training + corpus.held_out
    config, tokenizer = writer.model.config, writer.tokenizer
    windows, rest = token_sequences(documents, tokenizer, config, context, tokens, spread=True)
    if windows.numel() + len(rest) < 2 + len(start_tokens(tokenizer, config)):
        raise ValueError("too little text: evaluating needs at least 2 tokens")
    return batches_of(windows) + batches_of(rest[None])


def alternatives(
    teacher: Variant, shrunk: Variant, layers: Sequence[int], writer: Writer, store: Store
) -> list[Variant]:
    """At the shrunk model's size, in the same layers."""
    model = teacher.model
    layers = layers or list(replacements(shrunk.model)) or range(len(decoder_layers(model)))
    in_blocks = sum(count_values(read_block(model, index)) for index in layers)
    keep = 1 - (teacher.parameters - shrunk.parameters) / in_blocks
    corpus = gather(writer, [], min(BASELINE_TOKENS, default_tokens(model)), 1)
    made = make_baselines(model, corpus.training, layers, min(keep, 1), store, writer.progress)
    same_size = [with_blocks(name, teacher, blocks) for name, blocks in made.items()]
    return same_size + [with_rounding(base, bits) for base in (teacher, shrunk) for bits in (8, 4)]


def evaluate_folder(
    folder: Path,
    teacher_name: str,
    *,
    text: Sequence[Path] = (),
    tokens: int = DEFAULT_TOKENS,
    context: int | None = None,
    baselines: bool = False,
    device: str = "cpu",
    compute_dtype: torch.dtype | None = None,
    max_memory: int | None = None,
) -> Record:
    for name in (folder, teacher_name):
        load_config(name)
    tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(teacher_name)
    documents = documents_in(text, tokenizer)
    on_cpu = usable_device(device).type == "cpu"
    itemsize = (compute_dtype or torch.float32).itemsize if on_cpu else 0
    written = max(0 if documents else tokens, BASELINE_TOKENS if baselines else 0)
    shapes = skeleton(teacher_name), skeleton(folder)
    room = room_to_evaluate(*shapes, itemsize, max_memory, context, written, baselines=baselines)
    store, progress = Store(room.activations), Progress()
    with TemporaryDirectory(prefix="weights-") as scratch:
        teacher, model = (
            load_model(name, device, offload=Path(scratch, part) if room.on_disk else None)
            for name, part in ((teacher_name, "teacher"), (folder, "shrunk"))
        )
        check_teacher(folder, model, teacher_name, teacher)
        if room.on_disk:
            progress.say(ON_DISK)
        variants = [as_it_is("teacher", teacher), as_it_is("shrunk", model)]
        writer = partial(Writer, teacher, tokenizer, progress=progress)
        with running(teacher, compute_dtype), running(model, compute_dtype):
            batches = text_batches(documents, writer(TEXT_SEED), tokens, context)
            if baselines:
                layers = [layer["layer"] for layer in read_record(folder).get("layers", ())]
                variants += alternatives(
                    variants[0], variants[1], layers, writer(BASELINE_SEED), store
                )
            rows = measure(variants, batches, store, progress)
    if not room.on_disk:  # Or the rates would be the disk's.
        with running(teacher, compute_dtype, stock=True), running(model, compute_dtype, stock=True):
            rates = generation_rates([teacher, model], batches[0][:1, :4])
        for row, rate in zip(rows, rates, strict=False):
            row["tokens_per_second"] = rate
    source = ", ".join(path.name for path in text) or "the teacher's own text"
    about = {"tokens": count_tokens(batches), "text": source}
    return rows[1] | about | {"teacher": rows[0], "baselines": rows[2:]}
