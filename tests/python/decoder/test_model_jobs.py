"""`distill --model` and `shrink`, which take a model's folder through one walk."""

import json
import os
import random
import shutil
import subprocess
import time

import numpy as np
import pytest
import torch
from commands import contents
from decoder_runs import PROGRAMS, needs_programs, random_model, run, saved
from hyperexpert import load_folder, shrink
from hyperexpert.calibration.data import Calibration
from hyperexpert.calibration.examples import batched, plain_examples
from hyperexpert.shrinking import method
from safetensors.torch import load_file

pytestmark = needs_programs

ROOT_MAY_RUN = dict.fromkeys(("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"), "1")
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1"} | ROOT_MAY_RUN
EXPERT = ("--c", 4, "--r", 2, "--b", 4, "--batch", 64)


def inputs(tmp_path, name="llama", shape=(52, 24), dtype=torch.float32):
    np.save(tmp_path / "ids.npy", np.random.default_rng(0).integers(3, 40, shape))
    teacher = saved(random_model(name).to(dtype), tmp_path)
    return ["--model", teacher, "--ids", tmp_path / "ids.npy"]


def tensors(folder):
    return {k: t for path in folder.glob("*.safetensors") for k, t in load_file(path).items()}


def result(folder):
    return json.loads((folder / "result.json").read_text())["result"]


@pytest.mark.parametrize(
    ("program", "name", "flags"),
    [
        ("distill", "llama", (*EXPERT, "--steps", 12, "--checkpoint-every", 3)),
        ("distill", "gemma4", (*EXPERT, "--steps", 12, "--checkpoint-every", 3, "--top-k", 2)),
        ("shrink", "granitemoe", ("--keep", 0.5, "--passes", 0.5)),
    ],
)
def test_twenty_kills_end_in_the_same_bits(program, name, flags, tmp_path):
    flags = [*inputs(tmp_path, name), *flags]

    def start(out, *more):
        command = map(str, [PROGRAMS / program, *flags, "--out", out, *more])
        return subprocess.Popen([*command], env=ENVIRONMENT, stdout=subprocess.DEVNULL)

    began = time.monotonic()
    assert start(tmp_path / "whole").wait() == 0
    span, draws, kills, out = time.monotonic() - began, random.Random(0), 0, tmp_path / "out"
    while True:  # Mostly with the streams on disk, which must not change the bits either.
        process = start(out, *(("--stream-mib", 0) if draws.random() < 0.8 else ()))
        try:
            assert process.wait(draws.uniform(0, span / 2) if kills < 20 else None) == 0
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
            kills += 1
            continue
        assert contents(out) == contents(tmp_path / "whole")
        if kills == 20:
            break
        shutil.rmtree(out)


def test_a_wrapper_keeps_its_other_tensors_and_pytorch_finds_the_reported_kl(tmp_path):
    flags = inputs(tmp_path, "gemma3-multimodal", shape=(24, 23))
    printed = run("distill", *flags, *EXPERT, "--steps", 20, "--out", tmp_path / "out")
    assert "with those blocks removed" in printed
    before, after = tensors(tmp_path / "model"), tensors(tmp_path / "out")
    assert any("vision" in name for name in after)
    assert all(torch.equal(t, before[name]) for name, t in after.items() if ".expert." not in name)

    models = [load_folder(tmp_path / name) for name in ("model", "out")]
    bos = models[0].config.get_text_config().bos_token_id
    held_out = torch.tensor([[bos, *np.load(tmp_path / "ids.npy")[-1]]])
    p, q = (model(held_out).logits.log_softmax(-1).detach() for model in models)
    kl = float((p.exp() * (p - q)).sum(-1).mean())
    assert result(tmp_path / "out")["kl"] == pytest.approx(kl, rel=1e-3)


def test_ranks_train_layers_side_by_side_whatever_their_number(tmp_path):
    if not (shutil.which("mpirun") and b"libmpi" in (PROGRAMS / "distill").read_bytes()):
        pytest.skip("distill was built without MPI")
    flags = [*inputs(tmp_path), *EXPERT, "--steps", 20]
    run("distill", *flags, "--out", tmp_path / "1")
    for ranks in (2, 4):
        command = ["mpirun", "--oversubscribe", "-np", ranks, PROGRAMS / "distill", *flags]
        command += ["--out", tmp_path / str(ranks), "--stream-mib", 0]
        subprocess.run([*map(str, command)], env=ENVIRONMENT, check=True, timeout=300)
    assert contents(tmp_path / "2") == contents(tmp_path / "4")
    alone, together = (result(tmp_path / name) for name in "12")
    assert together["kl"] < together["kl_without"] == alone["kl_without"]
    # Only the first layer's inputs are the teacher's in both.
    assert together["layers"][0] == pytest.approx(alone["layers"][0], rel=1e-4)
    assert together["layers"][1]["kl_without"] != alone["layers"][1]["kl_without"]


@pytest.mark.parametrize(("program", "flags"), [("shrink", ()), ("distill", ("--steps", 2))])
def test_an_fp16_model_comes_out_smaller_and_alone(program, flags, tmp_path):
    flags = [*inputs(tmp_path, shape=(1100, 1), dtype=torch.float16), *flags, "--keep", 0.5]
    (tmp_path / "model/notes.txt").write_text("private")
    printed = run(program, *flags, "--out", tmp_path / "out")
    assert "notes.txt" in printed
    assert not (tmp_path / "out/notes.txt").exists()
    before, after = (
        sum(t.nbytes for t in tensors(tmp_path / n).values()) for n in ("model", "out")
    )
    assert after < 0.85 * before
    assert load_folder(tmp_path / "out").dtype == torch.float16
    assert result(tmp_path / "out")["held_out_tokens"] > 1  # The column is one text.


@pytest.mark.parametrize("portable", [True, False])
def test_cpp_and_python_shrink_alike_on_the_same_ids(portable, tmp_path, tokenizer, monkeypatch):
    flags = [*inputs(tmp_path, shape=(192, 24)), "--keep", 0.5, *["--portable"] * portable]
    run("shrink", *flags, "--out", tmp_path / "out")
    ids = torch.from_numpy(np.load(tmp_path / "ids.npy"))
    is_held_out = torch.arange(len(ids)) % 24 == 23
    data = Calibration(*(batched(plain_examples(ids[own])) for own in (~is_held_out, is_held_out)))
    monkeypatch.setattr(method, "_calibration_data", lambda *_: data)
    model = load_folder(tmp_path / "model")
    record = shrink(model, tokenizer, 0.5, portable=portable, generator=0, quiet=True).shrink_record

    written = json.loads((tmp_path / "out/result.json").read_text())
    ours = written["result"]
    assert float(written["settings"]["--passes"]) == record["options"]["passes"]
    assert (ours["tokens"], ours["parameters"]) == (record["tokens"], model.num_parameters())
    # Each draws its own gradients for the sensitivities, and so keeps some other neurons. Over
    # seeds, that moves the KL of either one by up to a quarter.
    for theirs, own in zip(record["layers"], ours["layers"], strict=True):
        assert abs(own["parameters"] - theirs["student"]["parameters"]) <= 2 * 3 * 16
    assert ours["kl"] == pytest.approx(record["held_out"]["kl"], rel=0.25)


def test_a_text_that_the_disk_cannot_hold_is_refused_before_any_work(tmp_path):
    flags = [*inputs(tmp_path)[:2], "--keep", 0.5, "--out", tmp_path / "out"]
    run("shrink", *flags, "--tokens", 10**12, error=["tokens", "the disk has room for"])
    assert not (tmp_path / "out").exists()
