"""The teacher's own text: what it writes, the memory for that, and resuming."""

import pytest
import torch
from hyperexpert import corpus
from hyperexpert.progress import Progress
from hyperexpert.running import running
from hyperexpert.sampling import continuations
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
    assert corpus.kv_bytes(model, 4) == sum(x.keys.nbytes + x.values.nbytes for x in cache.layers)


def test_written_text_is_kept_whatever_the_memory_for_batches(tokenizer, monkeypatch):
    kept, model = {}, tiny_model("llama")

    def remember(name, make):
        if name not in kept:
            kept[name] = make()
        return kept[name]

    def written(at_once):
        monkeypatch.setattr(corpus, "MOST_SEQUENCES", at_once)
        writer = corpus.Writer(model, tokenizer, 0, Progress(quiet=True), remember)
        return [windows.tolist() for windows in writer.write(8 * CONTEXT, 0)]

    first = written(2)
    assert written(8) == first
    del kept["plain"]  # As if killed before the end.
    resumed = written(8)
    kept.clear()
    assert resumed == written(8) != first
