"""A model whose layers stay on disk gives what it gives in memory, a layer at a time."""

import json
import weakref

import pytest
import torch
from commands import force_to_disk
from hyperexpert.cli.main import main
from hyperexpert.models.fingerprint import fingerprint
from hyperexpert.models.loading import load_model
from hyperexpert.models.offloading import loaded
from hyperexpert.models.running import running
from hyperexpert.pipeline import memory
from hyperexpert.pipeline.memory import Hardware
from hyperexpert.runtime.families import decoder_layers
from hyperexpert.shrinking.memory import plan_shrinking
from hyperexpert.shrinking.options import Options
from published import tensors_in
from safetensors.torch import save_file
from tiny import LAYERS, read_cache, save_teacher, tiny_model
from transformers import AutoModelForCausalLM, GraniteMoeConfig, Qwen3MoeConfig


def teacher_in(folder, name):
    return save_teacher(tiny_model(name).to(torch.bfloat16), folder / "teacher")


def layers_in_memory(model):
    return [any(not p.is_meta for p in layer.parameters()) for layer in decoder_layers(model)]


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("gpt2", "--keep 0.5"),
        ("llama", "--keep 0.5 --layers 1"),
        ("mixtral", "--keep 0.5"),  # transformers stacks its experts as it loads them.
        ("deepseek-v3", "--keep 0.7 --portable"),
    ],
)
def test_shrinking_gives_the_same_weights(name, flags, tmp_path, monkeypatch):
    teacher, whole, streamed = teacher_in(tmp_path, name), tmp_path / "whole", tmp_path / "streamed"
    command = ["shrink", teacher, "--tokens", "256", *flags.split(), "--out"]
    main([*command, str(whole)])
    force_to_disk(monkeypatch)
    main([*command, str(streamed)])
    assert len(list(streamed.glob("*.safetensors"))) == LAYERS + 1
    assert not list(streamed.glob(".*"))
    torch.testing.assert_close(tensors_in(streamed), tensors_in(whole), rtol=0, atol=0)
    assert (streamed / "config.json").read_text() == (whole / "config.json").read_text()
    ours, theirs = (load_model(folder).state_dict() for folder in (streamed, whole))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_evaluating_gives_the_same_figures(tmp_path, text, monkeypatch, capsys):
    teacher, out = teacher_in(tmp_path, "granitemoe"), str(tmp_path / "out")
    main(["shrink", teacher, "--tokens", "256", "--keep", "0.5", "--out", out])
    monkeypatch.setattr("hyperexpert.evaluation.comparison.BASELINE_TOKENS", 256)

    def rows():
        capsys.readouterr()
        flags = ["--text", str(text), "--tokens", "64", "--baselines", "--max-memory", "1GiB"]
        main(["evaluate", out, "--teacher", teacher, "--json", *flags])
        found = json.loads(capsys.readouterr().out)
        return [(row["name"], row["kl"], row["bytes"]) for row in (found, *found["baselines"])]

    whole = rows()
    force_to_disk(monkeypatch)
    assert rows() == whole


