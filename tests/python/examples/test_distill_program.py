"""The distill program as users run it: on awkward data, killed, out of disk, and under mpirun."""

import json
import os
import random
import resource
import signal
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from distill_runs import (
    ENVIRONMENT,
    SMALL,
    D,
    assert_close_weights,
    block,
    checked_result,
    contents,
    distill,
    interrupt,
    logged_step,
    write_cache,
)
from hyperexpert.distilling.runs import read_result
from hyperexpert.runtime.hyper_expert import load_expert
from safetensors.torch import load_file
from test_distill import DISTILL

pytestmark = pytest.mark.skipif(not DISTILL.exists(), reason=f"{DISTILL} is not built")


@pytest.fixture
def cache(tmp_path):
    return write_cache(tmp_path / "données <b>", *block())


@pytest.fixture
def layers(tmp_path):
    for layer, strength in {0: 1.0, 2: 0.1}.items():
        write_cache(tmp_path / f"layers/layer_{layer}", *block(seed=layer, strength=strength))
    return tmp_path / "layers"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out é"


@pytest.mark.parametrize("flags", ["", "--normalize", "--dtype bf16", "--dtype bf16 --lean"])
def test_defaults_beat_the_linear_map_on_awkward_activations(tmp_path, out, flags):
    x, y = block(6000)
    scale = torch.ones(D)
    scale[:3] = torch.tensor([0.0, 300.0, 0.01])
    x, y = x * scale, x * scale + (y - x)
    x[::64, 3:5] += 400
    y[::64, 3:5] += 400
    x[7::500], y[7::500] = 0, 0
    cache = write_cache(tmp_path / "cache", x, y)
    distill(cache, out, f"--steps 600 --batch 256 {flags}")
    result = checked_result(cache, out, tolerance=0.05 if "bf16" in flags else 1e-3)
    assert result["expert"]["median"] < result["linear"]["median"] / 2
    assert result["expert"]["pooled"] < result["linear"]["pooled"]


def test_huge_tokens_that_are_all_different_do_not_explode(tmp_path, out):
    x, y = block(6000)
    y[::500] += 99 * x[::500]
    x[::500] *= 100
    x[186], y[186] = 100 * x[186], y[186] + 99 * x[186]  # One that is held out.
    cache = write_cache(tmp_path / "cache", x, y)
    assert "--normalize" in distill(cache, out, "--steps 600 --batch 256")
    result = read_result(out)
    assert result["held_out_rows"][0] == [169, 187]
    assert result["expert"]["median"] < result["linear"]["median"] / 2
    assert result["expert"]["rel_mse"] < 1, "the error is larger than the token itself"


@pytest.mark.parametrize("every", [100, 3000])
def test_huge_tokens_leave_the_others_error_small(tmp_path, out, every):
    x, y = block(6000)
    y[5::every] += 99 * x[5::every]
    x[5::every] *= 100
    distill(write_cache(tmp_path / "cache", x, y), out, "--steps 600 --batch 256")
    assert read_result(out)["expert"]["median"] < 1e-3


def test_a_few_hundred_tokens_in_npy_files_and_twenty_steps(tmp_path, out):
    for name, values in zip("xy", block(300), strict=True):
        np.save(tmp_path / f"{name}.npy", values.view(10, 30, D).half().numpy())
    printed = distill(tmp_path, out, "--steps 20")
    assert "tokens/s" in printed
    assert "\x1b" not in printed
    result = checked_result(tmp_path, out)
    assert result["held_out_rows"] == [[end - 1, end] for end in range(10, 301, 10)]
    assert result["expert"]["pooled"] < result["identity"]["pooled"] == 1


def test_a_block_that_changes_nothing_gives_the_identity(tmp_path, out):
    x, _ = block(200)
    distill(write_cache(tmp_path / "cache", x, x), out, "--steps 20 --baseline")
    assert torch.equal(load_expert(out / "expert.safetensors")(x), x)
    result = read_result(out)
    assert {result[model]["pooled"] for model in ("expert", "identity", "linear")} == {0}


def test_a_sweep_equals_separate_runs_and_saves_its_baselines(cache, tmp_path, out):
    distill(cache, out, "--c 2,4 --r 2 --b 8 24 --steps 60 --baseline")
    folders = {"expert": out, "dense": out / "dense", "linear": out / "linear"}
    result = checked_result(cache, out, folders)
    sweep = result["sweep"]
    assert len(sweep) == 8
    assert result["expert"]["median"] == min(m["median"] for m in sweep.values() if "c" in m)
    assert 0 <= result["expert"]["parameters"] - result["dense"]["parameters"] <= 2 * D
    assert "Error against size" in "".join(
        ElementTree.parse(out / "report.html").getroot().itertext()
    )

    distill(cache, tmp_path / "alone", f"{SMALL} --steps 60")
    alone = (tmp_path / "alone/expert.safetensors").read_bytes()
    assert (out / "expert_c4_r2_b24/expert.safetensors").read_bytes() == alone

    x, y = (side.double() for side in block())
    held = torch.zeros(len(x), dtype=torch.bool)
    for begin, end in result["held_out_rows"]:
        held[begin:end] = True
    features = torch.cat([x, torch.ones(len(x), 1)], 1)
    energy, change = (side.square().sum(1, keepdim=True) for side in (y, y - x))
    typical = energy[~held].quantile(0.5)
    roots = ((energy / typical).clamp(1 / 8, 4) * (change / typical / 4).clamp(min=1)).rsqrt()
    weights = torch.linalg.lstsq((roots * features)[~held], (roots * (y - x))[~held]).solution
    pooled = (features @ weights - (y - x))[held].square().sum() / (y - x)[held].square().sum()
    assert result["linear"]["pooled"] == pytest.approx(float(pooled), 1e-4)


