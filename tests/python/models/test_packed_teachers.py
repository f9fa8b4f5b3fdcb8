"""Quantized teachers are unpacked or refused, and so are those with an adapter."""

import json

import hyperexpert
import pytest
import torch
import transformers as hf
from commands import QUICK, force_to_disk, shrink
from hyperexpert import load_model
from published import config_in, edit_config, rewritten, tensors_in
from tiny import CONFIGS, LLAMA, save_teacher, tiny_model
from torch.testing import assert_close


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
