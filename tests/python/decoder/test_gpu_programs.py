"""The programs with --device cuda, against the same on the CPU. scripts/gpu-check runs these."""

import json

import numpy as np
import pytest
import torch
from decoder_runs import random_model, run, saved
from safetensors.numpy import save_file

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

CPU = ("--device", "cpu")
GPU = ("--device", "cuda")
# How far a loss may lie from the CPU's in fp32.
DTYPES = pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 0.02), ("bf16", 0.2)])


@DTYPES
@pytest.mark.parametrize("name", ["llama", "gemma4"])
def test_distill_reaches_the_cpus_kl(name, dtype, tolerance, tmp_path):
    np.save(tmp_path / "ids.npy", np.random.default_rng(0).integers(3, 40, (96, 24)))
    flags = ["--model", saved(random_model(name), tmp_path), "--ids", tmp_path / "ids.npy"]
    flags += ["--c", 8, "--r", 2, "--b", 8, "--batch", 64, "--steps", 40]

    def result(folder, *more):
        run("distill", *flags, *more, "--out", tmp_path / folder)
        return json.loads((tmp_path / folder / "result.json").read_text())["result"]

    on_cpu, on_gpu = result("cpu", *CPU), result("gpu", *GPU, "--dtype", dtype)
    for figure in ("kl", "kl_without"):
        assert on_gpu[figure] == pytest.approx(on_cpu[figure], rel=tolerance)


@DTYPES
@pytest.mark.parametrize("weights", ["stored", "int8"])
def test_lora_reaches_the_cpus_loss(weights, dtype, tolerance, tmp_path):
    """Examples of unequal lengths, packed into rows, that count upwards."""
    draws = np.random.default_rng(0)
    examples = [draws.integers(3, 30) + np.arange(draws.integers(3, 10)) for _ in range(80)]
    ids = np.concatenate(examples).astype(np.int32)
    bounds = np.cumsum([0, *map(len, examples)])
    save_file({"ids": ids, "targets": ids + 1, "bounds": bounds}, tmp_path / "data.safetensors")
    flags = ["--model", saved(random_model("qwen3"), tmp_path), "--weights", weights]
    flags += ["--data", tmp_path / "data.safetensors", "--batch", 8, "--row", 32, "--lr", 0.01]

    def loss(folder, steps, *more):
        run("lora", *flags, "--steps", steps, *more, "--out", tmp_path / folder)
        records = (tmp_path / folder / "metrics.jsonl").read_text().splitlines()
        return json.loads(records[-1])["held_out"]

    on_gpu = loss("gpu", 30, *GPU, "--dtype", dtype)
    assert on_gpu == pytest.approx(loss("cpu", 30, *CPU), rel=tolerance)
    assert on_gpu < loss("start", 1, *CPU)
