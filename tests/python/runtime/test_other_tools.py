"""A shrunk model in other hands: LoRA, trainers, and the router's balance loss."""

import hyperexpert
import peft
import pytest
import torch
import transformers as hf
from hyperexpert import load_folder, make_saveable, read_block, replace_block
from hyperexpert.runtime.block import Projection
from published import tensors_in
from tiny import LAYERS, ROOT, halved, tiny_model, write_expert
from torch.testing import assert_close


def narrowed(name, layers=range(LAYERS)):
    model = tiny_model(name)
    for index in layers:
        replace_block(model, index, halved(read_block(model, index)))
    return make_saveable(model).requires_grad_()


@pytest.mark.parametrize("targets", ["all-linear", ["gate_proj", "up_proj", "down_proj"]])
@pytest.mark.parametrize("name", ["llama", "granitemoe", "qwen2-moe", "mixtral", "release 0.1"])
def test_lora_adapts_every_shrunk_matrix_and_merges(name, targets, ids, tmp_path):
    if name == "release 0.1":
        model = load_folder(ROOT / "tests/fixtures/folders_0.1/shrunk")
    else:
        narrowed(name).save_pretrained(tmp_path / "shrunk")
        model = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "shrunk", trust_remote_code=True)
    matrices = [n for n, m in model.named_modules() if type(m).__name__ == Projection.__name__]
    matrices = [n for n in matrices if n.endswith("_proj")]
    before = model(ids).logits
    lora = peft.get_peft_model(
        model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    )
    assert matrices and all(hasattr(model.get_submodule(n), "lora_A") for n in matrices)
    adapted = lora(ids).logits
    assert not torch.allclose(adapted, before)
    lora.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_close(load_folder(tmp_path / "merged")(ids).logits, adapted, rtol=1e-3, atol=1e-3)


def test_a_model_with_an_adapter_is_not_shrunk(tokenizer):
    lora = peft.get_peft_model(tiny_model("llama"), peft.LoraConfig(r=2))
    with pytest.raises(ValueError, match=r"merge_and_unload\(\)"):
        hyperexpert.shrink(lora, tokenizer, 0.5)


def test_a_trainer_saves_a_state_dict_and_resumes_from_the_file(ids, tmp_path):
    model, other = narrowed("llama"), narrowed("llama")
    model.save_pretrained(tmp_path, state_dict={k: 2 * t for k, t in model.state_dict().items()})
    assert "model.layers.0.mlp.base.up.weight" in tensors_in(tmp_path)
    other.load_state_dict(tensors_in(tmp_path))
    assert_close(other.state_dict(), {k: 2 * t for k, t in model.state_dict().items()})


@pytest.mark.parametrize("layers", [[1], range(LAYERS)])
@pytest.mark.parametrize("name", ["mixtral", "qwen3-moe", "gpt-oss", "qwen2-moe"])
def test_router_logits_and_the_balance_loss_are_the_teachers(name, layers, ids):
    model = tiny_model(name)
    expected = model(ids, labels=ids, output_router_logits=True)
    for index in layers:
        replace_block(model, index, read_block(model, index))
    found = make_saveable(model)(ids, labels=ids, output_router_logits=True)
    assert_close([found.router_logits, found.loss], [expected.router_logits, expected.loss])
    assert model(ids).router_logits is None


def test_a_scaled_block_gives_router_logits_too(ids):
    found = narrowed("granitemoe")(ids, labels=ids, output_router_logits=True)
    assert [logits.shape for logits in found.router_logits] == [(ids.numel(), 4)] * LAYERS
    assert found.aux_loss > 0


def test_a_model_with_no_router_left_has_no_router_logits(ids, tmp_path):
    for layer in range(LAYERS):
        write_expert(tmp_path, layer)
    model = hyperexpert.splice(tiny_model("mixtral"), tmp_path)
    found = model(ids, labels=ids, output_router_logits=True)
    assert found.router_logits is None and torch.equal(found.loss, model(ids, labels=ids).loss)
