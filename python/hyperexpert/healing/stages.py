"""Heals in stages, each one pass over a round of text, after which a killed run can go on."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..calibration.examples import Example, as_tensors, count_scored, count_tokens, from_tensors
from ..files import check_room, size_text
from ..models.running import working
from ..models.weights import count_values, read_block
from ..pipeline.memory import Hardware, writing_room
from ..pipeline.pieces import load_piece, save_piece
from ..pipeline.ranks import all_ranks
from ..pipeline.workspace import Workspace
from .options import HealRecord
from .rounds import Rounds
from .training import healing

TRAINING_BYTES = 14  # For each trained value: its gradient, two moments, and the best so far.


def check_memory(
    teacher: PreTrainedModel, layers: Sequence[int], keep: float, hardware: Hardware
) -> int:
    """Returns the bytes that are left for writing text. The teacher may be on the meta device."""
    in_blocks = sum(count_values(read_block(teacher, index)) for index in layers)
    both = 2 * teacher.num_parameters() - (1 - keep) * in_blocks
    needed = hardware.itemsize * both + TRAINING_BYTES * keep * in_blocks
    if needed > hardware.limit:
        raise ValueError(
            f"healing holds both models, and needs over {size_text(needed)} of {hardware.name}, "
            f"but there is {size_text(hardware.limit)}"
        )
    return writing_room(hardware, int(needed))


def checkpoint_bytes(teacher: PreTrainedModel, layers: Sequence[int], keep: float) -> int:
    """For two at once, each with a master, two moments and the best so far of every value."""
    return int(2 * 16 * keep * sum(count_values(read_block(teacher, index)) for index in layers))


def heal_in_stages(
    model: PreTrainedModel,
    layers: Sequence[int],
    rounds: Rounds,
    space: Workspace,
    compute_dtype: torch.dtype | None,
) -> HealRecord:
    assert space.checkpoints
    teacher, options, progress = rounds.teacher, rounds.options, space.progress
    with working(teacher, compute_dtype):
        held_out = _held_out(rounds, space)
    stages, checkpoint = rounds.count * options.passes, space.checkpoints / "healing.safetensors"
    with healing(model, teacher, held_out, layers, options.lr, compute_dtype) as healer:
        # Each stage's count of tokens and its held-out KL. Those to come have zeros.
        history = torch.zeros(stages, 2, dtype=torch.float64)
        _restore(healer.state() | {"history": history}, checkpoint, model)
        done = int(history[:, 0].count_nonzero())
        with progress.stage("healing", stages - done) as advance:
            for number, examples in rounds.starting_at(done // options.passes):
                first = number * options.passes
                for stage in range(max(first, done), first + options.passes):
                    steps = rounds.steps(examples, stage)
                    for step, own in enumerate(steps):
                        healer.step(own, (stage + (step + 0.5) / len(steps)) / stages)
                        advance(1 / len(steps))
                    history[stage, 0], history[stage, 1] = count_tokens(examples), healer.review()
                    state = healer.state() | {"history": history.nan_to_num(-1, -1)}
                    if all_ranks().is_first and all(t.isfinite().all() for t in state.values()):
                        save_piece(checkpoint, state)
                    progress.say(
                        f"stage {stage + 1} of {stages}: held-out KL {history[stage, 1]:.4f}, "
                        f"from {healer.result().before:.4f}"
                    )
        result = healer.result()
    seen, kls = history[:, 0].cumsum(0).long().tolist(), history[:, 1].nan_to_num(-1, -1).tolist()
    curve = [(0, result.before), *((n, kl) for n, kl in zip(seen, kls, strict=True) if kl >= 0)]
    tokens = seen[-1] // options.passes
    return HealRecord(result.before, result.after, options, tokens, count_scored(held_out), curve)


def _held_out(rounds: Rounds, space: Workspace) -> list[Example]:
    def make() -> dict[str, Tensor]:
        return as_tensors(space.ranks.from_first(rounds.held_out))

    return from_tensors(space.cached("healing_held_out", make))


def _restore(state: dict[str, Tensor], checkpoint: Path, model: PreTrainedModel) -> None:
    """From the checkpoint, if there is one. A new one is written beside it, and then the model."""
    if all_ranks().is_first:
        copies = 1 if checkpoint.exists() else 2
        sizes = [sum(t.nbytes for t in group) for group in (state.values(), model.parameters())]
        check_room(checkpoint.parent, copies * sizes[0] + sizes[1], "healing")
        if saved := load_piece(checkpoint):
            for name, tensor in state.items():
                tensor.copy_(saved[0][name])
    all_ranks().copy_from_first(state.values())
