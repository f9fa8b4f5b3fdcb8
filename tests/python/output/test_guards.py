"""Nothing is silently wrong or lost: the read-back, other teachers, and the user's own files."""

import errno
import json
import shutil

import pytest
import torch
import transformers as hf
from commands import QUICK, TEMPLATE, contents, shrink, teacher_in
from hyperexpert.cli.main import main
from hyperexpert.models import source
from hyperexpert.output import saving
from published import CARD, rewritten, tensors_in
from tiny import CONFIGS


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return teacher_in(tmp_path_factory.mktemp("teacher"))


@pytest.fixture(scope="module")
def finished(teacher, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    shrink(teacher, out, *QUICK)
    return out


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "out")


def nudged(tensors):
    return tensors | {"model.norm.weight": tensors["model.norm.weight"] * 1.0001}


FAULTS = {
    "tensors differ, such as model.norm": (
        "save_tensors",
        lambda save: lambda path, tensors, notes: save(path, nudged(tensors), notes),
    ),
    "lacks": ("revert_weight_conversion", lambda _: lambda _model, t: dict([*t.items()][1:])),
    "logits are off": (
        "_changed_config",
        lambda changed: lambda *a: changed(*a) | {"rope_theta": 3.0},
    ),
}


@pytest.mark.parametrize("error", FAULTS)
@pytest.mark.parametrize("command", ["shrink", "heal"])
def test_a_fault_in_saving_is_caught_and_the_old_output_stays(
    teacher, finished, out, monkeypatch, error, command
):
    name, fault = FAULTS[error]
    monkeypatch.setattr(saving, name, fault(getattr(saving, name)))
    given = [teacher, "--keep", "0.7"] if command == "shrink" else [finished, "--teacher", teacher]
    with pytest.raises(ValueError, match=f"does not read back.*{error}"):
        main([command, *map(str, given), "--tokens", "256", "--out", str(out), "--overwrite"])
    shutil.rmtree(out / ".work")
    assert contents(out) == contents(finished)


@pytest.mark.parametrize("name", ["model.embed_tokens.weight", "lm_head.weight"])
def test_a_teacher_with_other_ends_is_another_teacher(teacher, out, tmp_path, name):
    other = shutil.copytree(teacher, tmp_path / "other")
    tensors = tensors_in(other)
    rewritten(other, tensors | {name: torch.randn_like(tensors[name])})
    with pytest.raises(ValueError, match="checksum was"):
        shrink(str(other), out, *QUICK)
    with pytest.raises(ValueError, match="has other weights"):
        main(["evaluate", str(out), "--teacher", str(other)])


def test_a_teacher_with_another_template_is_another_teacher(teacher, out, tmp_path):
    other = shutil.copytree(teacher, tmp_path / "other")
    (other / "chat_template.jinja").write_text("a" + TEMPLATE)
    with pytest.raises(ValueError, match="tokenizer_and_config was"):
        shrink(str(other), out, *QUICK)


def test_the_hubs_commit_is_recorded_and_used_again(teacher, tmp_path, monkeypatch, capsys):
    """The hub is a folder here, with the layout of its cache."""
    commit, asked = "c0ffee" * 6 + "0123", []
    snapshot = shutil.copytree(teacher, tmp_path / commit)
    load = hf.LlamaForCausalLM.from_pretrained

    def download(_name, revision, **_):
        asked.append(revision)
        return str(snapshot)

    def from_hub(name, revision, **options):
        assert name != "some/model" or revision == commit
        return load(snapshot if name == "some/model" else name, **options)

    monkeypatch.setattr(source, "snapshot_download", download)
    monkeypatch.setattr(hf.LlamaForCausalLM, "from_pretrained", from_hub)
    shrink("some/model", tmp_path / "out", *QUICK, "--portable", "--revision", "v2")
    assert json.loads((tmp_path / "out/shrink.json").read_text())["commit"] == commit
    main(["evaluate", str(tmp_path / "out"), "--teacher", "some/model", "--tokens", "256"])
    assert asked[0] == "v2" and set(asked[1:]) == {commit}
    with pytest.raises(ValueError, match="--revision is for a model on the hub"):
        shrink(teacher, tmp_path / "other", "--revision", "v2")


