"""hyperexpert evaluate, on a folder of experts."""

import json

import pytest
from hyper_expert import save_expert
from hyperexpert import splice
from hyperexpert.cli.main import main
from tiny import WIDTH, encode, note_origin, tiny_model, write_expert


@pytest.fixture
def evaluate(teacher_flags, tmp_path, capsys):
    def run(*flags):
        """The rows by name."""
        capsys.readouterr()
        given = [str(tmp_path / "experts"), "--teacher", *teacher_flags[1:], "--json", *flags]
        main(["evaluate", *given])
        found = json.loads(capsys.readouterr().out)
        return {row["name"]: row for row in (found["teacher"], found, *found["baselines"])}

    return run


def test_rows_are_the_losses_of_spliced_models(evaluate, text, tmp_path):
    experts = tmp_path / "experts"
    expert = write_expert(experts, 2)
    models = {
        "teacher": tiny_model("gpt2"),
        "layer 2 replaced": splice(tiny_model("gpt2"), experts),
    }
    write_expert(experts, 0)
    models["all replaced"] = splice(tiny_model("gpt2"), experts)
    models["blocks removed"] = tiny_model("gpt2")
    for layer in (0, 2):
        models["blocks removed"].transformer.h[layer].mlp.c_proj.requires_grad_(False)
        for parameter in models["blocks removed"].transformer.h[layer].mlp.c_proj.parameters():
            parameter.zero_()

    table = evaluate("--context", "25")
    assert table.keys() == models.keys() | {"layer 0 replaced"}
    held_out = encode(text.read_text()[900:]).view(4, 25)
    for name, model in models.items():
        loss = model(held_out, labels=held_out).loss.item()
        assert table[name]["cross_entropy"] == pytest.approx(loss, abs=1e-4)
    block = 2 * WIDTH + 8 * WIDTH**2 + 5 * WIDTH
    removed = models["teacher"].num_parameters() - 2 * block
    assert table["blocks removed"]["parameters"] == removed
    replaced = removed + 2 * sum(parameter.numel() for parameter in expert.parameters())
    assert table["all replaced"]["parameters"] == replaced
    one = evaluate("--context", "25", "--layers", "2")
    assert one["all replaced"]["kl"] == table["layer 2 replaced"]["kl"]
    with pytest.raises(ValueError, match="no expert for layer 1"):
        evaluate("--layers", "1")


@pytest.mark.parametrize(("flags", "tokens"), [([], 100), (["--whole-text"], 1000)])
def test_the_text_that_capture_reads_is_left_out(evaluate, tmp_path, flags, tokens):
    write_expert(tmp_path / "experts", 1)
    assert evaluate(*flags)["all replaced"]["tokens"] == tokens


def test_experts_stand_beside_baselines_on_the_teachers_own_text(teacher_flags, tmp_path, capsys):
    write_expert(tmp_path, 1)
    flags = ["--teacher", teacher_flags[1], "--baselines", "--tokens", "256"]
    main(["evaluate", str(tmp_path), *flags])
    assert "activation-aware pruning" in capsys.readouterr().out


def test_a_loss_that_is_not_finite_is_an_error(evaluate, tmp_path):
    expert = write_expert(tmp_path / "experts", 1)
    expert.g_v.weight.data.fill_(3e38)
    save_expert(tmp_path / "experts/layer_1/expert.safetensors", expert)
    with pytest.raises(ValueError, match="not finite"):
        evaluate()


def test_another_models_experts_need_a_flag(evaluate, tmp_path):
    write_expert(tmp_path / "experts", 1)
    note_origin(tmp_path / "experts", 1, teacher="0123")
    with pytest.raises(ValueError, match="made from another model"):
        evaluate()
    assert "all replaced" in evaluate("--any-teacher")
