import pytest
import torch
import transformers as hf
from hyperexpert.calibration.windows import start_tokens
from hyperexpert.models.fingerprint import fingerprint
from hyperexpert.models.loading import load_config, load_model
from published import edit_config
from tiny import COMMON, CONFIGS, LLAMA, save_teacher, tiny_model


@pytest.mark.parametrize(
    ("layers", "message"),
    [(4, r"lacks 9 of the weights .*layers\.3"), (2, r"config has 2 layers.*layers\.2")],
)
def test_a_config_and_weights_of_different_depths_are_refused(tmp_path, layers, message):
    tiny_model("llama").save_pretrained(tmp_path)
    edit_config(tmp_path, num_hidden_layers=layers)
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (hf.BertConfig(architectures=["BertForMaskedLM"]), "not a causal .* BertForMaskedLM"),
        (hf.T5Config(), "not a causal language model"),
        (hf.ViTConfig(), "not a causal language model"),
        (hf.LlamaConfig(**LLAMA, architectures=["LlamaForTokenClassification"]), "not a causal"),
        (hf.LlamaConfig(**LLAMA, hidden_act="Silu"), "hidden_act = 'Silu', which is unknown"),
        (hf.BloomConfig(**COMMON), "unknown model family 'bloom'"),
    ],
)
def test_a_config_alone_is_enough_to_refuse_a_model(tmp_path, config, message):
    config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        load_config(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'\xef\xbb\xbf{"model_type": "llama"}', "BOM"),
        (b'{"model_type": "llama",\n}', "line 2 column 1"),
        (b'{"model_type": "llama", "hidden_size": "16"}', "hidden_size"),
    ],
)
def test_a_damaged_config_is_refused_with_the_cause(tmp_path, content, message):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(ValueError, match=rf"(?s)cannot read the config\.json of .*{message}"):
        load_config(tmp_path)


def test_the_fingerprint_outlasts_a_path_and_a_dtype(tmp_path):
    model = tiny_model("mixtral")
    model.model.layers[0].self_attn.q_proj.weight.data[0] *= 1e-12  # Zero in fp16.
    model.save_pretrained(tmp_path)
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    prints = {fingerprint(load_model(tmp_path, dtype=dtype)) for dtype in dtypes}
    assert prints == {fingerprint(model)}
    model.model.layers[2].mlp.experts.down_proj.data[3].neg_()
    assert fingerprint(model) not in prints


@pytest.mark.parametrize(("name", "start"), [("gemma2", [2]), ("gemma4", [2]), ("qwen2", [])])
def test_bos_is_given_where_the_model_needs_it_and_the_tokenizer_adds_none(tmp_path, name, start):
    tokenizer = hf.AutoTokenizer.from_pretrained(save_teacher(tiny_model("gpt2"), tmp_path))
    assert start_tokens(tokenizer, CONFIGS[name]()) == start
