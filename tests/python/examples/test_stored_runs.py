"""Run folders that release 0.1 wrote. Each stopped run has a checkpoint after step 8 of 12."""

import shutil

import pytest
import torch
from hyperexpert.distilling.runs import read_result
from safetensors.torch import load_file
from test_distill import DISTILL
from test_language_programs import cross_entropies, run
from tiny import ROOT

pytestmark = pytest.mark.skipif(not DISTILL.exists(), reason=f"{DISTILL} is not built")

RUNS = ROOT / "tests/fixtures/runs_0.1"


def test_distill_resumes_to_the_releases_weights_and_its_experts_open(tmp_path):
    out = shutil.copytree(RUNS / "stopped_experts", tmp_path / "out")
    flags = "--c 2 --r 2 --b 4 --steps 12 --batch 16 --baseline --resume"
    run(
        "distill",
        f"{flags} --buffer-mib 1",
        cache=RUNS / "cache",
        out=out,
        error="--buffer-mib was",
    )
    printed = run("distill", flags, cache=RUNS / "cache", out=out)
    assert "layer_0: finished earlier" in printed
    assert "layer_1: resuming after step 8" in printed
    expected = load_file(RUNS / "layer_1_at_the_end.safetensors")
    torch.testing.assert_close(load_file(out / "layer_1/expert.safetensors"), expected)
    assert read_result(out / "layer_0") == read_result(RUNS / "stopped_experts/layer_0")
    for experts in (out, out / "dense", out / "linear"):
        table = run("evaluate", model=RUNS / "teacher", text=RUNS / "text.txt", experts=experts)
        assert {"block 0 replaced", "block 1 replaced"} < cross_entropies(table).keys()


def test_train_lm_resumes_to_the_releases_weights(tmp_path):
    out = shutil.copytree(RUNS / "stopped_teacher", tmp_path / "out")
    sizes = "--n-layer 2 --n-head 1 --n-embd 4 --block-size 8 --num-experts 2"
    flags = f"{sizes} --batch 2 --steps 12 --lr 0.02 --resume"
    assert "resuming after step 8" in run("train_lm", flags, text=RUNS / "text.txt", out=out)
    expected = load_file(RUNS / "teacher/model.safetensors")
    torch.testing.assert_close(load_file(out / "model.safetensors"), expected)