def test_a_budget_favours_the_layer_that_gains_more(layers, out):
    distill(layers, out, "--budget 3000 --steps 100")
    files = (load_file(out / f"layer_{layer}/expert.safetensors") for layer in (0, 2))
    strong, weak = (sum(tensor.numel() for tensor in file.values()) for file in files)
    assert 2900 < strong + weak <= 3000
    assert strong > 2 * weak
    assert "layer_2" in "".join(ElementTree.parse(out / "report.html").getroot().itertext())
    assert "trial" not in distill(layers, out, "--budget 3000 --steps 100 --resume")


def test_a_budgets_sizes_can_be_multiples(layers, out):
    distill(layers, out, "--budget 3000 --steps 2 --multiple 8")
    for layer in (0, 2):
        assert len(load_file(out / f"layer_{layer}/expert.safetensors")["b_fc.bias"]) % 8 == 0
    distill(layers, out, "--budget 3000 --steps 2 --resume", error="--multiple was")


@pytest.mark.parametrize("budget", [420, 1000, 1010, 1020])
def test_a_budget_covers_the_input_scale(layers, out, budget):
    distill(layers, out, f"--budget {budget} --steps 2 --normalize")
    files = (load_file(out / f"layer_{layer}/expert.safetensors") for layer in (0, 2))
    assert sum(tensor.numel() for file in files for tensor in file.values()) <= budget


def test_layers_can_be_trained_a_few_at_a_time(layers, out):
    distill(layers, out, "--layers 2 --steps 5")
    assert not (out / "layer_0").exists()
    assert "layer_2: finished earlier" in distill(layers, out, "--steps 5 --resume")
    checked_result(layers / "layer_0", out / "layer_0")


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ("--budget 300", "2 layers need 388"),
        ("--budget 9000 --c 2,4", "--budget chooses the sizes"),
        ("--layers 1", "has no layer_1; its layers are 0 2"),
        ("--c 0", "--c must be at least 1"),
        ("--c 9000000000000000000", "bytes of memory"),
        ("--budget 9000000000000000000", "bytes of memory"),
        ("--steps 0", "--steps must be"),
        ("--lr nan", "--lr must be"),
        ("--lr inf", "--lr must be finite"),
        ("--lr 0x1p-8", "--lr: must be a decimal number"),
        ("--c 1,024", "024 has a leading zero"),
        ("--c 0x10", "decimal digits"),
        ("--seed 99999999999999999999", "too large"),
        ("--lean", "--lean needs --dtype bf16"),
        ("--resume --overwrite", "not both"),
    ],
)
def test_bad_flags_are_refused_before_any_work(layers, out, flags, error):
    distill(layers, out, flags, error=error)
    assert not out.exists()


def test_numbers_are_decimal_and_paths_not_empty(cache, out):
    distill(cache, out, "--c 010 --r +2 --steps 09")
    result = read_result(out)
    assert (result["expert"]["c"], result["settings"]["--steps"]) == (10, "9")
    distill(cache, "", "", error="--out: must not be empty")


def test_a_cache_can_hold_its_own_run(cache):
    flags = f"{SMALL} --steps 3000 --baseline --resume"
    interrupt(cache, cache, flags, signal.SIGTERM, lambda: logged_step(cache) > 0)
    distill(cache, cache, flags)
    assert "finished earlier" in distill(cache, cache, flags)


@pytest.mark.parametrize("name", ["SLURM_STEP_NUM_TASKS", "PMI_SIZE"])
def test_copies_that_cannot_find_each_other_are_refused(cache, out, monkeypatch, name):
    monkeypatch.setitem(ENVIRONMENT, name, "4")
    distill(cache, out, "", error=f"{name} says that 4 copies")


def test_a_bad_last_layer_is_refused_before_any_work(layers, out):
    last = layers / "layer_10"
    x, y = block()
    x[2099, 5] = torch.nan
    write_cache(last, x, y)
    distill(layers, out, "--steps 1", error="00002.safetensors: x is not finite at row 699")
    os.truncate(last / "shard_00001.safetensors", 5000)
    distill(layers, out, "", error="layer_10/shard_00001.safetensors")
    write_cache(last, *block(width=8))
    distill(layers, out, "", error="layer_10 has width 8, but layer_0 has 16")
    assert not out.exists()


