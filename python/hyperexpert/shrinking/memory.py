"""What shrinking needs of the memory and the disk."""

from dataclasses import replace
from pathlib import Path

from transformers import PreTrainedModel

from ..calibration.data import default_tokens
from ..calibration.examples import BATCH_TOKENS
from ..files import check_room
from ..models.weights import count_values, read_block
from ..pipeline import memory
from .options import Options
from .survey import SURVEY_BATCHES

UNEVENNESS = 1.75  # About the largest share that a layer keeps, over the mean share.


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
    surveys = 4 * width * width * len(blocks)
    stages = memory.BATCH_BYTES + surveys + max(fitting, memory.logits_bytes(model, None))

    def needs(on_disk: bool) -> memory.Needs:
        weights = hardware.itemsize * memory.values_held(model, on_disk)
        working = stages + (0 if on_disk else students * hardware.itemsize // 4)
        return memory.Needs(weights, working, memory.writing_bytes(model, tokens, on_disk))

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
