"""What is the user's own neither reaches the folder that they upload, nor is lost from it."""

import json
import os
import shutil

import pytest
import torch
import transformers as hf
from commands import QUICK, contents, evaluate, page_text, shrink, teacher_in
from hyper_expert import load_expert, save_expert
from hyperexpert import load_folder, splice
from hyperexpert import shrink as shrink_in_memory
from hyperexpert.cli.main import main
from published import config_in, edit_config, rewritten, tensors_in
from tiny import note_origin, save_teacher, tiny_model, write_expert

LATIN_1 = os.fsdecode(b"caf\xe9")
GATE, UP = (f"model.layers.1.mlp.{name}_proj.weight" for name in ("gate", "up"))


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return teacher_in(tmp_path_factory.mktemp("teacher"))


@pytest.fixture(scope="module")
def finished(teacher, tmp_path_factory):
    shrink(teacher, out := tmp_path_factory.mktemp("finished"), *QUICK)
    return out


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "out")


def opened(folder):
    model = load_folder(folder).requires_grad_(False)
    model.generation_config.do_sample = True  # Or transformers refuses the teacher's temperature.
    return model


def kl_in(folder):
    return f"{json.loads((folder / 'shrink.json').read_text())['held_out']['kl']:.4f}"


def test_data_beside_the_teacher_stays_there_and_is_named(
    teacher, text, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(shutil.copytree(teacher, tmp_path / "model"))
    shutil.copy(text, "notes.txt")
    shrink(".", "small", *QUICK, "--text", "notes.txt")
    assert not (tmp_path / "model/small/notes.txt").exists()
    assert "no part of the model: .gitattributes, notes.txt, original\n" in capsys.readouterr().err


def test_overwrite_keeps_each_file_that_the_user_has_edited(teacher, out, capsys):
    card, template = (out / "README.md").read_text(), (out / "chat_template.jinja").read_text()
    edits = {"README.md": card.replace("shrunk", "SHRUNK"), "chat_template.jinja": "a" + template}
    for name, edited in edits.items():
        (out / name).write_text(edited)
    shrink(teacher, out, *QUICK, "--keep", 0.7, "--overwrite")
    assert "README.md had been edited, so it is kept as edited_README.md" in capsys.readouterr().err
    (out / "README.md").write_text("again")
    shrink(teacher, out, *QUICK, "--overwrite")
    kept = {path.name: path.read_text() for path in out.glob("edited_*")}
    assert kept == {f"edited_{n}": text for n, text in edits.items()} | {
        "edited_2_README.md": "again"
    }
    assert (out / "README.md").read_text().startswith("---")


@pytest.mark.parametrize("is_edited", [False, True])
def test_retrained_weights_are_not_saved_under_the_earlier_card(out, finished, is_edited):
    (model := opened(out)).save_pretrained(out)
    assert kl_in(finished) in (out / "README.md").read_text()  # The weights are the same.
    if is_edited:
        (out / "README.md").write_text("mine")
    model.lm_head.weight.mul_(2)
    model.save_pretrained(out)
    assert not any((out / name).exists() for name in ("README.md", "shrink.json", "report.html"))
    assert [path.read_text() for path in out.glob("edited_*")] == ["mine"] * is_edited


def test_weights_changed_by_other_means_lose_the_earlier_figures(teacher, out, tmp_path):
    stored = bytearray((out / "model.safetensors").read_bytes())
    stored[-3] ^= 1
    (out / "model.safetensors").write_bytes(stored)
    with pytest.raises(ValueError, match=r"model\.safetensors is missing or changed"):
        shrink(teacher, out, *QUICK)
    main(["heal", str(out), "--teacher", teacher, "--tokens", "256", "--out", str(tmp_path / "h")])
    for text in ((tmp_path / "h/README.md").read_text(), page_text(tmp_path / "h")):
        assert "changed after it was shrunk" in text and f"is {kl_in(out)} nats" not in text


def test_weights_that_are_not_finite_replace_nothing(out, tmp_path):
    model, expert = opened(out), write_expert(out, 0).requires_grad_(False)
    before = contents(out)
    model.model.layers[0].self_attn.q_proj.weight[0, 0] = expert.enc.weight[0, 0] = torch.inf
    with pytest.raises(ValueError, match=r"q_proj\.weight that is not finite"):
        model.save_pretrained(out)
    with pytest.raises(ValueError, match=r"enc\.weight that is not finite"):
        save_expert(out / "layer_0/expert.safetensors", expert)
    assert contents(out) == before


def test_a_teacher_with_a_weight_that_is_not_finite_is_refused_at_once(teacher, tmp_path):
    tensors = tensors_in(own := shutil.copytree(teacher, tmp_path / "teacher"))
    tensors["model.embed_tokens.weight"][0] = torch.nan  # Of a token that no text has.
    with pytest.raises(ValueError, match=r"embed_tokens\.weight that is not finite"):
        shrink(rewritten(own, tensors), tmp_path / "out", *QUICK)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("tied", [False, True])
def test_a_saved_model_shares_the_weights_that_it_did(out, ids, tmp_path, tied):
    model = opened(out)
    model.config.tie_word_embeddings = not tied
    model.model.layers[2].mlp = model.model.layers[1].mlp
    if tied:
        model.lm_head.weight = model.model.embed_tokens.weight
    model.save_pretrained(tmp_path / "saved")
    assert config_in(tmp_path / "saved")["tie_word_embeddings"] == tied
    assert torch.equal(load_folder(tmp_path / "saved")(ids).logits, model(ids).logits)


def test_a_teachers_config_that_ties_two_different_matrices_is_corrected(teacher, tmp_path):
    edit_config(own := shutil.copytree(teacher, tmp_path / "teacher"), tie_word_embeddings=True)
    shrink(str(own), tmp_path / "out", *QUICK, "--portable")
    assert config_in(tmp_path / "out")["tie_word_embeddings"] is False


def test_a_teacher_whose_matrices_changed_places_is_another(teacher, out, tmp_path, capsys):
    tensors = tensors_in(other := shutil.copytree(teacher, tmp_path / "other"))
    other = rewritten(other, tensors | {GATE: tensors[UP], UP: tensors[GATE]})
    shrink(rewritten(shutil.copytree(teacher, tmp_path / "same"), tensors), tmp_path / "a", *QUICK)
    capsys.readouterr()
    shrink(other, tmp_path / "b", *QUICK)
    assert "taken from the cache" not in capsys.readouterr().err
    with pytest.raises(ValueError, match="named_weights was"):
        shrink(other, tmp_path / "a", *QUICK)
    with pytest.raises(ValueError, match="has other weights"):
        evaluate(capsys, out, other)


def test_a_teacher_with_other_special_tokens_is_another(teacher, out, tmp_path):
    other = shutil.copytree(teacher, tmp_path / "other")
    (other / "special_tokens_map.json").write_text('{"eos_token": "<eos>"}')
    with pytest.raises(ValueError, match="model_files was"):
        shrink(str(other), out, *QUICK)


def test_a_portable_model_with_no_record_still_knows_its_teacher(tokenizer, tmp_path, capsys):
    model, teacher = tiny_model("llama"), save_teacher(tiny_model("llama"), tmp_path / "teacher")
    other = save_teacher(hf.AutoModelForCausalLM.from_config(model.config), tmp_path / "other")
    shrink_in_memory(model, tokenizer, 0.5, portable=True, tokens=256, passes=0, quiet=True)
    for parameter in model.parameters():  # As fine-tuning does.
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path / "out")
    with pytest.raises(ValueError, match=r"is not .*'s teacher: it has other weights"):
        evaluate(capsys, tmp_path / "out", other, "--tokens", 256)
    near, far = (
        evaluate(capsys, tmp_path / "out", *given, "--tokens", 256)["kl"]
        for given in ([teacher], [other, "--any-teacher"])
    )
    assert near < far


