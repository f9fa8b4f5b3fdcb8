"""Teachers whose shards are larger than the memory, and those that only the hub's cache has."""

import json
import shutil

import pytest
import torch
from commands import QUICK, shrink, teacher_in
from huggingface_hub import constants, errors
from hyperexpert.cli.main import main
from hyperexpert.models import source
from hyperexpert.models.loading import load_model
from hyperexpert.pipeline.memory import Hardware
from hyperexpert.shrinking.memory import plan_shrinking
from hyperexpert.shrinking.options import Options
from tiny import read_cache, save_teacher, tiny_model
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

TERABYTES = 1 << 42  # Linux refuses to map so much, unless it is set to promise any amount.


def with_a_huge_shard(folder):
    """The file gains a tensor that no model reads, as a hole that takes no disk."""
    stored = (path := folder / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(stored[:8], "little")
    size = len(stored) - end
    hole = {"dtype": "U8", "shape": [TERABYTES], "data_offsets": [size, size + TERABYTES]}
    header = json.dumps(json.loads(stored[8:end]) | {"unused": hole}).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header + stored[end:])
        try:
            file.truncate(file.tell() + TERABYTES)
        except OSError:
            pytest.skip("the file system has no such holes")
    return path


@pytest.mark.parametrize("name", ["gemma4-multimodal", "mixtral"])
def test_a_shard_larger_than_the_memory_is_read_by_ranges(name, text, tmp_path):
    teacher = save_teacher(tiny_model(name), tmp_path / "teacher")
    flags = ["capture", "--model", teacher, "--text", str(text), "--layers", "1", "--out"]
    main([*flags, str(tmp_path / "whole")])
    shard = with_a_huge_shard(tmp_path / "teacher")
    try:
        main([*flags, str(tmp_path / "streamed"), "--stream"])
        with pytest.raises(ValueError, match=r"has a shard of 4,398\.05 GB.* must be offloaded"):
            load_model(teacher)
    finally:
        shard.unlink()
    caches = (read_cache(tmp_path / name / "layer_1") for name in ("streamed", "whole"))
    torch.testing.assert_close(*caches, rtol=0, atol=0)


@pytest.mark.parametrize(("name", "is_copied"), [("gemma4-multimodal", False), ("mixtral", True)])
def test_offloading_copies_only_what_it_must_and_keeps_the_stops(name, is_copied, tmp_path):
    teacher = save_teacher(tiny_model(name).bfloat16(), tmp_path / "teacher")
    (tmp_path / "teacher/generation_config.json").write_text('{"eos_token_id": [1, 5]}')
    config = json.loads((tmp_path / "teacher/config.json").read_text())
    (tmp_path / "teacher/config.json").write_text(json.dumps(config | {"dtype": None}))
    model = load_model(teacher, offload=tmp_path / "weights")
    assert (model.generation_config.eos_token_id, model.dtype) == ([1, 5], torch.bfloat16)
    assert any((tmp_path / "weights").iterdir()) == is_copied


def test_one_layer_of_a_large_model_asks_for_little_more_disk_than_the_output(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("hyperexpert._engine.total_memory", lambda: 24 << 30)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(Qwen3MoeConfig(num_hidden_layers=48))
    output = 2 * model.num_parameters()
    monkeypatch.setattr("hyperexpert.files.free_bytes", lambda _: 1.2 * output)
    plan = plan_shrinking(model, Options(0.33, layers=[0]), Hardware(4), tmp_path, 2)
    assert plan.on_disk and plan.disk > output


def test_offline_the_files_that_transformers_fetched_are_enough(tmp_path, monkeypatch, capsys):
    commit, repository = "c0ffee" * 6 + "0123", tmp_path / "hub/models--some--model"
    snapshot = shutil.copytree(teacher_in(tmp_path / "teacher"), repository / "snapshots" / commit)
    (snapshot / "README.md").unlink()
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)

    def incomplete(*_, **__):  # As where the cache knows of a file that it lacks.
        raise errors.LocalEntryNotFoundError("the cached snapshot lacks README.md")

    monkeypatch.setattr(source, "snapshot_download", incomplete)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    shrink("some/model", tmp_path / "out", *QUICK)
    assert "that are not in its cache" in capsys.readouterr().err
    assert json.loads((tmp_path / "out/shrink.json").read_text())["commit"] == commit
