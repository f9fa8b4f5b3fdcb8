"""hx::Decoder against transformers, through tests/programs/decoder_probe.cpp."""

import json
from pathlib import Path

import pytest
import torch
import transformers as hf
from decoder_runs import GROUPED, IDS, MODELS, VISION, needs_programs, random_model, run, saved
from hyperexpert import load_folder
from safetensors.torch import load_file, save_file
from tiny import CONFIGS, block_norm, save_teacher

pytestmark = needs_programs
RATE = 1024  # The probe's. At a small one, the weights' rounding would hide the gradients.
TARGETS = IDS.roll(-1, 1).masked_fill(IDS % 7 == 1, -100)


def probe(folder, *change, error=None):
    """The results, and the folder that holds the two saved models."""
    out = folder.with_name(folder.name + " out")
    save_file({"ids": IDS, "targets": TARGETS}, folder.parent / "inputs.safetensors")
    run("decoder_probe", folder, folder.parent / "inputs.safetensors", out, *change, error=error)
    return None if error else (load_file(out / "results.safetensors"), out)


def edit_config(folder, without=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(
        json.dumps({key: value for key, value in config.items() if key not in without})
    )


def distance(actual, expected):
    return float((actual - expected).detach().norm() / expected.detach().norm())


def assert_logits(model, results):
    for name in ("logits", "taped_logits"):
        assert distance(results[name], model(IDS).logits) < 1e-5
    # The median token's, since rounding may send one to another expert.
    exact = results["logits"]
    errors = (results["int8_logits"] - exact).norm(dim=-1) / exact.norm(dim=-1)
    assert 1e-4 < errors.median() < 3e-2


@pytest.mark.parametrize("name", MODELS)
def test_a_family_computes_what_transformers_does(name, tmp_path):
    model = random_model(name)
    results, out = probe(saved(model, tmp_path))
    assert_logits(model, results)

    layer, seen = model.get_decoder().layers[1], {}
    with (
        block_norm(layer).register_forward_pre_hook(lambda _, inputs: seen.update(x=inputs[0])),
        layer.register_forward_hook(lambda *call: seen.update(y=call[2])),
    ):
        logits = model(IDS).logits
    assert distance(results["x"], seen["x"]) < 1e-5
    assert distance(results["y"] * getattr(layer, "layer_scalar", 1), seen["y"]) < 1e-5

    text = results["text"].long()
    assert len(text) == 32
    assert torch.equal(text[20:], model(text[None]).logits[0, 19:-1].argmax(-1))

    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), TARGETS.flatten())
    assert distance(results["loss"], loss) < 1e-5
    loss.backward()
    after = dict(hf.AutoModelForCausalLM.from_pretrained(out / "after").named_parameters())
    for key, parameter in model.named_parameters():
        if parameter.grad is None:  # Of a vision tower.
            assert torch.equal(after[key], parameter), key
        else:
            assert distance((parameter - after[key]) / RATE, parameter.grad) < 1e-5, key


@pytest.mark.parametrize("name", ["mixtral", "granitemoe", "gemma3-multimodal", "gemma4"])
def test_saving_changes_nothing(name, tmp_path):
    folder = Path(save_teacher(random_model(name), tmp_path / "model"))
    (folder / "pytorch_model.bin").write_text("other weights")
    _, out = probe(folder)
    assert {p.name for p in folder.iterdir()} - {p.name for p in (out / "before").iterdir()} == {
        "pytorch_model.bin"
    }
    for path in (out / "before").iterdir():
        if path.name == "model.safetensors":
            torch.testing.assert_close(
                load_file(path), load_file(folder / path.name), rtol=0, atol=0
            )
        elif path.name == "config.json":
            assert json.loads(path.read_text()) == json.loads((folder / path.name).read_text())
        else:
            assert path.read_bytes() == (folder / path.name).read_bytes()


@pytest.mark.parametrize("name", ["mixtral", "granitemoe", "qwen3-moe", "gemma3-multimodal"])
def test_shards_with_the_names_of_transformers_5_open(name, tmp_path):
    model = random_model(name).half()
    folder = saved(model, tmp_path, save_original_format=False, max_shard_size="5KB")
    assert (folder / "model.safetensors.index.json").exists()
    results, out = probe(folder)
    for path in (folder, out / "before"):
        assert_logits(hf.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32), results)


