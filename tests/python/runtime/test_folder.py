"""A model with replaced blocks saves as a folder that loads whole or not at all."""

import copy
import json
import pickle
import subprocess
import sys

import pytest
import torch
import transformers as hf
from hyperexpert.distilling.splicing import splice
from hyperexpert.folder import load_folder, make_saveable
from hyperexpert.models.check import check_family
from hyperexpert.models.portable import make_portable
from hyperexpert.models.weights import read_block
from hyperexpert.runtime.block import Block
from hyperexpert.runtime.families import FAMILIES, Family
from hyperexpert.runtime.layers import replace_block
from safetensors.torch import load_file, save_file
from tiny import CONFIGS, LAYERS, LLAMA, WIDTH, halved, save_teacher, tiny_model, write_expert
from torch.testing import assert_close

GENERATOR = {
    "enc.weight": (5, WIDTH),
    "enc.bias": (5,),
    "g_u.weight": (2 * WIDTH, 5),
    "g_v.weight": (WIDTH * 2, 5),
}

# Loads each folder with its own code, and saves what it computes, and the model again.
STRANGER = """
import sys, torch, transformers
sys.modules["hyperexpert"] = None
ids = torch.load(sys.argv[1])
for folder in sys.argv[2:]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    text = model.generate(ids, max_new_tokens=3, do_sample=False)
    torch.save([model(ids).logits, text], folder + ".pt")
    model.save_pretrained(folder + " again")
"""


def shrunk(model, experts):
    """Layer 0 has a spliced expert, layer 1 a smaller block with a generator, and 2 its own."""
    write_expert(experts, 0, normalize=True)
    block = halved(read_block(splice(model, experts), 1))
    generator = {name: 0.2 * torch.randn(shape) for name, shape in GENERATOR.items()}
    replace_block(model, 1, Block(block.form, block.state_dict() | generator))
    return model


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def folder(tmp_path):
    save_teacher(shrunk(tiny_model("llama"), tmp_path / "experts"), tmp_path / "model")
    return tmp_path / "model"


def test_every_family_loads_generates_and_saves_again_without_our_package(ids, tmp_path):
    expected = {}
    for name in CONFIGS:
        model = shrunk(tiny_model(name), tmp_path / "experts")
        model.save_pretrained(tmp_path / name)
        expected[name] = [model(ids).logits, model.generate(ids, max_new_tokens=3, do_sample=False)]
    torch.save(ids, tmp_path / "ids.pt")
    subprocess.run(
        [sys.executable, "-I", "-c", STRANGER, "ids.pt", *CONFIGS],
        cwd=tmp_path,
        check=True,
    )
    assert_close({name: torch.load(tmp_path / f"{name}.pt") for name in CONFIGS}, expected)
    for name in CONFIGS:
        assert contents(tmp_path / f"{name} again") == contents(tmp_path / name), name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_installed_code_loads_a_folder_in_any_dtype(model, ids, tmp_path, dtype):
    shrunk(model, tmp_path / "experts").save_pretrained(tmp_path / "model", max_shard_size="20KB")
    loaded = load_folder(tmp_path / "model", dtype=dtype)
    logits, expected = loaded(ids).logits, model(ids).logits
    assert (type(loaded), logits.dtype) == (type(model), dtype)
    errors = (logits - expected).norm(dim=2) / expected.norm(dim=2)
    assert errors.median() < 16 * torch.finfo(dtype).eps
    expert = next(p for name, p in loaded.named_parameters() if name.endswith("expert.g_u.weight"))
    assert expert.dtype == (torch.float32 if dtype == torch.float16 else dtype)


