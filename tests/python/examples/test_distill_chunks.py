"""distill --chunk and --base-only, as users run them."""

import signal

import pytest
import torch
from distill_runs import SMALL, block, distill, interrupt, logged_step, write_cache
from hyperexpert.distilling.runs import read_result
from safetensors.torch import load_file, save_file
from test_distill import DISTILL
from torch.nn.functional import gelu

pytestmark = pytest.mark.skipif(not DISTILL.exists(), reason=f"{DISTILL} is not built")

SEQUENCE = 14  # not a multiple of the chunk; 50 to a shard
CHUNKED = f"{SMALL} --chunk 4 --steps 60 --batch 66"


def with_offsets(folder, x, y, offsets=None):
    for path in write_cache(folder, x, y).iterdir():
        shard = {name: tensor.clone() for name, tensor in load_file(path).items()}
        starts = offsets or range(0, len(shard["x"]), SEQUENCE)
        save_file(shard | {"offsets": torch.tensor(starts)}, path)
    return folder


def held_out(out):
    return torch.cat([torch.arange(*stretch) for stretch in read_result(out)["held_out_rows"]])


def chunked_change(w, x, row):
    first = row - row % SEQUENCE % 4
    summary = x[first if first % SEQUENCE == 0 else first - 3 : first + 1].mean(0)
    z = gelu(w["enc.weight"] @ summary + w["enc.bias"], approximate="tanh")
    down, up = (w["g_u.weight"] @ z).view(2, -1), (w["g_v.weight"] @ z).view(-1, 2)
    hidden = gelu(w["b_fc.weight"] @ x[row] + w["b_fc.bias"], approximate="tanh")
    base = w["b_proj.weight"] @ hidden + w["b_proj.bias"]
    return base + up @ gelu(down @ x[row], approximate="tanh")


def test_the_error_is_of_the_chunked_form_and_held_out_rows_never_train(tmp_path):
    x, y = block()
    out = tmp_path / "out"
    distill(with_offsets(tmp_path / "cache", x, y), out, CHUNKED)
    weights, rows = load_file(out / "expert.safetensors"), held_out(out)
    assert "chunk_4" in weights
    assert weights["g_v.weight"].any()
    change = torch.stack([chunked_change(weights, x, row) for row in rows.tolist()])
    pooled = (change - (y - x)[rows]).square().sum() / (y - x)[rows].square().sum()
    assert read_result(out)["expert"]["pooled"] == pytest.approx(pooled.item(), rel=1e-4)
    assert pooled < 0.8

    x[rows], y[rows] = 7, -7
    distill(with_offsets(tmp_path / "other", x, y), tmp_path / "again", CHUNKED)
    again = load_file(tmp_path / "again/expert.safetensors")
    torch.testing.assert_close(again, weights, rtol=0, atol=0)


def test_three_ranks_end_as_one(tmp_path):
    cache = with_offsets(tmp_path / "cache", *block())
    distill(cache, tmp_path / "one", CHUNKED)
    distill(cache, tmp_path / "three", CHUNKED, ranks=3)
    one, three = (load_file(tmp_path / name / "expert.safetensors") for name in ("one", "three"))
    torch.testing.assert_close(three, one, rtol=0, atol=1e-5)


def test_a_stopped_run_resumes_to_the_same_bits(tmp_path):
    cache, whole, out = with_offsets(tmp_path / "cache", *block()), tmp_path / "a", tmp_path / "b"
    flags = f"{SMALL} --chunk 4 --steps 3000 --batch 66 --resume"
    distill(cache, whole, flags)
    interrupt(cache, out, flags, signal.SIGTERM, lambda: logged_step(out) > 0)
    distill(cache, out, flags.replace("--chunk 4", "--chunk 2"), error="--chunk")
    distill(cache, out, flags)
    assert (out / "expert.safetensors").read_bytes() == (whole / "expert.safetensors").read_bytes()


def test_the_base_trains_alone(tmp_path):
    out = tmp_path / "out"
    distill(write_cache(tmp_path / "cache", *block()), out, "--base-only --b 24 --steps 60")
    assert not load_file(out / "expert.safetensors")["g_v.weight"].any()
    assert read_result(out)["expert"]["pooled"] < 0.8


def test_mistakes_are_named_before_any_work(tmp_path):
    plain = write_cache(tmp_path / "plain", *block())
    unsorted = with_offsets(tmp_path / "unsorted", *block(), offsets=[0, 9, 5])
    for cache, flags, error in [
        (plain, "--chunk 4", "shard_00000.safetensors has no tensor offsets"),
        (unsorted, "--chunk 4", "5 is outside"),
        (plain, "--chunk 0", "--chunk must be from 1"),
        (plain, "--chunk 16 --batch 8", "cannot hold a whole --chunk of 16"),
        (plain, "--base-only --r 2", "trains no generator"),
    ]:
        distill(cache, tmp_path / "out", flags, error=error)
    assert not (tmp_path / "out").exists()
