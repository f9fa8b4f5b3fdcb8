"""The output is the teacher's folder but for its blocks, and is read back before it counts."""

import errno
import json
import random
import shutil

import hyperexpert
import pytest
import torch
import transformers as hf
from commands import TEMPLATE, contents, force_to_disk, shrink, teacher_in
from hyperexpert import load_model
from hyperexpert.cli import job
from hyperexpert.cli.main import main
from hyperexpert.models import source
from hyperexpert.models.running import running
from hyperexpert.output import saving
from published import CARD, config_in, edit_config, save_published, tensors_in
from safetensors.torch import save_file
from tiny import CONFIGS, LLAMA, save_teacher, tiny_model
from torch.testing import assert_close

QUICK = ("--tokens", 256, "--passes", 0)
WIDTHS = ("intermediate_size", "n_inner", "block_ff_dim", "block_auto_adjust_ff_dim")
OURS = ("auto_map", "transformers_weights", "hyperexpert")


def changed_keys(old, new):
    keys = {key for key in old.keys() | new.keys() if old.get(key) != new.get(key)}
    inner = changed_keys(old["text_config"], new["text_config"]) if "text_config" in old else set()
    return (keys | inner) - {"text_config"}


def measured_logits(monkeypatch, ids):
    """A list that gets the logits of each model as it is about to be written."""
    found, write = [], job.write_folder

    def spy(model, *others):
        with running(model, stock=True):
            found.append(model(ids).logits)
        write(model, *others)

    monkeypatch.setattr(job, "write_folder", spy)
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
    kept = {k: v for k, v in given.items() if not k.startswith(("model", "config.", "original/c"))}
    assert {name: written.get(name) for name in kept} == kept
    assert "original/consolidated.00.pth" not in written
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


def rewritten(folder, tensors, **config):
    for path in folder.glob("model*"):
        path.unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_config(folder, **config)
    return str(folder)


def in_fp8(folder):
    """Returns the weights that the checkpoint stands for."""
    save_teacher(tiny_model("qwen3").bfloat16(), folder)
    plain, packed = tensors_in(folder), tensors_in(folder)
    for name in [name for name in plain if name.endswith("_proj.weight")]:
        packed[name] = (plain[name] * 256).to(torch.float8_e4m3fn)
        packed[name + "_scale_inv"] = torch.full([n // 8 for n in plain[name].shape], 1 / 256)
        plain[name] = packed[name].bfloat16() / 256
    method = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [8, 8]}
    rewritten(folder, packed, quantization_config=method)
    return plain


def in_mxfp4(folder):
    sizes = LLAMA | {"hidden_size": 32, "intermediate_size": 32, "num_local_experts": 4}
    config = hf.GptOssConfig(**sizes, num_experts_per_tok=2, head_dim=8, sliding_window=8)
    save_teacher(hf.AutoModelForCausalLM.from_config(config).bfloat16(), folder)
    plain, packed = tensors_in(folder), tensors_in(folder)
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in [name for name in plain if name.endswith("_proj")]:
        codes = torch.randint(16, packed.pop(name).mT.shape)  # A sign, and one of those values.
        packed[name + "_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()[:, :, None]
        packed[name + "_scales"] = torch.full((*codes.shape[:2], 1), 127 - 4, dtype=torch.uint8)
        plain[name] = (values[codes % 8] * (1 - 2 * (codes // 8)) / 16).mT.bfloat16()
    method = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    rewritten(folder, packed, quantization_config=method)
    return plain


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("pack", [in_fp8, in_mxfp4])
def test_packed_weights_are_written_unpacked(pack, on_disk, tmp_path, monkeypatch):
    plain = pack(tmp_path / "teacher")
    if on_disk:
        force_to_disk(monkeypatch)
    flags = ["--portable"] if on_disk else ["--layers", 1]
    shrink(str(tmp_path / "teacher"), tmp_path / "out", *QUICK, *flags)
    assert "quantization_config" not in config_in(tmp_path / "out")
    written = tensors_in(tmp_path / "out")
    same = [name for name in plain if (".mlp." if on_disk else ".1.") not in name]
    assert_close({n: written[n] for n in same}, {n: plain[n] for n in same}, rtol=0, atol=0)
    assert not on_disk or written.keys() == plain.keys()


@pytest.mark.parametrize("pack", [in_fp8, in_mxfp4])
def test_an_unpacked_model_saves_itself_from_python(pack, tokenizer, ids, tmp_path):
    pack(tmp_path / "teacher")
    model = load_model(tmp_path / "teacher")
    hyperexpert.shrink(model, tokenizer, 0.5, layers=[1], tokens=256, passes=0, quiet=True)
    model.save_pretrained(tmp_path / "out")
    assert_close(load_model(tmp_path / "out")(ids).logits, model(ids).logits)


@pytest.mark.parametrize(
    ("entry", "error"),
    [
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "quantized by gptq"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized by awq"),
        ({"quantization_config": {"load_in_4bit": True}}, "quantized by bitsandbytes"),
        ({"quantization": {"group_size": 64, "bits": 4}}, "quantized by an unknown"),
        (None, r"adapter.*merge_and_unload\(\)"),
    ],
)
def test_other_packings_and_adapters_are_refused_without_the_weights(entry, error, tmp_path):
    CONFIGS["llama"]().save_pretrained(tmp_path / "teacher")
    if entry:
        edit_config(tmp_path / "teacher", **entry)
    else:
        (tmp_path / "teacher/adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match=error):
        shrink(str(tmp_path / "teacher"), tmp_path / "out")


def test_scales_that_the_config_does_not_name_are_refused(tmp_path):
    in_fp8(tmp_path)
    config = config_in(tmp_path)
    del config["quantization_config"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="weight_scale_inv, but its config names no quantization"):
        load_model(tmp_path)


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
    assert asked == ["v2", commit]
    with pytest.raises(ValueError, match="--revision is for a model on the hub"):
        shrink(teacher, tmp_path / "other", "--revision", "v2")


def test_heal_keeps_what_was_added_to_its_input(teacher, out, tmp_path):
    (out / "chat_template.jinja").write_text("a" + TEMPLATE)
    (out / "notes.txt").write_text("mine")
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