def test_a_model_from_the_folders_code_works_with_the_packages(ids, tmp_path):
    model = tiny_model("granitemoe")
    for index in range(LAYERS):
        replace_block(model, index, halved(read_block(model, index)))
    make_saveable(model).save_pretrained(tmp_path / "moe")
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "moe", trust_remote_code=True)
    check_family(loaded, ids)
    replace_block(loaded, 0, read_block(loaded, 0))
    loaded.save_pretrained(tmp_path / "again")
    assert contents(tmp_path / "again") == contents(tmp_path / "moe")
    make_portable(loaded, {}).save_pretrained(tmp_path / "stock")
    assert b"hyperexpert" not in b"".join(contents(tmp_path / "stock").values())
    stock = hf.GraniteMoeForCausalLM.from_pretrained(tmp_path / "stock")
    assert_close(stock(ids).logits, loaded(ids).logits)


def test_a_folder_brings_a_family_that_its_maker_added(ids, tmp_path, monkeypatch):
    model = hf.AutoModelForCausalLM.from_config(hf.HeliumConfig(**LLAMA, head_dim=8)).eval()
    with monkeypatch.context() as patch:
        patch.setitem(FAMILIES, "helium", Family())
        shrunk(model, tmp_path / "experts").save_pretrained(tmp_path / "model")
    assert_close(load_folder(tmp_path / "model")(ids).logits, model(ids).logits)


@pytest.mark.parametrize(
    "load",
    [
        hf.AutoModelForCausalLM.from_pretrained,
        hf.LlamaForCausalLM.from_pretrained,
        lambda path: hf.AutoModel.from_pretrained(path, trust_remote_code=True),
        lambda path: hf.pipeline("text-generation", str(path)),
    ],
    ids=["untrusted", "stock class", "other auto class", "pipeline"],
)
def test_a_stock_class_refuses_the_folder(folder, load):
    with pytest.raises(ValueError, match=r"shrunk by hyperexpert.*trust_remote_code=True"):
        load(folder)


def test_weights_have_the_mode_of_the_other_files(folder):
    assert len({path.stat().st_mode for path in folder.iterdir()}) == 1


def test_blocks_offloaded_to_disk_compute_the_same(folder, ids, tmp_path):
    devices = dict.fromkeys(
        ["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], "cpu"
    )
    options = {
        "device_map": devices | {"model.layers": "disk"},
        "offload_folder": tmp_path / "disk",
    }
    model = hf.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, **options)
    assert model.model.layers[1].mlp.g_u.weight.is_meta
    assert_close(model(ids).logits, load_folder(folder)(ids).logits)


def test_a_trusting_pipeline_generates(folder):
    pipeline = hf.pipeline("text-generation", str(folder), trust_remote_code=True)
    assert pipeline("abc", max_new_tokens=2)[0]["generated_text"].startswith("abc")
    assert pipeline.model.num_parameters() == load_folder(folder).num_parameters()


@pytest.mark.parametrize("name", ["1.mlp.base.up.weight", "0.self_attn.q_proj.weight"])
def test_a_deleted_tensor_is_an_error(folder, name):
    tensors = {key: t.clone() for key, t in load_file(folder / "model.safetensors").items()}
    del tensors[f"model.layers.{name}"]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=f"lacks 1 of the weights .*{name}"):
        hf.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)


def test_a_newer_or_unfinished_folder_is_refused(folder):
    config = json.loads((folder / "config.json").read_text())
    config["hyperexpert"]["format_version"] = 2
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="format_version 2, newer than 1"):
        load_folder(folder)
    (folder / ".unfinished").touch()
    with pytest.raises(ValueError, match="is unfinished"):
        load_folder(folder)


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    model = shrunk(tiny_model("llama"), tmp_path / "experts")
    model.model.layers[1].mlp.base.up.weight[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.base\.up\.weight that is not finite"):
        model.save_pretrained(tmp_path / "model")
    replace_block(model, 1, torch.nn.Tanh())
    with pytest.raises(ValueError, match="cannot save layer 1: its block is a Tanh"):
        model.save_pretrained(tmp_path / "model")
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_a_model_saves_itself(ids, tmp_path, clone):
    other = clone(shrunk(tiny_model("llama"), tmp_path / "experts"))
    replace_block(other, 2, halved(read_block(other, 2)))
    other.save_pretrained(tmp_path / "model")
    assert_close(load_folder(tmp_path / "model")(ids).logits, other(ids).logits)