def test_capturing_gives_the_same_cache(teacher_flags, tmp_path):
    for name, flags in {"whole": [], "streamed": ["--stream"]}.items():
        main(["capture", *teacher_flags, "--layers", "1", "--out", str(tmp_path / name), *flags])
    ours, theirs = (read_cache(tmp_path / name / "layer_1") for name in ("streamed", "whole"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["gemma4-multimodal", "gpt-oss", "qwen3-moe"])
def test_a_whole_model_runs_one_layer_at_a_time(name, tmp_path, ids):
    teacher = teacher_in(tmp_path, name)
    whole, model = load_model(teacher), load_model(teacher, offload=tmp_path / "weights")
    assert fingerprint(model) == fingerprint(whole)
    counts = []
    for layer in decoder_layers(model):
        layer.register_forward_hook(lambda *_: counts.append(sum(layers_in_memory(model))))
    with running(whole), running(model):
        assert torch.equal(model(ids).logits, whole(ids).logits)
        ours, theirs = (m.generate(ids, max_new_tokens=3, do_sample=False) for m in (model, whole))
        assert torch.equal(ours, theirs)
        assert set(counts) == {1}
        with loaded(decoder_layers(model)[1]):
            assert layers_in_memory(model) == [False, True, False]
            assert {p.dtype for p in decoder_layers(model)[1].parameters()} == {torch.float32}
            storages = [
                weakref.ref(p.untyped_storage()) for p in decoder_layers(model)[1].parameters()
            ]
        assert not any(layers_in_memory(model))
        assert all(storage() is None for storage in storages)


@pytest.mark.parametrize(("rows", "message"), [(None, "lacks 1 of"), (1, r"up_proj.*\[1, 16\]")])
def test_a_damaged_checkpoint_is_refused(rows, message, tmp_path):
    teacher, name = teacher_in(tmp_path, "llama"), "model.layers.1.mlp.up_proj.weight"
    tensors = {n: t.clone() for n, t in tensors_in(tmp_path / "teacher").items()}
    weight = tensors.pop(name)
    save_file(tensors | ({name: weight[:rows]} if rows else {}), f"{teacher}/model.safetensors")
    with pytest.raises(ValueError, match=message):
        fingerprint(load_model(teacher, offload=tmp_path / "weights"))


def test_layers_stay_on_disk_only_if_they_have_to(tmp_path, monkeypatch):
    monkeypatch.setattr("hyperexpert._engine.total_memory", lambda: 16 << 30)
    monkeypatch.setattr("hyperexpert.shrinking.memory.check_room", lambda *_: None)
    sizes = {"hidden_size": 1024, "intermediate_size": 512, "vocab_size": 49155}
    counts = {"num_hidden_layers": 24, "num_attention_heads": 16, "num_key_value_heads": 8}
    config = GraniteMoeConfig(**sizes, **counts, num_local_experts=32, tie_word_embeddings=True)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    assert not plan_shrinking(model, Options(0.33), Hardware(4), tmp_path).on_disk
    assert plan_shrinking(model, Options(0.33), Hardware(4, 2 << 30), tmp_path).on_disk
    assert plan_shrinking(
        model, Options(0.5, portable=True), Hardware(4, 2 << 30), tmp_path
    ).on_disk
    with pytest.raises(ValueError, match="with one layer held at a time"):
        plan_shrinking(model, Options(0.33), Hardware(4, 1 << 30), tmp_path)


def test_a_gpu_that_cannot_hold_teacher_and_students_gets_a_layer_at_a_time(tmp_path, monkeypatch):
    """Qwen3-30B-A3B's shapes in a sixth of its depth."""
    monkeypatch.setattr("hyperexpert._engine.total_memory", lambda: 16 << 30)
    monkeypatch.setattr("hyperexpert.shrinking.memory.check_room", lambda *_: None)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(Qwen3MoeConfig(num_hidden_layers=8))

    def plan(gigabytes):
        return plan_shrinking(model, Options(0.5), Hardware(2, gpu=gigabytes * 10**9), tmp_path)

    assert not plan(80).on_disk  # And the host is not asked to hold the students.
    assert plan(24).on_disk
    with pytest.raises(ValueError, match="of the GPU's memory with one layer held at a time"):
        plan(8)


def test_a_gpus_plan_counts_the_fp32_block_and_the_experts_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("hyperexpert._engine.total_memory", lambda: 64 << 30)
    monkeypatch.setattr("hyperexpert.shrinking.memory.check_room", lambda *_: None)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(Qwen3MoeConfig(num_hidden_layers=1))
    options, gpu = Options(0.5, tokens=4096, portable=True), 64 << 30

    def working(itemsize, gpu=None):
        """All but the weights, the students and the hidden states."""
        seen = []
        with monkeypatch.context() as patch:
            patch.setattr(memory, "Needs", lambda *parts: seen.append(parts[1]) or needs(*parts))
            plan_shrinking(model, options, Hardware(itemsize, gpu=gpu), tmp_path)
        return seen[0] - itemsize * block // 2

    needs, block = memory.Needs, 128 * 3 * 768 * 2048
    assert working(2, gpu) - working(4, gpu) == pytest.approx(4 * block, rel=0.01)
    rows = 8 * (8192 * (2048 + 3 * 768) + 2 * 4096 * (2 * 2048 + 3 * 384))
    assert working(4, gpu) - working(4) == 4 * rows


def test_an_offloaded_layer_is_read_onto_the_device_that_it_runs_on(tmp_path):
    """The meta device stands in for a GPU."""
    model = load_model(teacher_in(tmp_path, "llama"), offload=tmp_path / "weights")
    layer = decoder_layers(model)[0]
    for parameter in layer.parameters():
        parameter.place = torch.device("meta")
    with loaded(layer):
        assert {(type(p), p.device.type) for p in layer.parameters()} == {
            (torch.nn.Parameter, "meta")
        }
