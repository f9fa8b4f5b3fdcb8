"""Long prompts take neither more memory than is allowed, nor the time of the short ones."""

import json

import torch
import transformers as hf
from commands import shrink
from hyperexpert.calibration import kv_caches
from hyperexpert.calibration.examples import Batch, Example
from hyperexpert.calibration.sampling import Continuations, Style
from hyperexpert.calibration.writing import Writer
from hyperexpert.healing.divergence import Divergence
from hyperexpert.pipeline import memory
from hyperexpert.pipeline.workspace import Workspace
from tiny import LLAMA, save_teacher


def long_model(seed=0):
    torch.manual_seed(seed)
    return hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA | {"max_position_embeddings": 1024})).eval()


def test_one_long_prompt_is_not_read_a_token_at_a_time(tokenizer, monkeypatch):
    prompts = [[2, 4 + number, 5] for number in range(20)] + [[2, *[6, 7, 8] * 200]]
    model, read, reads = long_model(), Continuations._read, []
    monkeypatch.setattr(Continuations, "_read", lambda *a, **k: reads.append(1) or read(*a, **k))
    found = Writer(model, tokenizer, 0, Workspace()).continued("a", prompts, Style(1024, 3))
    assert len(reads) <= 10
    for prompt, example in zip(prompts[-2:], found[-2:], strict=True):
        wanted = model.generate(torch.tensor([prompt]), max_new_tokens=3, do_sample=False)
        assert example.ids == wanted[0].tolist()


def test_the_copies_of_a_long_beginning_stay_within_the_memory(tmp_path, monkeypatch):
    room, model, held = 2 << 20, long_model(), {"ReservedLayer": [], "_PrefixLayer": []}
    prompts = ["abc " * 100 + a + b for a in "abcdefgh" for b in "ijklmnop"]
    (tmp_path / "a.json").write_text(json.dumps(prompts))
    for name, sizes in held.items():
        real = getattr(kv_caches, name).update

        def update(*given, real=real, sizes=sizes):
            keys, values = real(*given)
            sizes.append(len(keys) * keys.shape[2])
            return keys, values

        monkeypatch.setattr(getattr(kv_caches, name), "update", update)
    monkeypatch.setattr(memory, "writing_room", lambda *_: room, raising=False)
    flags = "--prompts", tmp_path / "a.json", "--answer-tokens", 2, "--tokens", 256, "--heal", 0
    shrink(save_teacher(model, tmp_path / "teacher"), tmp_path / "out", *flags, "--passes", 0)
    assert room / 2 < kv_caches.kv_bytes(model, max(held["ReservedLayer"])) <= room
    assert 4096 < max(held["_PrefixLayer"]) <= 8192


def test_batches_that_share_the_students_prefix_give_the_gradient_of_whole_examples():
    student, teacher = long_model(), long_model(1).requires_grad_(False)

    def gradients(shared):
        examples = [Example([2, 4, 5, 6, 7 + n, 9, 10], 5, shared) for n in range(4)]
        student.zero_grad()
        Divergence(student, teacher).add_gradient(Batch(examples[:2]), Batch(examples[2:]))
        return [parameter.grad for parameter in student.model.layers.parameters()]

    torch.testing.assert_close(gradients(4), gradients(0), rtol=1e-4, atol=1e-5)
