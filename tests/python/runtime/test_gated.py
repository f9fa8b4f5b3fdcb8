"""The gated generator in PyTorch: against its definition, and in files, folders and the engine."""

import hyperexpert
import pytest
import torch
from hyperexpert.runtime.block import Block, Form
from hyperexpert.runtime.hyper_expert import (
    GemmaHyperExpert,
    gelu_tanh,
    load_expert,
    save_expert,
)
from hyperexpert.runtime.layers import replace_block
from safetensors.torch import load_file
from tiny import ROOT, WIDTH, tiny_model, write_expert
from torch.testing import assert_close


def random_expert(**options):
    torch.manual_seed(0)
    expert = GemmaHyperExpert(WIDTH, 16, 3, 0, form="gated", **options)
    for parameter in expert.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return expert


def block_with(expert):
    tensors = {name: t for name, t in expert.state_dict().items() if not name.startswith("b_")}
    return Block(Form(WIDTH, norm="none"), tensors)


def by_definition(expert, x, z):
    down, up = (g.weight.view(expert.r, expert.c, -1) for g in (expert.gated_u, expert.gated_v))
    chosen = z.argsort(descending=True, stable=True)[: expert.top_k]
    return sum(z[k] * (up[:, k].T @ (down[:, k] @ x)) for k in chosen)


@pytest.mark.parametrize("top_k", [None, 1, 3, 16])
@pytest.mark.parametrize("tokens", [1, 9])
def test_outputs_and_gradients_follow_the_definition_with_ties(top_k, tokens):
    expert = random_expert(top_k=top_k).double()
    for parameter in expert.enc.parameters():
        parameter.data[8:] = parameter.data[:8]
    x = torch.randn(tokens, WIDTH, dtype=torch.float64, requires_grad=True)
    inputs, slope = (x, *expert.parameters()), torch.randn_like(x)
    found = expert.change(x)
    tokens_and_codes = zip(x, gelu_tanh(expert.enc(x)), strict=True)
    expected = torch.stack([by_definition(expert, *pair) for pair in tokens_and_codes])
    expected = expected + expert.base(x)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(y, inputs, slope) for y in (found, expected)))


def test_a_nan_token_leaves_the_others_alone_and_decoding_reads_only_its_codes():
    expert, x = random_expert(top_k=2), torch.randn(5, WIDTH)
    clean = expert(x)
    x[0] = torch.nan
    assert expert(x)[0].isnan().all()
    assert_close(expert(x)[1:], clean[1:])

    unchosen = gelu_tanh(expert.enc(x[1])).argsort()[:-2]
    for g in (expert.gated_u, expert.gated_v):
        g.weight.data.view(3, 16, -1)[:, unchosen] = torch.nan
    assert_close(expert(x[1]), clean[1])


def test_a_file_keeps_its_form_and_fits_no_other(tmp_path):
    save_expert(tmp_path / "expert", random_expert(top_k=2))
    loaded = load_expert(tmp_path / "expert")
    assert (loaded.form, loaded.top_k, loaded.b) == ("gated", 2, 0)
    for options in ({}, {"form": "gated"}, {"form": "gated", "top_k": 3}):
        with pytest.raises(RuntimeError, match="top_k_2"):
            GemmaHyperExpert(WIDTH, 16, 3, 0, **options).load_state_dict(loaded.state_dict())


@pytest.mark.parametrize(("before", "after"), [(4, 2), (None, 2), (4, None)])
def test_a_top_k_that_is_set_later_is_checked_and_saved(tmp_path, before, after):
    expert, x = random_expert(top_k=before), torch.randn(3, WIDTH)
    expert.top_k = after
    save_expert(tmp_path / "expert", expert)
    assert_close(load_expert(tmp_path / "expert")(x), random_expert(top_k=after)(x))
    for wrong in (0, 17, True, 1.5):
        with pytest.raises(ValueError, match="from 1 to 16"):
            expert.top_k = wrong


def test_the_stored_file_opens_with_its_output():
    stored = load_file(ROOT / "tests/fixtures/v1/gated_output.safetensors")
    assert_close(
        load_expert(ROOT / "tests/fixtures/v1/gated.safetensors")(stored["x"]), stored["y"]
    )


def test_a_block_has_the_same_generator():
    expert, x = random_expert(top_k=2), torch.randn(9, WIDTH)
    n = torch.nn.functional.rms_norm(x, (WIDTH,), eps=1e-5)
    assert_close(block_with(expert)(x), expert.change(n) - expert.base(n))
    assert block_with(expert).parameters_per_token() == expert.parameters_per_token() - WIDTH


def test_a_folder_keeps_gated_experts_and_blocks(ids, tmp_path):
    write_expert(tmp_path / "experts", 0, b=0, form="gated", top_k=2)
    model = hyperexpert.splice(tiny_model("llama"), tmp_path / "experts")
    replace_block(model, 1, block_with(random_expert(top_k=3)))
    model.save_pretrained(tmp_path / "folder")
    assert_close(hyperexpert.load_folder(tmp_path / "folder")(ids).logits, model(ids).logits)


def test_distill_trains_it_and_refuses_mistakes():
    torch.manual_seed(0)
    x = torch.randn(600, 8)
    y = x + x.roll(1, 1) * gelu_tanh(x)
    expert = hyperexpert.distill(x, y, c=12, form="gated", top_k=6, steps=150, batch=64)
    assert (expert.form, expert.top_k) == ("gated", 6)
    assert expert.errors["pooled"] < 0.5
    assert (expert(x) - y).square().sum() < 0.5 * (y - x).square().sum()
    for options, cause in [
        ({"top_k": 2}, "only the gated form"),
        ({"form": "gated", "top_k": 0}, "from 1 to c"),
        ({"form": "gated", "top_k": 9}, "from 1 to c = 8"),
        ({"form": "dense"}, "reference, gated"),
    ]:
        with pytest.raises(ValueError, match=cause):
            hyperexpert.distill(x, y, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("form", "top_k"), [("reference", None), ("gated", None), ("gated", 2)])
def test_decoding_in_16_bits_agrees_with_a_whole_batch(form, top_k, dtype):
    torch.manual_seed(0)
    expert = GemmaHyperExpert(WIDTH, 16, 3, 0, form=form, top_k=top_k).to(dtype)
    for parameter in expert.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    x = torch.randn(9, WIDTH).to(dtype)
    expected = expert.change(x)[:2].float()
    with torch.no_grad():
        assert (expert.change(x[:2]) - expected).norm() < 1.5e-2 * expected.norm()
