"""Heals in stages, each one pass over a round of text, after which a killed run can go on."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel

from ..calibration.windows import count_tokens
from ..files import check_room, size_text
from ..models.running import running
from ..models.weights import count_values, read_block
from ..pipeline.memory import memory_limit
from ..pipeline.ranks import all_ranks
from ..pipeline.workspace import Workspace
from ..runtime.hyper_expert import save_tensors
from .options import HealRecord
from .rounds import Rounds
from .training import healing

TRAINING_BYTES = 14  # For each trained value: its gradient, two moments, and the best so far.


def check_memory(
    teacher: PreTrainedModel, layers: Sequence[int], keep: float, itemsize: int, limit: int | None
) -> None:
    """The teacher may be on the meta device. `itemsize` is 0 unless the models run on the CPU."""
    in_blocks = sum(count_values(read_block(teacher, index)) for index in layers)
    both = 2 * teacher.num_parameters() - (1 - keep) * in_blocks
    needed = itemsize * both + TRAINING_BYTES * keep * in_blocks
    limit = memory_limit(limit)
    if itemsize and needed > limit:
        raise ValueError(
            f"healing holds both models, and needs over {size_text(needed)} of memory, but there "
            f"is {size_text(limit)}"
        )


def heal_in_stages(
    model: PreTrainedModel,
    layers: Sequence[int],
    rounds: Rounds,
    space: Workspace,
    compute_dtype: torch.dtype | None,
) -> HealRecord:
    assert space.checkpoints
    teacher, options, progress = rounds.teacher, rounds.options, space.progress
    with running(teacher, compute_dtype):
        held_out = _held_out(rounds, space)
    stages, checkpoint = rounds.count * options.passes, space.checkpoints / "healing.safetensors"
    with healing(model, teacher, held_out, layers, options.lr, compute_dtype) as healer:
        # Each stage's count of tokens and its held-out KL. Those to come have zeros.
        history = torch.zeros(stages, 2, dtype=torch.float64)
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
                    if all_ranks().is_first and all(t.isfinite().all() for t in state.values()):
                        save_tensors(checkpoint, state, {"format": "pt"})
                    progress.say(
                        f"stage {stage + 1} of {stages}: held-out KL {history[stage, 1]:.4f}, "
                        f"from {healer.result().before:.4f}"
                    )
        result = healer.result()
    seen, kls = history[:, 0].cumsum(0).long().tolist(), history[:, 1].nan_to_num(-1, -1).tolist()
    curve = [(0, result.before), *((n, kl) for n, kl in zip(seen, kls, strict=True) if kl >= 0)]
    tokens = seen[-1] // options.passes
    return HealRecord(result.before, result.after, options, tokens, count_tokens(held_out), curve)


def _held_out(rounds: Rounds, space: Workspace) -> list[Tensor]:
    def make() -> dict[str, Tensor]:
        return {str(n): ids for n, ids in enumerate(space.ranks.from_first(rounds.held_out))}

    kept = space.cached("healing_held_out", make)
    return [kept[str(n)] for n in range(len(kept))]


def _restore(state: dict[str, Tensor], checkpoint: Path, model: PreTrainedModel) -> None:
    """From the checkpoint, if there is one. A new one is written beside it, and then the model."""
    if all_ranks().is_first:
        copies = 1 if checkpoint.exists() else 2
        sizes = [sum(t.nbytes for t in group) for group in (state.values(), model.parameters())]
        check_room(checkpoint.parent, copies * sizes[0] + sizes[1], "healing")
        if checkpoint.exists():
            with safe_open(checkpoint, "pt") as saved:
                for name, tensor in state.items():
                    tensor.copy_(saved.get_tensor(name))
    all_ranks().copy_from_first(state.values())
