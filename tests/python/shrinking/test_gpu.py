"""The package on a GPU, with the engine that nvcc builds. scripts/gpu-check runs these."""

import copy
import json
import random

import hyperexpert
import pytest
import torch
from commands import force_to_disk
from hyperexpert.cli.main import main
from hyperexpert.engine.fitting import engine_for
from hyperexpert.output.record import read_record
from hyperexpert.pipeline import activations
from tiny import VOCABULARY, save_teacher, tiny_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

GPU = torch.device("cuda", 0)
TEXT = "".join(random.Random(0).choices(VOCABULARY[4:], k=5000))
OPTIONS = {"documents": TEXT, "own_share": 0, "tokens": 4096, "generator": 0.1, "quiet": True}


def held_out_kl(model, tokenizer, **options):
    shrunk = hyperexpert.shrink(copy.deepcopy(model), tokenizer, 0.6, **OPTIONS, **options)
    assert shrunk.device == model.device
    return shrunk.shrink_record["held_out"]["kl"]


@pytest.mark.parametrize("name", ["llama", "gpt2", "granitemoe"])
def test_students_are_as_good_as_the_cpus(name, tokenizer):
    """The survey's draws and TF32 move a choice of neurons now and then, so they are not equal."""
    assert engine_for(GPU).device == GPU
    on_cpu = held_out_kl(model := tiny_model(name), tokenizer, passes=4)
    on_gpu = held_out_kl(model.to(GPU), tokenizer, passes=4)
    assert on_gpu == pytest.approx(on_cpu, rel=0.1)
    assert on_gpu < held_out_kl(model, tokenizer, passes=0)


def test_activations_stay_on_the_gpu_and_spill_without_a_change(tokenizer, monkeypatch):
    model, places = tiny_model("llama").to(GPU), set()
    cache = activations.Pairs.cache
    monkeypatch.setattr(activations.Pairs, "cache", lambda p: places.add(p.x.device) or cache(p))
    resident = held_out_kl(model, tokenizer)
    assert places == {GPU}
    monkeypatch.setattr(activations, "SHARE_OF_GPU", 0)
    assert held_out_kl(model, tokenizer) == pytest.approx(resident, rel=1e-4)
    assert places == {GPU, torch.device("cpu")}


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_the_commands_run_in_bf16_and_write_folders_for_a_cpu(name, tmp_path, text, capsys):
    teacher = save_teacher(tiny_model(name).bfloat16(), tmp_path / "teacher")
    small, healed, cuda = str(tmp_path / "small"), str(tmp_path / "healed"), ("--device", "cuda")
    main(["shrink", teacher, "--keep", "0.5", "--tokens", "2048", "--out", small, *cuda])
    main(["heal", small, "--teacher", teacher, "--tokens", "2048", "--out", healed, *cuda])

    def kl(*flags):
        capsys.readouterr()
        main(["evaluate", healed, "--teacher", teacher, "--text", str(text), "--json", *flags])
        return json.loads(capsys.readouterr().out)["kl"]

    assert kl("--baselines", *cuda) == pytest.approx(kl(), abs=1e-3)


def test_a_layer_at_a_time_gives_the_same_model(tmp_path, monkeypatch):
    teacher = save_teacher(tiny_model("mixtral"), tmp_path / "teacher")
    command = ["shrink", teacher, "--keep", "0.5", "--tokens", "2048", "--device", "cuda", "--out"]
    main([*command, str(tmp_path / "whole")])
    force_to_disk(monkeypatch)
    main([*command, str(tmp_path / "streamed")])
    whole, streamed = (read_record(tmp_path / name).held_out.kl for name in ("whole", "streamed"))
    assert streamed == pytest.approx(whole, rel=1e-3)
