"""Runs bench, its twin peer.py, and the other programs that the suite times."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent

# What holds PyTorch, MKL, oneDNN and us to AVX2.
WITHOUT_AVX512 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "HYPEREXPERT_MAX_ISA": "avx2",
}


@dataclass
class Timing:
    """One contender's iterations, over all rounds."""

    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def quartiles(self) -> list[float]:
        return statistics.quantiles(self.seconds, method="inclusive")

    def add(self, other: "Timing") -> None:
        self.seconds += other.seconds
        self.peak_bytes = max(self.peak_bytes, other.peak_bytes)


@dataclass(frozen=True)
class Machine:
    """Where the programs are, and how all of them are run."""

    build: Path
    threads: int
    rounds: int
    seconds: float
    patience: float
    env: dict[str, str] = field(default_factory=dict)

    def output(self, command: Sequence[str | Path], timeout: float | None = None) -> str:
        env = os.environ | {"OMP_NUM_THREADS": str(self.threads)} | self.env
        return subprocess.run(
            command, env=env, stdout=subprocess.PIPE, text=True, check=True, timeout=timeout
        ).stdout

    def wall_seconds(self, command: Sequence[str | Path]) -> float:
        start = time.perf_counter()
        self.output(command)
        return time.perf_counter() - start

    def limits(self) -> dict[str, Any]:
        """The instruction set, FLOP/s for fp32 and bf16, and bytes read per second."""
        return dict(json.loads(self.output([self.build / "benchmarks/limits"])))

    def ours(self, flags: str, program: str = "bench") -> Timing:
        return self._time([self.build / "benchmarks" / program], flags, None)

    def students(self, flags: str) -> Timing:
        return self._time([sys.executable, HERE / "students.py"], flags, None)

    def pytorch(self, flags: str) -> Timing | None:
        """None if three iterations take longer than the patience, as emulated bf16 can."""
        try:
            return self._time([sys.executable, HERE / "peer.py"], flags, self.patience)
        except subprocess.TimeoutExpired:
            return None

    def _time(self, program: list[str | Path], flags: str, timeout: float | None) -> Timing:
        common = f"--threads {self.threads} --seconds {self.seconds}"
        line = json.loads(self.output([*program, *f"{flags} {common}".split()], timeout))
        return Timing(line["seconds"], line["peak_bytes"])