def test_more_shards_than_descriptors_give_the_same_bits(cache, tmp_path, out):
    many = write_cache(tmp_path / "many", *block(), shard_rows=2)
    distill(many, tmp_path / "a", "--steps 20", limit=(resource.RLIMIT_NOFILE, 32))
    distill(cache, out, "--steps 20")
    assert contents(tmp_path / "a") == contents(out)


def test_a_diverging_run_stops_and_keeps_its_last_good_checkpoint(cache, out):
    distill(cache, out, "--lr 1e12 --checkpoint-every 1", error="not finite 20 times in a row")
    assert all(t.isfinite().all() for t in load_file(out / "checkpoint.safetensors").values())
    lines = (out / "metrics.jsonl").read_text().splitlines()
    assert sum(json.loads(line, parse_constant=pytest.fail)["event"] == "skipped" for line in lines)


@pytest.mark.parametrize("options", ["--baseline", "--dtype bf16 --normalize"])
def test_twenty_kills_leave_the_same_bits(cache, tmp_path, out, options):
    flags = f"{SMALL} --steps 300 --batch 100 --checkpoint-every 2 --resume {options}"
    distill(cache, tmp_path / "whole", flags)
    saving = out / ".checkpoint.safetensors.partial"
    for kill, step in enumerate(sorted(random.Random(0).sample(range(1, 250), 20))):

        def due(kill=kill, step=step):
            return logged_step(out) >= step and (kill % 2 == 0 or saving.exists())

        interrupt(cache, out, flags, signal.SIGKILL, due)
    distill(cache, out, flags)
    assert contents(out) == contents(tmp_path / "whole")


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_stops(cache, tmp_path, out, how):
    flags = f"{SMALL} --steps 3000 --checkpoint-every 0"
    message, status = interrupt(cache, out, flags, how, lambda: logged_step(out) > 0)
    assert status == 1
    assert "--resume" in message
    other = write_cache(tmp_path / "other", *block(seed=1))

    for _ in ("stopped", "finished"):
        before = contents(out)
        distill(cache, out, flags, error="--overwrite")
        distill(cache, out, f"{flags} --resume --seed 1", error="--seed was")
        distill(other, out, f"{flags} --resume", error="cache was")
        assert contents(out) == before
        assert "step 1/" not in distill(cache, out, f"{flags} --resume")
    resumed = contents(out)
    distill(cache, out, f"{flags} --overwrite")
    assert contents(out) == resumed


def test_a_full_disk_leaves_the_last_checkpoint_whole(cache, tmp_path, out):
    flags = "--b 600 --steps 1000 --batch 64 --checkpoint-every 50 --resume"
    checkpoint = out / "checkpoint.safetensors"
    interrupt(cache, out, flags, signal.SIGTERM, checkpoint.exists)
    before = checkpoint.read_bytes()
    full = (resource.RLIMIT_FSIZE, len(before) // 2)
    distill(cache, out, flags, limit=full, error="checkpoint.safetensors: cannot write")
    assert checkpoint.read_bytes() == before
    distill(cache, out, flags)
    distill(cache, tmp_path / "whole", flags)
    assert contents(out) == contents(tmp_path / "whole")


@pytest.mark.parametrize("options", ["--batch 100 --baseline", "--batch 2"])
def test_three_ranks_split_a_batch(cache, tmp_path, out, options):
    flags = f"{SMALL} --steps 40 {options}"
    distill(cache, tmp_path / "one", flags)
    assert distill(cache, out, flags, ranks=3).count("Report:") == 1
    assert_close_weights(out, tmp_path / "one")


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_ranks_take_layers(layers, tmp_path, out, ranks):
    distill(layers, tmp_path / "one", "--budget 3000 --steps 40")
    printed = distill(layers, out, "--budget 3000 --steps 40", ranks=ranks)
    assert ("1 of 3 ranks stay idle" in printed) == (ranks == 3)
    assert_close_weights(out, tmp_path / "one")
    assert ranks == 4 or contents(out) == contents(tmp_path / "one")


def test_a_run_resumes_on_another_number_of_ranks(cache, tmp_path, out):
    flags = f"{SMALL} --steps 200 --batch 2000 --checkpoint-every 1 --resume"
    distill(cache, tmp_path / "one", flags)
    interrupt(cache, out, flags, signal.SIGTERM, lambda: logged_step(out) > 10)
    assert "resuming after step" in distill(cache, out, flags, ranks=3)
    assert_close_weights(out, tmp_path / "one")


def test_an_error_on_one_rank_ends_them_all(layers, out):
    os.truncate(layers / "layer_2/shard_00003.safetensors", 100)
    distill(layers, out, "", ranks=2, error="layer_2/shard_00003.safetensors")


@pytest.mark.parametrize("inner", ["", "layer_0"])
def test_somebody_elses_report_is_not_replaced(inner, tmp_path):
    write_cache(tmp_path / "cache" / inner, *block(rows=100))
    (tmp_path / "out").mkdir()
    (tmp_path / "out/report.html").write_text("mine")
    distill(tmp_path / "cache", tmp_path / "out", "--steps 1", error="report.html is there already")
    assert (tmp_path / "out/report.html").read_text() == "mine"
