import json
from argparse import Namespace

import make_golden
import peer
import peer_layer
import pytest
import students
import torch
from hyper_expert import GemmaHyperExpert, load_expert
from hyperexpert.engine.fitting import Engine
from micro_deepseek import Config, MicroDeepSeek, MoEFeedForward
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tiny import ROOT, write_expert
from torch.testing import assert_close

CONFIG = Config(vocab_size=40, block_size=12, n_head=2, n_embd=12, dropout=0.0)


def test_the_golden_files_are_what_the_script_makes(tmp_path):
    make_golden.main(tmp_path)
    committed = sorted((ROOT / "tests/golden").glob("*.safetensors"))
    assert [path.name for path in committed] == sorted(path.name for path in tmp_path.iterdir())
    for path in committed:
        assert_close(load_file(tmp_path / path.name), load_file(path))


@pytest.mark.parametrize("normalize", [False, True])
def test_a_fresh_expert_is_the_identity(normalize):
    x = torch.randn(2, 3, 12)
    assert torch.equal(GemmaHyperExpert(12, 7, 3, 5, normalize=normalize)(x), x)


def test_an_expert_refuses_another_width():
    with pytest.raises(ValueError, match=r"d = 12, but x has shape \[4, 6\]"):
        GemmaHyperExpert(12, 7, 3, 5)(torch.zeros(4, 6))


@pytest.mark.parametrize("normalize", [False, True])
def test_an_expert_file_round_trips(tmp_path, normalize):
    expert = write_expert(tmp_path, 0, normalize=normalize)
    path = tmp_path / "layer_0/expert.safetensors"
    assert_close(load_expert(path).state_dict(), expert.state_dict(), rtol=0, atol=0)
    with safe_open(path, "pt") as file:
        sizes = {"d": "16", "c": "7", "r": "3", "b": "5"}
        assert file.metadata() == {"format": "pt", "format_version": "1", **sizes}


def test_other_files_are_not_read_as_experts(tmp_path):
    with pytest.raises(ValueError, match=r"no tensor 'enc\.weight'"):
        load_expert(ROOT / "tests/golden/model_weights.safetensors")
    state = GemmaHyperExpert(12, 7, 3, 5).state_dict()
    save_file(state, tmp_path / "newer", {"format_version": "2"})
    with pytest.raises(ValueError, match="format_version is 2"):
        load_expert(tmp_path / "newer")


def test_an_expert_with_no_token_gets_no_gradient():
    moe = MoEFeedForward(CONFIG)
    moe(torch.randn(12).expand(1, 8, 12))[0].sum().backward()
    assert sum(expert.fc1.weight.grad is None for expert in moe.experts) == 2


@pytest.mark.parametrize("batch", [1, 2])
def test_the_cache_changes_no_token_even_past_the_window(ids, batch):
    torch.manual_seed(0)
    model = MicroDeepSeek(CONFIG)
    make_golden.randomize(model, lambda _: 0.4)
    texts = []
    for use_cache in (True, False):
        torch.manual_seed(0)
        texts.append(model.generate(ids[:batch, :3], 20, top_k=10, use_cache=use_cache))
    assert texts[0].shape == (batch, 23)
    assert torch.equal(*texts)


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "autocast"])
@pytest.mark.parametrize("work", peer.WORK)
def test_the_peer_prints_one_line_of_json(capsys, monkeypatch, work, dtype):
    monkeypatch.setattr(peer, "NEW_TOKENS", 3)
    sizes = ["--d", "12", "--c", "7", "--b", "5", "--tokens", "8"]
    peer.main([work, *sizes, "--dtype", dtype, "--cache", "--seconds", "0"])
    result = json.loads(capsys.readouterr().out)
    assert list(result) == ["seconds", "peak_bytes", "version"]
    assert len(result["seconds"]) == 2


@pytest.mark.parametrize(
    "work",
    [
        "choose",
        *(
            f"{work} {side}"
            for work in ("student-step", "student-step --experts 8", "gram", "layer", "module-step")
            for side in ("", "--pytorch")
        ),
    ],
)
def test_the_students_benchmark_times_both_sides(capsys, work):
    students.main(f"{work} --d 12 --width 8 --tokens 32 --threads 1 --seconds 0".split())
    result = json.loads(capsys.readouterr().out)
    assert len(result["seconds"]) == (1 if work == "choose" else 2)


def test_the_layer_benchmarks_twin_refits_as_the_engine_does():
    torch.manual_seed(0)
    block = students.random_block(Namespace(d=12, width=24, experts=0, top_k=1))
    block.base.down.weight[:, ::4] *= 0.01
    x, y, sensitivity = torch.randn(512, 12).repeat(10, 1), torch.ones(5120, 12), torch.eye(12)
    engine = Engine().layer(block, Engine().cache_of(x, y), sensitivity).narrowed([18])
    twin = peer_layer.narrowed(block, peer_layer.neuron_gram(block, x, y), sensitivity, 18)
    torch.testing.assert_close(twin.state_dict(), engine, rtol=0, atol=1e-3)
