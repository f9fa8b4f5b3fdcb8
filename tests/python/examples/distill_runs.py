"""Makes caches, runs the distill program on them, and reads what it leaves."""

import json
import os
import resource
import shutil
import subprocess
import time

import pytest
import torch
from hyperexpert.distilling import check
from hyperexpert.distilling.runs import read_result
from safetensors.torch import load_file, save_file
from test_distill import DISTILL

D = 16
SMALL = "--c 4 --r 2 --b 24"
ENVIRONMENT = os.environ | {
    "OMP_NUM_THREADS": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}


def block(rows=3000, seed=0, width=D, strength=1.0):
    """x, and y = x + a small random MLP of it."""
    torch.manual_seed(seed)
    x = torch.randn(rows, width)
    hidden = torch.nn.functional.gelu(x @ torch.randn(width, 12) / width**0.5)
    return x, x + strength * hidden @ torch.randn(12, width) / 3


def write_cache(folder, x, y, shard_rows=700):
    folder.mkdir(parents=True, exist_ok=True)
    for i, parts in enumerate(zip(x.split(shard_rows), y.split(shard_rows), strict=True)):
        shard = {name: part.clone() for name, part in zip("xy", parts, strict=True)}
        save_file(shard, folder / f"shard_{i:05}.safetensors")
    return folder


def command(cache, out, flags, ranks=None):
    if ranks and not (shutil.which("mpirun") and b"libmpi" in DISTILL.read_bytes()):
        pytest.skip("distill was built without MPI")
    launcher = ["mpirun", "--oversubscribe", "-np", str(ranks)] if ranks else []
    return [*launcher, DISTILL, "--cache", cache, "--out", out, *flags.split()]


def distill(cache, out, flags, ranks=None, error=None, limit=None):
    """Runs it to its end, which must be success or else the error given. Returns its output."""
    done = subprocess.run(
        command(cache, out, flags, ranks),
        env=ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
        preexec_fn=limit and (lambda: resource.setrlimit(limit[0], (limit[1], limit[1]))),
    )
    assert (done.returncode == 0) == (error is None), done.stderr
    assert (error or "") in done.stderr
    return done.stdout


def interrupt(cache, out, flags, how, when):
    """Starts a run, and sends it a signal as soon as when() holds."""
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command(cache, out, flags), env=ENVIRONMENT, **pipes) as process:
        while process.poll() is None and not when():
            time.sleep(0.0002)
        process.send_signal(how)
        return process.communicate(timeout=300)[1].decode(), process.returncode


def logged_step(out):
    try:
        return json.loads((out / "metrics.jsonl").read_text().splitlines()[-1]).get("step", 0)
    except (OSError, IndexError, ValueError):
        return 0


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def checked_result(cache, out, models=None, tolerance=1e-4):
    """The result, once PyTorch has found its figures in each model's file."""
    result = read_result(out)
    for name, folder in (models or {"expert": out}).items():
        file = folder / "expert.safetensors"
        figures = check.measure(cache, file, result["held_out_rows"])
        assert figures == pytest.approx({key: result[name][key] for key in figures}, tolerance)
    return result


def assert_close_weights(ours, theirs):
    for path in theirs.rglob("expert.safetensors"):
        other = load_file(ours / path.relative_to(theirs))
        torch.testing.assert_close(other, load_file(path), rtol=1e-3, atol=1e-4)
