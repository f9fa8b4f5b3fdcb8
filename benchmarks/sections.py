"""The suite's sections. Each yields the rows of one table, as it measures them."""

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np
from contenders import HERE, WITHOUT_AVX512, Machine, Timing

Row = dict[str, Any]
D, R, B, TOKENS = 2816, 4, 512, 512
FLAGSHIP = 9728


def parameters(c: int) -> int:
    return (D + 1) * (c + B) + D * (2 * R * c + B + 1)


def step_flops(c: int, d: int = D, b: int = B) -> float:
    """The generators' five products, the encoder's and b_fc's two each, and b_proj's three."""
    return 2.0 * TOKENS * d * (5 * R * c + 2 * c + 5 * b)


@dataclass(frozen=True)
class Race:
    name: str
    flags: str
    peer_flags: str = ""
    limit: str = ""  # the key of the machine's limit that bounds this work
    amount: float = 0  # of work in an iteration, in that limit's unit
    try_compile: bool = False
    in_package: bool = False  # whether students.py times both sides, and not bench and peer.py

    def run(self, machine: Machine) -> Row:
        """A shared machine's speed drifts, so we, the limit and the peer are measured in turn."""
        ours = Timing()
        limits = []
        eager = f"{self.flags} {self.peer_flags}"
        variants = [eager, f"{eager} --compile"] if self.try_compile else [eager]
        peers = {flags: Timing() for flags in variants}
        time_ours = machine.students if self.in_package else machine.ours
        time_peer = machine.students if self.in_package else machine.pytorch
        for _ in range(machine.rounds):
            ours.add(time_ours(self.flags))
            if self.limit:
                limits.append(machine.limits()[self.limit])
            for flags, timing in peers.items():
                timing.add(time_peer(flags) or Timing())
            # Only the fastest peer that finished goes on.
            finished = [item for item in peers.items() if item[1].seconds]
            peers = dict(sorted(finished, key=lambda item: item[1].median)[:1])

        row: Row = {"work": self.name, "ours, ms": 1e3 * ours.median}
        row |= {"PyTorch, ms": f"unfinished after {machine.patience:.0f} s"}
        row |= dict.fromkeys(["times PyTorch", "spread", "% of limit", "ours, MB", "PyTorch, MB"])
        row["ours, MB"] = ours.peak_bytes / 1e6
        if self.limit:
            row["% of limit"] = 100 * self.amount / ours.median / median(limits)
        for best, peer in peers.items():
            low, high = peer.quartiles[0] / ours.quartiles[2], peer.quartiles[2] / ours.quartiles[0]
            row["work"] += " (compiled)" if best != eager else ""
            row |= {"PyTorch, ms": 1e3 * peer.median, "PyTorch, MB": peer.peak_bytes / 1e6}
            row |= {
                "times PyTorch": peer.median / ours.median,
                "spread": f"{low:.2f} to {high:.2f}",
            }
        return row


def step(c: int, dtype: str, autocast: bool = False) -> Race:
    return Race(
        f"step, c={c}, {dtype}" + (", against autocast" if autocast else ""),
        f"expert-step --c {c} --dtype {dtype}",
        peer_flags="--dtype autocast" if autocast else "",
        limit=dtype,
        amount=step_flops(c),
        try_compile=dtype == "fp32",
    )


def token(dtype: str, size: int) -> Race:
    name = f"one token, c={FLAGSHIP}, {dtype}"
    flags = f"expert-token --c {FLAGSHIP} --dtype {dtype}"
    return Race(name, flags, limit="read", amount=size * parameters(FLAGSHIP))


def in_package(name: str, flags: str, flops: float) -> Race:
    return Race(name, flags, "--pytorch", "fp32", flops, in_package=True)


def student(name: str, d: int, width: int, tokens: int, experts: int = 0, top_k: int = 1) -> Race:
    """An MLP has three products forward and four back, and the loss has one with M."""
    flags = f"student-step --d {d} --width {width} --tokens {tokens}"
    flags += f" --experts {experts} --top-k {top_k}" if experts else ""
    return in_package(name, flags, 2.0 * tokens * d * (7 * top_k * width + d))


def choosing(machine: Machine) -> Iterator[Row]:
    for d, width in ((576, 1536), (4096, 14_336)):
        timing = machine.students(f"choose --d {d} --width {width} --tokens 1024")
        row = {"width": width, "d": d, "seconds": timing.median, "MB": timing.peak_bytes / 1e6}
        yield row | {"TFLOP at peak in that time": timing.median * machine.limits()["fp32"] / 1e12}


def races(*entries: Race) -> Callable[[Machine], Iterator[Row]]:
    return lambda machine: (race.run(machine) for race in entries)


def without_avx512(machine: Machine) -> Iterator[Row]:
    narrow = replace(machine, env=WITHOUT_AVX512)
    yield replace(step(512, "fp32"), try_compile=False).run(narrow)


def memory(machine: Machine) -> Iterator[Row]:
    for mode in ("fp32", "bf16", "bf16 --lean"):
        peak = machine.ours(f"expert-step --c {FLAGSHIP} --dtype {mode}").peak_bytes
        yield {"flagship training": mode, "bytes a parameter": peak / parameters(FLAGSHIP)}


def growth(label: str, flags: str, values: list[int]) -> Callable[[Machine], Iterator[Row]]:
    def section(machine: Machine) -> Iterator[Row]:
        for value in values:
            many, one = Timing(), Timing()
            for _ in range(machine.rounds):
                many.add(machine.ours(f"{flags} {value}"))
                one.add(replace(machine, threads=1).ours(f"{flags} {value}"))
            row = {label: value, "ms": 1e3 * many.median, "ms, one thread": 1e3 * one.median}
            yield row | {"gain of threads": one.median / many.median, "MB": many.peak_bytes / 1e6}

    return section


