"""The Python functions, as notebooks call them: with NumPy's values, and in inference mode."""

import json
from unittest import mock

import hyperexpert
import numpy as np
import pytest
import torch
from hyperexpert.runtime.layers import replacements
from tiny import WIDTH, tiny_model, write_expert

QUICK = {"tokens": 256, "passes": 0, "quiet": True}


def trains(model, ids):
    model(ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    return all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize("layers", [np.array([0]), torch.tensor([0]), [np.int64(0)], iter([0])])
def test_layers_and_numbers_may_be_those_of_numpy(layers, tokenizer):
    model, numbers = tiny_model("llama"), {"tokens": np.int64(256), "seed": np.int64(1)}
    hyperexpert.shrink(model, tokenizer, np.float32(0.5), layers=layers, **QUICK | numbers)
    assert list(replacements(model)) == [0]
    assert json.loads(json.dumps(model.shrink_record))["options"]["layers"] == [0]


@pytest.mark.parametrize("layers", [np.array([True, False, True]), np.array([0.5]), 0, "0"])
def test_layers_that_are_no_numbers_of_layers_are_refused(layers, tokenizer):
    with pytest.raises(ValueError, match="must be a list of the layers' numbers"):
        hyperexpert.shrink(tiny_model("llama"), tokenizer, 0.5, layers=layers, **QUICK)


def test_an_error_in_inference_mode_leaves_the_model_trainable(tokenizer, ids, monkeypatch):
    model = tiny_model("llama").bfloat16()
    monkeypatch.setattr("hyperexpert.shrinking.method.survey", mock.Mock(side_effect=MemoryError))
    with torch.inference_mode(), pytest.raises(MemoryError):
        hyperexpert.shrink(model, tokenizer, 0.5, **QUICK)
    assert trains(model, ids)


def test_what_is_made_in_inference_mode_can_be_trained(tokenizer, ids, tmp_path):
    shrunk, spliced, teacher = (tiny_model("llama").bfloat16() for _ in range(3))
    write_expert(tmp_path, 1)
    with torch.inference_mode():
        hyperexpert.shrink(shrunk, tokenizer, 0.5, **QUICK)
        hyperexpert.heal(shrunk, teacher, ids[None], [ids], layers=np.array([0]), quiet=True)
        hyperexpert.splice(spliced, tmp_path)
        expert = hyperexpert.distill(*torch.randn(2, 200, WIDTH), steps=2, batch=8)
        with pytest.raises(ValueError, match=r"made under torch\.inference_mode"):
            hyperexpert.shrink(tiny_model("llama"), tokenizer, 0.5, **QUICK)
    assert trains(shrunk, ids) and trains(spliced, ids)
    assert not any(parameter.is_inference() for parameter in expert.parameters())
