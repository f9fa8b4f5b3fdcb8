"""What shrinking needs of the memory and the disk."""

from dataclasses import replace
from pathlib import Path

from transformers import PreTrainedModel

from ..calibration.data import default_tokens
from ..calibration.examples import BATCH_TOKENS
from ..files import check_room
from ..models.weights import count_values, read_block
from ..pipeline import memory
from ..runtime.block import Block
from .options import Options
from .survey import SURVEY_BATCHES

UNEVENNESS = 1.75  # About the largest share that a layer keeps, over the mean share.
GPU_PIECE = 8192  # The tokens whose neurons the engine measures at once there.


def routing_bytes(block: Block, share: float) -> int:
    """On a GPU: each token's rows for its experts, as the engine measures the teacher's block, and
    with their gradients as it trains a student of that share of the neurons."""
    if block.router is None:
        return 0
    d, top_k, widths = block.form.d, block.form.top_k, block.widths()[1:]
    batch = 512 * min(max(len(widths) // top_k // 2, 1), 8)
    measuring = GPU_PIECE * (d + 3 * max(widths))
    training = 2 * batch * (2 * d + 3 * share * max(widths))
    return int(4 * top_k * (measuring + training))


def plan_shrinking(
    model: PreTrainedModel,
    options: Options,
    hardware: memory.Hardware,
    out: Path,
    stored_itemsize: int = 4,
) -> memory.MemoryPlan:
    """The model is a skeleton."""
    config = model.config.get_text_config()
    blocks = [read_block(model, index) for index in options.chosen_layers(model.config)]
    keep, width = options.keep or 1, config.hidden_size
    tokens = options.tokens or default_tokens(model)
    in_blocks = sum(map(count_values, blocks))
    students = int(4 * keep * in_blocks)
    grams = max(8 * sum(w * w for w in block.widths()) for block in blocks)
    largest_share = keep if options.portable else min(UNEVENNESS * keep, 1)
    # Weights, gradients, two moments, the start, and the best of the mixes so far.
    fitting = grams + int(24 * largest_share * max(map(count_values, blocks)))
    # The engine reads the teacher's block in fp32.
    engine = 0 if hardware.itemsize == 4 else 4 * max(map(count_values, blocks))
    if hardware.gpu is not None:
        engine += max(routing_bytes(block, largest_share) for block in blocks)
    logits = memory.logits_bytes(model, None)
    largest = max(fitting + engine, logits)
    surveys = 4 * width * width * len(blocks)
    stages = memory.BATCH_BYTES + surveys + largest

    def needs(on_disk: bool) -> memory.Needs:
        weights = hardware.itemsize * memory.values_held(model, on_disk)
        working = stages + (0 if on_disk else students * hardware.itemsize // 4)
        writing = memory.writing_bytes(model, tokens, on_disk)
        return memory.Needs(weights, working, writing, largest - max(fitting, logits))

    plan = memory.plan_memory(needs, hardware)
    surveyed = min(tokens, SURVEY_BATCHES * BATCH_TOKENS) * (config.num_hidden_layers + 3)
    activations = 4 * width * max(4 * tokens, surveyed)
    output = stored_itemsize * (memory.count_parameters(model) - int((1 - keep) * in_blocks))
    copies = (3 if options.max_kl else 1) * (2 if plan.on_disk else 1)  # Kept, and set aside.
    files = output + copies * students + surveys
    spilled = activations if activations > plan.activations else 0
    check_room(out, files + spilled, "the job", "Free some, or choose fewer --tokens")
    held = needs(plan.on_disk)
    fitting_peak = (
        memory.RUNTIME_BYTES + held.weights + held.working + min(activations, plan.activations)
    )
    return replace(plan, peak=max(plan.peak, fitting_peak), disk=files + spilled)
