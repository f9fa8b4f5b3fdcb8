"""hx::Decoder's adapters beside peft's."""

import json
import shutil

import peft
import pytest
import torch
import transformers as hf
from decoder_runs import IDS, MODELS, needs_programs, random_model, run, saved
from hyperexpert import load_folder
from hyperexpert.prompts.tuning import TuningExamples
from safetensors.torch import load_file, save_file
from tiny import ROOT, tiny_model
from torch.nn.functional import cross_entropy

pytestmark = needs_programs

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
DENSE = ["gate_proj", "up_proj", "down_proj"]
WEIGHTS = "adapter_model.safetensors"
FAMILIES = [name for name in MODELS if name not in ("llama3", "yarn")] + ["ministral"]


def base_model(name):
    return random_model(name) if name in MODELS else tiny_model(name)


def with_adapter(name, folder, **options):
    """B is not zero, so every matrix matters from the first step."""
    model = base_model(name)
    dense = [f"layers.1.mlp.{part}" for part in DENSE] if name == "qwen3-moe" else DENSE
    targets = ATTENTION + ([] if name in ("granitemoe", "mixtral") else dense)
    config = {"r": 3, "lora_alpha": 5, "init_lora_weights": False, "target_modules": targets}
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **config | options))
    model.save_pretrained(folder)
    return model.eval()


def write_examples(path):
    """Their ids, and where each one's answer begins. They fill three rows."""
    draws = torch.Generator().manual_seed(2)
    shapes = [(21, 9), (7, 1), (12, 11), (30, 14), (3, 1)]
    chats = [(torch.randint(4, 40, (size,), generator=draws), at) for size, at in shapes]
    examples = TuningExamples()
    for ids, at in chats:
        examples.add(ids.tolist(), [-100] * at + ids[at:].tolist())
    examples.save(path)
    return chats


def assert_close(found, expected, tolerance=1e-4):
    assert (found - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("name", FAMILIES)
def test_ten_steps_on_packed_examples_are_pefts_and_adapters_pass_both_ways(name, tmp_path):
    folder, out = saved(base_model(name), tmp_path), tmp_path / "out"
    model = with_adapter(name, tmp_path / "first", use_rslora=name == "qwen2")
    chats = write_examples(tmp_path / "examples")
    found = run("lora_probe", folder, tmp_path / "first", tmp_path / "examples", out).split()

    optimizer = torch.optim.AdamW(
        [p for p in model.parameters() if p.requires_grad], 1e-3, eps=1e-6
    )
    losses = []
    for _ in range(10):
        optimizer.zero_grad()
        logits = torch.cat([model(input_ids=ids[None]).logits[0, at - 1 : -1] for ids, at in chats])
        loss = cross_entropy(logits, torch.cat([ids[at:] for ids, at in chats]))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert list(map(float, found)) == pytest.approx(losses, abs=1e-4)
    assert losses[-1] < losses[0] - 0.01

    ours, theirs = load_file(out / "adapter" / WEIGHTS), peft.get_peft_model_state_dict(model)
    assert ours.keys() == {key for key in theirs if "vision_tower" not in key}
    for key, tensor in ours.items():
        assert_close(tensor, theirs[key])
    expected = model(input_ids=IDS).logits
    assert_close(
        peft.PeftModel.from_pretrained(base_model(name), out / "adapter")(input_ids=IDS).logits,
        expected,
    )
    assert_close(
        hf.AutoModelForCausalLM.from_pretrained(out / "merged")(input_ids=IDS).logits, expected
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"layers_to_transform": [1], "lora_dropout": 0.1}),
        ("qwen3-moe", {"target_modules": ["layers.1.mlp.down_proj"]}),
    ],
)
def test_an_adapter_beside_the_weights_is_loaded(name, options, tmp_path):
    folder, out = saved(base_model(name), tmp_path), tmp_path / "out"
    expected = with_adapter(name, folder, **options)(IDS).logits
    run("lora_probe", folder, out)
    assert not (out / "merged/adapter_config.json").exists()
    assert_close(hf.AutoModelForCausalLM.from_pretrained(out / "merged")(IDS).logits, expected)
    assert_close(
        peft.PeftModel.from_pretrained(base_model(name), out / "adapter")(IDS).logits, expected
    )


def test_a_shrunk_folders_adapters_pass_both_ways(tmp_path):
    folder, out = (
        shutil.copytree(ROOT / "tests/fixtures/folder_0.1", tmp_path / "shrunk"),
        tmp_path / "out",
    )
    model, base = (load_folder(folder).float() for _ in range(2))
    dense = [name for name, _ in model.named_modules() if name.endswith("base.down_proj")]
    assert dense
    config = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=["q_proj", *dense])
    model = peft.get_peft_model(model, config)
    model.save_pretrained(folder)
    run("lora_probe", folder, out)
    expected = model(IDS).logits
    assert_close(load_folder(out / "merged")(IDS).logits, expected)
    assert_close(peft.PeftModel.from_pretrained(base, out / "adapter")(IDS).logits, expected)


def test_what_is_not_implemented_is_refused_by_name(tmp_path):
    folder = saved(base_model("llama"), tmp_path)
    with_adapter("llama", folder)
    path = folder / "adapter_config.json"
    config = json.loads(path.read_text())
    refused = {"use_dora": True, "bias": "all", "modules_to_save": ["lm_head"], "peft_type": "IA3"}
    refused |= {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"q_proj": 2}, "lora_bias": True}
    refused |= {"init_lora_weights": "pissa", "task_type": "SEQ_CLS", "a_later_option": 1}
    for key, value in refused.items():
        path.write_text(json.dumps(config | {key: value}))
        run("lora_probe", folder, tmp_path / "out", error=["adapter_config.json", key])
    path.write_text(json.dumps(config | {"r": 4}))
    run("lora_probe", folder, tmp_path / "out", error=["q_proj.lora_", "the config's r need ["])
    path.write_text(json.dumps(config))
    head = {"base_model.model.lm_head.lora_A.weight": torch.ones(3, 16)}
    save_file(load_file(folder / WEIGHTS) | head, folder / WEIGHTS)
    run("lora_probe", folder, tmp_path / "out", error=["lm_head.lora_A"])
    assert not (tmp_path / "out").exists()
