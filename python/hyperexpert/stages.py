"""Heals in stages, each one pass over a round of text, after which a killed run can go on."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from . import _engine
from .card import Record
from .corpus import count_tokens
from .files import check_room, save_tensors, size_text
from .healing import healing
from .layers import replacements
from .options import HealOptions
from .output import Output
from .progress import Progress
from .ranks import everyone
from .rounds import Rounds
from .running import running
from .survey import count_values
from .weights import read_block

TRAINING_BYTES = 14  # For each trained value: its gradient, two moments, and the best so far.


def check_memory(
    teacher: PreTrainedModel, layers: Sequence[int], keep: float, itemsize: int, limit: int | None
) -> None:
    """The teacher may be on the meta device. `itemsize` is 0 unless the models run on the CPU."""
    in_blocks = sum(count_values(read_block(teacher, index)) for index in layers)
    both = 2 * teacher.num_parameters() - (1 - keep) * in_blocks
    needed = itemsize * both + TRAINING_BYTES * keep * in_blocks
    limit = min(limit or _engine.total_memory(), _engine.total_memory())
    if itemsize and needed > limit:
        raise ValueError(
            f"healing holds both models, and needs over {size_text(needed)} of memory, but there "
            f"is {size_text(limit)}"
        )


def heal_model(
    model: PreTrainedModel,
    teacher: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    documents: Sequence[str],
    record: Record,
    options: HealOptions,
    output: Output,
    progress: Progress,
    compute_dtype: torch.dtype | None,
) -> Record:
    """Returns the record with this healing added. Only the first process uses the output."""
    earlier = record.get("healing", [])
    rounds = Rounds(teacher, tokenizer, documents, options, len(earlier))
    with running(teacher, compute_dtype):
        held_out = _held_out(rounds, output)
    layers, stages = _shrunk_layers(model, record), rounds.count * options.passes
    checkpoint = output.work / "kept" / "healing.safetensors"
    with healing(model, teacher, held_out, layers, options.lr, compute_dtype) as healer:
        # Each stage's count of tokens and its held-out KL. Those to come have zeros.
        history = torch.zeros(stages, 2, dtype=torch.float64, device=model.device)
        _restore(healer.state() | {"history": history}, checkpoint, model)
        done = int(history[:, 0].count_nonzero())
        with progress.stage("healing", stages - done) as advance:
            for number, windows in rounds.starting_at(done // options.passes):
                first = number * options.passes
                for stage in range(max(first, done), first + options.passes):
                    batches = rounds.batches(windows, stage)
                    for step, ids in enumerate(batches):
                        healer.step(ids, (stage + (step + 0.5) / len(batches)) / stages)
                        advance(1 / len(batches))
                    history[stage, 0], history[stage, 1] = count_tokens(batches), healer.review()
                    state = healer.state() | {"history": history.nan_to_num(-1, -1)}
                    if everyone().is_first and all(t.isfinite().all() for t in state.values()):
                        save_tensors(checkpoint, state, {"format": "pt"})
                    progress.say(
                        f"stage {stage + 1} of {stages}: held-out KL {history[stage, 1]:.4f}, "
                        f"from {healer.result().before:.4f}"
                    )
        result = healer.result()
    seen, kls = history[:, 0].cumsum(0).long().tolist(), history[:, 1].nan_to_num(-1, -1).tolist()
    entry = asdict(result) | {
        "options": asdict(options),
        "tokens": seen[-1] // options.passes,
        "held_out_tokens": count_tokens(held_out),
        "curve": [
            [0, result.before],
            *([n, kl] for n, kl in zip(seen, kls, strict=True) if kl >= 0),
        ],
    }
    return record | {"healing": [*earlier, entry]}


def _shrunk_layers(model: PreTrainedModel, record: Record) -> list[int]:
    """A portable model's blocks are stock, so only its record knows."""
    changed = [x["layer"] for x in record["layers"] if x["student"] != x["teacher"]]
    return list(replacements(model)) or changed


def _held_out(rounds: Rounds, output: Output) -> list[Tensor]:
    def make() -> dict[str, Tensor]:
        return {str(n): ids for n, ids in enumerate(everyone().from_first(rounds.held_out))}

    kept = output.remember("healing_held_out", make)
    return [kept[str(n)] for n in range(len(kept))]


def _restore(state: dict[str, Tensor], checkpoint: Path, model: PreTrainedModel) -> None:
    """From the checkpoint, if there is one. A new one is written beside it, and then the model."""
    if everyone().is_first:
        copies = 1 if checkpoint.exists() else 2
        sizes = [sum(t.nbytes for t in group) for group in (state.values(), model.parameters())]
        check_room(checkpoint.parent, copies * sizes[0] + sizes[1], "healing")
        if checkpoint.exists():
            with safe_open(checkpoint, "pt") as saved:
                for name, tensor in state.items():
                    tensor.copy_(saved.get_tensor(name))
    everyone().copy_from_first(state.values())
