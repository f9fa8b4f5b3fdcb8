"""Tiny random models of the families that hx::Decoder holds, and the programs that read them."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
import transformers as hf
from tiny import CONFIGS, LLAMA, ROOT, gemma

PROGRAMS = Path(os.environ.get("HYPEREXPERT_EXAMPLES", ROOT / "build/release/examples"))
IDS = torch.randint(0, 40, (2, 20), generator=torch.Generator().manual_seed(1))
IDS[:, 3] = 0  # The padding id, whose embedding gets no gradient.

needs_programs = pytest.mark.skipif(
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


def saved(model, tmp_path, **options):
    model.save_pretrained(tmp_path / "model", **options)
    return tmp_path / "model"
