import evaluate
import pytest
from hyper_expert import save_expert
from splice import splice
from tiny import WIDTH, encode, note_origin, tiny_model, write_expert


def read_table(output):
    """The four figures of each row, by its name."""
    rows = (line.replace(",", "").rsplit(maxsplit=4) for line in output.splitlines()[2:])
    return {name: [float(figure) for figure in figures] for name, *figures in rows}


def test_rows_are_the_losses_of_spliced_models(teacher_flags, text, tmp_path, capsys):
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

    evaluate.main([*teacher_flags, "--experts", str(experts), "--context", "25"])
    table = read_table(capsys.readouterr().out)
    assert list(table) == ["teacher", "layer 0 replaced", *list(models)[1:]]
    held_out = encode(text.read_text()[900:]).view(4, 25)
    losses = {name: model(held_out, labels=held_out).loss.item() for name, model in models.items()}
    for name, loss in losses.items():
        assert table[name][:2] == pytest.approx([loss, loss - losses["teacher"]], abs=1e-4)
    block = 2 * WIDTH + 8 * WIDTH**2 + 5 * WIDTH
    removed = models["teacher"].num_parameters() - 2 * block
    replaced = removed + 2 * sum(parameter.numel() for parameter in expert.parameters())
    assert table["blocks removed"][2:] == [removed, removed]
    assert table["all replaced"][2:] == [replaced, replaced]


@pytest.mark.parametrize(
    ("options", "heading"),
    [(["--tokens", "33"], "33 tokens from the last"), (["--whole-text"], "1,000 tokens from all")],
)
def test_without_experts_there_are_two_rows(teacher_flags, capsys, options, heading):
    evaluate.main([*teacher_flags, *options])
    output = capsys.readouterr().out
    assert output.startswith(heading)
    assert list(read_table(output)) == ["teacher", "blocks removed"]


def test_a_loss_that_is_not_finite_is_an_error(teacher_flags, tmp_path, capsys):
    expert = write_expert(tmp_path / "experts", 1)
    expert.g_v.weight.data.fill_(3e38)
    save_expert(tmp_path / "experts/layer_1/expert.safetensors", expert)
    with pytest.raises(ValueError, match="cross-entropy of 'layer 1 replaced' is not finite"):
        evaluate.main([*teacher_flags, "--experts", str(tmp_path / "experts")])
    assert list(read_table(capsys.readouterr().out)) == ["teacher"]


def test_another_models_experts_need_a_flag(teacher_flags, tmp_path, capsys):
    write_expert(tmp_path / "experts", 1)
    note_origin(tmp_path / "experts", 1, teacher="0123")
    flags = [*teacher_flags, "--experts", str(tmp_path / "experts")]
    with pytest.raises(ValueError, match="made from another model"):
        evaluate.main(flags)
    evaluate.main([*flags, "--any-teacher"])
    assert "all replaced" in read_table(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("name", "routed_layers", "hidden"),
    [
        ("llama", 0, 0),
        ("mixtral", 3, 24),
        ("gemma4", 3, 8),
        ("gpt-neox", 0, 0),
        ("granitemoe", 3, 24),
        ("qwen2-moe", 3, 8),
        ("qwen3-moe", 2, 8),
    ],
)
def test_a_token_uses_two_of_four_routed_experts(name, routed_layers, hidden):
    model = tiny_model(name)
    stored = model.num_parameters()
    unvisited = routed_layers * 2 * 3 * WIDTH * hidden
    assert evaluate.parameter_counts(model) == (stored, stored - unvisited)
