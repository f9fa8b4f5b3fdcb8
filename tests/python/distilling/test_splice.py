import gc
import shutil
import weakref

import pytest
import torch
import transformers as hf
from hyperexpert.distilling.capture import capture
from hyperexpert.distilling.splicing import load_change, splice
from hyperexpert.models.fingerprint import fingerprint
from hyperexpert.runtime.families import decoder_layers
from hyperexpert.runtime.layers import block_replaced, replace_block
from tiny import COMMON, LAYERS, ROOT, OwnBlock, note_origin, read_cache, tiny_model, write_expert
from torch.testing import assert_close


def test_the_teachers_own_blocks_leave_logits_unchanged(model, ids):
    expected = model(ids).logits
    for index, layer in enumerate(decoder_layers(model)):
        replace_block(model, index, OwnBlock(layer))
    assert_close(model(ids).logits, expected)


@pytest.mark.parametrize("options", [{}, {"normalize": True, "form": "gated", "top_k": 2}], ids=str)
def test_a_spliced_block_is_its_expert_and_the_others_stay(model, ids, tmp_path, options):
    teacher_block = OwnBlock(decoder_layers(model)[2])
    expert = write_expert(tmp_path / "experts", 1, **options)
    capture(splice(model, tmp_path / "experts"), [ids], [1, 2], tmp_path)
    x, y, _ = read_cache(tmp_path / "layer_1")
    assert_close(y, expert(x))
    x, y, _ = read_cache(tmp_path / "layer_2")
    assert_close(y, x + teacher_block(x[None])[0])


def test_a_spliced_model_generates_with_and_without_a_cache(model, ids, tmp_path):
    for layer in range(LAYERS):
        write_expert(tmp_path, layer)
    splice(model, str(tmp_path))
    cached, recomputed = (
        model.generate(ids, max_new_tokens=6, do_sample=False, use_cache=use_cache)
        for use_cache in (True, False)
    )
    assert cached.shape == (2, 15)
    assert torch.equal(cached, recomputed)


def test_old_blocks_are_freed(model, tmp_path):
    layer = decoder_layers(model)[0]
    kept = ("attn.", "ln_1.", "self_attn.", "input_layernorm.", "per_layer", "post_per_layer")
    if hasattr(layer, "post_feedforward_layernorm"):
        kept += ("post_attention_layernorm.",)
    old = {name: weakref.ref(parameter) for name, parameter in layer.named_parameters()}
    write_expert(tmp_path, 0)
    splice(model, tmp_path)
    gc.collect()
    alive = {name for name, reference in old.items() if reference() is not None}
    assert alive == {name for name in old if name.startswith(kept)}


def test_a_block_replaced_for_a_while_comes_back(model, ids, tmp_path):
    expected = model(ids).logits
    write_expert(tmp_path, 0)
    with block_replaced(model, 0, load_change(model, 0, tmp_path / "layer_0/expert.safetensors")):
        assert not torch.allclose(model(ids).logits, expected)
    assert torch.equal(model(ids).logits, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_model_stays_close(ids, tmp_path, dtype):
    write_expert(tmp_path, 1, normalize=True)
    expected = splice(tiny_model("llama"), tmp_path)(ids).logits
    logits = splice(tiny_model("llama").to(dtype), tmp_path)(ids).logits
    assert logits.dtype == dtype
    assert (logits - expected).norm() < 0.025 * expected.norm()


def test_a_model_that_asked_for_router_logits_runs_without_routers(ids, tmp_path):
    model = tiny_model("mixtral")
    model.config.output_router_logits = True
    for layer in range(LAYERS):
        write_expert(tmp_path, layer)
    assert splice(model, tmp_path)(ids, labels=ids).loss.isfinite()


def truncated(folder):
    write_expert(folder, 1)
    path = folder / "layer_1/expert.safetensors"
    path.write_bytes(path.read_bytes()[:-1])


def logged(metrics):
    return lambda folder: (folder / "layer_0/metrics.jsonl").write_text(metrics)


def chunked(folder):
    (folder / "layer_1").mkdir()
    fixture = ROOT / "tests/fixtures/v1/chunked.safetensors"
    shutil.copy(fixture, folder / "layer_1/expert.safetensors")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: write_expert(folder, 1, d=12), "d = 12, but the model's width is 16"),
        (lambda folder: write_expert(folder, 3), "no layer 3: its layers are 0 to 2"),
        (lambda folder: (folder / "layer_2").mkdir(), "expert.safetensors is missing"),
        (truncated, "cannot read an expert from .*layer_1"),
        (chunked, r"layer_1.*it is chunked \(chunk_3_after_0_12\).*without --chunk"),
        (lambda folder: (folder / "layer_00").mkdir(), "holds both layer_0 and layer_00"),
        (lambda folder: (folder / ".unfinished").touch(), "is unfinished"),
        (logged('{"event": "result"}\n{"event": "start"}\n'), "does not end with a result"),
        (logged('{"event": "res'), "does not end with a result"),
        (lambda folder: note_origin(folder, 0, layer="2"), "trained for layer 2, not for layer 0"),
        (lambda folder: note_origin(folder, 0, teacher="0123"), "made from another model.*0123"),
    ],
)
def test_experts_that_do_not_fit_change_nothing(ids, tmp_path, spoil, message):
    model = tiny_model("gpt2")
    expected = model(ids).logits
    write_expert(tmp_path, 0)
    spoil(tmp_path)
    with pytest.raises(ValueError, match=message):
        splice(model, tmp_path)
    assert torch.equal(model(ids).logits, expected)


def test_a_layers_number_may_have_leading_zeros(ids, tmp_path):
    write_expert(tmp_path, 1)
    expected = splice(tiny_model("gpt2"), tmp_path)(ids).logits
    (tmp_path / "layer_1").rename(tmp_path / "layer_01")
    assert torch.equal(splice(tiny_model("gpt2"), tmp_path)(ids).logits, expected)


def test_experts_fit_their_teacher_in_any_dtype_and_after_a_splice(tmp_path):
    teacher, other = fingerprint(tiny_model("llama")), tiny_model("llama")
    other.model.layers[2].mlp.up_proj.weight.data.normal_()
    for layer in (0, 1):
        write_expert(tmp_path / str(layer), layer)
        note_origin(tmp_path / str(layer), layer, teacher=teacher, layer=str(layer))
    model = splice(splice(tiny_model("llama").half(), tmp_path / "0"), tmp_path / "1")
    assert [hasattr(layer.mlp, "expert") for layer in model.model.layers] == [True, True, False]
    with pytest.raises(ValueError, match="made from another model"):
        splice(other, tmp_path / "0")
    splice(other, tmp_path / "0", any_teacher=True)
    with pytest.raises(ValueError, match="made from another model"):
        splice(other, tmp_path / "1")


def test_a_folder_without_experts_is_refused(tmp_path):
    with pytest.raises(ValueError, match="found no layer_N"):
        splice(tiny_model("gpt2"), tmp_path)


def test_an_unknown_family_is_told_what_to_add(tmp_path):
    model = hf.AutoModelForCausalLM.from_config(hf.BloomConfig(**COMMON))
    with pytest.raises(ValueError, match=r'register_family\("bloom", Family\(.*--family FILE'):
        splice(model, tmp_path)