def distill(machine: Machine) -> Iterator[Row]:
    """Rates come from the time that more steps add to a run.

    That leaves out what a run does whatever its length: the set-up, and from 150 steps on, fifteen
    evaluations.
    """
    few, many = 150, 600
    sizes = ["--c", "256", "--r", "4", "--b", "256"]
    with tempfile.TemporaryDirectory() as folder:
        cache = Path(folder) / "cache"
        rng = np.random.default_rng(0)
        for layer in (cache / "layer_0", cache / "layer_1"):
            layer.mkdir(parents=True)
            for name in "xy":
                np.save(layer / f"{name}.npy", rng.standard_normal((20_000, 768), np.float32))

        def rate(runner: Machine, layers: int, ranks: int = 1) -> float:
            mpirun = ["mpirun", "--allow-run-as-root", "-np", str(ranks)] if ranks > 1 else []
            program = str(machine.build / "examples/distill")
            source = cache if layers == 2 else cache / "layer_0"
            command = [*mpirun, program, "--cache", str(source), "--overwrite", *sizes]
            command += ["--out", f"{folder}/out_{layers}", "--steps"]
            short, long = (runner.wall_seconds([*command, str(n)]) for n in (few, many))
            return layers * (many - few) * TOKENS / (long - short)

        def bare() -> float:
            return TOKENS / mean(machine.ours(f"expert-step --d 768 {' '.join(sizes)}").seconds)

        def row(work: str, against: str, measure: Callable[[], tuple[float, float]]) -> Row:
            pairs = [measure() for _ in range(machine.rounds)]
            ratios = sorted(ours / other for ours, other in pairs)
            return {
                "distill": work,
                "tokens/s": median(ours for ours, _ in pairs),
                "against": against,
                "ratio": median(ratios),
                "spread": f"{ratios[0]:.2f} to {ratios[-1]:.2f}",
            }

        yield row("one process", "a bare step", lambda: (rate(machine, 1), bare()))
        if shutil.which("mpirun"):
            one = replace(machine, threads=1)
            yield row("two ranks, two layers", "one rank", lambda: (rate(one, 2, 2), rate(one, 1)))
            yield row("two ranks, one layer", "one rank", lambda: (rate(one, 1, 2), rate(one, 1)))


def compiler_flags(machine: Machine) -> Iterator[Row]:
    """The expert's step as we build it, and with the flags that many users build with."""
    for dtype in ("fp32", "bf16"):
        timings = {"bench": Timing(), "bench_native": Timing()}
        for _ in range(machine.rounds):
            for program, timing in timings.items():
                timing.add(machine.ours(f"expert-step --c 512 --dtype {dtype}", program))
        plain, native = (1e3 * timing.median for timing in timings.values())
        yield {"step, c=512": dtype, "-O2, ms": plain, "-O3 -march=native, ms": native}


def compile_time(machine: Machine) -> Iterator[Row]:
    eigen = machine.output(["pkg-config", "--cflags", "eigen3"]).split()
    compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-O2", "-fopenmp", *eigen]
    compiler += [f"-I{HERE.parent / 'include'}", "-c", "-o", os.devnull]
    times: dict[str, list[float]] = {"eigen_product": [], "train_expert": [], "shrink_block": []}
    sources = {name: HERE / f"compile/{name}.cpp" for name in times}
    sources["shrink_block"] = machine.build / "shrink_block.cpp"  # the manual's example
    page = (HERE.parent / "docs/shrinking.md").read_text()
    sources["shrink_block"].write_text(re.findall(r"```cpp\n(.*?)```", page, re.DOTALL)[-1])
    for _ in range(machine.rounds):
        for name, seconds in times.items():
            seconds.append(machine.wall_seconds([*compiler, sources[name]]))
    for name, seconds in times.items():
        ratio = median(seconds) / median(times["eigen_product"])
        yield {"compiling": name, "seconds": median(seconds), "ratio": ratio}


SECTIONS: dict[str, Callable[[Machine], Iterator[Row]]] = {
    "expert": races(step(512, "fp32"), step(512, "bf16"), step(512, "bf16", autocast=True)),
    "flagship": races(
        step(FLAGSHIP, "fp32"), step(FLAGSHIP, "bf16"), token("fp32", 4), token("bf16", 2)
    ),
    "model": races(
        Race("MicroDeepSeek step, 16 x 128 tokens", "model-step", try_compile=True),
        Race("120 tokens, against no cache", "model-generate"),
        Race("120 tokens, against a KV cache", "model-generate", "--cache"),
    ),
    "students": races(
        student("gated step, SmolLM2 at 0.75", 576, 1152, TOKENS),
        student("MoE step, granite at 0.33", 1024, 160, 2 * TOKENS, experts=32, top_k=8),
        in_package("Gram matrix, width 1,536", "gram --width 1536 --tokens 1024", 1024 * 1536**2),
        in_package(
            "an expert's step from PyTorch",
            "module-step --d 768 --width 256",
            step_flops(256, d=768, b=256),
        ),
    ),
    "layer": races(
        Race("a layer of SmolLM2 at 0.75", "layer --tokens 65536", "--pytorch", in_package=True)
    ),
    "choosing": choosing,
    "without-avx512": without_avx512,
    "memory": memory,
    "tokens": growth("tokens", "expert-step --tokens", [1, 8, 64, 512, 5120]),
    "experts": growth("experts", "model-step --experts", [4, 8, 16, 32, 64]),
    "distill": distill,
    "compiler-flags": compiler_flags,
    "compile": compile_time,
}
