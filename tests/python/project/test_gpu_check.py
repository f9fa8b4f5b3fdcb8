"""scripts/gpu-check's order, arithmetic and reports, with stand-ins for a GPU's tools."""

import os
import subprocess
import sys

import pytest
from tiny import ROOT

# A build makes a program that prints a time, and fails or hangs if the environment names it.
CMAKE = r"""
[[ $1 == --build ]] || exit 0
mkdir -p "$2"/{benchmarks,tests/backend/cuda}
for program in "$2"/{benchmarks,tests/backend/cuda}/"${@: -1}"; do
  cp "$(dirname "$0")/program" "$program"
done
"""
PROGRAM = r"""
[[ ${0##*/} != "$HANGS" ]] || { echo half way; kill -TERM "$GPU_CHECK"; exec sleep 60; }
echo '{"seconds": [0.002, 0.004, 0.9]}'
[[ ${0##*/} != "$FAILS" ]]
"""
PYTHON = f"""
[[ $1 == -c ]] && exec '{sys.executable}' "$@"
[[ $1 == *decoder.py ]] && echo '| step, bf16 | 30.0 | 10.0 (ours is 3.00x) |'
echo a warning; echo '{{"seconds": [0.006]}}'
"""


@pytest.fixture
def gpu_check(tmp_path):
    tools = {"cmake": CMAKE, "program": PROGRAM, "peer": PYTHON, "nvidia-smi": "echo 9.0"}
    for name, text in {**tools, "nvcc": "", "compute-sanitizer": ""}.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{text}")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "BoostConfig.cmake").touch()

    def run(**faults):
        path = f"{tmp_path}:{os.environ['PATH']}"
        env = {**os.environ, "PATH": path, "PYTHON": "peer", **faults}
        script = [ROOT / "scripts/gpu-check", tmp_path, tmp_path / "result"]
        command = ["bash", "-c", 'GPU_CHECK=$$ exec "$@"', "bash", *script]
        status = subprocess.run(command, env=env, capture_output=True, check=False).returncode
        return status, (tmp_path / "result").read_text()

    return run


FIRST_VERDICT = "the expert against PyTorch's values: "
RATIO = "autocast: 1.50 times as fast, 4.00 ms against 6.00 ms"


def test_the_verdict_and_the_ratio_come_before_the_rest(gpu_check):
    status, result = gpu_check()
    assert status == 0
    order = [FIRST_VERDICT + "correct", RATIO, "building test_cuda:", "all tests: correct"]
    order += ["building package: passed", "distill --model: passed", "8-bit weights: passed"]
    order += ["shrink, heal and evaluate: passed"]
    order += ["gated form's bf16 step against PyTorch " + RATIO, "RATIO: the decoder"]
    assert sorted(order, key=result.index) == order


def test_a_failure_is_reported_and_stops_nothing(gpu_check):
    status, result = gpu_check(FAILS="test_cuda_first")
    assert status == 1
    assert FIRST_VERDICT + "FAILED" in result
    assert RATIO in result
    assert "autocast: not measured" in gpu_check(FAILS="bench")[1]


def test_a_run_that_is_cut_off_keeps_what_it_has(gpu_check):
    status, result = gpu_check(HANGS="test_cuda")
    assert status != 0
    assert RATIO in result
    assert "test_cuda: CUT OFF" in result
    assert result.endswith("half way\n")
