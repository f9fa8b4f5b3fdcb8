"""hx::Decoder against transformers, through tests/programs/decoder_probe.cpp."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
import transformers as hf
from hyperexpert import load_folder
from safetensors.torch import load_file, save_file
from tiny import CONFIGS, LLAMA, ROOT, block_norm, gemma, save_teacher

PROGRAMS = Path(os.environ.get("HYPEREXPERT_EXAMPLES", ROOT / "build/release/examples"))
RATE = 1024  # The probe's. At a small one, the weights' rounding would hide the gradients.
IDS = torch.randint(0, 40, (2, 20), generator=torch.Generator().manual_seed(1))
IDS[:, 3] = 0  # The padding id, whose embedding gets no gradient.
TARGETS = IDS.roll(-1, 1).masked_fill(IDS % 7 == 1, -100)

pytestmark = pytest.mark.skipif(
    not (PROGRAMS / "decoder_probe").exists(), reason="the C++ programs are not built"
)

GROUPED = LLAMA | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
WINDOW = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
SHORT = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 8}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}


def gemma3(**others):
    return hf.Gemma3TextConfig(
        **GROUPED, sliding_window=6, sliding_window_pattern=2, query_pre_attn_scalar=5, **others
    )


def llama(**rope):
    return hf.LlamaConfig(**GROUPED, rope_parameters=SHORT | rope)


MODELS = {
    **{name: CONFIGS[name] for name in ("granite", "granitemoe", "mistral", "mixtral")},
    **{name: CONFIGS[name] for name in ("qwen3-moe", "gemma4-dense", "gemma4-multimodal")},
    "llama": lambda: hf.LlamaConfig(**GROUPED, attention_bias=True, tie_word_embeddings=True),
    "llama3": lambda: llama(rope_type="llama3", low_freq_factor=0.2, high_freq_factor=1.0),
    "yarn": lambda: llama(rope_type="yarn", beta_fast=1.0, beta_slow=0.1),
    "qwen2": lambda: hf.Qwen2Config(**LLAMA, **WINDOW),
    "qwen3": lambda: hf.Qwen3Config(**GROUPED, **WINDOW),
    "gemma3": lambda: gemma3(rope_scaling={"rope_type": "linear", "factor": 8.0}),
    "gemma3-multimodal": lambda: hf.Gemma3Config(
        text_config=gemma3(), vision_config=VISION, mm_tokens_per_image=4
    ),
    "gemma4": lambda: gemma(final_logit_softcapping=3.0),
}


def random_model(name):
    """No norm's weight, bias or scale is at its start."""
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(MODELS[name]()).eval()
    for key, tensor in model.state_dict().items():
        if key.endswith("layer_scalar"):
            tensor.uniform_(0.5, 0.9)
        elif key.endswith(("q_norm.weight", "k_norm.weight")) and "gemma4" in name:
            tensor.uniform_(0.4, 0.8)  # Nothing else scales its scores.
        elif tensor.dim() == 1:
            tensor.add_(0.2 * torch.randn_like(tensor))
    return model


def run(program, *arguments, error=None):
    done = subprocess.run(
        [PROGRAMS / program, *map(str, arguments)], capture_output=True, text=True, check=False
    )
    assert done.returncode == (1 if error else 0), done.stderr
    assert all(part in done.stderr for part in error or ()), done.stderr
    return done.stdout


def probe(folder, *change, error=None):
    """The results, and the folder that holds the two saved models."""
    out = folder.with_name(folder.name + " out")
    save_file({"ids": IDS, "targets": TARGETS}, folder.parent / "inputs.safetensors")
    run("decoder_probe", folder, folder.parent / "inputs.safetensors", out, *change, error=error)
    return None if error else (load_file(out / "results.safetensors"), out)


def saved(model, tmp_path, **options):
    model.save_pretrained(tmp_path / "model", **options)
    return tmp_path / "model"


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
        ("qwen2", ["rope_parameters", "layer_types"], {"max_window_layers": 2}),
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
        ({"attention_dropout": 0.1}, ["attention_dropout", "set_training(false)"]),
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


def test_gemma_4s_small_layout_and_quantized_weights_are_refused(tmp_path):
    small = hf.AutoModelForCausalLM.from_config(CONFIGS["gemma4-per-layer-input"]())
    probe(saved(small, tmp_path), error=["hidden_size_per_layer_input"])

    folder = saved(random_model("llama"), tmp_path)
    weights, name = load_file(folder / "model.safetensors"), "model.layers.1.mlp.up_proj.weight"
    save_file(weights | {name: weights[name].to(torch.int8)}, folder / "model.safetensors")
    probe(folder, error=[name, "I8", "quantized"])


def divergence(teacher, student, ids):
    p, q = (model(ids).logits.log_softmax(-1) for model in (teacher, student))
    return float((p.exp() * (p - q)).sum(-1).mean().detach())


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("llama", torch.bfloat16), ("granitemoe", torch.float32), ("gemma4", torch.float32)],
)
def test_the_shrink_example_writes_a_stock_checkpoint(name, dtype, tmp_path):
    teacher = random_model(name).to(dtype)
    flags = ["--model", saved(teacher, tmp_path), "--keep", 0.5, "--portable", "--tokens", 2048]
    run("shrink", *flags, "--out", tmp_path / "out")
    student = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert student.dtype == dtype
    assert student.config.intermediate_size == (8 if name == "granitemoe" else 12)
    run("shrink", *flags, "--out", tmp_path / "out", error=["already holds"])
    run(
        "shrink", *flags, "--layers", 1, "--out", tmp_path / "new", error=["--portable", "--layers"]
    )

    weights = teacher.state_dict()
    cut = {k: weights[k][tuple(map(slice, t.shape))] for k, t in student.state_dict().items()}
    fitted = divergence(teacher, student, IDS)
    student.load_state_dict(cut)
    assert fitted < 0.7 * divergence(teacher, student, IDS)


def test_the_shrink_example_shares_a_budget_among_chosen_layers(tmp_path):
    teacher = random_model("qwen3-moe")
    save_file({"ids": torch.randint(40, (2048,))}, tmp_path / "ids.safetensors")
    flags = ["--model", saved(teacher, tmp_path), "--ids", tmp_path / "ids.safetensors"]
    flags += ["--out", tmp_path / "out"]
    run("shrink", *flags, "--keep", 0.5, "--layers", "1-3", error=["no layer 3"])
    run("shrink", *flags, "--keep", 0.5, "--layers", "2-", error=["--layers", "'2-'"])
    run("shrink", *flags, "--keep", 50, error=["--keep", "50"])
    run("shrink", *flags, "--keep", 0.5, "--layers", "1-2")
    student = load_folder(tmp_path / "out")
    removed = teacher.num_parameters() - student.num_parameters()
    assert removed == 3 * 16 * (24 + 4 * 8) // 2
    assert torch.equal(*(m.model.layers[0].mlp.experts.down_proj for m in (teacher, student)))


def test_the_training_example_lowers_the_kl_of_an_expert_inside_gemma(tmp_path):
    output = run(
        "train_in_model", saved(random_model("gemma4"), tmp_path), 1, tmp_path / "out", 100
    )
    before, after = (float(line.split()[-1]) for line in output.splitlines() if "held-out" in line)
    assert after < 0.95 * before
    assert "expert" in dict(
        load_folder(tmp_path / "out").model.layers[1].post_feedforward_layernorm.named_children()
    )