def test_an_expert_that_is_saved_again_still_names_its_layer(tmp_path):
    write_expert(tmp_path, 1)
    note_origin(tmp_path, 1, layer="2")
    save_expert(path := tmp_path / "layer_1/expert.safetensors", load_expert(path))
    with pytest.raises(ValueError, match="trained for layer 2, not for layer 1"):
        splice(tiny_model("llama"), tmp_path)


@pytest.mark.parametrize("name", ["a.txt", "a.html"])
def test_a_report_does_not_replace_the_text(teacher, finished, text, tmp_path, capsys, name):
    before, text = text.read_text(), text.rename(tmp_path / name)
    with pytest.raises(ValueError, match="which is no report"):
        evaluate(capsys, finished, teacher, "--text", text, "--report", text)
    assert text.read_text() == before


def test_a_file_may_have_a_latin_1_name(teacher, text, tmp_path, capsys):
    text = text.rename(tmp_path / f"{LATIN_1}.txt")
    shrink(teacher, out := tmp_path / "out", *QUICK, "--text", text)
    assert r"caf\xe9.txt" in (out / "README.md").read_text()
    flags = ["--text", text, "--tokens", 256, "--report", out / "report.html"]
    main([*map(str, ["evaluate", out, "--teacher", teacher, *flags])])
    assert r"tokens of caf\xe9.txt" in page_text(out)
    with pytest.raises(ValueError, match=r"caf\\xe9 is not UTF-8: rename it"):
        shrink(teacher, tmp_path / LATIN_1)
