"""An expert trained in C++ gives the same output in PyTorch."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from hyperexpert.cli.main import main
from hyperexpert.distilling import check
from hyperexpert.distilling.capture import capture
from hyperexpert.distilling.runs import read_result
from hyperexpert.distilling.splicing import splice
from hyperexpert.runtime.hyper_expert import load_expert
from safetensors.torch import save_file
from tiny import LAYERS, ROOT, WIDTH, read_cache, save_teacher, tiny_model, write_expert

DISTILL = Path(os.environ.get("HYPEREXPERT_EXAMPLES", ROOT / "build/release/examples"), "distill")


@pytest.mark.skipif(not DISTILL.exists(), reason=f"{DISTILL} is not built")
@pytest.mark.parametrize("name", ["gemma4-multimodal", "gpt2", "granitemoe"])
@pytest.mark.parametrize("options", [[], ["--normalize"]], ids=["plain", "normalize"])
def test_pytorch_finds_the_errors_that_distill_reports(name, text, tmp_path, options):
    model = tiny_model(name)
    cache, out = tmp_path / "cache", tmp_path / "experts"
    teacher = save_teacher(model, tmp_path / "teacher")
    main(["capture", "--model", teacher, "--text", str(text), "--out", str(cache)])
    sizes = ["--c", "8", "--r", "2", "--b", "8", "--steps", "20"]
    subprocess.run([DISTILL, "--cache", cache, "--out", out, *sizes, *options], check=True)

    for layer in (f"layer_{index}" for index in range(LAYERS)):
        result = read_result(out / layer)
        expert_file = out / layer / "expert.safetensors"
        figures = check.measure(cache / layer, expert_file, result["held_out_rows"])
        assert figures == pytest.approx({name: result["expert"][name] for name in figures}, 1e-4)
        assert figures["pooled"] != pytest.approx(1, 1e-3), "the expert is still the identity"

    splice(model, out)
    capture(model, [torch.arange(2, 22)[None]], [0], tmp_path / "spliced")
    x, y, _ = read_cache(tmp_path / "spliced/layer_0")
    torch.testing.assert_close(y, load_expert(out / "layer_0/expert.safetensors")(x))


def npy_pair(convert, names="xy"):
    def write(folder, x, y):
        for name, tensor in zip(names, (x, y), strict=True):
            np.save(folder / f"{name}.npy", convert(tensor))

    return write


def shard(convert=torch.clone, names="xy", beside=None):
    def write(folder, x, y):
        save_file(dict(zip(names, map(convert, (x, y)), strict=True)), folder / "a.safetensors")
        if beside:
            beside(folder)

    return write


def bf16_bits(tensor):
    return tensor.bfloat16().view(torch.uint16).numpy()


CACHES = {
    "upper-case tensors": shard(names="XY"),
    "mixed case": shard(names="Xy"),
    "fp64 sequences": shard(lambda tensor: tensor.double().view(4, -1, WIDTH)),
    "a hidden file": shard(beside=lambda folder: (folder / "._a.safetensors").write_text("mac")),
    "a folder": shard(beside=lambda folder: (folder / "old.safetensors").mkdir()),
    "upper-case npy": npy_pair(torch.Tensor.numpy, "XY"),
    "big-endian fp16": npy_pair(lambda tensor: tensor.numpy().astype(">f2")),
    "column-major": npy_pair(lambda tensor: np.asfortranarray(tensor.view(4, -1, WIDTH).numpy())),
    "bf16 as V2": npy_pair(lambda tensor: bf16_bits(tensor).view("V2")),
    "bf16 as uint16": npy_pair(bf16_bits),
}


@pytest.mark.skipif(not DISTILL.exists(), reason=f"{DISTILL} is not built")
@pytest.mark.parametrize("kind", CACHES)
def test_the_check_reads_every_cache_that_distill_does(tmp_path, kind, capsys):
    torch.manual_seed(0)
    (tmp_path / "cache/layer_07").mkdir(parents=True)
    x = torch.randn(200, WIDTH)
    CACHES[kind](tmp_path / "cache/layer_07", x, x + x.flip(1).tanh())
    flags = ["--cache", str(tmp_path / "cache"), "--out", str(tmp_path / "out")]
    flags += ["--uint16-is-bf16"] * kind.endswith("uint16")
    subprocess.run([DISTILL, *flags, "--steps", "5"], check=True)
    main(["evaluate", flags[3], *flags[:2], *flags[4:]])
    assert len(capsys.readouterr().out.splitlines()) == 4


@pytest.mark.parametrize("layout", ["layers", "one cache", "npy"])
def test_the_check_accepts_right_figures_and_refuses_wrong_ones(tmp_path, layout):
    torch.manual_seed(0)
    cache, out = tmp_path / "cache/layer_0", tmp_path / "out/layer_0"
    expert = write_expert(out.parent, 0)
    x, y = torch.randn(2, 30, WIDTH)
    cache.mkdir(parents=True)
    if layout == "npy":
        np.save(cache / "x.npy", x.numpy())
        np.save(cache / "y.npy", y.numpy())
    else:
        for name, rows in {"a": slice(0, 10), "b": slice(10, 30)}.items():
            shard = {"x": x[rows].view(2, -1, WIDTH), "y": y[rows]}
            save_file({k: t.clone() for k, t in shard.items()}, cache / f"{name}.safetensors")

    held_out = [8, 9, 10, 11, 28, 29]
    error, target, change = (
        difference[held_out].square().sum(1).detach() for difference in (expert(x) - y, y, y - x)
    )
    figures = {
        "rel_mse": float(error.sum() / target.sum()),
        "pooled": float(error.sum() / change.sum()),
        "median": float((error / change).sort().values[2:4].mean()),
    }
    result = {"event": "result", "held_out_rows": [[8, 12], [28, 30]], "expert": figures}
    folders = (cache.parent, out.parent) if layout == "layers" else (cache, out)
    flags = ["--cache", str(folders[0]), "--out", str(folders[1])]

    (out / "metrics.jsonl").write_text(json.dumps(result) + "\n")
    main(["evaluate", flags[3], *flags[:2], *flags[4:]])
    figures["median"] *= 1.01
    (out / "metrics.jsonl").write_text(json.dumps(result) + "\n")
    with pytest.raises(ValueError, match=r"differs by more than 0\.001: median of"):
        main(["evaluate", flags[3], *flags[:2], *flags[4:]])
