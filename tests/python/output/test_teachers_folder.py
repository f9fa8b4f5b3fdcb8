"""The output is the teacher's folder but for its blocks."""

import random

import pytest
import torch
import transformers as hf
from commands import QUICK, contents, force_to_disk, shrink, teacher_in
from hyperexpert.cli import run as cli_run
from hyperexpert.models.running import running
from published import config_in, edit_config, save_published, tensors_in
from tiny import CONFIGS, save_teacher, tiny_model
from torch.testing import assert_close

WIDTHS = ("intermediate_size", "n_inner", "block_ff_dim", "block_auto_adjust_ff_dim")
OURS = ("auto_map", "transformers_weights", "hyperexpert")


def changed_keys(old, new):
    keys = {key for key in old.keys() | new.keys() if old.get(key) != new.get(key)}
    inner = changed_keys(old["text_config"], new["text_config"]) if "text_config" in old else set()
    return (keys | inner) - {"text_config"}


def measured_logits(monkeypatch, ids):
    """A list that gets the logits of each model as it is about to be written."""
    found, write = [], cli_run.write_folder

    def spy(model, *others):
        with running(model, stock=True):
            found.append(model(ids).logits)
        write(model, *others)

    monkeypatch.setattr(cli_run, "write_folder", spy)
    return found


@pytest.mark.parametrize("name", CONFIGS)
def test_the_folder_is_the_model_measured_and_loses_nothing(name, ids, tmp_path, monkeypatch):
    pick, teacher, out = random.Random(name), tmp_path / "teacher", tmp_path / "out"
    flags = pick.choice([["--portable"], ["--portable"], ["--layers", pick.randrange(3)], []])
    if pick.random() < 0.4:
        force_to_disk(monkeypatch)
    measured = measured_logits(monkeypatch, ids)
    dtype = pick.choice([torch.float32, torch.bfloat16, torch.bfloat16, torch.float16])
    shrink(teacher_in(teacher, name, dtype=dtype), out, *QUICK, "--keep", 0.6, *flags)

    portable = "--portable" in flags
    model = hf.AutoModelForCausalLM.from_pretrained(out, trust_remote_code=not portable)
    assert model.dtype == dtype
    with running(model, stock=True):
        assert_close([model(ids).logits], measured, rtol=1e-4, atol=1e-4)
    assert model.num_parameters() < tiny_model(name).num_parameters()
    given, written = ({str(k): v for k, v in contents(f).items()} for f in (teacher, out))
    assert written.pop("teacher_README.md") == given.pop("README.md")
    kept = {
        k: v for k, v in given.items() if not k.startswith(("model", "config.", "original", "."))
    }
    assert {name: written.get(name) for name in kept} == kept
    assert not any(name.startswith(("original", ".")) for name in written)
    assert "---\nlibrary_name" in (card := written["README.md"].decode())
    assert "\nlicense: other\nlicense_name: own\ntags" in card
    assert ("does not do that for GPT-2" in card) == (portable and name == "gpt2")
    changed = changed_keys(config_in(teacher), config_in(out))
    allowed = (*(WIDTHS if portable else OURS), "num_mtp_layers", "num_nextn_predict_layers")
    assert changed and all(key.endswith(allowed) for key in changed), changed
    if portable:
        assert tensors_in(out).keys() == tensors_in(teacher).keys()


def test_a_multimodal_teacher_keeps_its_tower(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4, "model_type": "pixtral"}
    config = hf.Mistral3Config(vision_config=vision, text_config=CONFIGS["ministral3"]())
    teacher = tmp_path / "teacher"
    save_teacher(hf.Mistral3ForConditionalGeneration(config), teacher, save_published)
    shrink(str(teacher), tmp_path / "out", *QUICK, "--portable")
    ours, theirs = tensors_in(tmp_path / "out"), tensors_in(teacher)
    assert ours.keys() == theirs.keys()
    tower = [name for name in theirs if "vision" in name]
    assert tower and all(torch.equal(ours[name], theirs[name]) for name in tower)


@pytest.mark.parametrize("has_file", [False, True])
def test_what_names_something_that_is_not_there_is_corrected(tmp_path, has_file):
    teacher = teacher_in(tmp_path / "teacher", "phi3")
    auto_map = {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}
    edit_config(tmp_path / "teacher", auto_map=auto_map, num_nextn_predict_layers=1)
    if has_file:
        (tmp_path / "teacher/modeling_phi3.py").write_text("raise SystemExit")
    shrink(teacher, tmp_path / "out", *QUICK, "--portable")
    assert config_in(tmp_path / "out").get("auto_map") == (auto_map if has_file else None)
    assert (tmp_path / "out/modeling_phi3.py").exists() == has_file
    assert config_in(tmp_path / "out")["num_nextn_predict_layers"] == 0
