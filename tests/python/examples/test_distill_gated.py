"""distill --form gated and --top-k, as users run them."""

import pytest
import torch
from distill_runs import D, block, checked_result, distill, write_cache
from hyperexpert.runtime.hyper_expert import gelu_tanh, largest, load_expert
from safetensors.torch import load_file
from test_distill import DISTILL

pytestmark = pytest.mark.skipif(not DISTILL.exists(), reason=f"{DISTILL} is not built")


@pytest.fixture
def cache(tmp_path):
    return write_cache(tmp_path / "cache", *block())


@pytest.mark.parametrize("flags", ["--b 0", "--b 4 --top-k 3 --normalize"])
def test_pytorch_finds_its_errors_and_its_baselines(cache, tmp_path, flags):
    out = tmp_path / "out"
    distill(cache, out, f"--form gated --c 12 --r 2 --steps 100 --batch 128 --baseline {flags}")
    result = checked_result(cache, out, {"expert": out, "dense": out / "dense"})
    assert result["expert"]["median"] < 0.5
    kinds = result["dense"]["median_by_kind"]
    assert result["dense"]["median"] == kinds[result["dense"]["kind"]] == min(kinds.values())
    assert 0 <= result["expert"]["parameters"] - result["dense"]["parameters"] <= 2 * D


def test_a_gated_teacher_gets_the_gated_baseline(tmp_path):
    x, _ = block()
    cache = write_cache(tmp_path / "cache", x, x + x.roll(1, 1) * gelu_tanh(3 * x.roll(2, 1)))
    out = tmp_path / "out"
    distill(cache, out, "--c 4 --r 2 --b 24 --steps 300 --batch 128 --baseline")
    assert checked_result(cache, out, {"dense": out / "dense"})["dense"]["kind"] == "gated"


def test_unused_codes_are_counted(tmp_path):
    x, y = block(300)
    out = tmp_path / "out"
    flags = "--form gated --c 64 --b 4 --top-k 1 --steps 20 --batch 64"
    printed = distill(write_cache(tmp_path / "cache", x, y), out, flags)
    result, expert = (
        checked_result(tmp_path / "cache", out),
        load_expert(out / "expert.safetensors"),
    )
    rows = torch.cat([torch.arange(*stretch) for stretch in result["held_out_rows"]])
    unused = 64 - int(largest(gelu_tanh(expert.enc(x[rows])), 1).any(0).sum())
    assert result["expert"]["unused_codes"] == unused > 0
    assert result["expert"]["parameters_per_token"] == expert.parameters_per_token()
    for text in (printed, (out / "report.html").read_text()):
        assert f"{unused} were never chosen" in text


@pytest.mark.parametrize("flags", ["", "--top-k 20", "--b 0 --r 1"])
def test_a_budget_is_nearly_filled(cache, tmp_path, flags):
    distill(cache, tmp_path / "out", f"--form gated --budget 4000 --steps 2 {flags}")
    tensors = load_file(tmp_path / "out/expert.safetensors")
    assert 3900 < sum(tensor.numel() for tensor in tensors.values()) <= 4000
    assert tensors["gated_v.weight"].numel() > tensors["b_proj.weight"].numel()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--top-k 2", "--top-k needs the gated --form"),
        ("--form gated --c 4,8 --top-k 5", "from 1 to c = 4, but is 5"),
        ("--form gated --top-k 9", "from 1 to c = 8, but is 9"),
        ("--form gated --top-k 0", "above 0"),
        ("--form gated --top-k 100 --budget 4000", "too small"),
        ("--form gated --chunk 4", "takes no --chunk"),
        ("--form gated --base-only", "takes no --form"),
        ("--form dense", "not in {reference,gated}"),
    ],
)
def test_mistakes_are_refused_before_any_work(cache, tmp_path, flags, cause):
    distill(cache, tmp_path / "out", flags, error=cause)
    assert not (tmp_path / "out/metrics.jsonl").exists()


def test_a_resume_keeps_its_form_and_top_k(cache, tmp_path):
    flags = "--c 4 --steps 2 --resume"
    distill(cache, tmp_path / "out", f"{flags} --form gated --top-k 2")
    distill(cache, tmp_path / "out", f"{flags} --form gated --top-k 3", error="--top-k")
    distill(cache, tmp_path / "out", flags, error="--form")