@pytest.mark.parametrize(
    ("name", "without", "changes"),
    [
        ("llama", ["rope_parameters", "dtype"], {"rope_theta": 50, "rope_scaling": None}),
        ("llama", ["rope_parameters"], {"rope_scaling": {"type": "linear", "factor": 3.0}}),
        ("llama3", [], {"rope_scaling": {}}),
        ("gemma3", [], {"rope_scaling": {}}),
        ("gemma3", [], {"rope_scaling": {"factor": 2.0}}),
        ("gemma4", [], {"rope_parameters": None}),
        ("qwen2", ["rope_parameters", "layer_types"], {"max_window_layers": 2}),
        (
            "mistral",
            [],
            {"head_dim": 8, "layer_types": ["full_attention", *["sliding_attention"] * 2]},
        ),
        ("qwen2", ["layer_types"], {"use_sliding_window": False}),
        ("qwen3-moe", ["num_local_experts"], {"num_experts": 4, "norm_topk_prob": False}),
        (
            "gemma3",
            ["rope_parameters", "layer_types", "tie_word_embeddings", "rms_norm_eps"],
            {
                "rope_local_base_freq": 30.0,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
                "sliding_window_pattern": 3,
            },
        ),
        (
            "gemma4",
            ["per_layer_config", "rope_parameters"],
            {"global_head_dim": 16, "num_global_key_value_heads": 2},
        ),
    ],
)
def test_older_configs_open(name, without, changes, tmp_path):
    folder = saved(random_model(name), tmp_path)
    edit_config(folder, without, **changes)
    assert_logits(hf.AutoModelForCausalLM.from_pretrained(folder), probe(folder)[0])


@pytest.mark.parametrize("change", ["halved", "expert"])
@pytest.mark.parametrize("name", ["llama", "granitemoe", "mixtral", "gemma3", "gemma4-multimodal"])
def test_replaced_blocks_go_to_python_and_back(name, change, tmp_path):
    results, out = probe(saved(random_model(name), tmp_path), change)
    model = load_folder(out / "before")
    assert_logits(model, results)
    with pytest.raises(ValueError, match="no stock class can hold it"):
        hf.AutoModelForCausalLM.from_pretrained(out / "before")

    model.save_pretrained(tmp_path / "from python")
    results, out = probe(tmp_path / "from python")
    assert_logits(
        hf.AutoModelForCausalLM.from_pretrained(out / "before", trust_remote_code=True), results
    )
    assert_logits(model, results)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "olmo2"}, ["model_type", "olmo2", "qwen3_moe"]),
        ({"rope_parameters": {"rope_type": "longrope"}}, ["rope_type", "longrope"]),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, ["rope_scaling", "dynamic"]),
        ({"rope_parameters": {"llama_4_scaling_beta": 0.1}}, ["llama_4_scaling_beta"]),
        ({"partial_rotary_factor": 0.5}, ["partial_rotary_factor", "0.5"]),
        ({"quantization_config": {"quant_method": "awq"}}, ["quantization_config", "awq"]),
        ({"attn_logit_softcapping": 50.0}, ["attn_logit_softcapping", "50"]),
        ({"hidden_act": "relu2"}, ["hidden_act", "relu2"]),
        ({"transformers_weights": "other.safetensors"}, ["transformers_weights", "other"]),
        ({"hidden_size": "16"}, ["config.json", "hidden_size", "whole number"]),
        ({"num_key_value_heads": 3}, ["num_key_value_heads", "divide"]),
        ({"intermediate_size": 32}, ["gate_proj", "[24, 16]", "[32, 16]"]),
        ({"num_hidden_layers": 2}, ["no use for", "layers.2"]),
        ({"tie_word_embeddings": False}, ["lm_head.weight", "missing"]),
        ({"hyperexpert": {"format_version": 2}}, ["format_version", "upgrade"]),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(changes, words, tmp_path):
    folder = saved(random_model("llama"), tmp_path)
    edit_config(folder, **changes)
    probe(folder, error=words)


def test_only_a_tape_in_training_meets_dropout_or_jitter(tmp_path):
    model = random_model("mixtral")
    folder = saved(model, tmp_path)
    edit_config(folder, attention_dropout=0.5)
    results, _ = probe(folder)
    assert distance(results["logits"], model(IDS).logits) < 1e-5
    assert distance(results["taped_logits"], results["logits"]) > 0.05
    edit_config(folder, router_jitter_noise=0.1)
    probe(folder, error=["router_jitter_noise", "set_training(false)"])


def test_a_head_of_its_own_is_untied_whatever_the_config_says(tmp_path):
    vision = VISION | {"head_dim": 8}
    config = hf.Mistral3Config(
        text_config=hf.MistralConfig(**GROUPED), vision_config=vision, tie_word_embeddings=False
    )
    torch.manual_seed(0)
    model = hf.Mistral3ForConditionalGeneration(config).eval()
    folder = saved(model, tmp_path)
    edit_config(folder, ["tie_word_embeddings"])
    results, out = probe(folder)
    assert_logits(model, results)
    again = hf.Mistral3ForConditionalGeneration.from_pretrained(out / "before")
    assert again.config.tie_word_embeddings is False
    assert_logits(again, results)


def test_gemma_4s_small_layout_and_quantized_weights_are_refused(tmp_path):
    small = hf.AutoModelForCausalLM.from_config(CONFIGS["gemma4-per-layer-input"]())
    probe(saved(small, tmp_path), error=["hidden_size_per_layer_input"])

    folder = saved(random_model("llama"), tmp_path)
    weights, name = load_file(folder / "model.safetensors"), "model.layers.1.mlp.up_proj.weight"
    save_file(weights | {name: weights[name].to(torch.int8)}, folder / "model.safetensors")
    probe(folder, error=[name, "I8", "quantized"])
