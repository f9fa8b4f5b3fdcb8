"""Every family's block is read, tapped, replaced and written back rightly, and a wrong one told."""

import json
from dataclasses import replace

import pytest
import torch
import transformers as hf
from hyperexpert.models.check import check_family
from hyperexpert.models.portable import make_portable, renumbered
from hyperexpert.models.weights import read_block, write_block
from hyperexpert.runtime.block import Block
from hyperexpert.runtime.families import FAMILIES, Family, decoder_layers, family_of, load_families
from hyperexpert.runtime.layers import replace_block, tap
from tiny import COMMON, CONFIGS, LAYERS, LLAMA, WIDTH, OwnBlock, halved, tiny_model
from torch.testing import assert_close


def test_every_family_has_a_tiny_model():
    assert {config().get_text_config().model_type for config in CONFIGS.values()} == set(FAMILIES)


@pytest.mark.parametrize("name", CONFIGS)
def test_blocks_as_read_give_the_teachers_logits(name, ids):
    model = tiny_model(name)
    expected = model(ids).logits
    check_family(model, ids)
    check_family(tiny_model(name).bfloat16(), ids)
    x = 8 * torch.randn(1, 40, WIDTH)
    for index, layer in enumerate(decoder_layers(model)):
        block, before = read_block(model, index), model.num_parameters()
        assert_close(block(x), OwnBlock(layer)(x))
        replace_block(model, index, block)
        assert model.num_parameters() == before
    assert_close(model(ids).logits, expected)


def test_a_block_is_read_as_views_and_on_the_meta_device(model):
    owned = {tensor.untyped_storage().data_ptr() for tensor in model.state_dict().values()}
    tensors = read_block(model, 0).state_dict()
    copies = {name for name, t in tensors.items() if t.untyped_storage().data_ptr() not in owned}
    assert copies <= {"router_norm.weight"}
    sizes = read_block(model.to("meta"), 0).state_dict()
    assert {k: t.shape for k, t in sizes.items()} == {k: t.shape for k, t in tensors.items()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("granite", {"multiplier": 1.0}),
        ("granitemoe", {"multiplier": 0.5}),
        ("llama", {"multiplier": 0.8}),
        ("llama", {"first": "mlp"}),
        ("llama", {"gate": "up_proj", "up": "gate_proj"}),
        ("gemma2", {"last": "mlp"}),
        ("gemma2", {"norm_offset": 0.0}),
        ("gemma4", {"switches": ()}),
        ("gpt-oss", {"returns_pair": False}),
        ("gpt2", {"first": "ln_3"}),
        ("olmoe", {"renormalize": True}),
        ("deepseek-v3", {"routed_scale": 1.0}),
    ],
)
def test_a_planted_fault_is_caught(name, fault, dtype, ids):
    model = tiny_model(name).to(dtype)
    FAMILIES[model.config.model_type] = replace(family_of(model.config), **fault)
    with pytest.raises(ValueError, match="layer 1"):
        check_family(model, ids, [1, 2])


def test_the_one_wrong_layer_is_named(ids):
    model = tiny_model("granite")
    model.model.layers[1].residual_multiplier *= 1.01
    with pytest.raises(ValueError, match=r"'granite' does not describe layer 1: .* multiplier"):
        check_family(model, ids, weights=False)


@pytest.mark.parametrize("fault", [{"multiplier": torch.nan}, {"norm_offset": torch.nan}])
def test_a_nan_does_not_pass_the_check(ids, fault):
    FAMILIES["llama"] = Family(**fault)
    with pytest.raises(ValueError, match=r"multiplier is nan|is off by 100"):
        check_family(tiny_model("llama"), ids)


def test_a_block_that_adds_its_own_residual_is_caught(ids):
    FAMILIES["bloom"] = Family(layers="h")
    model = hf.AutoModelForCausalLM.from_config(hf.BloomConfig(**COMMON))
    with pytest.raises(ValueError, match="'bloom' does not describe layer 0"):
        check_family(model, ids, weights=False)


@pytest.mark.parametrize("name", ["granitemoe", "gpt-oss", "gpt2"])
def test_a_tap_gives_the_gradient_at_y_of_a_frozen_model(name, ids):
    model, outputs = tiny_model(name), []
    with decoder_layers(model)[1].register_forward_hook(lambda *call: outputs.append(call[2])):
        (expected,) = torch.autograd.grad(model(ids, labels=ids).loss, outputs)
    gradients, ys = [], []
    with tap(model.requires_grad_(False), 1, lambda _, y: ys.append(y), gradients.append):
        model(ids, labels=ids).loss.backward()
    assert_close(ys, outputs)
    assert_close(gradients, [expected])


def test_a_family_comes_from_a_file(tmp_path, ids):
    model = hf.AutoModelForCausalLM.from_config(hf.HeliumConfig(**LLAMA, head_dim=8))
    path = tmp_path / "family.json"
    path.write_text(json.dumps({"helium": {"others": ["mlp"], "multiplier": 1}}), "utf-8-sig")
    load_families(path)
    assert family_of(model.config) == Family()
    check_family(model, ids)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"a": {"frist": "x"}}', "no field 'frist'"),
        ('{"a": {"others": "mlp"}}', r"""'others' is "mlp", but .* like \["mlp"\]"""),
        ('{"a": {"returns_pair": "false"}}', "must be a value like false"),
        ('{"a": {"like": "b"}}', "'like' is 'b'"),
        ('{"first": "ln_2"}', "must look like"),
        ('{"a": {},}', "line 1 column"),
    ],
)
def test_a_bad_family_file_is_refused(tmp_path, content, message):
    (tmp_path / "family.json").write_text(content)
    with pytest.raises(ValueError, match=rf"family\.json: .*{message}"):
        load_families(tmp_path / "family.json")


def test_writing_is_the_inverse_of_reading(model):
    block = read_block(model, 0)
    other = Block(block.form, {k: torch.randn_like(t) for k, t in block.state_dict().items()})
    write_block(model, 0, other)
    assert_close(read_block(model, 0).state_dict(), other.state_dict())


@pytest.mark.parametrize("name", CONFIGS)
def test_a_portable_model_is_a_stock_checkpoint(name, ids, tmp_path):
    model = tiny_model(name)
    blocks = {index: halved(read_block(model, index)) for index in range(LAYERS)}
    for index, block in blocks.items():
        replace_block(model, index, renumbered(block))
    expected, size = model(ids).logits, model.num_parameters()
    assert_close(make_portable(model, blocks)(ids).logits, expected)
    model.save_pretrained(tmp_path)
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.num_parameters() == size < tiny_model(name).num_parameters()
    assert_close(loaded(ids).logits, expected)


def test_what_no_stock_config_describes_is_refused_and_changes_nothing(ids):
    model = tiny_model("llama")
    expected = model(ids).logits
    blocks = {index: halved(read_block(model, index)) for index in range(LAYERS)}
    with pytest.raises(ValueError, match="one intermediate_size, but layer 0 needs 24 and layer 1"):
        make_portable(model, {1: blocks[1]})
    tensors = blocks[2].state_dict() | {"base.down.bias": torch.ones(WIDTH)}
    with pytest.raises(ValueError, match=r"layer 2 has base\.down\.bias = \[16\], where a stock"):
        make_portable(model, blocks | {2: Block(blocks[2].form, tensors)})
    assert model.config.intermediate_size == 24
    assert torch.equal(model(ids).logits, expected)