def test_heal_keeps_what_was_added_to_its_input(teacher, out, tmp_path):
    (out / "chat_template.jinja").write_text("a" + TEMPLATE)
    (out / "NOTICE").write_text("mine")
    main(["heal", str(out), "--teacher", teacher, "--tokens", "256", "--out", str(tmp_path / "h")])
    assert contents(tmp_path / "h").keys() == contents(out).keys()
    assert (tmp_path / "h/chat_template.jinja").read_text() == "a" + TEMPLATE
    assert (tmp_path / "h/teacher_README.md").read_text() == CARD
    assert "license: other" in (tmp_path / "h/README.md").read_text()


@pytest.mark.parametrize("name", [".work/notes/a", ".work/settings.json", ".work"])
@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_a_users_own_work_folder_is_refused_and_kept(teacher, tmp_path, name, flags):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text('{"mine": 1}')
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=r"\.work is not a run's own"):
        shrink(teacher, tmp_path, *flags)
    assert contents(tmp_path) == before


def test_other_hidden_files_stay_also_where_nothing_can_be_locked(teacher, tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", no_locks)
    (tmp_path / ".weights").mkdir()
    for name in (".weights/mine", ".gitattributes"):
        (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    shrink(teacher, tmp_path, *QUICK)
    assert before.items() < contents(tmp_path).items()


def test_an_output_inside_the_teachers_folder_is_not_copied_into_itself(teacher, tmp_path):
    own = shutil.copytree(teacher, tmp_path / "teacher")
    for _ in range(2):
        shrink(str(own), own / "small", *QUICK, "--overwrite")
    assert not (own / "small/small").exists()


def test_only_the_models_own_files_are_taken_for_it(teacher, tmp_path):
    own = shutil.copytree(teacher, tmp_path / "teacher")
    others = ["optimizer.bin", "checkpoint-5/config.json", "s/shrink.json", "model-9.safetensors"]
    for name in [*others, ".git", "../linked/notes.txt"]:
        (own / name).parent.mkdir(exist_ok=True)
        (own / name).write_text("")
    (own / "linked").symlink_to("../linked")
    (own / "root").symlink_to(".")
    was, now = (source.find_source(folder) for folder in (teacher, own))
    assert now.other_files()[0] == was.other_files()[0]
    assert {path.name for path in now.safetensors()} == {path.name for path in was.safetensors()}


def test_a_file_that_would_be_loaded_in_the_models_place_is_refused(teacher, out):
    (out / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match=r"adapter_config\.json is not ours"):
        shrink(teacher, out, *QUICK, "--overwrite")


def test_too_little_text_to_heal_is_known_first_and_more_is_then_taken(teacher, text, tmp_path):
    (tmp_path / "short.txt").write_text(text.read_text()[:400])
    flags = [*QUICK, "--heal", 256, "--own-share", 0, "--text"]
    with pytest.raises(ValueError, match="too little text"):
        shrink(teacher, tmp_path / "out", *flags, tmp_path / "short.txt")
    shrink(teacher, tmp_path / "out", *flags, tmp_path / "short.txt", text, text)
    assert (tmp_path / "out/config.json").exists()


@pytest.mark.parametrize(
    ("name", "content", "error"),
    [
        ("tokenizer.json", "{}", "tokenizer of .* is damaged"),
        ("model.safetensors.index.json", "{}", "or their index, are damaged"),
        ("chat_template.jinja", "{{ raise_exception('no') }}", "chat template fails"),
    ],
)
def test_a_damaged_file_of_the_teachers_is_named(teacher, tmp_path, name, content, error):
    (shutil.copytree(teacher, tmp_path / "teacher") / name).write_text(content)
    with pytest.raises(ValueError, match=error):
        shrink(str(tmp_path / "teacher"), tmp_path / "out", *QUICK)


@pytest.mark.parametrize("name", ["gpt2", "qwen2", "gemma2"])
def test_a_teacher_without_a_tokenizer_is_refused(name, tmp_path):
    CONFIGS[name]().save_pretrained(tmp_path / "teacher")
    with pytest.raises(ValueError, match="has no tokenizer"):
        shrink(str(tmp_path / "teacher"), tmp_path / "out")
