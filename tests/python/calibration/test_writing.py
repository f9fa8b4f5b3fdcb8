"""The teacher's own text: what it writes, the memory for that, and resuming."""

import pytest
import torch
from hyperexpert.calibration import writing
from hyperexpert.calibration.sampling import continuations
from hyperexpert.models.running import running
from hyperexpert.pipeline.progress import Progress
from hyperexpert.pipeline.workspace import Workspace
from tiny import CONFIGS, CONTEXT, tiny_model

SYSTEM_PROMPT = [2, 11, 6, 20, 13, 17, 4, 30, 9, 25, 12]  # Longer than the sliding windows.


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("start", [[2], SYSTEM_PROMPT])
@torch.no_grad()
def test_cold_samples_are_the_likeliest_tokens_of_a_plain_pass(name, start):
    model, openings = tiny_model(name), [[*start, 5], [*start, 9, 7, 8]]
    with running(model):
        ids = continuations(model, openings, CONTEXT, torch.full((2,), 1e-6), [], torch.Generator())
    for row, likeliest, opening in zip(ids, model(ids).logits.argmax(-1), openings, strict=True):
        assert row.tolist() == opening + likeliest[len(opening) - 1 : -1].tolist()


@pytest.mark.parametrize("ends", [([], []), ([], [5]), ([5, 6], [7, 6])])
def test_a_start_that_all_openings_share_is_read_once(ends):
    model, read = tiny_model("llama"), []
    model.register_forward_pre_hook(lambda _, given: read.append(given[0].numel()))
    openings, once = [SYSTEM_PROMPT + end for end in ends], len(SYSTEM_PROMPT) - 1
    continuations(model, openings, CONTEXT, torch.ones(2), [], torch.Generator())
    assert sum(read) == once + 2 * (CONTEXT - 1 - once)


@pytest.mark.parametrize("name", ["gemma4", "gemma4-multimodal", "gpt2", "llama"])
def test_the_size_of_keys_and_values_is_that_of_the_models_cache(name):
    model = tiny_model(name)
    cache = model(torch.tensor([[2, 5, 6, 7]]), use_cache=True).past_key_values
    assert writing.kv_bytes(model, 4) == sum(x.keys.nbytes + x.values.nbytes for x in cache.layers)


def test_written_text_is_kept_whatever_the_memory_for_batches(tokenizer, tmp_path, monkeypatch):
    model = tiny_model("llama")

    def written(at_once, checkpoints=tmp_path):
        monkeypatch.setattr(writing, "MOST_SEQUENCES", at_once)
        space = Workspace(Progress(quiet=True), checkpoints=checkpoints)
        writer = writing.Writer(model, tokenizer, 0, space)
        return [windows.tolist() for windows in writer.write(8 * CONTEXT, 0)]

    first = written(2)
    assert written(8) == first
    (tmp_path / "plain.safetensors").unlink()  # As if killed before the end.
    assert written(8) == written(8, checkpoints=None) != first


@pytest.mark.parametrize("context", [CONTEXT, 1024])
def test_a_long_system_prompt_leaves_room_for_the_chat(tokenizer, context, monkeypatch):
    template = "<bos>" + "abcde " * 43 + "{{ messages[0].content | lower }}<eos>"
    monkeypatch.setattr(tokenizer, "chat_template", template)
    model = tiny_model("llama")
    model.config.max_position_embeddings = context
    chats = writing.Writer(model, tokenizer, 0, Workspace()).write(0, 4 * min(context, 192))[-1]
    assert len(chats.unique(dim=0)) == 4
    assert (chats != chats[0]).any(0).sum() > min(context, 200) // 3
