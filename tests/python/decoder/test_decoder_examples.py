"""examples/shrink.cpp and examples/train_in_model.cpp."""

import pytest
import torch
import transformers as hf
from decoder_runs import IDS, needs_programs, random_model, run, saved
from hyperexpert import load_folder
from safetensors.torch import save_file

pytestmark = needs_programs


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
    run("shrink", *flags, "--seed", 1, "--out", tmp_path / "out", error=["--seed", "--overwrite"])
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
    save_file({"ids": torch.randint(40, (64, 16))}, tmp_path / "ids.safetensors")
    flags = ["--model", saved(random_model("gemma4"), tmp_path), "--layer", 1]
    flags += ["--ids", tmp_path / "ids.safetensors", "--out", tmp_path / "out"]
    lines = run("train_in_model", *flags).splitlines()
    before, after = (float(line.split()[-1]) for line in lines if "held-out" in line)
    assert after < 0.95 * before
    assert any(".expert.g_u." in name for name in load_folder(tmp_path / "out").state_dict())


def test_the_training_example_saves_nothing_once_its_kl_is_not_finite(tmp_path):
    teacher = random_model("llama")
    teacher.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan  # The block that goes.
    save_file({"ids": torch.randint(40, (64, 16))}, tmp_path / "ids.safetensors")
    flags = ["--model", saved(teacher, tmp_path), "--layer", 1, "--steps", 1]
    flags += ["--ids", tmp_path / "ids.safetensors", "--out", tmp_path / "out"]
    assert "nan" not in run("train_in_model", *flags, error=["not finite"])
    assert not (tmp_path / "out").exists()
